"""vLLM, which runs any architecture that it has, with its own scheduler. We start `vllm serve`, and are its client."""

from msgspec.structs import replace

from pipeline.backends.base import Backend, GpuSupport
from pipeline.backends.rules import knows_no_gpu
from pipeline.backends.vllm import builder_rules, memory, rules, speed
from pipeline.backends.vllm.architectures import known_release
from pipeline.backends.vllm.builder import VllmFolderBuilder
from pipeline.backends.vllm.exporter import VllmExporter
from pipeline.backends.vllm.installation import find_installation, stored_release, vllm_version
from pipeline.backends.vllm.layouts import layout_problems
from pipeline.backends.vllm.options import stated_flags
from pipeline.backends.vllm.program import recorded_command
from pipeline.backends.vllm.published_config import published_config
from pipeline.backends.vllm.runner import VllmRunner
from pipeline.backends.vllm.sampling import speculation_problems
from pipeline.backends.vllm.schemes import is_microscaled
from pipeline.config import Config
from pipeline.config.schema import BackendSettings, Settings
from pipeline.errors import Problem
from pipeline.models.resolve import Model
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Dtype
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec, Shard
from pipeline.spec.plan import Findings, Memory
from pipeline.system.gpus import survey_gpus


class VllmBackend(Backend):
    """Describes `backend=vllm`."""

    folder_builder = VllmFolderBuilder()
    runner = VllmRunner()
    exporter = VllmExporter()
    device_types = ("gpu", "cpu")
    gpu = GpuSupport(min_sm=rules.MIN_SM, fp8_kv_cache_min_sm=rules.FP8_KV_CACHE_MIN_SM, default_batch_size=256)
    setting_names = ("command", "cuda_graphs", "options")

    def is_fallback_for(self, model: Model, settings: Settings) -> bool:
        """Returns whether vLLM has the model's architecture, or its NVFP4 or MX weights, which our decoder lacks.

        An unusual variant of GPTQ or the like is left for the user to ask for, since vLLM may misread it too.
        """
        if not (model.outlined or (model.scheme and is_microscaled(model.scheme))):
            return False
        return rules.loads_model(stored_release(), model) or rules.loads_model(known_release(settings), model)

    def defaults_to_cpu(self, settings: Settings) -> bool:
        """Returns whether the installed vLLM is a CPU build, or with none, whether a local run has no GPU."""
        installation = find_installation(settings.backend.command)
        if installation:
            return installation.is_cpu_build
        return settings.launch.name == "local" and not survey_gpus().gpus

    def compute_dtypes(self, config: Config, model: Model, device: Device) -> tuple[Dtype, ...]:
        return rules.compute_dtypes(config, model, device)

    def recorded_settings(self, settings: Settings) -> dict[str, str]:
        return {"backend.command": recorded_command(settings.backend.command)}

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with vLLM's release, installed or else the stored list's, and the stated flags."""
        options = dict(engine.options)
        if settings.backend.options:
            options["flags"] = stated_flags(settings.backend.options)
        return replace(engine, versions={"vllm": vllm_version(settings)}, options=options)

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        return memory.forecast(engine, shard, device)

    def weight_dtype(self, engine: EngineSpec) -> str:
        """Returns the type of most of the layers' weights. vLLM never widens them, whatever the GPU."""
        return engine.precision

    def activation_dtype(self, engine: EngineSpec) -> str:
        return speed.activation_dtype(engine)

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds what vLLM's rules find."""
        rules.check_plan(config, engine, device, findings)
        findings.add(*speculation_problems(config.settings))
        findings.add(*builder_rules.split_problems(config, engine))

    def check_layout(self, config: Config, model: ModelSpec, findings: Findings) -> None:
        """Adds a problem unless the ranks get equal shares of each layer, and every stage gets a layer."""
        findings.add(*layout_problems(config, model))

    def seq_len_thresholds(self, config: Config, engine: EngineSpec) -> list[int]:
        """Returns LongRoPE's switch, which is read from config.json for an architecture that no family describes."""
        if engine.model.rope:
            return super().seq_len_thresholds(config, engine)
        switch = published_config(config).longrope_switch
        return [switch] if switch else []

    def lacks_gpu_to_plan(self, config: Config, engine: EngineSpec, device: Device) -> bool:
        return knows_no_gpu(config, device)

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        """Returns a problem unless the default `backend.command` is a vLLM that can compute on this machine."""
        gpu = survey_gpus().first(devices)
        on_gpu = bool(gpu) and not self.defaults_to_cpu(Settings())
        if gpu and on_gpu and gpu.sm < rules.MIN_SM:
            return [rules.old_gpu_problem(gpu.target)]
        problem = rules.program_problem(BackendSettings().command, on_gpu=on_gpu)
        return [problem] if problem else []

    def program_versions(self) -> dict[str, str]:
        installation = find_installation(BackendSettings().command)
        return {"vllm": installation.version} if installation else {}


BACKEND = VllmBackend()
