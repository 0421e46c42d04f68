"""What a backend decides about the ONNX graph: its types, and the operators for the heavy steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pipeline.graph.onnx.builder import OnnxGraph
from pipeline.graph.positions import engine_rotary_tables
from pipeline.models.tensors import FP8, numpy_dtype
from pipeline.quant import QuantizedMatrix, rows_by_bits
from pipeline.quant.packed import Matrix, PackedLayout, PackedMatrix, stack_matrices
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Experts, Rope, Shard

ALL_REDUCE = "DistCollective"
_FP8_UNIT_SCALE = 2.0**-8  # spreads values of at most 1 over FP8's range
_MIN_PEAK = 2.0**-14  # float16's smallest normal number


class ExpertWeights(NamedTuple):
    """One projection of all of a layer's experts."""

    name: str
    weight: Array | QuantizedMatrix  # [experts, out, in], or if quantized, [experts, out, blocks, block size]
    bias: Array | None  # [experts, out]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the numbers of experts, outputs and inputs."""
        values = self.weight.levels if isinstance(self.weight, QuantizedMatrix) else self.weight
        return len(values), values.shape[1], values[0, 0].size

    def map(self, change: Callable[[Array], Array]) -> "ExpertWeights":
        """Returns the projection with `change` applied to each of its arrays, whose second axis is the outputs."""
        weight: Array | QuantizedMatrix
        if isinstance(self.weight, QuantizedMatrix):
            weight = QuantizedMatrix._make(change(array) for array in self.weight)
        else:
            weight = change(self.weight)
        bias = None if self.bias is None else change(self.bias)
        return ExpertWeights(self.name, weight, bias)


