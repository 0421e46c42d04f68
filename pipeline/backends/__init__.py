"""Backends. Each forecasts its memory, builds an engine from a checkpoint, and loads one rank of it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from pipeline.quant import Quantized
from pipeline.runtime.rank import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory, Plan

Quantizer = Callable[[Array, int, Quantization, Dtype], Quantized]  # of a matrix, its bits, and the checkpoint's type


@dataclass(frozen=True)
class Site:
    """Where and how a build happens. Nothing here may change what the engine computes."""

    checkpoint: Path
    folder: Path  # to be filled
    cache_dir: Path
    devices: tuple[int, ...]  # the GPUs that may be used; empty counts from 0
    doing: Callable[[str], None]
    progress: Callable[[int, int], None]


class Backend(Protocol):
    """Importing one is cheap: its heavy libraries load in `build` and `load`."""

    def forecast(self, engine: EngineSpec, shard: Shard) -> Memory: ...

    def build(self, engine: EngineSpec, site: Site) -> None: ...

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime: ...


def backend(name: str) -> Backend:
    return cast(Backend, import_module(f"pipeline.backends.{name}"))


def quantizer(name: str) -> Quantizer:
    """That of a backend which has a dialect."""
    return cast(Quantizer, import_module(f"pipeline.backends.{name}.dialect").quantized)
