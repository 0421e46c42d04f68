"""The decoder in ONNX Runtime's fused CPU operators."""

from typing import ClassVar

import numpy as np

from pipeline.backends.onnxruntime.experts import moe_layer
from pipeline.backends.onnxruntime.formats import (
    EMBEDDING_FILE,
    INT8_ACCURACY_LEVEL,
    fused_head_size,
    packed_layout,
    quantize_weight,
)
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.graph.positions import alibi_slopes
from pipeline.models.tensors import raw_bytes
from pipeline.quant import QuantizedMatrix, pack_nibbles
from pipeline.quant.packed import PackedLayout, PackedMatrix
from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Experts, Rope

_SINKS_INPUT = 11  # the index of the attention sinks among GroupQueryAttention's inputs


class CpuDialect(Dialect):
    """Adds the decoder's heavy steps to the graph as ONNX Runtime's own operators, in float32."""

    opsets: ClassVar[dict[str, int]] = {"": 21, "com.microsoft": 1, "trt": 1}
    dtype = np.dtype(np.float32)

    def embed(self, table: Array) -> str:
        """Writes the table to a file, and returns the input that the executor fills with its rows.

        If the graph mapped the table, all of it would end up resident.
        """
        (self.graph.folder / EMBEDDING_FILE).write_bytes(raw_bytes(table))
        return self.graph.input("hidden_in", self.dtype, ("rows", "tokens", self.model.hidden_size))

    def linear(self, x: str, name: str, weight: Array) -> str:
        """Returns x times the transposed weight."""
        stored = self.graph.weight(f"{name}.weight", weight)
        if weight.dtype != self.dtype:
            stored = self.graph.cast(stored, self.dtype)  # folded into a constant when the engine loads
        return self.graph.op("com.microsoft.FusedMatMul", x, stored, transB=1)

    def quantized_linear(self, x: str, name: str, weight: Array, bits: int, how: Quantization) -> str:
        """Returns x times the transposed weight, which is first rounded to `bits` bits."""
        rounded = quantize_weight(weight, bits, how, self.engine.checkpoint.dtype)
        if how.weights == "fp8":
            return self.with_fp8_inputs(x, lambda inputs: self.linear(inputs, name, rounded.dequantized()))
        return self.matmul_nbits(x, name, rounded, bits, weight.shape[1])

    def packed_layout(self) -> PackedLayout | None:
        return packed_layout(self.engine)

    def packed_linear(self, x: str, name: str, weight: PackedMatrix) -> str:
        """Returns x times a weight that was published quantized. It is dequantized if no kernel takes its format."""
        layout = self.packed_layout()
        if not layout:
            return self.linear(x, name, weight.dequantized())
        x, blocks = self.to_blocks(x, weight, layout)
        return self.matmul_nbits(x, name, blocks, weight.bits, blocks.levels[0].size)

    def matmul_nbits(self, x: str, name: str, weight: QuantizedMatrix, bits: int, in_features: int) -> str:
        """Returns x times the transposed quantized weight, from a MatMulNBits node."""
        graph = self.graph
        levels, scales, zero_points = weight
        pack = pack_nibbles if bits == 4 else np.asarray
        inputs = [graph.weight(f"{name}.levels", pack(levels)), graph.weight(f"{name}.scales", scales)]
        if (zero_points != 2 ** (bits - 1)).any():  # the operator's default is the middle level
            inputs.append(graph.weight(f"{name}.zero_points", pack(zero_points)))
        shape = {"N": len(levels), "K": in_features, "bits": bits, "block_size": levels.shape[2]}
        return graph.op("com.microsoft.MatMulNBits", x, *inputs, out=None, accuracy_level=INT8_ACCURACY_LEVEL, **shape)

    def rms_norm(self, x: str, scale: str) -> str:
        """Returns the RMS norm of x. If x is a residual that was just added, the addition is fused with the norm."""
        addends = self.graph.pop_node_if("Add", x)
        if addends:
            fused = "com.microsoft.SkipSimplifiedLayerNormalization"
            return self.graph.node(fused, [*addends, scale], [None, "", "", x], epsilon=self.model.norm_eps)[0]
        return self.graph.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=self.model.norm_eps)

    def attention(self, qkv: str, layer: int, how: Attention, sinks: Array | None) -> str:
        """Returns the output of GroupQueryAttention, which also applies positions and appends to the KV cache."""
        graph = self.graph
        rope = how.rope
        num_kv_heads = len(self.shard.kv_heads)
        head_size = fused_head_size(self.engine)
        cache_shape = ("rows", num_kv_heads, self.engine.limits.max_seq_len, head_size)
        past = [graph.input(f"past_{kind}_{layer}", self.dtype, cache_shape) for kind in ("key", "value")]
        present = [graph.output(f"present_{kind}_{layer}", self.dtype, cache_shape) for kind in ("key", "value")]
        total_length = graph.input("total_length", np.int32, ())

        padded_positions = self._padded_positions()
        if padded_positions is not None:
            qkv = self._pad_heads(qkv, padded_positions)

        # The inputs are positional, and "" leaves one out.
        inputs = [qkv, "", "", *past, graph.input("last_positions", np.int32, ["rows"]), total_length]
        if rope:
            inputs += self.rotary(rope)
            if self.engine.rope_switch:
                inputs.append(self.rotary_rows())
        elif self.model.positions == "alibi":
            inputs += ["", "", "", self._alibi_bias(qkv, total_length)]
        if sinks is not None:
            inputs += [""] * (_SINKS_INPUT - len(inputs))
            inputs.append(graph.weight(f"sinks_{layer}", sinks))

        attended = graph.node(
            "com.microsoft.GroupQueryAttention",
            inputs,
            [None, *present],
            num_heads=len(self.shard.heads),
            kv_num_heads=num_kv_heads,
            scale=how.scale,
            softcap=self.model.score_cap,
            local_window_size=how.window or -1,
            do_rotary=int(rope is not None),
            rotary_interleaved=int(rope is not None and rope.interleaved),
        )[0]
        if padded_positions is None:
            return attended
        return self._gather_channels(graph.reshape(attended, 0, 0, -1, head_size), padded_positions)

    def experts(self, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
        return moe_layer(self, x, scores, how, fc, proj)

    def _pad_heads(self, qkv: str, padded_positions: Array) -> str:
        """Returns qkv with each head's channels moved to their padded positions, and zeros in the others."""
        graph = self.graph
        # Channel `head_size` is the zero that Pad appends.
        sources = np.full(fused_head_size(self.engine), self.model.head_size)
        sources[padded_positions] = np.arange(len(padded_positions))
        by_head = graph.reshape(qkv, 0, 0, -1, len(padded_positions))
        with_zero = graph.op("Pad", by_head, graph.constant([0] * 7 + [1]))
        return self._gather_channels(with_zero, sources)

    def _gather_channels(self, by_head: str, channels: Array) -> str:
        """Returns these channels of each head of [rows, tokens, heads, size], with the heads side by side."""
        gathered = self.graph.op("Gather", by_head, self.graph.constant(channels), axis=3)
        return self.graph.reshape(gathered, 0, 0, -1)

    def _padded_positions(self) -> Array | None:
        """Returns each channel's index in a padded head, with rotary pairs kept, or None if a head is unchanged."""
        model = self.model
        padded_size = fused_head_size(self.engine)
        positions = np.arange(padded_size)
        if model.rope and not model.rope.interleaved:
            num_pairs = model.rope.width // 2
            padded_pairs = num_pairs + -num_pairs % 8  # the second half starts where the padded rotary table has it
            rotated = np.concatenate([positions[:num_pairs], positions[:num_pairs] + padded_pairs])
            positions = np.concatenate([rotated, np.setdiff1d(positions, rotated)])
        if padded_size == model.head_size and (np.diff(positions) == 1).all():
            return None
        return positions[: model.head_size]

    def rotary_tables(self, rope: Rope) -> list[Array]:
        """Returns the cosines and sines, padded with a zero angle to a width that GroupQueryAttention takes."""
        cos, sin = super().rotary_tables(rope)
        padding = ((0, 0), (0, -cos.shape[1] % 8))
        return [np.pad(cos, padding, constant_values=1), np.pad(sin, padding)]

    def _alibi_bias(self, qkv: str, total_length: str) -> str:
        """Returns ALiBi's bias as [1, heads, tokens, total length].

        It uses only the key's position, since the softmax cancels the query's.
        """
        graph = self.graph
        heads = self.shard.heads
        if not graph.has_weight("alibi_slopes"):
            slopes = alibi_slopes(self.model.num_heads)[heads.start : heads.stop]
            graph.weight("alibi_slopes", slopes.reshape(1, -1, 1, 1))
        key_positions = graph.op("Range", graph.constant(0, np.int32), total_length, graph.constant(1, np.int32))
        bias = graph.op("Mul", "alibi_slopes", graph.cast(key_positions, self.dtype))
        num_tokens = graph.op("Shape", qkv, start=1, end=2)
        shape = graph.op("Concat", num_tokens, graph.constant([1]), axis=0)
        return graph.op("Expand", bias, shape)
