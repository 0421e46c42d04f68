"""Which TensorRT library builds the engine, and what that library and this machine must have."""

from msgspec import to_builtins
from msgspec.structs import replace

from pipeline.backends.tensorrt import library as libraries
from pipeline.backends.tensorrt.library import LIBRARIES, RTX, STANDARD, Library
from pipeline.backends.tensorrt.profiles import derive_profiles
from pipeline.config.compose import Config
from pipeline.config.schema import Settings
from pipeline.planning.backends import Rules
from pipeline.planning.rebuild import rebuild_advice
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import Device, Target
from pipeline.system.gpus import survey

_OLDEST_SM = 75
_COLLECTIVES_SM = 80
_RTX_SMS = (75, 80, 86, 89, 120, 121)
_STANDARD_GROUPS = (64, 128)
_NOT_INSTALLED = "not installed"


def describe(engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
    library = _choose(settings, device) if settings.backend.library == "auto" else LIBRARIES[settings.backend.library]
    return replace(
        engine,
        # RTX builds for an architecture. Standard TensorRT times its kernels on one model of GPU.
        target=Target("", device.sm) if library is RTX and device.sm else _builder_gpu(settings, device),
        # Raise "builder" whenever the same inputs would give another graph.
        versions={"format": "1", "builder": "1", library.module: library.version() or _NOT_INSTALLED},
        options={"library": library.name, "profiles": to_builtins(derive_profiles(engine.limits))},
    )


def _choose(settings: Settings, device: Device) -> Library:
    if device.sm and device.sm not in _RTX_SMS:
        return STANDARD
    can_build_here = device.sm in {gpu.sm for gpu in survey().gpus} or settings.launch.name != "local"
    return STANDARD if STANDARD.version() and (can_build_here or not RTX.version()) else RTX


def _builder_gpu(settings: Settings, device: Device) -> Target | None:
    """So that `hardware=l4` on a machine that has one gives the same engine as `hardware=auto`."""
    alike = (gpu.target for gpu in survey().chosen(settings.launch.devices).values() if gpu.sm == device.sm)
    return next(alike, device.target)


def missing() -> list[str]:
    library = STANDARD if STANDARD.version() else RTX
    if not library.version():
        return [f"TensorRT is not installed. {STANDARD.install_advice()} The rtx extra has TensorRT-RTX."]
    unserved = [
        gpu.target for gpu in survey().gpus[:1] if gpu.sm < _OLDEST_SM or (library is RTX and gpu.sm not in _RTX_SMS)
    ]
    return [f"{library.title} cannot build for {target}." for target in unserved] + _missing_to_run(library, 1)


def check(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    library, given = libraries.of(engine), bool(config.settings.engine)
    if config.settings.backend.options:
        findings.add("backend.options is for trtllm and trtllm_torch; the tensorrt backend has none. Drop it.")
    if not engine.target:
        findings.add(
            f"backend=tensorrt needs a GPU, and this machine has none: {survey().why_none or 'see launch.devices'}. "
            "To plan or build for another machine, name its GPU, as in hardware=l4. To run here, try "
            "backend=onnxruntime."
        )
        return
    installed = library.version()
    if not given:
        findings.add(*_unbuildable(config, engine, engine.target, library))
        if not installed:
            findings.obstruct("build", f"{library.title} is not installed. {library.install_advice()}")
        if library is STANDARD and engine.target.sm not in {gpu.sm for gpu in survey().gpus}:
            instead = ", or try backend.library=rtx" * (engine.target.sm in _RTX_SMS)
            findings.obstruct(
                "build",
                f"{library.title} builds only on the GPU that it builds for, and this machine has no "
                f"{engine.target}. Build there{instead}.",
            )
    elif config.settings.backend.library not in ("auto", library.name):
        findings.add(f"{config.cite('backend.library')} contradicts the engine, which {library.title} built. Drop it.")
    if config.settings.launch.name != "local":
        return
    if given and installed != (built := engine.versions[library.module]):
        findings.obstruct(
            "run",
            f"The engine was built by {library.title} {built}, and this machine has {installed or 'none'}. "
            f"Install that version. Or: {rebuild_advice(config, engine)}",
        )
    elif installed and survey().gpus:
        findings.obstruct("run", *_missing_to_run(library, engine.parallel.tp))


def _unbuildable(config: Config, engine: EngineSpec, target: Target, library: Library) -> list[str]:
    problems = []
    if target.sm < _OLDEST_SM:
        problems.append(f"TensorRT needs sm{_OLDEST_SM} or later, and the GPU is {target}. Try backend=onnxruntime.")
    elif library is RTX and target.sm not in _RTX_SMS:
        problems.append(f"{library.title} cannot build for {target}. Try backend.library=tensorrt.")
    if engine.parallel.tp > 1 and target.sm < _COLLECTIVES_SM:
        problems.append(
            f"{config.cite('parallel.tp')} needs TensorRT's collectives, which need sm{_COLLECTIVES_SM} or later, "
            f"and the GPU is {target}. Try parallel=tp1 parallel.pp={engine.parallel.world_size}."
        )
    how = engine.quantization
    if how and how.weights == "int4" and library is STANDARD and how.group_size not in _STANDARD_GROUPS:
        problems.append(f"{config.cite('dtype.group_size')} is not one that TensorRT takes. Try 64 or 128.")
    return problems


def _missing_to_run(library: Library, tp: int) -> list[str]:
    if not (needed := library.cuda_major()):
        return [f"cuda-bindings is not installed. {library.install_advice()}"]
    here, problems = survey(), []
    if here.gpus and here.cuda[0] < needed:
        problems.append(
            f"NVIDIA driver {here.driver} runs CUDA {here.cuda[0]}.{here.cuda[1]} at most, and the installed "
            f"libraries are for CUDA {needed}. Upgrade the driver, or install their CUDA {here.cuda[0]} builds."
        )
    if tp > 1 and not libraries.has_nccl():
        problems.append(f"parallel.tp={tp} needs NCCL. Install it with `pip install nccl4py nvidia-nccl-cu{needed}`.")
    return problems


RULES = Rules(describe, check, missing)
