"""The decoder on PyTorch: with Triton kernels on a CUDA GPU, or with plain operators on a CPU."""

import os

from msgspec.structs import replace

from pipeline.backends.base import Backend, BuildContext, Builder, ExecutorRunner, GpuSupport
from pipeline.backends.exporter import ContainerRequirements, Exporter
from pipeline.backends.rules import knows_no_gpu, no_gpu_problem, no_options_problem
from pipeline.backends.torch import formats, memory, speed
from pipeline.backends.torch.rules import MIN_SM, missing_software, old_gpu_cause, old_gpu_problem
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.models.kv_cache import KvPool
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.step import PagedExecutor
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import CPU, Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory, Plan
from pipeline.system.gpus import survey_gpus


class TorchBuilder(Builder):
    """Quantizes the checkpoint's weights, or else links to its files."""

    quantizer = staticmethod(formats.quantize_weight)
    packed_layout = staticmethod(formats.packed_layout)

    def build(self, engine: EngineSpec, context: BuildContext) -> None:
        """Writes each rank's weights into the engine's folder."""
        from pipeline.backends.torch.builder import build_engine

        build_engine(engine, context)

    def links_checkpoint(self, engine: EngineSpec) -> bool:
        return not engine.quantization

    def details(self, engine: EngineSpec) -> dict[str, str]:
        return {"runs on": f"any GPU of sm{MIN_SM} or later, or the CPU with hardware=cpu"}


def _kv_pool(engine: EngineSpec) -> KvPool:
    """Returns the sizes that the engine's paged KV cache can have."""
    return memory.kv_pool(engine.limits)


class TorchRunner(ExecutorRunner):
    """Runs the decoder in PyTorch with a paged KV cache, under our scheduler."""

    kv_pool = staticmethod(_kv_pool)
    step_profile = staticmethod(speed.step_profile)
    quantizes_activations = staticmethod(formats.quantizes_activations)

    def open_executor(self, loading: LoadContext) -> PagedExecutor:
        """Returns the executor for one rank, having set the variables that torch reads on import."""
        # OpenMP reads this when torch is imported. Its threads otherwise spin, and starve each other on busy cores.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # Steps come in every size, which would otherwise leave CUDA's allocator with many blocks that fit none.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        from pipeline.backends.torch.executor import TorchExecutor

        return TorchExecutor(loading)


class TorchExporter(Exporter):
    """Asks for the torch extra, and on a GPU for what compiling Triton kernels needs."""

    def container_requirements(self, plan: Plan) -> ContainerRequirements:
        on_gpu = plan.device.is_gpu
        return ContainerRequirements({}, extras=("torch",), compiles_kernels=on_gpu, needs_c_compiler=on_gpu)


class TorchBackend(Backend):
    """Describes `backend=torch`."""

    builder: Builder = TorchBuilder()
    runner = TorchRunner()
    exporter = TorchExporter()
    device_types = ("gpu", "cpu")
    # The batch size is vLLM's default. A place in the batch takes no KV cache until a request fills it.
    gpu = GpuSupport(min_sm=MIN_SM, default_batch_size=256)
    auto_order = 2
    setting_names = ("cuda_graphs",)

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with the builder's versions, and no target GPU."""
        # Kernels are compiled when the engine is loaded, so it is tied to no GPU and no version of PyTorch.
        return replace(engine, target=None, versions=self.builder.versions, takes_any_limits=True)

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        """Returns a forecast of one rank's peak memory, on a GPU or in the host."""
        if device.is_gpu:
            return memory.gpu_forecast(engine, shard)
        return memory.cpu_forecast(engine, shard)

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        """Returns a problem if the GPU is too old, or else for each piece of software that is missing."""
        gpu = survey_gpus().first(devices)
        if gpu and gpu.sm < MIN_SM:
            return [Problem(f"{old_gpu_cause(gpu.target)}.", key="backend", value=self.name, limit=MIN_SM)]
        return missing_software(gpu)

    def lacks_gpu_to_plan(self, config: Config, engine: EngineSpec, device: Device) -> bool:
        return knows_no_gpu(config, device)

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds problems with the options and the GPU, notes on unused settings, and obstacles for missing software."""
        settings = config.settings
        if settings.backend.options:
            findings.add(no_options_problem(self.name))
        if engine.quantization and engine.precision == "int8":
            findings.notes += config.unused_setting_notes(
                "with int8, which has one scale for each row", "dtype.group_size"
            )

        if not device.is_gpu:
            findings.notes += config.unused_setting_notes(
                "on a CPU", "launch.devices", "hardware.count", "backend.cuda_graphs"
            )
        elif device.target and device.target.sm < MIN_SM:
            findings.add(old_gpu_problem(config, device.target))
            return
        elif self.lacks_gpu_to_plan(config, engine, device):
            findings.add(no_gpu_problem(self.name, {"hardware": CPU}))
            return

        if settings.launch.name == "local":
            gpu = survey_gpus().first(settings.launch.devices) if device.is_gpu else None
            findings.add_obstacles("run", *missing_software(gpu))


BACKEND = TorchBackend()
