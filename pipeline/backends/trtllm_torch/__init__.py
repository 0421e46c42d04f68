"""TensorRT-LLM's `LLM` API, which runs a published folder on PyTorch. Nothing is converted or built."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.backends.exporter import Exporter
from pipeline.backends.published import fetch_model, uses_preset_shape
from pipeline.backends.trtllm.export import container_requirements
from pipeline.backends.trtllm.options import TrtllmOptions, weight_bits
from pipeline.backends.trtllm.shared import TrtllmBackend, TrtllmRunner
from pipeline.backends.trtllm.toolchain import ABSENT, missing_runtime
from pipeline.backends.trtllm_torch import architectures, export, rules
from pipeline.backends.trtllm_torch.sampler import sampler_problems
from pipeline.backends.trtllm_torch.schemes import SCHEME_SMS, expert_layout
from pipeline.config import Config, settings_of
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.models.loaded_weights import loaded_weight_bytes
from pipeline.models.resolve import Model
from pipeline.runtime.engine_core import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory, Plan
from pipeline.system.host import installed_version


class LlmApiRunner(TrtllmRunner):
    """Runs `LLM` in one process, on the published folder."""

    starts_ranks = True
    has_fixed_beam_width = True
    sampler_problems = staticmethod(sampler_problems)

    def loads_published(self, model: Model) -> bool:
        """Returns whether `LLM` has the model's architecture, and its quantization scheme if it has one."""
        if model.scheme and model.scheme.algo not in SCHEME_SMS:
            return False
        return architectures.supports_model(model.spec.family, model.outlined)

    def published_options(self, model: Model) -> dict[str, Any]:
        """Returns the options that record the model's quantization scheme, and an architecture that we lack."""
        options = TrtllmOptions(quant_algo=model.scheme.algo if model.scheme else None, outlined=model.outlined)
        return dict(msgspec.to_builtins(options))

    def prepare(
        self, plan: Plan, report_status: Callable[[str], None], report_progress: Callable[[int, int], None]
    ) -> None:
        """Downloads the published model, unless only its preset's shape is used."""
        if not uses_preset_shape(settings_of(plan)):
            fetch_model(plan, report_status)

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        """Returns the runtime, with the published model loaded in an `LLM`."""
        from pipeline.backends.trtllm_torch.runner import LlmRuntime

        return LlmRuntime(plan)


class LlmApiExporter(Exporter):
    """Exports a script that starts trtllm-serve."""

    standalone = export
    container_requirements = staticmethod(container_requirements)


class LlmApiBackend(TrtllmBackend):
    """Describes `backend=trtllm_torch`."""

    runner = LlmApiRunner()
    exporter = LlmApiExporter()
    keeps_published_dtype = True
    setting_names = ("options",)

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with TensorRT-LLM's version, `LLM`'s extra arguments, and any FP8 KV cache they ask for."""
        llm_arguments = expert_layout(engine, settings) | (settings.backend.options or {})
        if not isinstance(llm_arguments.get("kv_cache_config"), dict):  # the rules refuse it
            llm_arguments.pop("kv_cache_config", None)
        if settings.model.trust_remote_code:
            llm_arguments["trust_remote_code"] = True
        if llm_arguments.get("kv_cache_config", {}).get("dtype") == "fp8":
            engine = replace(engine, kv_cache="fp8")

        options = msgspec.to_builtins(replace(TrtllmOptions.of(engine), llm=llm_arguments))
        return replace(engine, versions={"tensorrt_llm": installed_version("tensorrt_llm") or ABSENT}, options=options)

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        """Returns the engine flow's forecast, but with the weights as they were published."""
        return replace(super().estimate_memory(engine, shard, device), weights=loaded_weight_bytes(engine, shard))

    def weight_dtype(self, engine: EngineSpec) -> str:
        """Returns the type of the weights as they were published, such as "fp8" or "int4"."""
        quant_algo = TrtllmOptions.of(engine).quant_algo
        if not quant_algo:
            return engine.precision
        if quant_algo == "mxfp4":
            return quant_algo
        number_type = "fp" if "FP" in quant_algo else "int"
        return f"{number_type}{weight_bits(quant_algo):.0f}"

    def activation_dtype(self, engine: EngineSpec) -> str:
        quant_algo = TrtllmOptions.of(engine).quant_algo or ""
        return "fp8" if "FP8" in quant_algo else engine.checkpoint.dtype

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds what the shared rules and `LLM`'s own find, and obstacles for what this machine lacks."""
        super().check_engine(config, engine, device, findings, engine_dir)
        rules.check_plan(config, engine, device, findings)
        findings.add_obstacles("run", *self.missing())

    def seq_len_thresholds(self, config: Config, engine: EngineSpec) -> list[int]:
        """Returns LongRoPE's switch, and any sliding window that `LLM` may ignore."""
        thresholds = super().seq_len_thresholds(config, engine)
        window = rules.ignored_window(engine.model)
        return [*thresholds, window] if window else thresholds

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        return missing_runtime()


BACKEND = LlmApiBackend()
