"""Graphs that the real builder fails on, or makes far too large at a real model's width. The stand-in refuses both.

Each rule was seen in the build log of TensorRT-RTX 1.7.1.116, unless it names another source.
benchmarks/tensorrt_builds.py asks that builder again.
"""

import onnx

_IN_PLACE = 20480  # the longest cache that its decode kernel was seen to read without a copy


def broken(model, profiles, sm):
    """Yields each rule that the graph breaks.

    `profiles` are prefill's and decode's, with the least, usual and greatest shape of each input.
    """
    graph, decode = model.graph, profiles[-1]
    makers = {name: node for node in graph.node for name in node.output}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Attention":
            yield from _broken_by_attention(graph, decode, _source(makers, node.input[1]))
        else:
            yield from _broken_by_node(node, makers, stored)

    types = {tensor.data_type for tensor in graph.initializer}
    rows, tokens = decode["position_ids"][2]
    if onnx.TensorProto.INT8 in types and rows == tokens == 1:
        yield "a profile of one row and one token expands int8 weights at every step"
    if onnx.TensorProto.INT4 in types and sm < 80:
        yield f"Cannot compile for target(s) sm{sm}: HW-specific datatypes: int4"


def _broken_by_node(node, makers, stored):
    """Yields each rule that a node other than attention breaks."""
    if node.op_type == "Split" and _source(makers, node.input[0]) == "MatMul":
        yield "a product that is split has its weights stored twice"
    if node.op_type == "MatMul" and _source(makers, node.input[1]) == "Gather":
        yield "a product with gathered experts copies them"
    if node.op_type == "Gather" and _dequantizes_int4(makers.get(node.input[0]), stored):
        yield "gathering from the weights of an int4 product crashes the builder"
    # ITopKLayer's docstring, TensorRT-RTX 1.7.1.116.
    if node.op_type == "TopK" and onnx.numpy_helper.to_array(stored[node.input[1]])[0] > 3840:
        yield "TopK takes k up to 3840"


def _broken_by_attention(graph, decode, keys_source):
    """Yields each rule that an attention node breaks, given the operator that makes its keys."""
    _, tokens = decode["position_ids"][2]
    length, head_size = decode["past_key_0"][2][2:]
    (cache_type,) = (value.type.tensor_type.elem_type for value in graph.input if value.name == "past_key_0")
    if head_size % 8 and keys_source != "Pad" and cache_type != onnx.TensorProto.FLOAT:
        yield "in half precision, a head size that 8 does not divide ends in an internal error"
    if (keys_source == "Slice" or tokens > 1) and length <= 16384:
        yield "a decode step copies a cache that it could read in place"
    if length > _IN_PLACE and tokens == 1:
        yield "a one-token profile over a long cache has no fused kernel"


def _source(makers, name):
    """Returns the operator that makes a value, looking past a bias, or None for an input or a weight."""
    node = makers.get(name)
    if node and node.op_type == "Add":
        return _source(makers, node.input[0])
    return node and node.op_type


def _dequantizes_int4(node, stored):
    return node and node.op_type == "DequantizeLinear" and stored[node.input[0]].data_type == onnx.TensorProto.INT4
