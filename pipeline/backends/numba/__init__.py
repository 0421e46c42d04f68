"""The default on a CPU: our own kernels, compiled for the machine. It takes any model and layout.

Read it in this order: `formats` and `builder` pack the weights; `ops` records the decoder as a `program` of `kernels`,
which `executor` runs; `tiles` generates the matrix products that the kernels call.
"""

import logging
import platform
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends.base import Backend, BuildContext, Builder, ExecutorRunner
from pipeline.backends.exporter import ContainerRequirements, Exporter
from pipeline.backends.numba import formats, memory, speed
from pipeline.backends.rules import cpu_notes
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.step import PagedExecutor
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Dtype
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory, Plan
from pipeline.system import host
from pipeline.text import join_first

_X86_FEATURES = ("avx2", "fma", "f16c")
_COMPILE_IN_IMAGE = f"""\
# The CPU kernels are compiled now. A container on another kind of processor repeats only the last step, in /tmp.
ENV NUMBA_CACHE_DIR=/opt/cache
RUN python3 -c "from {__name__}.compiler import compile_kernels; compile_kernels()"
"""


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

    is_batch_invariant = True
    kernel_packages = ("llm-engine-pipeline", "numba", "llvmlite")
    kv_pool = staticmethod(memory.kv_pool)
    kv_bytes_per_token = staticmethod(memory.kv_bytes_per_token)
    step_profile = staticmethod(speed.step_profile)
    cpu_probe = f"{__name__}.probe:probe"

    def prepare(
        self, plan: Plan, report_status: Callable[[str], None], report_progress: Callable[[int, int], None]
    ) -> None:
        """Compiles the kernels if this machine never has, so that the user sees why the start takes longer."""
        from pipeline.backends.numba.compiler import compile_kernels

        compile_kernels(report_status, report_progress)

    def prepare_probe(self) -> None:
        from pipeline.backends.numba.compiler import compile_kernels

        compile_kernels(logging.getLogger(__name__).info)  # planning has no observer

    def open_executor(self, loading: LoadContext) -> PagedExecutor:
        """Returns the executor for one rank, with its weights mapped and its kernels loaded."""
        from pipeline.backends.numba.executor import NumbaExecutor

        return NumbaExecutor(loading)


class NumbaExporter(Exporter):
    """Compiles the kernels into a container's image."""

    def container_requirements(self, plan: Plan) -> ContainerRequirements:
        return ContainerRequirements({}, dockerfile_steps=_COMPILE_IN_IMAGE)


class NumbaBackend(Backend):
    """Describes `backend=numba`."""

    builder: Builder = NumbaBuilder()
    runner = NumbaRunner()
    exporter = NumbaExporter()
    device_types = ("cpu",)
    auto_order = 1

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with the builder's versions. An engine holds no code, so it is tied to no processor."""
        return replace(engine, versions=self.builder.versions, takes_any_limits=True)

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
        """Adds notes on the settings that mean less on a CPU, and an obstacle if this one cannot run the kernels."""
        findings.notes += cpu_notes(config, engine)
        if config.settings.launch.name == "slurm":  # the job plans again, on a node that may have another processor
            return
        for problem in self.missing():
            if engine_dir:  # the engine fixes the backend
                advice = "Build the model's engine with backend=onnxruntime"
                findings.add_obstacles("run", Problem(problem.cause, advice=advice, key="backend", value=self.name))
            else:
                findings.add_obstacles("run", problem)

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        """Returns a problem if this machine's processor lacks the instructions that the kernels need."""
        cause = _why_processor_is_unsupported()
        if not cause:
            return []
        return [Problem(cause, [{"backend": "onnxruntime"}], key="backend", value=self.name)]

    def is_installed_for(self, sm: int | None) -> bool:
        return not self.missing()


def _why_processor_is_unsupported() -> str | None:
    """Returns why the kernels cannot run on this machine's processor, as in "needs ...", or None if they can."""
    architecture = platform.machine()
    if architecture == "aarch64":
        return None
    if architecture != "x86_64":
        return f"needs an x86-64 or aarch64 processor, and this one is {architecture}"
    features = host.cpu_features()
    lacking = [name.upper() for name in _X86_FEATURES if name not in features]
    if lacking:
        return f"needs a processor with AVX2, FMA and F16C, and this one lacks {join_first(lacking)}"
    return None


BACKEND = NumbaBackend()
