"""What TensorRT-LLM's engine flow demands."""

import re
from typing import Any

from msgspec.structs import replace

from pipeline.backends.trtllm import shared as shared
from pipeline.backends.trtllm.builder import gpus_per_node
from pipeline.backends.trtllm.export import commands
from pipeline.backends.trtllm.toolchain import BUILDER, LAST_WITH_ENGINES, OLDEST, find_builder, installed, too_old
from pipeline.config.compose import Config
from pipeline.config.schema import Settings
from pipeline.planning.backends import Rules
from pipeline.planning.engine import usual_group_size
from pipeline.planning.rebuild import rebuild_advice
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.system.gpus import survey

_INSTALL = f"`pip install tensorrt_llm=={LAST_WITH_ENGINES}`"
_OWNERS = shared.owners(
    {
        "model.source": "checkpoint_dir model_config model_cls_file model_cls_name",
        "model.adapter": "lora_dir lora_plugin",
        "cache_dir": "output_dir",
        "backend.prompt_logits": "gather_context_logits gather_all_token_logits",
    }
)
# The runner loads only a whole engine with a paged cache, packed input and the attention plugin.
_FIXED = ("kv_cache_type", "paged_kv_cache", "remove_input_padding", "gpt_attention_plugin", "dry_run", "help")