class Dialect(ABC):
    """Adds one backend's operators to a graph. A backend defines the abstract methods, and may replace the others.

    Values are the names of tensors in the graph. Activations are [rows, tokens, channels], of type `dtype`.
    """

    opsets: ClassVar[dict[str, int]]
    dtype: np.dtype[Any]

    def __init__(self, graph: OnnxGraph, engine: EngineSpec, shard: Shard) -> None:
        self.graph = graph
        self.engine = engine
        self.shard = shard
        self.model = engine.model
        self._rotary: dict[Rope, list[str]] = {}

    @abstractmethod
    def linear(self, x: str, name: str, weight: Array) -> str:
        """Returns x times the transpose of `weight`, which is [out, in]."""

    @abstractmethod
    def quantized_linear(self, x: str, name: str, weight: Array, bits: int, how: Quantization) -> str:
        """Returns x times the transpose of `weight`, which is first quantized to `bits` bits."""

    @abstractmethod
    def packed_layout(self) -> PackedLayout | None:
        """Returns how the backend stores a publisher's levels, or None if it dequantizes them."""

    @abstractmethod
    def packed_linear(self, x: str, name: str, weight: PackedMatrix) -> str:
        """Returns x times the transpose of a matrix that its publisher quantized."""

    @abstractmethod
    def rms_norm(self, x: str, scale: str) -> str:
        """Returns the RMS norm of x, times `scale`. Both inputs and the result are float32."""

    @abstractmethod
    def attention(self, qkv: str, layer: int, how: Attention, sinks: Array | None) -> str:
        """Returns attention over this layer's KV cache, after applying positions and appending to the cache."""

    @abstractmethod
    def experts(self, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
        """Returns the sum of each token's chosen experts' outputs, weighted by a softmax over their `scores` alone.

        `scores` are float32. The second half of `fc`'s outputs is the one that is activated.
        """

    def route(self, x: str, router: str) -> str:
        """Returns the experts' scores: x times the router, both in float32."""
        return self.graph.op("MatMul", x, router)

    def rotary(self, rope: Rope) -> list[str]:
        """Returns the names of the rotary cosine and sine tables, adding them to the graph once for each `rope`."""
        if rope not in self._rotary:
            cos, sin = self.rotary_tables(rope)
            suffix = f"_{len(self._rotary)}" if self._rotary else ""
            self._rotary[rope] = [
                self.graph.weight(f"rotary_cos{suffix}", cos),
                self.graph.weight(f"rotary_sin{suffix}", sin),
            ]
        return self._rotary[rope]

    def rotary_tables(self, rope: Rope) -> list[Array]:
        """Returns the rotary cosines and sines, as the backend's operator takes them."""
        return [table.astype(self.dtype) for table in engine_rotary_tables(self.engine, rope)]

    def rotary_rows(self) -> str:
        """Returns the input that has each token's row in the rotary tables: its position, except with longrope."""
        name = "rotary_rows" if self.engine.rope_switch else "position_ids"
        return self.graph.input(name, np.int64, ("rows", "tokens"))

    def scaled(self, x: str, factor: float, dtype: Any = None) -> str:
        """Returns x times a constant. `dtype` is x's type, if that is not the activations'."""
        if factor == 1:
            return x
        return self.graph.op("Mul", x, self.graph.constant(factor, dtype or self.dtype))

    def soft_cap(self, x: str, cap: float | None) -> str:
        """Returns cap * tanh(x / cap), or x if there is no cap. x is float32."""
        if not cap:
            return x
        squashed = self.graph.op("Tanh", self.scaled(x, 1 / cap, np.float32))
        return self.scaled(squashed, cap, np.float32)

    def project(self, x: str, name: str, pieces: Sequence[Matrix]) -> str:
        """Returns x times the transpose of the stacked pieces, in as few products as their formats allow.

        Float pieces are quantized first, if the engine has a quantization.
        """
        quantization = self.engine.quantization
        products = []
        for index, weight in enumerate(stack_matrices(pieces)):
            label = f"{name}.{index}" if index else name
            if isinstance(weight, PackedMatrix):
                products.append(self.packed_linear(x, label, weight))
            elif quantization:
                for rows, bits in rows_by_bits(quantization, self.model, self.shard, name, len(weight)):
                    part = weight[rows.start : rows.stop]
                    products.append(self.quantized_linear(x, f"{label}.{bits}bit", part, bits, quantization))
            else:
                products.append(self.linear(x, label, weight))

        if len(products) == 1:
            return products[0]
        return self.graph.op("Concat", *products, axis=2)

    def arrange_experts(
        self, x: str, names: Sequence[str], weights: Sequence[Matrix], biases: Sequence[Array | None], count: int
    ) -> tuple[str, ExpertWeights, ExpertWeights]:
        """Returns x, `fc` and `proj` for `count` experts, in the form that `experts` takes.

        Each sequence has `fc`'s entry and then `proj`'s. Both come back as floats, or both in blocks of one size. With
        blocks, x's channels may be reordered and padded to match.
        """
        fc_matrix, proj_matrix = weights
        layout = self.packed_layout()
        if not (layout and isinstance(fc_matrix, PackedMatrix) and isinstance(proj_matrix, PackedMatrix)):
            fc = ExpertWeights(names[0], self._floats_by_expert(fc_matrix, count), biases[0])
            proj = ExpertWeights(names[1], self._floats_by_expert(proj_matrix, count), biases[1])
            return x, fc, proj

        x, fc_blocks = self.to_blocks(x, fc_matrix, layout)
        mlp_width = len(proj_matrix.groups)
        block_size = fc_blocks.levels.shape[2] if layout.block_sizes else mlp_width
        proj_blocks, proj_inputs = proj_matrix.to_blocks(block_size)
        fc = ExpertWeights(names[0], _split_blocks_by_expert(fc_blocks, count), biases[0])
        proj = ExpertWeights(names[1], _split_blocks_by_expert(proj_blocks, count), biases[1])

        if proj_inputs is not None:  # both halves of fc's outputs are reordered and padded as proj's inputs were
            fc_outputs = np.concatenate([proj_inputs, proj_inputs + mlp_width])
            fc = fc.map(lambda array: array[:, fc_outputs])
        return x, fc, proj

    def _floats_by_expert(self, matrix: Matrix, num_experts: int) -> Array:
        """Returns the matrix as [experts, out, in], dequantized to the activations' type if it is packed."""
        if isinstance(matrix, PackedMatrix):
            matrix = matrix.dequantized().astype(self.dtype)
        return matrix.reshape(num_experts, -1, matrix.shape[-1])

    def with_fp8_inputs(self, x: str, product: Callable[[str], str]) -> str:
        """Returns product(x), with x rounded to FP8.

        Each token is scaled by its own largest channel, so that no calibration is needed.
        """
        graph = self.graph
        peak = graph.op("ReduceMax", graph.op("Abs", x), graph.constant([2]))
        peak = graph.op("Max", peak, graph.constant(_MIN_PEAK, self.dtype))
        scale = graph.constant(_FP8_UNIT_SCALE, self.dtype)
        zero_point = graph.constant(0, numpy_dtype(FP8))
        rounded = graph.op("QuantizeLinear", graph.op("Div", x, peak), scale, zero_point)
        return graph.op("Mul", product(graph.op("DequantizeLinear", rounded, scale)), peak)

    def to_blocks(self, x: str, weight: PackedMatrix, layout: PackedLayout) -> tuple[str, QuantizedMatrix]:
        """Returns x with its channels in the order of the backend's blocks, and the weight in those blocks."""
        blocks, inputs = weight.to_blocks(layout.block_size(weight.groups))
        if inputs is not None:
            x = self.graph.op("Gather", x, self.graph.constant(inputs, np.int32), axis=2)
        return x, blocks

    def split_in_half(self, x: str, width: int) -> list[str]:
        """Returns the two halves of x's channels, each `width` wide."""
        return self.graph.split(x, [width, width])

    def embed(self, table: Array) -> str:
        """Returns each input token's row of the embedding table."""
        return self.gather_rows(table, "input_ids")

    def gather_rows(self, table: Array, indices: str) -> str:
        """Adds the table as a weight, and returns its rows that the graph input named `indices` picks."""
        stored = self.graph.weight(f"{indices}.table", table)
        return self.graph.op("Gather", stored, self.graph.input(indices, np.int64, ("rows", "tokens")))

    def add_logit_summaries(self, logits: str) -> None:  # noqa: B027 (most dialects add nothing)
        """Adds any outputs that save the host from copying all the logits."""

    def to_float32(self, x: str) -> str:
        """Returns activations as float32."""
        return x if self.dtype == np.float32 else self.graph.cast(x, np.float32)

    def from_float32(self, x: str) -> str:
        """Returns a float32 tensor in the activations' type."""
        return x if self.dtype == np.float32 else self.graph.cast(x, self.dtype)

    def all_reduce(self, x: str) -> str:
        """Returns x summed over the ranks, by TensorRT's node. A runtime without collectives cuts the graph there."""
        return self.graph.op(
            f"trt.{ALL_REDUCE}",
            x,
            nb_rank=self.engine.parallel.tp,
            collective_operation="all_reduce",
            reduce_op="sum",
            root=-1,
        )


def _split_blocks_by_expert(blocks: QuantizedMatrix, num_experts: int) -> QuantizedMatrix:
    """Returns the matrix with the first axis of each array, [experts × out], split into [experts, out]."""
    return QuantizedMatrix._make(array.reshape(num_experts, -1, *array.shape[1:]) for array in blocks)
