"""TensorRT-LLM's `LLM` API, which runs a published folder on PyTorch. Nothing is converted or built."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.backends.published import fetch_model
from pipeline.backends.trtllm.export import stack
from pipeline.backends.trtllm.memory import Options
from pipeline.backends.trtllm.shared import TensorRtLlm, missing_runtime, option_problem, owners, restated
from pipeline.backends.trtllm_torch import architectures, export
from pipeline.backends.trtllm_torch.arguments import has_only_a_shape
from pipeline.backends.trtllm_torch.sampler import sampler_option_problems, sampler_problems
from pipeline.backends.trtllm_torch.schemes import SCHEME_SMS, expert_layout, split_problems, supported_sms
from pipeline.config import Config, settings_of
from pipeline.config.schema import Settings
from pipeline.errors import Fix, Problem, Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.hub import open_folder
from pipeline.models.resolve import Model
from pipeline.runtime.rank import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import UNAVAILABLE, EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings, Plan
from pipeline.system.host import installed

_OWNERS = owners(
    {
        "model.source": "model model_kwargs",
        "model.revision": "revision",
        "model.tokenizer": "tokenizer tokenizer_revision skip_tokenizer_init",
        "model.weights": "load_format",
        "model.trust_remote_code": "trust_remote_code",
        "evaluate": "gather_generation_logits",
        "serve.host": "host",
        "serve.port": "port",
        "serve.model_name": "served_model_name",
    }
)
_ENGINE_FLOW, _TENSORRT = {"backend": "trtllm"}, {"backend": "tensorrt"}


class LlmApi(TensorRtLlm):
    builds = False
    starts_ranks = True
    fixed_beams = True
    reads = ("options",)
    toolchain = export
    stack = staticmethod(stack)
    sampler_problems = staticmethod(sampler_problems)

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        llm = expert_layout(engine, settings) | (settings.backend.options or {})
        if not isinstance(llm.get("kv_cache_config"), dict):  # `check` refuses it
            llm.pop("kv_cache_config", None)
        if settings.model.trust_remote_code:
            llm["trust_remote_code"] = True
        if llm.get("kv_cache_config", {}).get("dtype") == "fp8":
            engine = replace(engine, kv_cache="fp8")
        options = msgspec.to_builtins(replace(Options.of(engine), llm=llm))
        return replace(engine, versions={"tensorrt_llm": installed("tensorrt_llm") or "absent"}, options=options)

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        super().check(config, engine, device, findings)
        with findings.gather():
            _check_model(engine, findings)
            _check_weights(config, engine, device, findings)  # other weights would not mend a model that it lacks
            findings.add(*split_problems(config, engine))
        _check_options(config, engine, findings)
        if config.settings.launch.name != "local":
            cause = "cannot be used: with backend=trtllm_torch, TensorRT-LLM starts its own ranks, on this host"
            findings.add(config.problem("launch.name", cause, {"launch": "local"}, _ENGINE_FLOW))
        if engine.checkpoint.weights != UNAVAILABLE and not has_only_a_shape(config.settings):
            folder = open_folder(str(config.settings.model.source), config.settings.model.revision)
            _check_config(config, folder, engine, findings)
        findings.obstruct("run", *self.missing())

    def loads(self, model: Model) -> bool:
        return _has(model.spec, model.outlined) and (not model.scheme or model.scheme.algo in SCHEME_SMS)

    def activations(self, engine: EngineSpec) -> str:
        return "fp8" if "FP8" in (Options.of(engine).quant_algo or "") else engine.checkpoint.dtype

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        return missing_runtime()

    def download(self, plan: Plan, doing: Callable[[str], None]) -> None:
        if not has_only_a_shape(settings_of(plan)):
            fetch_model(plan, doing)

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        from pipeline.backends.trtllm_torch.runner import LlmRuntime

        return LlmRuntime(plan)


def _has(model: ModelSpec, outlined: str | None) -> bool:
    return architectures.has(outlined) if outlined else architectures.has_family(model.family)


def _check_model(engine: EngineSpec, findings: Findings) -> None:
    model, length, outlined = engine.model, engine.limits.max_seq_len, Options.of(engine).outlined
    if not _has(model, outlined):
        cause = f"backend=trtllm_torch has no {outlined or model.family} model"
        raise Refused(Problem(cause, [] if outlined else [_ENGINE_FLOW, _TENSORRT], "Choose another" * bool(outlined)))
    if outlined:
        findings.notes.append(
            f"The forecast and the count of parameters are rough: this {outlined} is known only by its config's sizes."
        )
    window = min(filter(None, model.windows), default=length)
    if window < length and model.family in {*architectures.FAMILIES} - {*architectures.WITH_WINDOWS}:
        cause = (
            f"The model has a sliding window of {window:,} tokens, which backend=trtllm_torch is not known to apply "
            f"for {model.family}"
        )
        fixes: list[Fix] = [{"limits.max_seq_len": window}, _ENGINE_FLOW, _TENSORRT]
        findings.add(Problem(cause, fixes, value=length, limit=window))


def _check_options(config: Config, engine: EngineSpec, findings: Findings) -> None:
    options = config.settings.backend.options or {}
    findings.add(*(restated(config, name, _OWNERS[name]) for name in options if name in _OWNERS))
    if not isinstance(options.get("kv_cache_config", {}), dict):
        cause, advice = ", which is not a mapping", "Write it as in {max_tokens: 65536}"
        findings.add(option_problem(config, "kv_cache_config", cause, advice=advice))
    elif "max_tokens" in options.get("kv_cache_config", {}) and config.settings.limits.kv_cache_tokens != "auto":
        cause = "and backend.options.kv_cache_config.max_tokens both size the KV cache"
        fix = {"limits.kv_cache_tokens": "auto"}
        findings.add(config.problem("limits.kv_cache_tokens", cause, fix, advice="Drop that option"))
    findings.add(*sampler_option_problems(config, engine), *sampler_problems(config.settings.generation, engine))


def _check_config(config: Config, folder: Folder, engine: EngineSpec, findings: Findings) -> None:
    """It reads config.json with transformers, and trusts the code named there whatever it is told."""
    published = folder.json("config.json")
    named = Fields(published, f"config.json of {folder.name}").get("auto_map", dict[str, Any], {}).get("AutoConfig")
    file = f"{str(named).rpartition('.')[0]}.py"
    if named and "--" not in file and file not in folder.files:  # with "--" it is another repository's
        findings.obstruct("run", f"{folder.name} lacks {file}, which auto_map in config.json names. Download it.")
    elif named and not config.settings.model.trust_remote_code:
        cause = "cannot be kept: backend=trtllm_torch runs the code that auto_map in config.json names for AutoConfig"
        findings.add(config.problem("model.trust_remote_code", cause, _ENGINE_FLOW, {"model.trust_remote_code": True}))
    if not (published.get("dtype") or published.get("torch_dtype")):
        findings.notes.append("config.json names no dtype, so TensorRT-LLM picks one, which may not be this plan's.")
    rope = engine.model.rope
    if (rope.theta, rope.scaling) == (10_000, None) if rope else engine.model.family not in architectures.FAMILIES:
        return  # another family may be one that only transformers 5 has
    if published.get("rope_parameters") and not published.get("rope_theta"):
        theta = f'"rope_theta": {rope.theta:.10g}' if rope else "rope_theta"
        problem = Problem(
            "config.json has rope_parameters, which TensorRT-LLM on transformers 4 ignores, and so gives wrong text",
            [_ENGINE_FLOW],
            f"Write them as {theta}{' and rope_scaling' * bool(not rope or rope.scaling)}",
        )
        if not installed("tensorrt_llm"):  # an export would be for 1.2, which has transformers 4
            findings.obstruct("convert", problem)
        elif str(installed("transformers")).startswith("4."):
            findings.obstruct("run", problem)


def _check_weights(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """It reads the published folder, so nothing that convert would do is done."""
    scheme = Options.of(engine).quant_algo
    if engine.quantization:
        cause = "cannot be used: backend=trtllm_torch does not quantize"
        advice = "Give an FP8 or AWQ model as model.source"
        findings.add(config.problem("dtype.weights", cause, _ENGINE_FLOW, _TENSORRT, {"dtype": "auto"}, advice=advice))
    if engine.checkpoint.adapter:
        _check_adapter(config, engine, findings)
    if scheme == "FP8_PB_WO":  # only later releases ignore its case
        cause = "is quantized with FP8_PB_WO, a name that some releases of TensorRT-LLM know only in lower case"
        advice = 'Write "quant_algo": "fp8_pb_wo" in hf_quant_config.json'
        findings.add(config.problem("model.source", cause, _TENSORRT, advice=advice))
    elif scheme and scheme not in SCHEME_SMS:
        cause = f"is quantized with {scheme}, in a format that backend=trtllm_torch does not load"
        advice = (
            "Give one from NVIDIA's Model Optimizer, one in MXFP4 or in FP8 blocks of 128, or the unquantized model"
        )
        findings.add(config.problem("model.source", cause, _TENSORRT, advice=advice))
    elif scheme and device.sm and device.sm not in (sms := supported_sms(scheme, engine)):
        listed, least = ", ".join(f"sm{sm}" for sm in sms), min(sms)
        cause = f"is quantized with {scheme}, which TensorRT-LLM runs only on {listed}, and the GPU is {device.target}"
        findings.add(config.problem("model.source", cause, _TENSORRT, advice="Give the unquantized model", limit=least))
    elif scheme:
        findings.notes.append(f"The weights are {scheme} as published, and are loaded as they are.")


def _check_adapter(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """An export merges it, provided that a family here describes the model."""
    cause = "cannot be used: backend=trtllm_torch does not merge an adapter"
    problem = config.problem("model.adapter", cause, advice="Give the merged model as model.source")
    problem = problem if config.stated("model.adapter") else problem._replace(subject="An adapter")
    if Options.of(engine).outlined:
        findings.add(problem)
    else:
        advice = "`pipeline export` writes the merged model; give that as model.source"
        findings.obstruct("run", problem._replace(fixes=[_ENGINE_FLOW, _TENSORRT], advice=advice))


BACKEND = LlmApi()
