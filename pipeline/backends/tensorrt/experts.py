"""A mixture of experts in standard operators, since TensorRT-RTX cannot build its own MoE layer.

The first few tokens of a step each get a copy of the experts that they chose, and no other expert is read for them.
Copies cost too much for more tokens than that, so the rest go through every expert, weighted by zero where it was not
chosen. A small decode step has no rest. An If would do the same, but cannot be captured in a CUDA graph.
"""

from typing import NamedTuple

import numpy as np
import onnx

from pipeline.backends.tensorrt import quantized
from pipeline.backends.tensorrt.profiles import gathered_tokens
from pipeline.graph.dialect import Dialect, ExpertWeights
from pipeline.quant import pack_nibbles
from pipeline.spec.model import Experts

_END = 2**31 - 1
_INT8_STEP = 2.0**-7


class _Projection(NamedTuple):
    matrices: str  # [experts, in, out]
    padding: int  # rows of zeros at the end of each
    scales: str | None  # of the outputs, [experts, 1, out]
    bias: str | None  # the same shape


def mixture(dialect: Dialect, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
    graph = dialect.graph
    _, hidden, width = proj.weight.shape
    first, second = _stored(dialect, fc), _stored(dialect, proj)

    def project(x: str, projection: _Projection, chosen: str | None) -> str:
        def of_experts(stored: str) -> str:
            return graph.op("Gather", stored, chosen) if chosen else stored

        if projection.padding:
            x = graph.op("Pad", x, graph.constant([0] * 5 + [projection.padding]))
        x = graph.op("MatMul", x, of_experts(projection.matrices))
        for operator, operand in (("Mul", projection.scales), ("Add", projection.bias)):
            x = graph.op(operator, x, of_experts(operand)) if operand else x
        return x

    def outputs(x: str, chosen: str | None = None) -> str:
        gate, activated = dialect.halves(project(x, first, chosen), width)
        return project(_swiglu(dialect, activated, gate, how), second, chosen)

    def through_copies(tokens: str, chosen: str, shares: str) -> str:
        repeated = graph.op(
            "Expand", graph.op("Unsqueeze", tokens, graph.constant([1])), graph.constant([how.chosen, 1])
        )
        each = outputs(
            graph.reshape(repeated, -1, 1, hidden), graph.reshape(chosen, -1)
        )  # [tokens * chosen, 1, hidden]
        weighted = graph.op("Mul", each, graph.reshape(shares, -1, 1, 1))
        return graph.op("ReduceSum", graph.reshape(weighted, -1, how.chosen, hidden), graph.constant([1]), keepdims=0)

    def through_all(tokens: str, chosen: str, shares: str) -> str:
        matches = graph.op("Equal", chosen, graph.constant(np.arange(how.count)[:, None, None]))
        shares = graph.op("ReduceSum", graph.op("Mul", graph.cast(matches, dialect.dtype), shares), graph.constant([2]))
        each = outputs(graph.op("Unsqueeze", tokens, graph.constant([0])))  # [experts, tokens, hidden]
        # An expert may overflow on a token that did not choose it, and infinity times zero is not zero.
        zero = graph.constant(0, dialect.dtype)
        weighted = graph.op("Where", graph.op("Greater", shares, zero), graph.op("Mul", each, shares), zero)
        return graph.op("ReduceSum", weighted, graph.constant([0]), keepdims=0)

    best, chosen = graph.node("TopK", [graph.reshape(scores, -1, how.count), graph.constant([how.chosen])], [None] * 2)
    routed = graph.reshape(x, -1, hidden), chosen, dialect.narrow(graph.op("Softmax", best))
    if few := gathered_tokens(dialect.engine):
        head = through_copies(*(graph.slice(each, 0, few, axis=0) for each in routed))
        rest = through_all(*(graph.slice(each, few, _END, axis=0) for each in routed))
        mixed = graph.op("Concat", head, rest, axis=0)
    else:
        mixed = through_all(*routed)
    return graph.op("Reshape", mixed, graph.op("Shape", x))


def _swiglu(dialect: Dialect, activated: str, gate: str, how: Experts) -> str:
    graph = dialect.graph
    if how.limit:
        low, high = (graph.constant(bound, dialect.dtype) for bound in (-how.limit, how.limit))
        activated, gate = graph.op("Min", activated, high), graph.op("Max", graph.op("Min", gate, high), low)
    if how.beta:
        gate = graph.op("Add", gate, graph.constant(how.beta, dialect.dtype))
    return graph.op("Mul", graph.op("Mul", activated, graph.op("Sigmoid", dialect.scaled(activated, how.alpha))), gate)


def _stored(dialect: Dialect, experts: ExpertWeights) -> _Projection:
    graph, name, (count, outputs, inputs) = dialect.graph, experts.name, experts.weight.shape
    bias = None if experts.bias is None else graph.weight(f"{name}.bias", experts.bias[:, None])
    if not (how := dialect.engine.quantization):
        return _Projection(graph.weight(f"{name}.weight", experts.weight.swapaxes(1, 2)), 0, None, bias)

    bits = 8 if how.weights == "int8" else 4
    levels, scales, _ = quantized(experts.weight.reshape(-1, inputs), bits, how, dialect.engine.checkpoint.dtype)
    signed = (levels.reshape(count, outputs, -1) - np.uint8(2 ** (bits - 1))).swapaxes(1, 2)  # two's complement
    scales = scales.reshape(count, outputs, -1).swapaxes(1, 2)
    if bits == 8:
        stored = graph.weight(f"{name}.levels", signed.view(np.int8))
        restored = graph.op("DequantizeLinear", stored, graph.constant(_INT8_STEP, dialect.dtype))
        return _Projection(
            restored, 0, graph.weight(f"{name}.scales", (scales / _INT8_STEP).astype(dialect.dtype)), bias
        )
    stored = graph.packed(f"{name}.levels", pack_nibbles(signed & 15), onnx.TensorProto.INT4, signed.shape)
    restored = graph.op(
        "DequantizeLinear", stored, graph.weight(f"{name}.scales", scales), axis=1, block_size=how.group_size
    )
    return _Projection(restored, signed.shape[1] - inputs, None, bias)
