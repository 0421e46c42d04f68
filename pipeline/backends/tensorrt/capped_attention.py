"""Attention with a soft cap on its scores, written out in plain operators since TensorRT's own has no cap."""

import numpy as np

from pipeline.backends.tensorrt.matmul import dot_in_place
from pipeline.backends.tensorrt.profiles import head_padding
from pipeline.graph.onnx.builder import SLICE_END
from pipeline.graph.onnx.dialect import Dialect

MASKED = -60000.0  # the score, or the bias, of a masked position; float16 can hold it


def capped_attention(dialect: Dialect, q: str, keys: str, values: str, mask: str) -> str:
    """Returns the attention's output as [rows, heads, tokens, head size]. `q` is already scaled.

    A row's first token, which is all of a decode step, reads the KV cache in place. The other tokens share a copy.
    """
    graph = dialect.graph
    first_q = graph.slice(q, 0, 1, axis=2)
    first_mask = graph.slice(mask, 0, 1, axis=2)
    first = _attend_in_place(dialect, first_q, keys, values, first_mask)
    rest_q = graph.slice(q, 1, SLICE_END, axis=2)
    rest_mask = graph.slice(mask, 1, SLICE_END, axis=2)
    rest = _attend_with_matmuls(dialect, rest_q, keys, values, rest_mask)
    return graph.op("Concat", first, rest, axis=2)


def _attend_in_place(dialect: Dialect, q: str, keys: str, values: str, mask: str) -> str:
    """Returns the attention of one token in each row, without copying the KV cache."""
    graph = dialect.graph
    num_heads = len(dialect.shard.heads)
    num_kv_heads = len(dialect.shard.kv_heads)
    group_size = num_heads // num_kv_heads
    head_size = dialect.model.head_size + head_padding(dialect.model)

    keys = graph.op("Unsqueeze", keys, graph.constant([2]))
    values = graph.op("Unsqueeze", values, graph.constant([2]))
    grouped_q = graph.reshape(q, 0, num_kv_heads, group_size, 1, head_size)
    scores = dot_in_place(dialect, grouped_q, keys, axis=4)
    weights = _capped_softmax(dialect, graph.reshape(scores, 0, num_heads, 1, -1), mask)
    grouped_weights = graph.reshape(weights, 0, num_kv_heads, group_size, -1, 1)
    attended = dot_in_place(dialect, grouped_weights, values, axis=3)
    output = dialect.from_float32(graph.reshape(attended, 0, num_heads, 1, head_size))
    # This changes nothing. Without it, TensorRT expands the int8 weights that come next, of every layer at once.
    return graph.op("Max", output, graph.constant(-np.inf, dialect.dtype))


def _attend_with_matmuls(dialect: Dialect, q: str, keys: str, values: str, mask: str) -> str:
    """Returns the attention of any number of tokens. The heads of a KV group are stacked, so no key is repeated."""
    graph = dialect.graph
    head_size = dialect.model.head_size + head_padding(dialect.model)
    grouped_q = graph.reshape(q, 0, len(dialect.shard.kv_heads), -1, head_size)
    scores = graph.op("MatMul", grouped_q, graph.op("Transpose", keys, perm=[0, 1, 3, 2]))

    shape_by_head = graph.op("Concat", graph.op("Shape", q, end=3), graph.op("Shape", scores, start=3), axis=0)
    scores_by_head = graph.op("Reshape", scores, shape_by_head, allowzero=1)
    weights = _capped_softmax(dialect, dialect.to_float32(scores_by_head), mask)
    grouped_weights = graph.op("Reshape", dialect.from_float32(weights), graph.op("Shape", scores), allowzero=1)

    attended = graph.op("MatMul", grouped_weights, values)
    return graph.op("Reshape", attended, graph.op("Shape", q), allowzero=1)


def _capped_softmax(dialect: Dialect, scores: str, mask: str) -> str:
    """Returns the softmax of float32 scores, after the soft cap and the mask."""
    graph = dialect.graph
    capped = dialect.soft_cap(scores, dialect.model.score_cap)
    masked = graph.op("Where", mask, capped, graph.constant(MASKED, np.float32))
    return graph.op("Softmax", masked)
