"""The decoder in the standard ONNX operators that TensorRT implements correctly.

TensorRT drops `nonpad_kv_seqlen`, aligns `is_causal` with the cache's start, and refuses Attention's own past
inputs. So every mask is explicit, and the cache has a fixed length and is written by TensorScatter.

Attention takes `position_ids`, and `key_positions`: 0, 1, 2... as far into the cache as the step looks.
Equivalent graphs can differ by gigabytes once built. After any change, run benchmarks/tensorrt_builds.py.
"""

from functools import cached_property
from typing import ClassVar

import numpy as np

from pipeline.backends.tensorrt.capped_attention import MASKED, capped_attention
from pipeline.backends.tensorrt.experts import moe_layer
from pipeline.backends.tensorrt.formats import FLOAT32_MIN_SM, packed_layout, quantize_weight
from pipeline.backends.tensorrt.matmul import (
    add_int4_levels,
    block_means,
    dot_in_place,
    to_tensorrt_levels,
    zero_point_shifts,
)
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
    """Adds the decoder's heavy steps to the graph in the forms that TensorRT builds well."""

    opsets: ClassVar[dict[str, int]] = {"": 24, "trt": 1}

    def __init__(self, graph: OnnxGraph, engine: EngineSpec, shard: Shard) -> None:
        super().__init__(graph, engine, shard)
        self.dtype = numpy_dtype(engine.checkpoint.dtype)
        self._masks: dict[int | None, str] = {}

    def linear(self, x: str, name: str, weight: Array) -> str:
        """Returns x times the transposed weight."""
        stored = self.graph.weight(f"{name}.weight", weight)
        return self.graph.op("MatMul", x, self.graph.op("Transpose", stored))

    def quantized_linear(self, x: str, name: str, weight: Array, bits: int, how: Quantization) -> str:
        """Returns x times the transposed weight, which is first rounded to `bits` bits."""
        blocks = quantize_weight(weight, bits, how, self.engine.checkpoint.dtype)
        if how.weights == "fp8":
            return self.with_fp8_inputs(x, lambda inputs: self._quantized_matmul(inputs, name, blocks, bits))
        padding = blocks.levels[0].size - weight.shape[1]  # blocks must be whole
        if padding:
            x = self.graph.op("Pad", x, self.graph.constant([0] * 5 + [padding]))
        return self._quantized_matmul(x, name, blocks, bits)

    def packed_layout(self) -> PackedLayout | None:
        return packed_layout(self.engine)

    def packed_linear(self, x: str, name: str, weight: PackedMatrix) -> str:
        """Returns x times a weight that was published quantized. It is dequantized if no kernel takes its format."""
        graph = self.graph
        layout = self.packed_layout()
        if not layout:
            return self.linear(x, name, weight.dequantized().astype(self.dtype))

        x, blocks = self.to_blocks(x, weight, layout)
        blocks, bits = to_tensorrt_levels(blocks, self.engine)
        if bits < weight.bits:  # each level was split into two halves, which both multiply x
            x = graph.op("Concat", x, x, axis=2)
        product = self._quantized_matmul(x, name, blocks, bits)

        shifts = zero_point_shifts(blocks, bits)
        if shifts is None:
            return product
        means = block_means(graph, x, *blocks.levels.shape[1:])
        correction = graph.op("MatMul", means, graph.weight(f"{name}.shifts", shifts.T))
        return graph.op("Sub", product, correction)

    def _quantized_matmul(self, x: str, name: str, weight: QuantizedMatrix, bits: int) -> str:
        """Returns x times the transposed quantized weight, as if every zero point were the middle level."""
        graph = self.graph
        num_outputs, num_blocks, block_size = weight.levels.shape
        scales = weight.scales.T
        levels = to_signed_levels(weight.levels, bits).reshape(num_outputs, -1).T
        padding = 0
        if bits == 4:
            padding = num_outputs % 2  # a row of levels must end with a whole byte
            scales = np.pad(scales, ((0, 0), (0, padding)), "edge")
            stored_levels = add_int4_levels(graph, name, levels, (len(levels), num_outputs + padding))
        else:
            stored_levels = graph.weight(f"{name}.levels", levels)

        if bits == 8 and num_blocks == 1:
            stored_scales = graph.weight(f"{name}.scales", scales[0])
            matrix = graph.op("DequantizeLinear", stored_levels, stored_scales, axis=1)
        else:
            stored_scales = graph.weight(f"{name}.scales", scales)
            matrix = graph.op("DequantizeLinear", stored_levels, stored_scales, axis=0, block_size=block_size)
        product = graph.op("MatMul", x, matrix)
        return self._slice_to(product, graph.constant([num_outputs]), axis=2) if padding else product

    def split_in_half(self, x: str, width: int) -> list[str]:
        """Returns the two halves of x's channels. With a Split, TensorRT would store the weights before it twice."""
        both = self.graph.reshape(x, 0, 0, 2, width)
        return [self.graph.op("Gather", both, self.graph.constant(half), axis=2) for half in (0, 1)]

    def rms_norm(self, x: str, scale: str) -> str:
        return self.graph.op("RMSNormalization", x, scale, axis=-1, epsilon=self.model.norm_eps)

    def attention(self, qkv: str, layer: int, how: Attention, sinks: Array | None) -> str:
        """Returns the attention's output, after rotating the queries and keys and appending to the KV cache."""
        graph = self.graph
        model = self.model
        num_heads = len(self.shard.heads)
        num_kv_heads = len(self.shard.kv_heads)
        by_head = graph.reshape(qkv, 0, 0, num_heads + 2 * num_kv_heads, model.head_size)
        heads_first = graph.op("Transpose", by_head, perm=[0, 2, 1, 3])
        q, k, v = graph.split(heads_first, [num_heads, num_kv_heads, num_kv_heads], axis=1)
        if how.rope:
            q = self._rotate(q, how.rope)
            k = self._rotate(k, how.rope)
        keys = self._append_to_cache(k, f"key_{layer}")
        values = self._append_to_cache(v, f"value_{layer}")

        padding = head_padding(model)
        if padding:
            q, keys, values = (graph.op("Pad", x, graph.constant([0] * 7 + [padding])) for x in (q, keys, values))
        if is_unfused(model):
            attended = capped_attention(self, self.scaled(q, how.scale), keys, values, self._mask(how.window))
        else:
            mask = self._mask(how.window)
            if sinks is not None:
                mask = self._mask_with_sinks(mask, sinks, q)
            attended = graph.op("Attention", q, keys, values, mask, scale=how.scale)
        if padding:
            attended = self._slice_to(attended, graph.constant([model.head_size]), axis=3)

        tokens_first = graph.op("Transpose", attended, perm=[0, 2, 1, 3])
        return graph.reshape(tokens_first, 0, 0, num_heads * model.head_size)

    def _mask_with_sinks(self, mask: str, sinks: Array, q: str) -> str:
        """Returns the mask as biases, with each head's attention sink at the span's last position.

        That position of the cache is never written, so its score is its bias, and its value is 0.
        """
        graph = self.graph
        # This only makes the biases depend on this layer. TensorRT would otherwise hold every layer's at once.
        channel = graph.slice(q, 0, 1, axis=3)
        always = graph.op("Equal", channel, channel)
        sink_biases = graph.op("Where", always, graph.constant(sinks[:, None, None], self.dtype), channel)

        last_position = graph.op("Gather", self._key_positions, graph.constant(-1))
        is_last = graph.op("Equal", self._key_positions, last_position)
        masked_biases = graph.op("Where", is_last, sink_biases, graph.constant(MASKED, self.dtype))
        return graph.op("Where", mask, graph.constant(0, self.dtype), masked_biases)

    def route(self, x: str, router: str) -> str:
        """Returns x times the router in float32, without a MatMul on a GPU that has none in float32."""
        if not self.engine.target or self.engine.target.sm >= FLOAT32_MIN_SM:
            return super().route(x, router)
        column = self.graph.op("Unsqueeze", x, self.graph.constant([3]))
        return self.graph.reshape(dot_in_place(self, column, router, axis=2), 0, 0, -1)

    def experts(self, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
        return moe_layer(self, x, scores, how, fc, proj)

    def add_logit_summaries(self, logits: str) -> None:
        """Adds two outputs: `best`, the largest logit and its index, and `top`, the TOP_K largest and their indices."""
        graph = self.graph
        vocab = self.shard.vocab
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
        """Returns the queries or keys with the rotary embedding applied."""
        attributes = {"interleaved": int(rope.interleaved), "rotary_embedding_dim": rope.width}
        return self.graph.op("RotaryEmbedding", x, *self.rotary(rope), self.rotary_rows(), out=None, **attributes)

    def _append_to_cache(self, new: str, name: str) -> str:
        """Writes new keys or values to the cache in place, and returns the part that the step attends over."""
        shape = ("rows", len(self.shard.kv_heads), cache_length(self.engine), self.model.head_size)
        past = self.graph.input(f"past_{name}", self.dtype, shape)
        present = self.graph.output(f"present_{name}", self.dtype, shape)
        self.graph.op("TensorScatter", past, new, self._first_positions, out=present)
        return self._slice_to(present, self._span, axis=2) if slices_kv_cache(self.engine.limits) else present

    def _slice_to(self, x: str, length: str, axis: int) -> str:
        """Returns the first `length` entries of x along the axis."""
        return self.graph.op("Slice", x, self.graph.constant([0]), length, self.graph.constant([axis]))

    def _mask(self, window: int | None) -> str:
        """Returns the causal mask: booleans [rows, 1, tokens, span], or with ALiBi, biases for each head."""
        if window in self._masks:
            return self._masks[window]
        graph = self.graph
        query_positions = graph.op("Unsqueeze", self._positions, graph.constant([1, 3]))
        distances = graph.op("Sub", query_positions, self._key_positions)
        mask = graph.op("GreaterOrEqual", distances, graph.constant(0))
        if window:
            mask = graph.op("And", mask, graph.op("Less", distances, graph.constant(window)))
        if self.model.positions == "alibi":
            slopes = alibi_slopes(self.model.num_heads)[self.shard.heads.start : self.shard.heads.stop]
            float_distances = graph.cast(distances, np.float32)
            bias = graph.op("Mul", float_distances, graph.constant(-slopes[:, None, None], np.float32))
            mask = self.from_float32(graph.op("Where", mask, bias, graph.constant(MASKED, np.float32)))
        self._masks[window] = mask
        return mask

    @property
    def _positions(self) -> str:
        """Returns the input that has each new token's position in its sequence."""
        return self.graph.input("position_ids", np.int64, ("rows", "tokens"))

    @property
    def _key_positions(self) -> str:
        """Returns the input that counts from 0 to the end of the span that the step attends over."""
        length = "span" if slices_kv_cache(self.engine.limits) else cache_length(self.engine)
        return self.graph.input("key_positions", np.int64, [length])

    @cached_property
    def _first_positions(self) -> str:
        """Returns the position of each row's first new token."""
        return self.graph.op("Gather", self._positions, self.graph.constant(0), axis=1)

    @cached_property
    def _span(self) -> str:
        """Returns the number of cache positions that the step attends over."""
        return self.graph.op("Shape", self._key_positions)
