"""A mixture of experts in standard operators, since TensorRT-RTX cannot build its own MoE layer.

The first tokens of a step take the sparse path: each reads the experts that it chose, in place. Many tokens would
read each expert many times, so the rest take the dense path: they go through every expert together, weighted by zero
where it was not chosen. A decode step needs the dense path only if its batch is large. The cut between the paths is
fixed, since an If cannot be captured in a CUDA graph, and a cut that follows the step's size makes TensorRT copy the
experts.
"""

import numpy as np

from pipeline.backends.tensorrt.expert_weights import ExpertProjection, add_projection
from pipeline.backends.tensorrt.formats import num_gathered_tokens
from pipeline.backends.tensorrt.matmul import block_means, dot_in_place
from pipeline.graph.onnx.builder import SLICE_END
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.spec.model import Experts


def moe_layer(dialect: Dialect, x: str, scores: str, spec: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
    """Returns the weighted sum of each token's experts, in the shape of x."""
    graph = dialect.graph
    experts = _ExpertGraph(dialect, spec, fc, proj)
    flat_scores = graph.reshape(scores, -1, spec.count)
    topk_scores, topk_ids = graph.node("TopK", [flat_scores, graph.constant([spec.chosen])], [None, None])
    tokens = graph.reshape(x, -1, experts.in_features)
    topk_weights = dialect.from_float32(graph.op("Softmax", topk_scores))

    routed = (tokens, topk_ids, topk_weights)
    num_sparse = num_gathered_tokens(dialect.engine)
    if num_sparse:
        sparse = experts.sparse_path(*(graph.slice(value, 0, num_sparse, axis=0) for value in routed))
        dense = experts.dense_path(*(graph.slice(value, num_sparse, SLICE_END, axis=0) for value in routed))
        output = graph.op("Concat", sparse, dense, axis=0)
    else:
        output = experts.dense_path(*routed)

    shape = graph.op("Concat", graph.op("Shape", x, end=2), graph.constant([experts.hidden_size]), axis=0)
    return graph.op("Reshape", output, shape)


class _ExpertGraph:
    """Adds one layer's experts to the graph, and then the nodes that run tokens through them."""

    def __init__(self, dialect: Dialect, spec: Experts, fc: ExpertWeights, proj: ExpertWeights) -> None:
        self._dialect = dialect
        self._graph = dialect.graph
        self._spec = spec
        _, self.hidden_size, self._intermediate_size = proj.shape
        self.in_features = fc.shape[2]  # more than the hidden size where a publisher's groups are padded
        self._fc = add_projection(dialect, fc)
        self._proj = add_projection(dialect, proj)

    def sparse_path(self, tokens: str, topk_ids: str, topk_weights: str) -> str:
        """Returns the layer's output as [tokens, hidden], running each token through only its chosen experts."""
        graph = self._graph
        top_k = self._spec.chosen
        unsqueezed = graph.op("Unsqueeze", tokens, graph.constant([1]))
        repeated = graph.op("Expand", unsqueezed, graph.constant([top_k, 1]))
        inputs = graph.reshape(repeated, -1, 1, self.in_features)
        outputs = self._mlp(inputs, graph.reshape(topk_ids, -1))  # [tokens * top_k, 1, hidden]
        weighted = graph.op("Mul", outputs, graph.reshape(topk_weights, -1, 1, 1))
        by_token = graph.reshape(weighted, -1, top_k, self.hidden_size)
        return graph.op("ReduceSum", by_token, graph.constant([1]), keepdims=0)

    def dense_path(self, tokens: str, topk_ids: str, topk_weights: str) -> str:
        """Returns the layer's output as [tokens, hidden], running every token through every expert."""
        graph = self._graph
        dtype = self._dialect.dtype
        is_chosen = graph.op("Equal", topk_ids, graph.constant(np.arange(self._spec.count)[:, None, None]))
        chosen_weights = graph.op("Mul", graph.cast(is_chosen, dtype), topk_weights)
        weights = graph.op("ReduceSum", chosen_weights, graph.constant([2]))  # [experts, tokens, 1]
        outputs = self._mlp(graph.op("Unsqueeze", tokens, graph.constant([0])), None)  # [experts, tokens, hidden]
        # An expert may overflow on a token that did not choose it, and infinity times zero is not zero.
        zero = graph.constant(0, dtype)
        has_weight = graph.op("Greater", weights, zero)
        weighted = graph.op("Where", has_weight, graph.op("Mul", outputs, weights), zero)
        return graph.op("ReduceSum", weighted, graph.constant([0]), keepdims=0)

    def _mlp(self, x: str, expert_ids: str | None) -> str:
        """Returns the output of each row's expert, or of every expert if `expert_ids` is None."""
        fc_out = self._project(x, self._fc, expert_ids)
        gate, activated = self._dialect.split_in_half(fc_out, self._intermediate_size)
        return self._project(_swiglu(self._dialect, activated, gate, self._spec), self._proj, expert_ids)

    def _project(self, x: str, projection: ExpertProjection, expert_ids: str | None) -> str:
        """Returns x times the projection's matrices, with its scales, zero points and bias applied."""
        graph = self._graph
        if projection.padding:
            x = graph.op("Pad", x, graph.constant([0] * 5 + [projection.padding]))
        if projection.repeats_input:
            x = graph.op("Concat", x, x, axis=2)
        y = self._matmul(x, projection.matrices, expert_ids)
        if projection.scales:
            y = graph.op("Mul", y, self._select(projection.scales, expert_ids))
        if projection.shifts:
            means = block_means(graph, x, *projection.block_shape)
            y = graph.op("Sub", y, self._matmul(means, projection.shifts, expert_ids))
        if projection.bias:
            y = graph.op("Add", y, self._select(projection.bias, expert_ids))
        return y

    def _matmul(self, x: str, matrices: str, expert_ids: str | None) -> str:
        """Returns each row of x times its expert's matrix, or x times every matrix if `expert_ids` is None."""
        if not expert_ids:
            return self._graph.op("MatMul", x, matrices)
        columns = self._graph.op("Transpose", x, perm=[0, 2, 1])
        product = dot_in_place(self._dialect, columns, self._select(matrices, expert_ids), axis=1)
        return self._dialect.from_float32(product)

    def _select(self, by_expert: str, expert_ids: str | None) -> str:
        """Returns the entries of these experts, or all of them if `expert_ids` is None."""
        return self._graph.op("Gather", by_expert, expert_ids) if expert_ids else by_expert


def _swiglu(dialect: Dialect, activated: str, gate: str, spec: Experts) -> str:
    """Returns the gate times the activation of the other half, clamped as the model asks."""
    graph = dialect.graph
    if spec.limit:
        low = graph.constant(-spec.limit, dialect.dtype)
        high = graph.constant(spec.limit, dialect.dtype)
        activated = graph.op("Min", activated, high)
        gate = graph.op("Max", graph.op("Min", gate, high), low)
    if spec.beta:
        gate = graph.op("Add", gate, graph.constant(spec.beta, dialect.dtype))
    sigmoid = graph.op("Sigmoid", dialect.scaled(activated, spec.alpha))
    return graph.op("Mul", graph.op("Mul", activated, sigmoid), gate)
