"""The decoder on PyTorch: with Triton kernels on a CUDA GPU, or with plain operators on a CPU."""

import os

from msgspec.structs import replace

from pipeline.backends import Backend, BuildContext, Stack
from pipeline.backends.torch import formats, memory
from pipeline.backends.torch.speed import step_profile
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Fix, Problem
from pipeline.models.kv_cache import KvPool
from pipeline.runtime.rank import Loading
from pipeline.runtime.step import PagedExecutor
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import CPU, Device, Target
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory, Plan
from pipeline.system.gpus import Gpu, survey
from pipeline.system.host import installed, is_older
from pipeline.system.pytorch import has_c_compiler, has_python_headers, torch_cuda, triton_version

_OLDEST_SM = 80
_OLDEST_TENSORRT_SM = 75
_OLDEST_TORCH = "2.9"
_BLACKWELL_SM, _BLACKWELL_CUDA = 100, (12, 8)
_INSTALL = "Install the torch extra: `pip install '.[torch]'` in the project's folder"
_ON_THE_CPU = {"hardware": CPU}


class Torch(Backend):
    also_on_cpu = True
    auto_order = 2
    paged = True
    oldest_sm = _OLDEST_SM
    usual_gpu_batch = 256  # as in vLLM. A place in the batch takes no KV cache until a request fills it
    reads = ("cuda_graphs",)
    quantizer = staticmethod(formats.quantized)
    step_profile = staticmethod(step_profile)
    holding = staticmethod(formats.holding)
    magnifies_rounding = staticmethod(formats.rounds_activations)
    forecast = staticmethod(memory.gpu_forecast)

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        # Kernels are compiled when the engine is loaded, so it is tied to no GPU and no version of PyTorch.
        return replace(engine, target=None, versions=self.versions)

    def forecast_on(self, device: Device, engine: EngineSpec, shard: Shard) -> Memory:
        if device.is_gpu:
            return memory.gpu_forecast(engine, shard)
        return memory.cpu_forecast(engine, shard)

    def kv_pool(self, engine: EngineSpec) -> KvPool:
        return memory.kv_pool(engine.limits)

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        gpu = survey().first(devices)
        if gpu and gpu.sm < _OLDEST_SM:
            return [Problem(f"backend=torch {_too_old_for(gpu.target)}.")]
        return _missing(gpu)

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        settings = config.settings
        if settings.backend.options:
            findings.add("backend.options is for trtllm and trtllm_torch; the torch backend has none. Drop it.")
        if engine.quantization and engine.precision == "int8":
            findings.notes += config.idle("with int8, which has one scale for each row", "dtype.group_size")
        if not device.is_gpu:
            findings.notes += config.idle("on a CPU", "launch.devices", "hardware.count", "backend.cuda_graphs")
        elif device.target and device.target.sm < _OLDEST_SM:
            findings.add(_too_old(config, device.target))
            return
        elif not (settings.engine or device.memory or settings.launch.name == "slurm"):
            cause = f"backend=torch needs a GPU, and this machine has none: {survey().why_none or 'see launch.devices'}"
            advice = "To plan or build for another machine, name its GPU, as in hardware=l4"
            findings.add(Problem(cause, [_ON_THE_CPU], advice))
            return
        if settings.launch.name == "local":
            gpu = survey().first(settings.launch.devices) if device.is_gpu else None
            findings.obstruct("run", *_missing(gpu))

    def build(self, engine: EngineSpec, context: BuildContext) -> None:
        from pipeline.backends.torch.builder import build_engine

        build_engine(engine, context)

    def links_checkpoint(self, engine: EngineSpec) -> bool:
        return not engine.quantization

    def details(self, engine: EngineSpec) -> dict[str, str]:
        return {"runs on": f"any GPU of sm{_OLDEST_SM} or later, or the CPU with hardware=cpu"}

    def executor(self, loading: Loading) -> PagedExecutor:
        # OpenMP reads this when torch is imported. Its threads otherwise spin, and starve each other on busy cores.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # Steps come in every size, which would otherwise leave CUDA's allocator with many blocks that fit none.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        from pipeline.backends.torch.executor import TorchExecutor

        return TorchExecutor(loading)

    def stack(self, plan: Plan) -> Stack:
        on_gpu = plan.device.is_gpu
        return Stack({}, ("torch",), compiles_kernels=on_gpu, needs_c_compiler=on_gpu)


def _too_old_for(gpu: Target) -> str:
    return f"needs sm{_OLDEST_SM} or later, and the GPU is {gpu}"


def _too_old(config: Config, gpu: Target) -> Problem:
    fixes: list[Fix] = [_ON_THE_CPU]
    if not config.settings.engine:
        fixes = [{"backend": "onnxruntime", **_ON_THE_CPU}]
        if gpu.sm >= _OLDEST_TENSORRT_SM:
            fixes.insert(0, {"backend": "tensorrt"})
    return Problem(_too_old_for(gpu), fixes, "Use a newer GPU", "backend", "torch", _OLDEST_SM)


def _missing(gpu: Gpu | None) -> list[Problem]:
    """Returns what this machine lacks to run an engine on this GPU, or on the CPU if none is given."""
    version = installed("torch")
    if not version:
        return [Problem("PyTorch is not installed", (), _INSTALL)]
    if is_older(version, _OLDEST_TORCH):
        return [Problem(f"PyTorch {_OLDEST_TORCH} or later is needed, and {version} is installed", (), _INSTALL)]
    if not gpu:
        return []
    here, cuda = survey(), torch_cuda()
    reinstall = f"Run `pip uninstall torch`, and install a build for CUDA {here.cuda[0]} as pytorch.org describes"
    if not cuda:
        return [Problem(f"PyTorch {version} was built without CUDA", (), reinstall)]

    problems = []
    built_for = f"PyTorch {version} is for CUDA {cuda[0]}.{cuda[1]}"
    if cuda[0] > here.cuda[0]:
        cause = f"{built_for}, and NVIDIA driver {here.driver} runs CUDA {here.cuda[0]}.{here.cuda[1]} at most"
        problems.append(Problem(cause, (), f"Upgrade the driver. Or: {reinstall}"))
    elif gpu.sm >= _BLACKWELL_SM and cuda < _BLACKWELL_CUDA:
        problems.append(Problem(f"{built_for}, which has no kernels for {gpu.target}", (), reinstall))
    if not triton_version():
        problems.append(Problem("Triton is not installed", (), f"{_INSTALL}, which brings the version that fits"))
    if not has_c_compiler():
        advice = "Install gcc, or set CC to one"
        problems.append(Problem("Triton needs a C compiler to launch its kernels, and finds none", (), advice))
    if not has_python_headers():
        advice = "Install them (python3-dev on Debian)"
        problems.append(Problem("Triton needs Python's C headers to launch its kernels, and finds none", (), advice))
    return problems


BACKEND = Torch()
