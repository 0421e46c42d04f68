"""vLLM, which runs any architecture that it has, with its own scheduler. We start `vllm serve`, and are its client."""

from msgspec.structs import replace

from pipeline.backends.base import Backend, GpuSupport
from pipeline.backends.vllm import memory, rules
from pipeline.backends.vllm.builder import VllmFolderBuilder
from pipeline.backends.vllm.installation import vllm_version
from pipeline.backends.vllm.options import stated_flags
from pipeline.backends.vllm.runner import VllmRunner
from pipeline.backends.vllm.sampling import speculation_problems
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory


class VllmBackend(Backend):
    """Describes `backend=vllm`."""

    folder_builder = VllmFolderBuilder()
    runner = VllmRunner()
    device_types = ("gpu", "cpu")
    gpu = GpuSupport(min_sm=75, fp8_kv_cache_min_sm=80, default_batch_size=256)
    setting_names = ("command", "cuda_graphs", "options")

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with vLLM's release, installed or else the stored list's, and the stated flags."""
        options = dict(engine.options)
        if settings.backend.options:
            options["flags"] = stated_flags(settings.backend.options)
        return replace(engine, versions={"vllm": vllm_version(settings)}, options=options)

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        return memory.forecast(engine, shard, device)

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds what vLLM's rules find."""
        rules.check_plan(config, engine, device, findings)
        findings.add(*speculation_problems(config.settings))


BACKEND = VllmBackend()
