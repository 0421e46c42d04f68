"""TensorRT engines, which either `tensorrt` or `tensorrt_rtx` builds and runs."""

import msgspec
from msgspec.structs import replace

from pipeline.backends import default_backend
from pipeline.backends.base import Backend, BuildContext, Builder, ExecutorRunner, GpuSupport
from pipeline.backends.exporter import ContainerRequirements, Exporter
from pipeline.backends.rules import no_gpu_problem, no_options_problem
from pipeline.backends.tensorrt import formats, memory, rules, speed
from pipeline.backends.tensorrt.library import (
    LIBRARIES,
    RTX,
    RTX_SMS,
    STANDARD,
    TensorRtLibrary,
    TensorRtOptions,
    library_of,
)
from pipeline.backends.tensorrt.profiles import Profile, derive_profiles
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.runtime.contiguous.step import SlotExecutor
from pipeline.runtime.engine_core import LoadContext
from pipeline.spec.artifacts import EngineSpec, MeasuredMemory
from pipeline.spec.hardware import Device, Target
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory, Plan
from pipeline.system.gpus import survey_gpus


class TensorRtBuilder(Builder):
    """Builds a TensorRT engine for each rank, from the decoder's ONNX graph."""

    version = 2
    quantizer = staticmethod(formats.quantize_weight)
    packed_layout = staticmethod(formats.packed_layout)
    min_dense_moe_batch = staticmethod(formats.min_dense_moe_batch)
    host_memory_bytes = staticmethod(memory.build_memory)

    def build(self, engine: EngineSpec, context: BuildContext) -> list[MeasuredMemory]:
        """Writes each rank's engine. Returns their measured sizes, or [] if TensorRT did not log them all."""
        from pipeline.backends.tensorrt.builder import build_engine

        return build_engine(engine, context)

    def details(self, engine: EngineSpec) -> dict[str, str]:
        """Returns the ranges of each optimization profile, by the profile's name."""
        return {name: _format_profile(profile) for name, profile in TensorRtOptions.of(engine).profiles.items()}


class TensorRtRunner(ExecutorRunner):
    """Runs the engine in TensorRT execution contexts, under our scheduler."""

    step_profile = staticmethod(speed.step_profile)

    def open_executor(self, loading: LoadContext) -> SlotExecutor:
        """Returns the executor for one rank, with its engine loaded on its GPU."""
        from pipeline.backends.tensorrt.executor import GpuExecutor

        return GpuExecutor(loading)

    def quantizes_activations(self, engine: EngineSpec) -> bool:
        """Returns whether the engine has dtype=fp8, the only one that rounds a product's inputs to 8 bits."""
        return bool(engine.quantization and engine.precision == "fp8")


class TensorRtExporter(Exporter):
    """Pins the library that built the engine, for the version of CUDA that this machine's libraries use."""

    def container_requirements(self, plan: Plan) -> ContainerRequirements:
        """Returns the library's pinned package, and the extra that installs it."""
        library = library_of(plan.engine)
        suffix = "-cu12" if library.cuda_major() == 12 else ""
        package = library.module.replace("_", "-") + suffix
        pinned = {package: plan.engine.versions[library.module]}
        return ContainerRequirements(pinned, extras=(library.name + suffix,), compiles_kernels=True)


class TensorRtBackend(Backend):
    """Describes `backend=tensorrt`."""

    builder: Builder = TensorRtBuilder()
    runner = TensorRtRunner()
    exporter = TensorRtExporter()
    device_types = ("gpu",)
    gpu = GpuSupport(int4_min_sm=formats.MIN_SM["int4"], engine_is_tied=True)
    auto_order = 1
    setting_names = ("library", "cuda_graphs")

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with its library and that library's version, its target GPU and its profiles."""
        library = LIBRARIES.get(settings.backend.library) or _choose_library(settings, device)
        return replace(
            engine,
            target=_build_target(library, settings, device),
            versions={**self.builder.versions, library.module: library.version() or "not installed"},
            options=msgspec.to_builtins(TensorRtOptions(library.name, derive_profiles(engine))),
        )

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        return memory.forecast(engine, shard)

    def is_installed_for(self, sm: int | None) -> bool:
        """Returns whether an installed library builds for `sm`. None stands for this machine's first GPU."""
        if sm is None:
            sm = next((gpu.sm for gpu in survey_gpus().gpus), None)
        if STANDARD.version():
            return True
        return bool(RTX.version()) and (sm is None or sm in RTX_SMS)

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        return rules.missing_on_this_machine(devices)

    def lacks_gpu_to_plan(self, config: Config, engine: EngineSpec, device: Device) -> bool:
        return not engine.target

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds problems for what TensorRT cannot build, and obstacles for what this machine lacks."""
        if config.settings.backend.options:
            findings.add(no_options_problem(self.name))
        if not engine.target:
            findings.add(no_gpu_problem(self.name, {"backend": default_backend(on_gpu=False).name}))
            return

        findings.notes += memory.step_notes(engine)
        library = library_of(engine)
        if not engine_dir:
            findings.add(*rules.build_problems(config, engine, engine.target))
            findings.add_obstacles("build", *rules.missing_to_build(library, engine.target))
        elif config.settings.backend.library not in ("auto", library.name):
            cause = f"contradicts the engine, which {library.title} built"
            findings.add(config.problem("backend.library", cause, advice="Drop it"))

        if config.settings.launch.name == "local":
            findings.add_obstacles("run", *rules.run_obstacles(config, engine, engine_dir))


def _choose_library(settings: Settings, device: Device) -> TensorRtLibrary:
    """Returns the library for `backend.library=auto`, which may not be installed.

    That is standard TensorRT if TensorRT-RTX lacks the architecture, or if standard TensorRT is installed and either
    has the GPU to build on or is the only one. Otherwise it is TensorRT-RTX.
    """
    if device.sm and device.sm not in RTX_SMS:
        return STANDARD
    builds_on_its_gpu = device.sm in {gpu.sm for gpu in survey_gpus().gpus} or settings.launch.name != "local"
    if STANDARD.version() and (builds_on_its_gpu or not RTX.version()):
        return STANDARD
    return RTX


def _build_target(library: TensorRtLibrary, settings: Settings, device: Device) -> Target | None:
    """Returns the GPU that the engine is built for, or None if no GPU is present or named.

    TensorRT-RTX builds for an architecture. Standard TensorRT times its kernels on one model of GPU, so it takes the
    name of this machine's: `hardware=l4` on a machine with an L4 gives the same engine as `hardware=auto`.
    """
    if library is RTX and device.sm:
        return Target("", device.sm)
    for gpu in survey_gpus().select(settings.launch.devices).values():
        if gpu.sm == device.sm:
            return gpu.target
    return device.target


def _format_profile(profile: Profile) -> str:
    """Returns an optimization profile's ranges as text, such as "rows 1-8 · tokens 1"."""
    ranges = []
    for dimension, (low, _, high) in profile.items():
        span = f"{low:,}-{high:,}" if high > low else f"{low:,}"
        ranges.append(f"{dimension} {span}")
    return " · ".join(ranges)


BACKEND = TensorRtBackend()
