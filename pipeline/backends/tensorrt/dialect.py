"""The decoder in the standard operators that TensorRT reads as they are meant.

It drops `nonpad_kv_seqlen`, aligns `is_causal` with the cache's start, and refuses Attention's own past
inputs. So every mask is explicit, and the cache has a fixed length and is written by TensorScatter.

Attention asks for `position_ids`, and for `key_positions`: 0, 1, 2... as far into the cache as the step looks.
Forms that compute the same can differ by gigabytes once built. After any change, run benchmarks/tensorrt_builds.py.
"""

from functools import cached_property
from typing import ClassVar

import numpy as np

from pipeline.backends.tensorrt.capped_attention import MASKED, capped_attention
from pipeline.backends.tensorrt.experts import mixture
from pipeline.backends.tensorrt.formats import FLOAT32_MIN_SM, packed_layout, quantize_weight
from pipeline.backends.tensorrt.matmul import as_held, block_means, dot_in_place, int4_levels, shifts_of
from pipeline.backends.tensorrt.profiles import TOP_K, cache_length, head_padding, is_unfused, slices_kv_cache
from pipeline.graph.onnx.builder import OnnxGraph
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.graph.positions import alibi_slopes
from pipeline.models.tensors import numpy_dtype
from pipeline.quant import QuantizedMatrix, to_signed_levels
from pipeline.quant.packed import PackedLayout, PackedMatrix
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Experts, Rope, Shard


