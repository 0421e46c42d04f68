"""A mixture of experts in standard operators, since TensorRT-RTX cannot build its own MoE layer.

The first few tokens of a step each get a copy of the experts that they chose, and no other expert is read for them.
Copies cost too much for more tokens than that, so the rest go through every expert, weighted by zero where it was not
chosen. A small decode step has no rest. An If would do the same, but cannot be captured in a CUDA graph.
"""

from typing import NamedTuple

import numpy as np
import onnx

from pipeline.backends.tensorrt import quantized
from pipeline.backends.tensorrt.formats import gathered_tokens
from pipeline.backends.tensorrt.levels import as_held, block_means, shifts_of
from pipeline.graph.dialect import Dialect, ExpertWeights
from pipeline.quant import Quantized, as_signed, pack_nibbles
from pipeline.spec.base import Array
from pipeline.spec.model import Experts

_END = 2**31 - 1
_INT8_STEP = 2.0**-7


class _Projection(NamedTuple):
    matrices: str  # [experts, in, out]
    padding: int  # rows of zeros at the end of each
    scales: str | None  # of the outputs, [experts, 1, out]
    bias: str | None  # the same shape
    shifts: str | None = None  # what zero points come to, for each block's mean input: [experts, blocks, out]
    block_size: int = 0
    twice: bool = False  # the input is taken once for each half of 8-bit levels


def mixture(dialect: Dialect, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
    graph = dialect.graph
    _, hidden, width = proj.shape
    inputs = fc.shape[2]  # more than `hidden` where a publisher's groups are padded
    first, second = _stored(dialect, fc), _stored(dialect, proj)

    def project(x: str, projection: _Projection, chosen: str | None) -> str:
        def of_experts(stored: str) -> str:
            return graph.op("Gather", stored, chosen) if chosen else stored

        if projection.padding:
            x = graph.op("Pad", x, graph.constant([0] * 5 + [projection.padding]))
        if projection.twice:
            x = graph.op("Concat", x, x, axis=2)
        y = graph.op("MatMul", x, of_experts(projection.matrices))
        if projection.scales:
            y = graph.op("Mul", y, of_experts(projection.scales))
        if projection.shifts:
            y = graph.op(
                "Sub",
                y,
                graph.op("MatMul", block_means(graph, x, projection.block_size), of_experts(projection.shifts)),
            )
        return graph.op("Add", y, of_experts(projection.bias)) if projection.bias else y

    def outputs(x: str, chosen: str | None = None) -> str:
        gate, activated = dialect.halves(project(x, first, chosen), width)
        return project(_swiglu(dialect, activated, gate, how), second, chosen)

    def through_copies(tokens: str, chosen: str, shares: str) -> str:
        repeated = graph.op(
            "Expand", graph.op("Unsqueeze", tokens, graph.constant([1])), graph.constant([how.chosen, 1])
        )
        each = outputs(
            graph.reshape(repeated, -1, 1, inputs), graph.reshape(chosen, -1)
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
    routed = graph.reshape(x, -1, inputs), chosen, dialect.narrow(graph.op("Softmax", best))
    if few := gathered_tokens(dialect.engine):
        head = through_copies(*(graph.slice(each, 0, few, axis=0) for each in routed))
        rest = through_all(*(graph.slice(each, few, _END, axis=0) for each in routed))
        mixed = graph.op("Concat", head, rest, axis=0)
    else:
        mixed = through_all(*routed)
    return graph.op("Reshape", mixed, graph.op("Concat", graph.op("Shape", x, end=2), graph.constant([hidden]), axis=0))


def _swiglu(dialect: Dialect, activated: str, gate: str, how: Experts) -> str:
    graph = dialect.graph
    if how.limit:
        low, high = (graph.constant(bound, dialect.dtype) for bound in (-how.limit, how.limit))
        activated, gate = graph.op("Min", activated, high), graph.op("Max", graph.op("Min", gate, high), low)
    if how.beta:
        gate = graph.op("Add", gate, graph.constant(how.beta, dialect.dtype))
    return graph.op("Mul", graph.op("Mul", activated, graph.op("Sigmoid", dialect.scaled(activated, how.alpha))), gate)


def _stored(dialect: Dialect, experts: ExpertWeights) -> _Projection:
    graph, engine, name, (count, outputs, inputs) = dialect.graph, dialect.engine, experts.name, experts.shape
    bias = None if experts.bias is None else graph.weight(f"{name}.bias", experts.bias[:, None])

    def by_expert(rows: Array) -> Array:
        return rows.reshape(count, outputs, -1).swapaxes(1, 2)

    if isinstance(experts.weight, Quantized):
        rows = Quantized(*(each.reshape(count * outputs, *each.shape[2:]) for each in experts.weight))
        weight, bits = as_held(rows, engine)
        shifts = shifts_of(weight, bits)
    elif how := engine.quantization:
        bits, shifts = 4 if how.weights == "int4" else 8, None
        weight = quantized(experts.weight.reshape(-1, inputs), bits, how, engine.checkpoint.dtype)
    else:
        return _Projection(graph.weight(f"{name}.weight", experts.weight.swapaxes(1, 2)), 0, None, bias)

    signed, scales, size = by_expert(as_signed(weight.levels, bits)), by_expert(weight.scales), weight.levels.shape[2]
    if bits == 8:
        stored = graph.weight(f"{name}.levels", signed)
        restored = graph.op("DequantizeLinear", stored, graph.constant(_INT8_STEP, dialect.dtype))
        by_output = graph.weight(f"{name}.scales", (scales / _INT8_STEP).astype(dialect.dtype))
    else:
        stored = graph.packed(
            f"{name}.levels", pack_nibbles(signed.view(np.uint8) & 15), onnx.TensorProto.INT4, signed.shape
        )
        restored = graph.op("DequantizeLinear", stored, graph.weight(f"{name}.scales", scales), axis=1, block_size=size)
        by_output = None
    if not isinstance(experts.weight, Quantized):
        return _Projection(restored, signed.shape[1] - inputs, by_output, bias)
    shifted = None if shifts is None else graph.weight(f"{name}.shifts", by_expert(shifts))
    return _Projection(restored, 0, by_output, bias, shifted, size, twice=signed.shape[1] > inputs)
