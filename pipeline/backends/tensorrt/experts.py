"""A mixture of experts in standard operators, since TensorRT-RTX cannot build its own MoE layer.

The first tokens of a step each read the experts that they chose, where those lie. Many tokens would read each expert
many times, so the rest go through every expert together, weighted by zero where it was not chosen. A decode step has no
rest unless its batch is large. An If cannot be captured in a CUDA graph, and a cut that follows the step's size makes
TensorRT copy the experts.
"""

import numpy as np

from pipeline.backends.tensorrt.expert_weights import Projection, stored
from pipeline.backends.tensorrt.formats import num_gathered_tokens
from pipeline.backends.tensorrt.matmul import block_means, dot_in_place
from pipeline.graph.onnx.builder import SLICE_END
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.spec.model import Experts


def mixture(dialect: Dialect, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
    graph = dialect.graph
    _, hidden, width = proj.shape
    inputs = fc.shape[2]  # more than `hidden` where a publisher's groups are padded
    first, second = stored(dialect, fc), stored(dialect, proj)

    def project(x: str, projection: Projection, chosen: str | None) -> str:
        def of_experts(every: str) -> str:
            return graph.op("Gather", every, chosen) if chosen else every

        def times(x: str, matrices: str) -> str:
            if not chosen:
                return graph.op("MatMul", x, matrices)
            column = graph.op("Transpose", x, perm=[0, 2, 1])
            return dialect.from_float32(dot_in_place(dialect, column, of_experts(matrices), axis=1))

        if projection.padding:
            x = graph.op("Pad", x, graph.constant([0] * 5 + [projection.padding]))
        if projection.twice:
            x = graph.op("Concat", x, x, axis=2)
        y = times(x, projection.matrices)
        if projection.scales:
            y = graph.op("Mul", y, of_experts(projection.scales))
        if projection.shifts:
            y = graph.op("Sub", y, times(block_means(graph, x, *projection.blocks), projection.shifts))
        return graph.op("Add", y, of_experts(projection.bias)) if projection.bias else y

    def outputs(x: str, chosen: str | None = None) -> str:
        gate, activated = dialect.split_in_half(project(x, first, chosen), width)
        return project(_swiglu(dialect, activated, gate, how), second, chosen)

    def through_chosen(tokens: str, chosen: str, shares: str) -> str:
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
    routed = graph.reshape(x, -1, inputs), chosen, dialect.from_float32(graph.op("Softmax", best))
    if few := num_gathered_tokens(dialect.engine):
        head = through_chosen(*(graph.slice(each, 0, few, axis=0) for each in routed))
        rest = through_all(*(graph.slice(each, few, SLICE_END, axis=0) for each in routed))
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
