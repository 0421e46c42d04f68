"""What a backend decides about the graph: its types, and the operators for the heavy steps."""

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
_UNIT_STEP = 2.0**-8  # the scale that spreads values of at most 1 over FP8's range
_LEAST_PEAK = 2.0**-14  # float16's least normal number


class ExpertWeights(NamedTuple):
    """One projection of all of a layer's experts."""

    name: str
    weight: Array | QuantizedMatrix  # [experts, out, in]; a publisher's has [experts, out] before its groups
    bias: Array | None  # [experts, out]

    @property
    def shape(self) -> tuple[int, int, int]:
        values = self.weight.levels if isinstance(self.weight, QuantizedMatrix) else self.weight
        return len(values), values.shape[1], values[0, 0].size

    def map(self, change: Callable[[Array], Array]) -> "ExpertWeights":
        """Changes the outputs, which are the second axis of everything here."""
        weight = (
            QuantizedMatrix(*map(change, self.weight))
            if isinstance(self.weight, QuantizedMatrix)
            else change(self.weight)
        )
        return ExpertWeights(self.name, weight, None if self.bias is None else change(self.bias))


class Dialect(ABC):
    """Activations are [rows, tokens, channels], of type `dtype`."""

    opsets: ClassVar[dict[str, int]]
    dtype: np.dtype[Any]

    def __init__(self, graph: OnnxGraph, engine: EngineSpec, shard: Shard) -> None:
        self.graph, self.engine, self.shard = graph, engine, shard
        self.model = engine.model
        self._rotary: dict[Rope, list[str]] = {}

    @abstractmethod
    def linear(self, x: str, name: str, weight: Array) -> str:
        """x times the transpose of `weight`, which is [out, in]."""

    @abstractmethod
    def quantized_linear(self, x: str, name: str, weight: Array, bits: int, how: Quantization) -> str: ...

    @abstractmethod
    def packed_layout(self) -> PackedLayout | None:
        """How a publisher's levels are kept. None is that they are widened."""

    @abstractmethod
    def packed_linear(self, x: str, name: str, weight: PackedMatrix) -> str: ...

    @abstractmethod
    def rms_norm(self, x: str, scale: str) -> str:
        """In float32."""

    @abstractmethod
    def attention(self, qkv: str, layer: int, how: Attention, sinks: Array | None) -> str:
        """Applies positions, appends to this layer's KV cache and attends over it."""

    @abstractmethod
    def experts(self, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
        """The best experts' outputs, weighted by the softmax of their `scores`, which are float32.

        The second half of `fc`'s outputs is the one that is activated.
        """

    def route(self, x: str, router: str) -> str:
        """x times the router, both in float32."""
        return self.graph.op("MatMul", x, router)

    def rotary(self, rope: Rope) -> list[str]:
        """The cosines and sines, which layers share."""
        if rope not in self._rotary:
            tables, suffix = self.rotary_tables(rope), f"_{len(self._rotary)}" * bool(self._rotary)
            names = (f"rotary_cos{suffix}", f"rotary_sin{suffix}")
            self._rotary[rope] = [*map(self.graph.weight, names, tables)]
        return self._rotary[rope]

    def rotary_tables(self, rope: Rope) -> list[Array]:
        return [table.astype(self.dtype) for table in engine_rotary_tables(self.engine, rope)]

    def rotary_rows(self) -> str:
        return self.graph.input(
            "rotary_rows" if self.engine.rope_switch else "position_ids", np.int64, ("rows", "tokens")
        )

    def scaled(self, x: str, factor: float, dtype: Any = None) -> str:
        return x if factor == 1 else self.graph.op("Mul", x, self.graph.constant(factor, dtype or self.dtype))

    def soft_cap(self, x: str, cap: float | None) -> str:
        """In float32."""
        return self.scaled(self.graph.op("Tanh", self.scaled(x, 1 / cap, np.float32)), cap, np.float32) if cap else x

    def project(self, x: str, name: str, pieces: Sequence[Matrix]) -> str:
        """x times each piece, side by side, in as few products as their formats allow."""
        products = []
        for index, weight in enumerate(stack_matrices(pieces)):
            label = f"{name}.{index}" if index else name
            if isinstance(weight, PackedMatrix):
                products.append(self.packed_linear(x, label, weight))
            elif how := self.engine.quantization:
                products += [
                    self.quantized_linear(x, f"{label}.{bits}bit", weight[rows.start : rows.stop], bits, how)
                    for rows, bits in rows_by_bits(how, self.model, self.shard, name, len(weight))
                ]
            else:
                products.append(self.linear(x, label, weight))
        return self.graph.op("Concat", *products, axis=2) if len(products) > 1 else products[0]

    def arrange_experts(
        self, x: str, names: Sequence[str], weights: Sequence[Matrix], biases: Sequence[Array | None], count: int
    ) -> tuple[str, ExpertWeights, ExpertWeights]:
        """Both projections as floats, or both in blocks of one size, with the channels between padded to suit."""
        (first, second), held = weights, self.packed_layout()
        if not (held and isinstance(first, PackedMatrix) and isinstance(second, PackedMatrix)):
            floats = (
                each.dequantized().astype(self.dtype) if isinstance(each, PackedMatrix) else each for each in weights
            )
            fc, proj = map(ExpertWeights, names, (each.reshape(count, -1, each.shape[-1]) for each in floats), biases)
            return x, fc, proj
        x, widening = self.to_blocks(x, first, held)
        closing, channels = second.to_blocks(widening.levels.shape[2] if held.block_sizes else len(second.groups))
        by_expert = (
            QuantizedMatrix(*(a.reshape(count, -1, *a.shape[1:]) for a in each)) for each in (widening, closing)
        )
        fc, proj = map(ExpertWeights, names, by_expert, biases)
        if channels is not None:
            fc = fc.map(lambda rows: rows[:, np.concatenate([channels, channels + len(second.groups)])])
        return x, fc, proj

    def with_fp8_inputs(self, x: str, product: Callable[[str], str]) -> str:
        """Each token is scaled by its own largest channel, so that no calibration is needed."""
        graph = self.graph
        largest = graph.op("ReduceMax", graph.op("Abs", x), graph.constant([2]))
        largest = graph.op("Max", largest, graph.constant(_LEAST_PEAK, self.dtype))
        step, zero = graph.constant(_UNIT_STEP, self.dtype), graph.constant(0, numpy_dtype(FP8))
        rounded = graph.op("QuantizeLinear", graph.op("Div", x, largest), step, zero)
        return graph.op("Mul", product(graph.op("DequantizeLinear", rounded, step)), largest)

    def to_blocks(self, x: str, weight: PackedMatrix, holding: PackedLayout) -> tuple[str, QuantizedMatrix]:
        """The weight in a backend's blocks, and x with its channels in their order."""
        blocks, inputs = weight.to_blocks(holding.block_size(weight.groups))
        return x if inputs is None else self.graph.op(
            "Gather", x, self.graph.constant(inputs, np.int32), axis=2
        ), blocks

    def split_in_half(self, x: str, width: int) -> list[str]:
        return self.graph.split(x, [width] * 2)

    def embed(self, table: Array) -> str:
        return self.gather_rows(table, "input_ids")

    def gather_rows(self, table: Array, indices: str) -> str:
        stored = self.graph.weight(f"{indices}.table", table)
        return self.graph.op("Gather", stored, self.graph.input(indices, np.int64, ("rows", "tokens")))

    def add_logit_summaries(self, logits: str) -> None:  # noqa: B027 (most dialects add nothing)
        """Adds whatever outputs save copying all the logits."""

    def to_float32(self, x: str) -> str:
        return x if self.dtype == np.float32 else self.graph.cast(x, np.float32)

    def from_float32(self, x: str) -> str:
        return x if self.dtype == np.float32 else self.graph.cast(x, self.dtype)

    def all_reduce(self, x: str) -> str:
        """Spelt as TensorRT reads it. A runtime without collectives cuts the graph here."""
        how = {"collective_operation": "all_reduce", "reduce_op": "sum", "root": -1}
        return self.graph.op(f"trt.{ALL_REDUCE}", x, out=None, nb_rank=self.engine.parallel.tp, **how)
