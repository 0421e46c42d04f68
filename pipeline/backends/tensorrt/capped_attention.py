"""Attention with a cap on its scores, which TensorRT's own lacks."""

import numpy as np

from pipeline.backends.tensorrt.matmul import dot_in_place
from pipeline.backends.tensorrt.profiles import head_padding
from pipeline.graph.onnx.builder import SLICE_END
from pipeline.graph.onnx.dialect import Dialect

MASKED = -60000.0  # added to a score; float16 can hold it


def capped_attention(dialect: Dialect, q: str, keys: str, values: str, mask: str) -> str:
    """A row's first token, which is all of a decode step, reads the cache where it lies. The rest share a copy."""
    graph, model, heads, kv_heads = dialect.graph, dialect.model, len(dialect.shard.heads), len(dialect.shard.kv_heads)
    group, size = heads // kv_heads, model.head_size + head_padding(model)

    def shares(scores: str, mask: str) -> str:
        capped = dialect.soft_cap(scores, model.score_cap)
        return graph.op("Softmax", graph.op("Where", mask, capped, graph.constant(MASKED, np.float32)))

    def in_place(q: str, mask: str) -> str:
        k, v = (graph.op("Unsqueeze", each, graph.constant([2])) for each in (keys, values))
        scores = dot_in_place(dialect, graph.reshape(q, 0, kv_heads, group, 1, size), k, axis=4)
        weights = shares(graph.reshape(scores, 0, heads, 1, -1), mask)
        attended = dot_in_place(dialect, graph.reshape(weights, 0, kv_heads, group, -1, 1), v, axis=3)
        narrowed = dialect.from_float32(graph.reshape(attended, 0, heads, 1, size))
        # It changes nothing. Without it, TensorRT expands the int8 weights that come next, of every layer at once.
        return graph.op("Max", narrowed, graph.constant(-np.inf, dialect.dtype))

    def over_a_copy(q: str, mask: str) -> str:
        """A KV group's heads go one below the other through both products, so that no key is repeated."""
        grouped = graph.reshape(q, 0, kv_heads, -1, size)
        scores = graph.op("MatMul", grouped, graph.op("Transpose", keys, perm=[0, 1, 3, 2]))
        by_head = graph.op("Concat", graph.op("Shape", q, end=3), graph.op("Shape", scores, start=3), axis=0)
        weights = shares(dialect.to_float32(graph.op("Reshape", scores, by_head, allowzero=1)), mask)
        weights = graph.op("Reshape", dialect.from_float32(weights), graph.op("Shape", scores), allowzero=1)
        return graph.op("Reshape", graph.op("MatMul", weights, values), graph.op("Shape", q), allowzero=1)

    first = in_place(*(graph.slice(each, 0, 1, axis=2) for each in (q, mask)))
    rest = over_a_copy(*(graph.slice(each, 1, SLICE_END, axis=2) for each in (q, mask)))
    return graph.op("Concat", first, rest, axis=2)
