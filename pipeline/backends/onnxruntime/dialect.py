"""The decoder in ONNX Runtime's fused CPU operators."""

from typing import ClassVar

import numpy as np

from pipeline.backends.onnxruntime.experts import mixture
from pipeline.backends.onnxruntime.formats import EMBEDDING_FILE, fused_head_size, packed_layout, quantize_weight
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.graph.positions import alibi_slopes
from pipeline.models.tensors import raw_bytes
from pipeline.quant import QuantizedMatrix, pack_nibbles
from pipeline.quant.packed import PackedLayout, PackedMatrix
from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Experts, Rope

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level with fast kernels; the exact one is 40 times slower
_SINKS = 11  # their place among GroupQueryAttention's inputs


class CpuDialect(Dialect):
    opsets: ClassVar[dict[str, int]] = {"": 21, "com.microsoft": 1, "trt": 1}
    dtype = np.dtype(np.float32)

    def embed(self, table: Array) -> str:
        """The executor reads the rows that it needs. Mapped, the whole table would end up resident."""
        (self.graph.folder / EMBEDDING_FILE).write_bytes(raw_bytes(table))
        return self.graph.input("hidden_in", self.dtype, ("rows", "tokens", self.model.hidden_size))

    def linear(self, x: str, name: str, weight: Array) -> str:
        stored = self.graph.weight(f"{name}.weight", weight)
        if weight.dtype != self.dtype:
            stored = self.graph.cast(stored, self.dtype)  # folded into a constant when the engine loads
        return self.graph.op("com.microsoft.FusedMatMul", x, stored, transB=1)

    def quantized_linear(self, x: str, name: str, weight: Array, bits: int, how: Quantization) -> str:
        rounded = quantize_weight(weight, bits, how, self.engine.checkpoint.dtype)
        if how.weights == "fp8":
            return self.with_fp8_inputs(x, lambda inputs: self.linear(inputs, name, rounded.dequantized()))
        return self.product(x, name, rounded, bits, weight.shape[1])

    def packed_layout(self) -> PackedLayout | None:
        return packed_layout(self.engine)

    def packed_linear(self, x: str, name: str, weight: PackedMatrix) -> str:
        if not (held := self.packed_layout()):
            return self.linear(x, name, weight.dequantized())
        x, blocks = self.to_blocks(x, weight, held)
        return self.product(x, name, blocks, weight.bits, blocks.levels[0].size)

    def product(self, x: str, name: str, weight: QuantizedMatrix, bits: int, width: int) -> str:
        levels, scales, zeros = weight
        stored = pack_nibbles if bits == 4 else np.asarray
        inputs = [self.graph.weight(f"{name}.levels", stored(levels)), self.graph.weight(f"{name}.scales", scales)]
        if (zeros != 2 ** (bits - 1)).any():
            inputs.append(self.graph.weight(f"{name}.zero_points", stored(zeros)))
        shape = {"N": len(levels), "K": width, "bits": bits, "block_size": levels.shape[2]}
        return self.graph.op(
            "com.microsoft.MatMulNBits", x, *inputs, out=None, accuracy_level=_INT8_ACTIVATIONS, **shape
        )

    def rms_norm(self, x: str, scale: str) -> str:
        if terms := self.graph.pop_node_if("Add", x):  # the residual
            fused = "com.microsoft.SkipSimplifiedLayerNormalization"
            return self.graph.node(fused, [*terms, scale], [None, "", "", x], epsilon=self.model.norm_eps)[0]
        return self.graph.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=self.model.norm_eps)

    def attention(self, qkv: str, layer: int, how: Attention, sinks: Array | None) -> str:
        graph, rope = self.graph, how.rope
        heads, kv_heads, size = len(self.shard.heads), len(self.shard.kv_heads), fused_head_size(self.engine)
        cache = ("rows", kv_heads, self.engine.limits.max_seq_len, size)
        past = [graph.input(f"past_{kind}_{layer}", self.dtype, cache) for kind in ("key", "value")]
        present = [graph.output(f"present_{kind}_{layer}", self.dtype, cache) for kind in ("key", "value")]
        total = graph.input("total_length", np.int32, ())

        places = self._padded_places()
        if places is not None:
            # Channel `head_size` is the zero that Pad appends.
            sources = np.full(size, self.model.head_size)
            sources[places] = np.arange(len(places))
            by_head = graph.op("Pad", graph.reshape(qkv, 0, 0, -1, len(places)), graph.constant([0] * 7 + [1]))
            qkv = self._pick_channels(by_head, sources)
        inputs = [qkv, "", "", *past, graph.input("last_positions", np.int32, ["rows"]), total]
        if rope:
            inputs += [*self.rotary(rope), *([self.rotary_rows()] if self.engine.rope_switch else [])]
        elif self.model.positions == "alibi":
            inputs += ["", "", "", self._alibi_bias(qkv, total)]
        if sinks is not None:
            inputs += [""] * (_SINKS - len(inputs)) + [graph.weight(f"sinks_{layer}", sinks)]
        attended = graph.node(
            "com.microsoft.GroupQueryAttention",
            inputs,
            [None, *present],
            num_heads=heads,
            kv_num_heads=kv_heads,
            scale=how.scale,
            softcap=self.model.score_cap,
            local_window_size=how.window or -1,
            do_rotary=int(rope is not None),
            rotary_interleaved=int(rope is not None and rope.interleaved),
        )[0]
        return attended if places is None else self._pick_channels(graph.reshape(attended, 0, 0, -1, size), places)

    def experts(self, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
        return mixture(self, x, scores, how, fc, proj)

    def _pick_channels(self, by_head: str, channels: Array) -> str:
        return self.graph.reshape(self.graph.op("Gather", by_head, self.graph.constant(channels), axis=3), 0, 0, -1)

    def _padded_places(self) -> Array | None:
        """Where each channel goes in a padded head, such that rotary pairs remain pairs."""
        model, size = self.model, fused_head_size(self.engine)
        places = np.arange(size)
        if model.rope and not model.rope.interleaved:  # the second half starts where the widened table has it
            pairs = model.rope.width // 2
            turning = np.concatenate([places[:pairs], places[:pairs] + pairs + -pairs % 8])
            places = np.concatenate([turning, np.setdiff1d(places, turning)])
        return None if size == model.head_size and (np.diff(places) == 1).all() else places[: model.head_size]

    def rotary_tables(self, rope: Rope) -> list[Array]:
        """Widened to a size that the operator takes, with pairs that never turn."""
        cos, sin = super().rotary_tables(rope)
        padding = ((0, 0), (0, -cos.shape[1] % 8))
        return [np.pad(cos, padding, constant_values=1), np.pad(sin, padding)]

    def _alibi_bias(self, qkv: str, total: str) -> str:
        """[1, heads, tokens, total]. The softmax cancels the query's position, so only the key's is used."""
        graph, heads = self.graph, self.shard.heads
        if not graph.has_weight("alibi_slopes"):
            slopes = alibi_slopes(self.model.num_heads)[heads.start : heads.stop]
            graph.weight("alibi_slopes", slopes.reshape(1, -1, 1, 1))
        keys = graph.op("Range", graph.constant(0, np.int32), total, graph.constant(1, np.int32))
        bias = graph.op("Mul", "alibi_slopes", graph.cast(keys, self.dtype))
        tokens = graph.op("Concat", graph.op("Shape", qkv, start=1, end=2), graph.constant([1]), axis=0)
        return graph.op("Expand", bias, tokens)
