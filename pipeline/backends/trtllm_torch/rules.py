"""The rules of `backend=trtllm_torch`: the models, weights and options that `LLM` loads correctly."""

from collections.abc import Iterator
from typing import Any

from pipeline.backends.published import has_folder
from pipeline.backends.rules import (
    add_release_problem,
    derived_option_problem,
    option_problem,
    settings_by_option,
    smallest_window,
)
from pipeline.backends.trtllm.options import TrtllmOptions
from pipeline.backends.trtllm.shared import DERIVED_OPTIONS
from pipeline.backends.trtllm_torch import architectures
from pipeline.backends.trtllm_torch.sampler import sampler_option_problems, sampler_problems
from pipeline.backends.trtllm_torch.schemes import SCHEME_SMS, split_problems, supported_sms
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.opening import open_base_folder
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.system.host import installed_version

_SETTING_BY_OPTION = settings_by_option(
    DERIVED_OPTIONS,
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
    },
)
_USE_ENGINE_FLOW = {"backend": "trtllm"}
_USE_TENSORRT = {"backend": "tensorrt"}
_USE_VLLM = {"backend": "vllm"}
_DEFAULT_ROPE_THETA = 10_000


def check_plan(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """Adds the problems, obstacles and notes for the model, its weights, the layout, the options and the launcher."""
    settings = config.settings
    if _check_architecture(config, engine, findings):  # other weights or layouts would not help a model that it lacks
        _check_model(engine, findings)
        _check_weights(config, engine, device, findings)
        findings.add(*split_problems(config, engine))
    findings.add(*_option_problems(config, engine))

    if settings.launch.name != "local":
        cause = "cannot be used: with backend=trtllm_torch, TensorRT-LLM starts its own ranks, on this host"
        findings.add(config.problem("launch.name", cause, {"launch": "local"}, _USE_ENGINE_FLOW))

    if has_folder(engine, settings):
        folder = open_base_folder(settings.model)
        _check_published_config(config, folder, engine, findings)


def _check_architecture(config: Config, engine: EngineSpec, findings: Findings) -> bool:
    """Returns whether `LLM` has the model's architecture, and adds a finding that names the release if it does not."""
    family = engine.model.family
    outlined = TrtllmOptions.of(engine).outlined
    name = outlined or family
    is_stored = not architectures.installed_architectures()
    release = architectures.STORED_RELEASE if is_stored else engine.versions["tensorrt_llm"]
    cause = f"TensorRT-LLM {release} has no {name} model"
    if architectures.supports_model(family, outlined):
        if architectures.is_missing_from_stored_release(family, outlined):
            findings.notes.append(f"{cause}, by a stored list. The model needs a later release.")
        return True

    fixes: list[Fix] = [_USE_VLLM] if outlined else [_USE_ENGINE_FLOW, _USE_TENSORRT]
    problem = Problem(cause, fixes, "Install a release that has it", value=name)
    add_release_problem(config, findings, problem, is_stored=is_stored)
    return False


def ignored_window(model: ModelSpec) -> int | None:
    """Returns the model's smallest sliding window if `LLM` is not known to apply it, or else None."""
    ignores_window = model.family in architectures.FAMILIES and model.family not in architectures.WITH_WINDOWS
    return smallest_window(model) if ignores_window else None


def _check_model(engine: EngineSpec, findings: Findings) -> None:
    """Adds a problem if `LLM` may ignore the model's sliding window."""
    model = engine.model
    max_seq_len = engine.limits.max_seq_len
    window = ignored_window(model)
    if window and window < max_seq_len:
        cause = (
            f"The model has a sliding window of {window:,} tokens, which backend=trtllm_torch is not known to apply "
            f"for {model.family}"
        )
        fixes: list[Fix] = [{"limits.max_seq_len": window}, _USE_ENGINE_FLOW, _USE_TENSORRT]
        findings.add(Problem(cause, fixes, value=max_seq_len, limit=window))


def _option_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem for each entry of `backend.options` that is malformed or conflicts with a setting."""
    settings = config.settings
    options = settings.backend.options or {}
    for name in options:
        if name in _SETTING_BY_OPTION:
            yield derived_option_problem(config, name, _SETTING_BY_OPTION[name])

    kv_cache_config = options.get("kv_cache_config", {})
    if not isinstance(kv_cache_config, dict):
        advice = "Write it as in {max_tokens: 65536}"
        yield option_problem(config, "kv_cache_config", ", which is not a mapping", advice=advice)
    elif "max_tokens" in kv_cache_config and settings.limits.kv_cache_tokens != "auto":
        key = "limits.kv_cache_tokens"
        cause = "and backend.options.kv_cache_config.max_tokens both size the KV cache"
        yield config.problem(key, cause, {key: "auto"}, advice="Drop that option")

    yield from sampler_option_problems(config, engine)
    yield from sampler_problems(settings.generation, engine)


def _check_published_config(config: Config, folder: Folder, engine: EngineSpec, findings: Findings) -> None:
    """Adds findings on the remote code, dtype and rope in config.json, which TensorRT-LLM reads with transformers."""
    published = folder.json("config.json")
    _check_remote_code(config, folder, published, findings)
    if not (published.get("dtype") or published.get("torch_dtype")):
        findings.notes.append("config.json names no dtype, so TensorRT-LLM picks one, which may not be this plan's.")
    if published.get("rope_parameters") and not published.get("rope_theta"):
        _check_rope_parameters(engine.model, findings)


def _check_remote_code(config: Config, folder: Folder, published: dict[str, Any], findings: Findings) -> None:
    """Adds an obstacle if the config class that auto_map names is missing, or a problem if its code is not trusted.

    TensorRT-LLM runs that code whatever it is told.
    """
    auto_map = Fields(published, f"config.json of {folder.name}").get("auto_map", dict[str, Any], {})
    config_class = auto_map.get("AutoConfig")
    if not config_class:
        return
    file = f"{str(config_class).rpartition('.')[0]}.py"
    is_in_another_repository = "--" in file
    if not is_in_another_repository and file not in folder.files:
        findings.add_obstacles("run", f"{folder.name} lacks {file}, which auto_map in config.json names. Download it.")
    elif not config.settings.model.trust_remote_code:
        key = "model.trust_remote_code"
        cause = "cannot be kept: backend=trtllm_torch runs the code that auto_map in config.json names for AutoConfig"
        findings.add(config.problem(key, cause, _USE_ENGINE_FLOW, {key: True}))


def _check_rope_parameters(model: ModelSpec, findings: Findings) -> None:
    """Adds an obstacle if transformers 4 would read the config, and so ignore `rope_parameters` that matter."""
    rope = model.rope
    if rope and rope.theta == _DEFAULT_ROPE_THETA and rope.scaling is None:
        return
    if not rope and model.family not in architectures.FAMILIES:
        return  # it may be a family that only transformers 5 has

    old_fields = f'"rope_theta": {rope.theta:.10g}' if rope else "rope_theta"
    if not rope or rope.scaling:
        old_fields += " and rope_scaling"
    cause = "config.json has rope_parameters, which TensorRT-LLM on transformers 4 ignores, and so gives wrong text"
    problem = Problem(cause, [_USE_ENGINE_FLOW], f"Write them as {old_fields}")
    if not installed_version("tensorrt_llm"):  # an export would be for 1.2, which has transformers 4
        findings.add_obstacles("convert", problem)
    elif str(installed_version("transformers")).startswith("4."):
        findings.add_obstacles("run", problem)


def _check_weights(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """Adds findings for weights that cannot be loaded as they were published, and a note on a scheme that can."""
    if engine.quantization:
        cause = "cannot be used: backend=trtllm_torch does not quantize"
        fixes = [_USE_ENGINE_FLOW, _USE_TENSORRT, {"dtype": "auto"}]
        findings.add(config.problem("dtype.weights", cause, *fixes, advice="Give an FP8 or AWQ model as model.source"))
    if engine.checkpoint.adapter:
        _check_adapter(config, engine, findings)

    scheme = TrtllmOptions.of(engine).quant_algo
    if not scheme:
        return
    problem = _scheme_problem(config, engine, device, scheme)
    if problem:
        findings.add(problem)
    else:
        findings.notes.append(f"The weights are {scheme} as published, and are loaded as they are.")


def _scheme_problem(config: Config, engine: EngineSpec, device: Device, scheme: str) -> Problem | None:
    """Returns a problem if `LLM` cannot load this quantization scheme, or has no kernels for it on the GPU."""
    if scheme == "FP8_PB_WO":  # only later releases ignore its case
        cause = "is quantized with FP8_PB_WO, a name that some releases of TensorRT-LLM know only in lower case"
        advice = 'Write "quant_algo": "fp8_pb_wo" in hf_quant_config.json'
        return config.problem("model.source", cause, _USE_TENSORRT, advice=advice)
    if scheme not in SCHEME_SMS:
        cause = f"is quantized with {scheme}, in a format that backend=trtllm_torch does not load"
        advice = (
            "Give one from NVIDIA's Model Optimizer, one in MXFP4 or in FP8 blocks of 128, or the unquantized model"
        )
        return config.problem("model.source", cause, _USE_TENSORRT, _USE_VLLM, advice=advice)

    sms = supported_sms(scheme, engine)
    if not device.sm or device.sm in sms:
        return None
    listed = ", ".join(f"sm{sm}" for sm in sms)
    cause = f"is quantized with {scheme}, which TensorRT-LLM runs only on {listed}, and the GPU is {device.target}"
    advice = "Give the unquantized model"
    return config.problem("model.source", cause, _USE_TENSORRT, _USE_VLLM, advice=advice, limit=min(sms))


def _check_adapter(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds an obstacle to running with the adapter, which leaves an export free to merge it.

    If no family here describes the model, an export cannot merge it either, so this adds a problem instead.
    """
    cause = "cannot be used: backend=trtllm_torch does not merge an adapter"
    problem = config.problem("model.adapter", cause, advice="Give the merged model as model.source")
    if not config.stated("model.adapter"):
        problem = problem._replace(subject="An adapter")

    if TrtllmOptions.of(engine).outlined:
        findings.add(problem)
    else:
        advice = "`pipeline export` writes the merged model; give that as model.source"
        findings.add_obstacles("run", problem._replace(fixes=[_USE_ENGINE_FLOW, _USE_TENSORRT], advice=advice))