class GpuDialect(Dialect):
    opsets: ClassVar[dict[str, int]] = {"": 24, "trt": 1}

    def __init__(self, graph: OnnxGraph, engine: EngineSpec, shard: Shard) -> None:
        super().__init__(graph, engine, shard)
        self.dtype = numpy_dtype(engine.checkpoint.dtype)
        self._masks: dict[int | None, str] = {}

    def linear(self, x: str, name: str, weight: Array) -> str:
        return self.graph.op("MatMul", x, self.graph.op("Transpose", self.graph.weight(f"{name}.weight", weight)))

    def quantized_linear(self, x: str, name: str, weight: Array, bits: int, how: Quantization) -> str:
        blocks = quantize_weight(weight, bits, how, self.engine.checkpoint.dtype)
        if how.weights == "fp8":
            return self.with_fp8_inputs(x, lambda inputs: self._product(inputs, name, blocks, bits))
        if padding := blocks.levels[0].size - weight.shape[1]:  # blocks must be whole
            x = self.graph.op("Pad", x, self.graph.constant([0] * 5 + [padding]))
        return self._product(x, name, blocks, bits)

    def packed_layout(self) -> PackedLayout | None:
        return packed_layout(self.engine)

    def packed_linear(self, x: str, name: str, weight: PackedMatrix) -> str:
        if not (held := self.packed_layout()):
            return self.linear(x, name, weight.dequantized().astype(self.dtype))
        x, blocks = self.to_blocks(x, weight, held)
        graph, (blocks, bits) = self.graph, as_held(blocks, self.engine)
        if bits < weight.bits:
            x = graph.op("Concat", x, x, axis=2)
        product = self._product(x, name, blocks, bits)
        if (shifts := shifts_of(blocks, bits)) is None:
            return product
        means = block_means(graph, x, *blocks.levels.shape[1:])
        return graph.op("Sub", product, graph.op("MatMul", means, graph.weight(f"{name}.shifts", shifts.T)))

    def _product(self, x: str, name: str, weight: QuantizedMatrix, bits: int) -> str:
        """As if every zero point were the middle level."""
        graph, (outputs, blocks, size), scales = self.graph, weight.levels.shape, weight.scales.T
        levels = to_signed_levels(weight.levels, bits).reshape(outputs, -1).T
        odd = bits == 4 and outputs % 2  # a row of levels must end with a byte
        if bits == 4:
            scales = np.pad(scales, ((0, 0), (0, odd)), "edge")
            stored = int4_levels(graph, name, levels, (len(levels), outputs + odd))
        else:
            stored = graph.weight(f"{name}.levels", levels)
        by_channel = bits == 8 and blocks == 1
        scale = graph.weight(f"{name}.scales", scales[0] if by_channel else scales)
        how = {"axis": 1} if by_channel else {"axis": 0, "block_size": size}
        x = graph.op("MatMul", x, graph.op("DequantizeLinear", stored, scale, out=None, **how))
        return self._leading(x, graph.constant([outputs]), axis=2) if odd else x

    def split_in_half(self, x: str, width: int) -> list[str]:
        """After a Split, TensorRT stores the product's weights twice: whole, and in halves."""
        both = self.graph.reshape(x, 0, 0, 2, width)
        return [self.graph.op("Gather", both, self.graph.constant(half), axis=2) for half in (0, 1)]

    def rms_norm(self, x: str, scale: str) -> str:
        return self.graph.op("RMSNormalization", x, scale, axis=-1, epsilon=self.model.norm_eps)

    def attention(self, qkv: str, layer: int, how: Attention, sinks: Array | None) -> str:
        graph, model = self.graph, self.model
        heads, kv_heads = len(self.shard.heads), len(self.shard.kv_heads)
        by_head = graph.reshape(qkv, 0, 0, heads + 2 * kv_heads, model.head_size)
        q, k, v = graph.split(graph.op("Transpose", by_head, perm=[0, 2, 1, 3]), [heads, kv_heads, kv_heads], axis=1)
        if how.rope:
            q, k = self._rotate(q, how.rope), self._rotate(k, how.rope)
        keys, values = self._append(k, f"key_{layer}"), self._append(v, f"value_{layer}")
        if padding := head_padding(model):
            q, keys, values = (graph.op("Pad", x, graph.constant([0] * 7 + [padding])) for x in (q, keys, values))
        if is_unfused(model):
            attended = capped_attention(self, self.scaled(q, how.scale), keys, values, self._mask(how.window))
        else:
            mask = self._mask(how.window) if sinks is None else self._with_sinks(self._mask(how.window), sinks, q)
            attended = graph.op("Attention", q, keys, values, mask, scale=how.scale)
        if padding:
            attended = self._leading(attended, graph.constant([model.head_size]), axis=3)
        return graph.reshape(graph.op("Transpose", attended, perm=[0, 2, 1, 3]), 0, 0, heads * model.head_size)

    def _with_sinks(self, mask: str, sinks: Array, q: str) -> str:
        """The mask as biases. The span's last position is never written, so its score is its bias, and its value 0."""
        graph, channel = self.graph, self.graph.slice(q, 0, 1, axis=3)
        # Only to depend on this layer. TensorRT would otherwise hold the biases of every layer at once.
        own = graph.op("Equal", channel, channel)
        biases = graph.op("Where", own, graph.constant(sinks[:, None, None], self.dtype), channel)
        is_last = graph.op("Equal", self._keys, graph.op("Gather", self._keys, graph.constant(-1)))
        unseen = graph.op("Where", is_last, biases, graph.constant(MASKED, self.dtype))
        return graph.op("Where", mask, graph.constant(0, self.dtype), unseen)

    def route(self, x: str, router: str) -> str:
        if not self.engine.target or self.engine.target.sm >= FLOAT32_MIN_SM:
            return super().route(x, router)
        column = self.graph.op("Unsqueeze", x, self.graph.constant([3]))
        return self.graph.reshape(dot_in_place(self, column, router, axis=2), 0, 0, -1)

    def experts(self, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
        return mixture(self, x, scores, how, fc, proj)

    def add_logit_summaries(self, logits: str) -> None:
        """`best` holds the largest logit and its index, and `top` the TOP_K largest and then their indices."""
        graph, vocab = self.graph, self.shard.vocab
        if vocab.stop > self.model.vocab_size:
            padding = np.arange(vocab.start, vocab.stop) >= self.model.vocab_size
            logits = graph.op("Add", logits, graph.constant(np.where(padding, -np.inf, 0), np.float32))
        largest = graph.op("ReduceMax", logits, graph.constant([2]))
        index = graph.cast(graph.op("ArgMax", logits, axis=2), np.float32)
        graph.op("Concat", largest, index, axis=2, out=graph.output("best", np.float32, ("rows", "picked", 2)))
        k = min(TOP_K, len(vocab))
        values, indices = graph.node("TopK", [logits, graph.constant([k])], [None, None], axis=2)
        top = graph.output("top", np.float32, ("rows", "picked", 2 * k))
        graph.op("Concat", values, graph.cast(indices, np.float32), axis=2, out=top)

    def _rotate(self, x: str, rope: Rope) -> str:
        how = {"interleaved": int(rope.interleaved), "rotary_embedding_dim": rope.width}
        return self.graph.op("RotaryEmbedding", x, *self.rotary(rope), self.rotary_rows(), out=None, **how)

    def _append(self, new: str, name: str) -> str:
        """Writes to the cache in place, and gives back the part of it that the step looks at."""
        shape = ("rows", len(self.shard.kv_heads), cache_length(self.engine), self.model.head_size)
        past = self.graph.input(f"past_{name}", self.dtype, shape)
        present = self.graph.output(f"present_{name}", self.dtype, shape)
        self.graph.op("TensorScatter", past, new, self._first_positions, out=present)
        return self._leading(present, self._span, axis=2) if slices_kv_cache(self.engine.limits) else present

    def _leading(self, x: str, length: str, axis: int) -> str:
        return self.graph.op("Slice", x, self.graph.constant([0]), length, self.graph.constant([axis]))

    def _mask(self, window: int | None) -> str:
        """[rows, 1, tokens, span] of booleans; with ALiBi, [rows, heads, tokens, span] of biases."""
        if window in self._masks:
            return self._masks[window]
        graph = self.graph
        behind = graph.op("Sub", graph.op("Unsqueeze", self._positions, graph.constant([1, 3])), self._keys)
        mask = graph.op("GreaterOrEqual", behind, graph.constant(0))
        if window:
            mask = graph.op("And", mask, graph.op("Less", behind, graph.constant(window)))
        if self.model.positions == "alibi":
            slopes = alibi_slopes(self.model.num_heads)[self.shard.heads.start : self.shard.heads.stop]
            bias = graph.op("Mul", graph.cast(behind, np.float32), graph.constant(-slopes[:, None, None], np.float32))
            mask = self.from_float32(graph.op("Where", mask, bias, graph.constant(MASKED, np.float32)))
        return self._masks.setdefault(window, mask)

    @property
    def _positions(self) -> str:
        return self.graph.input("position_ids", np.int64, ("rows", "tokens"))

    @property
    def _keys(self) -> str:
        length = "span" if slices_kv_cache(self.engine.limits) else cache_length(self.engine)
        return self.graph.input("key_positions", np.int64, [length])

    @cached_property
    def _first_positions(self) -> str:
        return self.graph.op("Gather", self._positions, self.graph.constant(0), axis=1)

    @cached_property
    def _span(self) -> str:
        return self.graph.op("Shape", self._keys)
