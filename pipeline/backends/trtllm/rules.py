"""The rules of `backend=trtllm`: the flags, dtypes and shapes that trtllm-build takes, and what it needs."""

import re
from collections.abc import Iterator
from typing import Any

from pipeline.backends import rebuild_advice
from pipeline.backends.rules import (
    derived_option_problem,
    even_tp_sizes,
    option_problem,
    overflows_float16,
    settings_by_option,
    split_problem,
    uneven_split_cause,
)
from pipeline.backends.trtllm.architectures import model_problems
from pipeline.backends.trtllm.builder import engine_release
from pipeline.backends.trtllm.options import TOKEN_BUDGET, TrtllmOptions, flag_name
from pipeline.backends.trtllm.shared import DERIVED_OPTIONS
from pipeline.backends.trtllm.toolchain import (
    BUILDER,
    INSTALL,
    LAST_WITH_ENGINES,
    OLDEST,
    find_builder,
    is_too_old,
    missing_runtime,
)
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.store.files import absolute
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import installed_version

_EXPORT = "`pipeline export` to build on another machine"
_SETTING_BY_FLAG = settings_by_option(
    DERIVED_OPTIONS,
    {
        "model.source": "checkpoint_dir model_config model_cls_file model_cls_name",
        "model.adapter": "lora_dir lora_plugin",
        "cache_dir": "output_dir",
        "backend.prompt_logits": "gather_context_logits gather_all_token_logits",
    },
)
# ModelRunnerCpp loads only a whole engine with a paged cache, packed input and the attention plugin.
_FIXED_FLAGS = ("kv_cache_type", "paged_kv_cache", "remove_input_padding", "gpt_attention_plugin", "dry_run", "help")
# The head sizes that TensorRT-LLM's attention kernels take.
_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_TILE_WIDTH = 64  # TensorRT-LLM's int8 and int4 kernels take only multiples of this width


def check_given_engine(config: Config, engine: EngineSpec, engine_dir: str, findings: Findings) -> None:
    """Adds a problem if `backend.options` contradicts a built engine, and obstacles if this machine cannot load it."""
    settings = config.settings
    if settings.backend.options and valid_flags(settings) != TrtllmOptions.of(engine).flags:
        cause = "are not those that the engine was built with"
        findings.add(config.problem("backend.options", cause, {"backend.options": None}, {"engine": None}))
    findings.add_obstacles("run", *(_release_problems(config, engine, engine_dir) or missing_runtime()))


def check_new_engine(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """Adds problems for what trtllm-build cannot build, and obstacles if this machine cannot build or run it."""
    unsupported = list(model_problems(engine.model))
    packing = engine.checkpoint.packing
    if packing and not unsupported:  # float weights would not help an unsupported model
        cause = f"is already quantized ({packing.format}), and backend=trtllm builds only from float weights"
        fixes = [{"backend": "tensorrt"}, {"backend": "trtllm_torch"}]
        findings.add(config.problem("model.source", cause, *fixes, advice="Give the unquantized model"))
    findings.add(*unsupported)
    findings.add(*_dtype_problems(config, engine, device))
    findings.add(*_flag_problems(config))
    _check_kernels(config, engine, findings)

    findings.add_obstacles("build", *missing_builder(), *_missing_gpu(config, engine))
    findings.add_obstacles("run", *(missing_runtime() or _release_problems(config, engine, None)))


def valid_flags(settings: Settings) -> dict[str, Any]:
    """Returns `backend.options` as flags of trtllm-build, without the entries that are refused."""
    flags = {}
    for name, value in (settings.backend.options or {}).items():
        if not _deciding_setting(name) and not _flag_error(name, value):
            flags[flag_name(name)] = value
    return flags


def _flag_problems(config: Config) -> Iterator[Problem]:
    """Yields a problem for each entry of `backend.options` that cannot be passed to trtllm-build."""
    for name, value in (config.settings.backend.options or {}).items():
        setting = _deciding_setting(name)
        error = _flag_error(name, value)
        if setting:
            yield derived_option_problem(config, name, setting)
        elif error:
            yield option_problem(config, name, *error)


def _deciding_setting(name: str) -> str | None:
    """Returns the setting of ours that decides this flag, if any does.

    Like any argparse program, trtllm-build takes the start of a flag for the whole flag.
    """
    flag = flag_name(name)
    if flag in _SETTING_BY_FLAG:
        return _SETTING_BY_FLAG[flag]
    for full_flag, setting in _SETTING_BY_FLAG.items():
        if full_flag.startswith(flag):
            return setting
    return None


def _flag_error(name: str, value: Any) -> tuple[str, object] | None:
    """Returns None for a valid flag, or else the cause of its problem and the value that fixes it (None drops it)."""
    flag = flag_name(name)
    if not re.fullmatch(r"\w+", flag, re.ASCII):
        return ", which is not a flag's name, such as gemm_plugin", None
    if any(fixed.startswith(flag) for fixed in _FIXED_FLAGS):
        return ", but TensorRT-LLM's runner needs that flag as the plan has it", None
    if flag != TOKEN_BUDGET and TOKEN_BUDGET.startswith(flag):
        return f", which must be written in full, as {TOKEN_BUDGET}", None
    if flag.endswith("_plugin") and value in ("float16", "bfloat16", "float32"):
        return f"={value}, which states the dtype again", "auto"

    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) and not str(item).startswith("--") for item in values):
        return " with a value that a flag cannot take: give text, a number, true or false", None
    if flag == "tokens_per_block" and not (type(value) is int and value > 1 and value.bit_count() == 1):
        return f"={value}, which is not a power of two", 32
    return None


