"""What `backend=torch` needs of a machine: a recent GPU, and PyTorch and Triton to match it."""

from pipeline.backends import default_backend
from pipeline.backends.rules import TENSORRT_MIN_SM
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.spec.hardware import CPU, Target
from pipeline.system.gpus import GpuInfo, survey_gpus
from pipeline.system.host import installed_version, is_older
from pipeline.system.pytorch import has_c_compiler, has_python_headers, torch_cuda_version, triton_version

MIN_SM = 80
_MIN_TORCH = "2.9"
_BLACKWELL_SM = 100
_BLACKWELL_MIN_CUDA = (12, 8)
_INSTALL = "Install the torch extra: `pip install '.[torch]'` in the project's folder"


def old_gpu_cause(gpu: Target) -> str:
    """Returns the words that say that the GPU is too old."""
    return f"needs sm{MIN_SM} or later, and the GPU is {gpu}"


def old_gpu_problem(config: Config, gpu: Target) -> Problem:
    """Returns the problem of a GPU that is too old, with the CPU or another backend as its fixes."""
    fixes: list[Fix] = []
    if config.settings.engine:
        fixes.append({"hardware": CPU})
    else:
        if gpu.sm >= TENSORRT_MIN_SM:
            fixes.append({"backend": "tensorrt"})
        fixes.append({"backend": default_backend(on_gpu=False).name, "hardware": CPU})
    return Problem(old_gpu_cause(gpu), fixes, "Use a newer GPU", key="backend", value="torch", limit=MIN_SM)


def missing_software(gpu: GpuInfo | None) -> list[Problem]:
    """Returns what this machine lacks to run an engine on this GPU, or on the CPU if none is given."""
    version = installed_version("torch")
    if not version:
        return [Problem("PyTorch is not installed", advice=_INSTALL)]
    if is_older(version, _MIN_TORCH):
        return [Problem(f"PyTorch {_MIN_TORCH} or later is needed, and {version} is installed", advice=_INSTALL)]
    if not gpu:
        return []

    machine = survey_gpus()
    cuda = torch_cuda_version()
    reinstall = f"Run `pip uninstall torch`, and install a build for CUDA {machine.cuda[0]} as pytorch.org describes"
    if not cuda:
        return [Problem(f"PyTorch {version} was built without CUDA", advice=reinstall)]

    problems = []
    built_for = f"PyTorch {version} is for CUDA {cuda[0]}.{cuda[1]}"
    if cuda[0] > machine.cuda[0]:
        driver_limit = f"NVIDIA driver {machine.driver} runs CUDA {machine.cuda[0]}.{machine.cuda[1]} at most"
        problems.append(Problem(f"{built_for}, and {driver_limit}", advice=f"Upgrade the driver. Or: {reinstall}"))
    elif gpu.sm >= _BLACKWELL_SM and cuda < _BLACKWELL_MIN_CUDA:
        problems.append(Problem(f"{built_for}, which has no kernels for {gpu.target}", advice=reinstall))
    return problems + _missing_for_triton()


def _missing_for_triton() -> list[Problem]:
    """Returns what this machine lacks to compile and launch Triton kernels."""
    problems = []
    if not triton_version():
        problems.append(Problem("Triton is not installed", advice=f"{_INSTALL}, which brings the version that fits"))
    if not has_c_compiler():
        advice = "Install gcc, or set CC to one"
        problems.append(Problem("Triton needs a C compiler to launch its kernels, and finds none", advice=advice))
    if not has_python_headers():
        advice = "Install them (python3-dev on Debian)"
        problems.append(Problem("Triton needs Python's C headers to launch its kernels, and finds none", advice=advice))
    return problems