def describe(engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
    flags = _flags(settings)
    world_size = engine.parallel.world_size
    scored = None if flags.get("context_fmha") not in (False, "disable") else engine.limits.max_input_len + 1
    tools = {name: installed(name) or "absent" for name in ("tensorrt_llm", "tensorrt")}
    return replace(
        engine,
        # Raise "builder" whenever the same inputs would give another command.
        versions={"format": "1", "builder": "1"} | tools,
        options={"flags": flags, "gpus_per_node": gpus_per_node(device.ranks or world_size, world_size)},
        max_scored_len=scored if settings.backend.prompt_logits else 0,
    )


def _flag(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _flags(settings: Settings) -> dict[str, Any]:
    """Without those that `check` will refuse."""
    options = settings.backend.options or {}
    return {_flag(name): value for name, value in options.items() if not _fault(name, value)}


def _fault(name: str, value: Any) -> str | None:
    flag, values = _flag(name), value if isinstance(value, list) else [value]
    if not re.fullmatch(r"\w+", flag, re.ASCII):
        return f"backend.options has {name!r}, which is no flag's name. Write it as in {{gemm_plugin: auto}}."
    # Like any argparse program, the builder takes the start of a flag for the whole.
    if owned := next((full for full in (flag, *_OWNERS) if full.startswith(flag) and full in _OWNERS), None):
        return shared.restated(name, _OWNERS[owned])
    if any(full.startswith(flag) for full in _FIXED):
        return f"backend.options has {name}, but TensorRT-LLM's runner needs that flag as the Plan has it. Drop it."
    if flag.endswith("_plugin") and value in ("float16", "bfloat16", "float32"):
        return f"backend.options has {name}={value}, which states the dtype again. Give it auto, and set dtype."
    if not all(isinstance(each, str | int | float) and not str(each).startswith("--") for each in values):
        return f"backend.options gives {name} a value that is no flag's. Give text, a number, true or false."
    if flag == "tokens_per_block" and not (type(value) is int and value > 1 and value.bit_count() == 1):
        return f"backend.options has {name}={value}, which is not a power of two. Try 32."
    return None


def check(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    settings = config.settings
    if not settings.engine:
        _check_model(engine.model, findings)
        _check_dtype(config, engine, device, findings)
        findings.add(*filter(None, (_fault(*option) for option in (settings.backend.options or {}).items())))
        findings.obstruct("build", *_missing_builder(), *_missing_gpu(config, engine))
        # Without the builder, the build has said that TensorRT-LLM is missing.
        findings.obstruct("run", *(_missing_runtime() if find_builder() else []), *shared.missing_mpi())
    else:
        if settings.backend.options and _flags(settings) != engine.options.get("flags"):
            findings.add("backend.options are not those that the engine was built with. Drop them, or drop engine=.")
        findings.obstruct("run", *(_other_release(config, engine) or _missing_runtime()), *shared.missing_mpi())
    shared.note_pool(engine, device, findings)


def _other_release(config: Config, engine: EngineSpec) -> list[str]:
    version, built_with = installed(), engine.versions.get("tensorrt_llm")
    if not built_with or built_with in (version, "absent"):
        return []
    here = f"{version} is installed" if version else "it is not installed"
    install = f"Try `pip install tensorrt_llm=={built_with}`. "
    if too_old(built_with):
        here, install = f"the oldest that is supported is {OLDEST}", ""
    return [
        f"The engine was built by TensorRT-LLM {built_with}, and {here}. An engine loads only in the release that "
        f"built it. {install}{rebuild_advice(config, engine)}"
    ]


def _check_model(model: ModelSpec, findings: Findings) -> None:
    scaling = model.rope.scaling if model.rope else None
    lacking = {
        "attention that is scaled by layer, or not at all": model.attention_scales,
        "Qwen3 with attention_bias": model.family == "qwen3" and model.dense_bias,
        "YaRN with truncate=false": scaling and not scaling.truncate,
    }
    for what in (what for what, needed in lacking.items() if needed):
        findings.add(f"TensorRT-LLM's checkpoint cannot describe this model: {what}. Try backend=tensorrt.")


def _check_dtype(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    if not (quantization := engine.quantization):
        return
    if engine.checkpoint.dtype == "float32":
        findings.add(
            f"{config.cite('dtype.compute')} cannot be combined with {quantization.weights} weights: TensorRT-LLM's "
            "kernels for them compute in half precision. Try dtype.compute=float16."
        )
    for name, usual in (("group_size", usual_group_size(device)), ("method", "search")):
        if getattr(quantization, name) != usual:
            findings.add(f"{config.cite(f'dtype.{name}')} cannot be used: {BUILDER} quantizes its own way. Drop it.")
    findings.notes.append(
        f"{BUILDER} rounds to {quantization.weights} with one scale for each output channel, not in groups."
    )


def missing() -> list[str]:
    return _missing_builder() or _missing_runtime() or shared.missing_mpi()


def _missing_builder() -> list[str]:
    if find_builder():
        return []
    if version := installed():
        cause = f"TensorRT-LLM {version} has no {BUILDER}: the engine flow ended with {LAST_WITH_ENGINES}"
        return [f"{cause}. Try backend=trtllm_torch, or {_INSTALL}."]
    return [f"{BUILDER} was not found. Try {_INSTALL}, or `pipeline export` to build on another machine."]


def _missing_runtime() -> list[str]:
    if (version := installed()) is None:
        return [f"TensorRT-LLM is not installed in this environment. Try {_INSTALL}."]
    if too_old(version):
        return [f"TensorRT-LLM {version} is older than {OLDEST}. Try {_INSTALL}."]
    return []


def _missing_gpu(config: Config, engine: EngineSpec) -> list[str]:
    """The builder times kernels on the GPU that it finds, and the engine runs only on that kind."""
    here, listed = survey(), config.settings.launch.devices
    gpus, export = here.chosen(listed), "`pipeline export` to build on another machine"
    if not here.gpus:
        return [f"{BUILDER} needs a GPU, and this machine has none: {here.why_none}. Try {export}."]
    if len(gpus) < len(set(listed)):
        return [f"{config.cite('launch.devices')} names a GPU that {BUILDER} would not find here. Drop it."]
    first = next(iter(gpus.values()))
    if engine.target and first.sm != engine.target.sm:
        return [f"{BUILDER} would build for this {first.target}, not {engine.target}. Try hardware=auto, or {export}."]
    return []


RULES = Rules(describe, check, missing, shared.check_layout, shared.check_generation, commands)
