"""What a backend decides about the graph: its types, and the operators for the heavy steps."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from pipeline.graph.builder import Graph
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Shard

ALL_REDUCE = "DistCollective"


class Dialect(ABC):
    """Activations are [rows, tokens, channels], of type `dtype`."""

    opsets: ClassVar[dict[str, int]]
    dtype: np.dtype[Any]

    def __init__(self, graph: Graph, engine: EngineSpec, shard: Shard) -> None:
        self.graph, self.engine, self.shard = graph, engine, shard
        self.model = engine.model

    @abstractmethod
    def linear(self, x: str, name: str, weight: Array) -> str:
        """x times the transpose of `weight`, which is [out, in]."""

    @abstractmethod
    def quantized_linear(self, x: str, name: str, weight: Array, bits: int, how: Quantization) -> str: ...

    @abstractmethod
    def rms_norm(self, x: str, scale: str) -> str:
        """In float32."""

    @abstractmethod
    def attention(self, qkv: str, layer: int, window: int | None, scale: float) -> str:
        """Applies positions, appends to this layer's KV cache and attends over it."""

    def halves(self, x: str, width: int) -> list[str]:
        return self.graph.split(x, [width] * 2)

    def embed(self, table: Array) -> str:
        return self.look_up(table, "input_ids")

    def look_up(self, table: Array, indices: str) -> str:
        stored = self.graph.weight(f"{indices}.table", table)
        return self.graph.op("Gather", stored, self.graph.input(indices, np.int64, ("rows", "tokens")))

    def summarise(self, logits: str) -> None:  # noqa: B027 (most dialects add nothing)
        """Adds whatever outputs save copying all the logits."""

    def widen(self, x: str) -> str:
        return x if self.dtype == np.float32 else self.graph.cast(x, np.float32)

    def narrow(self, x: str) -> str:
        return x if self.dtype == np.float32 else self.graph.cast(x, self.dtype)

    def all_reduce(self, x: str) -> str:
        """Spelt as TensorRT reads it. A runtime without collectives cuts the graph here."""
        how = {"collective_operation": "all_reduce", "reduce_op": "sum", "root": -1}
        return self.graph.op(f"trt.{ALL_REDUCE}", x, out=None, nb_rank=self.engine.parallel.tp, **how)