def _check_kernels(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds findings if TensorRT-LLM lacks kernels for the head size, or for a quantized model's widths.

    Widths that another `parallel.tp` fixes are a problem. The rest only block the build, since the checkpoint is valid.
    A quantized model that can be built gets a note on how it is rounded.
    """
    model = engine.model
    obstacles = []
    if model.head_size not in _HEAD_SIZES:
        sizes = ", ".join(map(str, _HEAD_SIZES))
        cause = f"The model's heads have size {model.head_size}, and TensorRT-LLM's attention takes only {sizes}"
        obstacles.append(Problem(cause, [{"backend": "tensorrt"}], value=model.head_size))

    unaligned = _unaligned_widths(model, engine.parallel.tp)
    if engine.quantization and unaligned and not uneven_split_cause(model, engine.parallel.tp):
        cause = (
            f"gives a rank {' and '.join(unaligned)} channels, "
            f"and TensorRT-LLM's {engine.precision} takes only multiples of {_TILE_WIDTH}"
        )
        valid_sizes = [tp for tp in even_tp_sizes(model) if not _unaligned_widths(model, tp)]
        if valid_sizes:
            findings.add(split_problem(config, "parallel.tp", cause, valid_sizes))
        else:
            obstacles.append(Problem(cause, [{"dtype": "auto"}, {"backend": "tensorrt"}], subject="The model"))

    findings.add_obstacles("build", *obstacles)
    if obstacles:  # an export shows only notes
        findings.notes.append(f"{BUILDER} cannot build this model on any machine. `pipeline build` says why.")
    elif engine.quantization:
        findings.notes.append(
            f"{BUILDER} rounds to {engine.precision} with one scale for each output channel, not in groups."
        )


def _unaligned_widths(model: ModelSpec, tp: int) -> list[str]:
    """Returns those of a rank's widths that are not whole tiles of the quantized kernels, as in "96 MLP"."""
    widths = {
        "hidden": model.hidden_size,
        "attention": model.num_heads * model.head_size // tp,
        "MLP": model.intermediate_size // tp,
    }
    return [f"{width:,} {name}" for name, width in widths.items() if width % _TILE_WIDTH]


def _dtype_problems(config: Config, engine: EngineSpec, device: Device) -> Iterator[Problem]:
    """Yields a problem for each `dtype` setting that trtllm-build cannot follow."""
    half_precision = {"dtype.compute": "bfloat16" if overflows_float16(engine.model) else "float16"}
    is_float32 = engine.checkpoint.dtype == "float32"
    if engine.kv_cache == "fp8" and is_float32:
        cause = "cannot be combined with an FP8 KV cache, which TensorRT-LLM reads in half precision"
        yield config.problem("dtype.compute", cause, half_precision)

    quantization = engine.quantization
    if not quantization:
        return
    if quantization.weights == "fp8":
        cause = f"cannot be used: {BUILDER} takes FP8 only from a checkpoint that was calibrated"
        yield config.problem("dtype.weights", cause, {"backend": "tensorrt"}, {"dtype": "int8"})
        return
    if is_float32:
        cause = (
            f"cannot be combined with {quantization.weights} weights: "
            "TensorRT-LLM's kernels for them compute in half precision"
        )
        yield config.problem("dtype.compute", cause, half_precision)
    for name, default in (("group_size", device.usual_group_size), ("method", "search")):
        if getattr(quantization, name) != default:
            key = f"dtype.{name}"
            yield config.problem(key, f"cannot be used: {BUILDER} quantizes its own way", {key: default})


def _release_problems(config: Config, engine: EngineSpec, engine_dir: str | None) -> list[Problem]:
    """Returns a problem if the engine was built, or would be, by a release other than the installed one."""
    release = engine_release(engine, absolute(engine_dir) if engine_dir else None)
    installed_release = installed_version("tensorrt_llm")
    if release is None or release == installed_release:
        return []

    if is_too_old(release):
        mismatch = f"the oldest that is supported is {OLDEST}"
        install_advice = ""
    else:
        mismatch = f"{installed_release or 'none'} is installed"
        install_advice = f"Try `pip install tensorrt_llm=={release}`. "
    cause = f"by TensorRT-LLM {release}, and {mismatch}. An engine loads only in the release that built it"
    if not engine_dir:
        return [Problem(f"With {find_builder()}, the engine is built {cause}", advice="Take that one off PATH")]
    advice = install_advice + rebuild_advice(config, engine, engine_dir)
    return [Problem(f"The engine was built {cause}", advice=advice)]


def missing_builder() -> list[Problem]:
    """Returns a problem if this machine has no trtllm-build."""
    if find_builder():
        return []
    version = installed_version("tensorrt_llm")
    if version:
        cause = f"TensorRT-LLM {version} has no {BUILDER}: the engine flow ended with {LAST_WITH_ENGINES}"
        return [Problem(cause, [{"backend": "trtllm_torch"}], f"Run {INSTALL}")]
    return [Problem(f"{BUILDER} was not found", advice=f"Try {INSTALL}, or {_EXPORT}")]


def _missing_gpu(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem unless trtllm-build would find a GPU of the planned architecture here.

    It times kernels on the GPU that it finds, and the engine runs only on that kind.
    """
    machine = survey_gpus()
    devices = config.settings.launch.devices
    gpus = list(machine.select(devices).values())
    if not machine.gpus:
        yield Problem(f"{BUILDER} needs a GPU, and this machine has none: {machine.why_none}", advice=f"Try {_EXPORT}")
    elif len(gpus) < len(set(devices)):
        cause = f"names a GPU that {BUILDER} would not find here"
        yield config.problem("launch.devices", cause, {"launch.devices": []})
    elif engine.target and gpus[0].sm != engine.target.sm:
        cause = f"{BUILDER} would build for this {gpus[0].target}, not {engine.target}"
        yield Problem(cause, [{"hardware": "auto"}], f"Use {_EXPORT}")
