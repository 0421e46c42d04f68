"""The GPU backend: TensorRT engines, built and run by `tensorrt` or by `tensorrt_rtx`."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from pipeline.backends import Backend, BuildContext, Stack, overflows_float16
from pipeline.backends.tensorrt.formats import FLOAT32_SM, LEAST_SM, STANDARD_BLOCKS, holding, in_int4, leaner_batch
from pipeline.backends.tensorrt.library import LIBRARIES, OLDEST_CUDA, RTX, STANDARD, Library, Options, library_of
from pipeline.backends.tensorrt.memory import build_memory, forecast, step_notes
from pipeline.backends.tensorrt.profiles import derive_profiles
from pipeline.backends.tensorrt.speed import step_profile
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.models.tensors import numpy_dtype
from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8
from pipeline.runtime.contiguous.step import SlotExecutor
from pipeline.runtime.rank import Loading
from pipeline.spec.artifacts import EngineSpec, Measured, Quantization
from pipeline.spec.base import Array, Dtype
from pipeline.spec.hardware import Device, Target
from pipeline.spec.plan import Findings, Plan
from pipeline.system.gpus import has_nccl, survey
from pipeline.system.host import is_older
from pipeline.system.pytorch import triton_version

_OLDEST_SM = 75
_COLLECTIVES_SM = 80
_OLDEST_TRITON = "3.6"
_RTX_SMS = (75, 80, 86, 89, 120, 121)
_ON_THE_CPU = {"backend": "onnxruntime"}


def quantized(weight: Array, bits: int, how: Quantization, dtype: Dtype) -> QuantizedMatrix:
    """Only int8 by channel and int4 in blocks make the engine smaller. Neither may have zero points."""
    if how.weights == "fp8":
        return quantize_fp8(weight, numpy_dtype(dtype))
    group = how.group_size if bits == 4 else weight.shape[1]
    return quantize(weight, bits, group, grid="positive", search=how.searches(bits), scale_type=numpy_dtype(dtype))


class TensorRt(Backend):
    auto_order = 1
    tied_to_gpu = True
    int4_sm = LEAST_SM["int4"]
    builder_version = 2
    reads = ("library", "cuda_graphs")
    quantizer = staticmethod(quantized)
    forecast = staticmethod(forecast)
    step_profile = staticmethod(step_profile)
    holding = staticmethod(holding)
    leaner_batch = staticmethod(leaner_batch)
    build_memory = staticmethod(build_memory)

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        library = LIBRARIES.get(settings.backend.library) or _choose(settings, device)
        return replace(
            engine,
            # RTX builds for an architecture. Standard TensorRT times its kernels on one model of GPU.
            target=Target("", device.sm) if library is RTX and device.sm else _builder_gpu(settings, device),
            versions={**self.versions, library.module: library.version() or "not installed"},
            options=msgspec.to_builtins(Options(library.name, derive_profiles(engine))),
        )

    def is_installed_for(self, sm: int | None) -> bool:
        if sm is None:
            sm = next((gpu.sm for gpu in survey().gpus), None)
        if STANDARD.version():
            return True
        return bool(RTX.version()) and (sm is None or sm in _RTX_SMS)

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        library = STANDARD if STANDARD.version() else RTX
        if not library.version():
            return [Problem("TensorRT is not installed", (), STANDARD.install_advice())]
        problems = _missing_to_run(library, 1)
        gpu = survey().first(devices)
        if gpu and (gpu.sm < _OLDEST_SM or (library is RTX and gpu.sm not in _RTX_SMS)):
            problems.insert(0, Problem(f"{library.title} cannot build for {gpu.target}."))
        return problems

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        library, given = library_of(engine), bool(config.settings.engine)
        if config.settings.backend.options:
            findings.add("backend.options is for trtllm and trtllm_torch; the tensorrt backend has none. Drop it.")
        if not engine.target:
            cause = (
                f"backend=tensorrt needs a GPU, and this machine has none: {survey().why_none or 'see launch.devices'}"
            )
            advice = "To plan or build for another machine, name its GPU, as in hardware=l4"
            findings.add(Problem(cause, [_ON_THE_CPU], advice))
            return
        findings.notes += step_notes(engine)
        if not given:
            findings.add(*_unbuildable(config, engine, engine.target, library))
            findings.obstruct("build", *_missing_to_build(library, engine.target))
        elif config.settings.backend.library not in ("auto", library.name):
            cause = f"contradicts the engine, which {library.title} built"
            findings.add(config.problem("backend.library", cause, advice="Drop it"))
        if config.settings.launch.name != "local":
            return
        if (here := library.version()) != (built := engine.versions[library.module]) and given:
            cause = f"The engine was built by {library.title} {built}, and this machine has {here or 'none'}"
            findings.obstruct(
                "run", Problem(cause, (), f"Install that version. Or: {self.rebuild_advice(config, engine)}")
            )
        elif here and survey().gpus:
            findings.obstruct("run", *_missing_to_run(library, engine.parallel.tp))

    def build(self, engine: EngineSpec, context: BuildContext) -> list[Measured]:
        from pipeline.backends.tensorrt.builder import build_engine

        return build_engine(engine, context)

    def executor(self, loading: Loading) -> SlotExecutor:
        from pipeline.backends.tensorrt.executor import GpuExecutor

        return GpuExecutor(loading)

    def magnifies_rounding(self, engine: EngineSpec) -> bool:
        """Only dtype=fp8 rounds a product's inputs to 8 bits."""
        return bool(engine.quantization and engine.precision == "fp8")

    def stack(self, plan: Plan) -> Stack:
        """For the CUDA that this machine's libraries are for."""
        library = library_of(plan.engine)
        suffix = "-cu12" * (library.cuda_major() == 12)
        package = library.module.replace("_", "-") + suffix
        return Stack({package: plan.engine.versions[library.module]}, (library.name + suffix,), compiles_kernels=True)

    def details(self, engine: EngineSpec) -> dict[str, str]:
        return {
            name: " · ".join(f"{dim} {low:,}" + f"-{high:,}" * (high > low) for dim, (low, _, high) in profile.items())
            for name, profile in Options.of(engine).profiles.items()
        }


