"""The default on a CPU: our own kernels, compiled for the machine. It takes any model and layout.

Read it in this order: `formats` and `builder` pack the weights; `ops` records the decoder as a `program` of `kernels`,
which `executor` runs; `tiles` generates the matrix products that the kernels call.
"""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends.base import Backend, BuildContext, Builder, ExecutorRunner
from pipeline.backends.numba import formats, memory, speed
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.step import PagedExecutor
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Dtype
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory, Plan


class NumbaBuilder(Builder):
    """Packs each rank's weights in the order that the kernels read them."""

    quantizer = staticmethod(formats.quantize_weight)
    packed_layout = staticmethod(formats.packed_layout)
    narrows_floats = True

    def build(self, engine: EngineSpec, context: BuildContext) -> None:
        """Writes a folder for each rank, with its weights and their index."""
        from pipeline.backends.numba.builder import build_engine

        build_engine(engine, context.checkpoint, context.folder, context.report_progress)

    def dequantized_dtype(self, engine: EngineSpec) -> str:
        return "float32"

    def stored_float_dtype(self, engine: EngineSpec, folder: Path) -> Dtype:
        return memory.stored_float_dtype(engine, folder)


class NumbaRunner(ExecutorRunner):
    """Runs the decoder's kernels on a paged KV cache, under our scheduler."""

    kv_pool = staticmethod(memory.kv_pool)
    kv_bytes_per_token = staticmethod(memory.kv_bytes_per_token)
    step_profile = staticmethod(speed.step_profile)
    cpu_probe = f"{__name__}.probe:probe"

    def download(self, plan: Plan, report_status: Callable[[str], None]) -> None:
        """Compiles the kernels if this machine never has, so that the user sees why the start takes longer."""
        from pipeline.backends.numba.compiler import compile_kernels

        compile_kernels(report_status)

    def open_executor(self, loading: LoadContext) -> PagedExecutor:
        """Returns the executor for one rank, with its weights mapped and its kernels loaded."""
        from pipeline.backends.numba.executor import NumbaExecutor

        return NumbaExecutor(loading)


class NumbaBackend(Backend):
    """Describes `backend=numba`."""

    builder: Builder = NumbaBuilder()
    runner = NumbaRunner()
    device_types = ("cpu",)
    auto_order = 1

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with the builder's versions. An engine holds no code, so it is tied to no processor."""
        return replace(engine, versions=self.builder.versions)

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        return memory.forecast(engine, shard)

    def weight_dtype(self, engine: EngineSpec) -> str:
        if engine.quantization or engine.checkpoint.packing:
            return super().weight_dtype(engine)
        return memory.float_dtype(engine)

    def activation_dtype(self, engine: EngineSpec) -> str:
        return "int8" if formats.packed_layout(engine) else engine.checkpoint.dtype

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds notes on the settings that mean less, or nothing, on a CPU. It refuses nothing."""
        findings.notes += config.unused_setting_notes("on a CPU", "launch.devices", "hardware.count")


BACKEND = NumbaBackend()
