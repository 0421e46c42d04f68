"""What `backend=tensorrt` cannot build, and what it needs of a machine."""

from collections.abc import Iterator

from pipeline.backends import default_backend, rebuild_advice
from pipeline.backends.rules import TENSORRT_MIN_SM, overflows_float16
from pipeline.backends.tensorrt.formats import FLOAT32_MIN_SM, MIN_SM, STANDARD_BLOCKS, uses_int4_blocks
from pipeline.backends.tensorrt.library import OLDEST_CUDA, RTX, RTX_SMS, STANDARD, TensorRtLibrary, library_of
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Target
from pipeline.system.gpus import has_nccl, survey_gpus
from pipeline.system.host import is_older
from pipeline.system.pytorch import triton_version

_COLLECTIVES_MIN_SM = 80
_MIN_TRITON = "3.6"
_USE_STANDARD = {"backend.library": "tensorrt"}


def build_problems(config: Config, engine: EngineSpec, target: Target) -> Iterator[Problem]:
    """Yields each reason why no machine could build the engine for this GPU."""
    library = library_of(engine)
    if target.sm < TENSORRT_MIN_SM:
        cause = f"TensorRT needs sm{TENSORRT_MIN_SM} or later, and the GPU is {target}"
        yield Problem(cause, [{"backend": default_backend(on_gpu=False).name}], limit=TENSORRT_MIN_SM)
    elif library is RTX and target.sm not in RTX_SMS:
        yield Problem(f"{library.title} cannot build for {target}", [_USE_STANDARD])

    if engine.parallel.tp > 1 and target.sm < _COLLECTIVES_MIN_SM:
        cause = f"needs TensorRT's collectives, which need sm{_COLLECTIVES_MIN_SM} or later, and the GPU is {target}"
        yield config.problem("parallel.tp", cause, {"parallel.tp": 1, "parallel.pp": engine.parallel.world_size})
    yield from _dtype_problems(config, engine, target)


def _dtype_problems(config: Config, engine: EngineSpec, target: Target) -> Iterator[Problem]:
    """Yields a problem for each dtype or quantization setting that the library has no kernel for on this GPU."""
    library = library_of(engine)
    if library is RTX and target.sm < FLOAT32_MIN_SM and engine.checkpoint.dtype == "float32":
        cause = f"needs sm{FLOAT32_MIN_SM} or later with {library.title}, and the GPU is {target}"
        fix = _USE_STANDARD if overflows_float16(engine.model) else {"dtype.compute": "float16"}
        yield config.problem("dtype.compute", cause, fix)

    hidden_size = engine.model.hidden_size
    if engine.model.experts and uses_int4_blocks(engine) and hidden_size % 2:
        cause = f"TensorRT's 4-bit experts need an even hidden size, and this is {hidden_size:,}"
        yield Problem(cause, [{"dtype": "int8"}], value=hidden_size)

    quantization = engine.quantization
    if not quantization:
        return
    min_sm = MIN_SM.get(quantization.weights, 0)
    if target.sm < min_sm:
        yield config.problem("dtype.weights", f"needs sm{min_sm} or later, and the GPU is {target}", {"dtype": "int8"})
    elif quantization.weights == "int4" and library is STANDARD and quantization.group_size not in STANDARD_BLOCKS:
        fixes = [{"dtype.group_size": size} for size in STANDARD_BLOCKS]
        yield config.problem("dtype.group_size", "is not one that TensorRT takes", *fixes)


def missing_to_build(library: TensorRtLibrary, target: Target) -> Iterator[Problem]:
    """Yields what this machine lacks to build with the library for this GPU."""
    if not library.version():
        yield Problem(f"{library.title} is not installed", advice=library.install_advice())
    if library is STANDARD and target.sm not in {gpu.sm for gpu in survey_gpus().gpus}:
        cause = f"{library.title} builds only on the GPU that it builds for, and this machine has no {target}"
        fixes: list[Fix] = [{"backend.library": "rtx"}] if target.sm in RTX_SMS else []
        yield Problem(cause, fixes, "Build there")


def run_obstacles(config: Config, engine: EngineSpec, engine_dir: str | None) -> list[Problem]:
    """Returns why this machine cannot run the engine: another version of the library, or missing software.

    Software is checked only where the library and a GPU are present.
    """
    library = library_of(engine)
    installed_version = library.version()
    built_version = engine.versions[library.module]
    if engine_dir and installed_version != built_version:
        cause = (
            f"The engine was built by {library.title} {built_version}, "
            f"and this machine has {installed_version or 'none'}"
        )
        return [Problem(cause, advice=f"Install that version. Or: {rebuild_advice(config, engine, engine_dir)}")]
    if installed_version and survey_gpus().gpus:
        return _missing_to_run(library, engine.parallel.tp)
    return []


def missing_on_this_machine(devices: tuple[int, ...]) -> list[Problem]:
    """Returns what this machine lacks to build and run a one-rank engine on the first of these GPUs."""
    library = STANDARD if STANDARD.version() else RTX
    if not library.version():
        return [Problem("TensorRT is not installed", advice=STANDARD.install_advice())]

    problems = []
    gpu = survey_gpus().first(devices)
    if gpu and (gpu.sm < TENSORRT_MIN_SM or (library is RTX and gpu.sm not in RTX_SMS)):
        problems.append(Problem(f"{library.title} cannot build for {gpu.target}."))
    return problems + _missing_to_run(library, tp=1)


def _missing_to_run(library: TensorRtLibrary, tp: int) -> list[Problem]:
    """Returns which of cuda-bindings, a recent driver, Triton and NCCL this machine lacks to run an engine."""
    cuda_major = library.cuda_major()
    if not cuda_major:
        return [Problem("cuda-bindings is not installed", advice=library.install_advice())]

    problems = []
    machine = survey_gpus()
    min_cuda = max((cuda_major, 0), OLDEST_CUDA)
    if machine.gpus and machine.cuda < min_cuda:
        cause = (
            f"NVIDIA driver {machine.driver} runs CUDA {machine.cuda[0]}.{machine.cuda[1]} at most, "
            f"and the installed libraries need CUDA {min_cuda[0]}.{min_cuda[1]}"
        )
        advice = library.install_advice()
        if cuda_major > OLDEST_CUDA[0]:  # the packages for two versions of CUDA hold the same modules
            advice += ", in a new environment"
        problems.append(Problem(cause, advice=advice))

    triton = triton_version()
    if not triton or is_older(triton, _MIN_TRITON):
        cause = f"The sampling kernels need Triton {_MIN_TRITON} or later, and {triton or 'none'} is installed"
        problems.append(Problem(cause, advice=library.install_advice()))

    if tp > 1 and not has_nccl():
        advice = f"Install it with `pip install nccl4py nvidia-nccl-cu{cuda_major}`"
        problems.append(Problem("needs NCCL", advice=advice, key="parallel.tp", value=tp))
    return problems