def _choose(settings: Settings, device: Device) -> Library:
    if device.sm and device.sm not in _RTX_SMS:
        return STANDARD
    can_build_here = device.sm in {gpu.sm for gpu in survey().gpus} or settings.launch.name != "local"
    return STANDARD if STANDARD.version() and (can_build_here or not RTX.version()) else RTX


def _builder_gpu(settings: Settings, device: Device) -> Target | None:
    """So that `hardware=l4` on a machine that has one gives the same engine as `hardware=auto`."""
    alike = (gpu.target for gpu in survey().chosen(settings.launch.devices).values() if gpu.sm == device.sm)
    return next(alike, device.target)


def _unbuildable(config: Config, engine: EngineSpec, target: Target, library: Library) -> Iterator[Problem]:
    if target.sm < _OLDEST_SM:
        yield Problem(f"TensorRT needs sm{_OLDEST_SM} or later, and the GPU is {target}", [_ON_THE_CPU])
    elif library is RTX and target.sm not in _RTX_SMS:
        yield Problem(f"{library.title} cannot build for {target}", [{"backend.library": "tensorrt"}])
    if engine.parallel.tp > 1 and target.sm < _COLLECTIVES_SM:
        cause = f"needs TensorRT's collectives, which need sm{_COLLECTIVES_SM} or later, and the GPU is {target}"
        yield config.problem("parallel.tp", cause, {"parallel.tp": 1, "parallel.pp": engine.parallel.world_size})
    if library is RTX and target.sm < FLOAT32_SM and engine.checkpoint.dtype == "float32":
        cause = f"needs sm{FLOAT32_SM} or later with {library.title}, and the GPU is {target}"
        fix = {"backend.library": "tensorrt"} if overflows_float16(engine.model) else {"dtype.compute": "float16"}
        yield config.problem("dtype.compute", cause, fix)
    if engine.model.experts and in_int4(engine) and (width := engine.model.hidden_size) % 2:
        yield Problem(f"TensorRT's 4-bit experts need an even hidden size, and this is {width:,}", [{"dtype": "int8"}])
    how = engine.quantization
    if how and target.sm < LEAST_SM.get(how.weights, 0):
        cause = f"needs sm{LEAST_SM[how.weights]} or later, and the GPU is {target}"
        yield config.problem("dtype.weights", cause, {"dtype": "int8"})
    elif how and how.weights == "int4" and library is STANDARD and how.group_size not in STANDARD_BLOCKS:
        fixes = ({"dtype.group_size": size} for size in STANDARD_BLOCKS)
        yield config.problem("dtype.group_size", "is not one that TensorRT takes", *fixes)


def _missing_to_build(library: Library, target: Target) -> Iterator[Problem]:
    if not library.version():
        yield Problem(f"{library.title} is not installed", (), library.install_advice())
    if library is STANDARD and target.sm not in {gpu.sm for gpu in survey().gpus}:
        cause = f"{library.title} builds only on the GPU that it builds for, and this machine has no {target}"
        yield Problem(cause, [{"backend.library": "rtx"}] * (target.sm in _RTX_SMS), "Build there")


def _missing_to_run(library: Library, tp: int) -> list[Problem]:
    if not (needed := library.cuda_major()):
        return [Problem("cuda-bindings is not installed", (), library.install_advice())]
    here, problems = survey(), []
    if here.gpus and here.cuda < (least := max((needed, 0), OLDEST_CUDA)):
        cause = "NVIDIA driver {} runs CUDA {}.{} at most, and the installed libraries need CUDA {}.{}"
        # The builds for two versions of CUDA hold the same modules.
        advice = library.install_advice() + ", in a new environment" * (needed > OLDEST_CUDA[0])
        problems.append(Problem(cause.format(here.driver, *here.cuda, *least), (), advice))
    triton = triton_version()
    if not triton or is_older(triton, _OLDEST_TRITON):
        cause = f"The sampling kernels need Triton {_OLDEST_TRITON} or later, and {triton or 'none'} is installed"
        problems.append(Problem(cause, (), library.install_advice()))
    if tp > 1 and not has_nccl():
        install = f"Install it with `pip install nccl4py nvidia-nccl-cu{needed}`"
        problems.append(Problem("needs NCCL", (), install, "parallel.tp", tp))
    return problems


BACKEND = TensorRt()
