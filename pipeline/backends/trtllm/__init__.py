"""TensorRT-LLM's engine flow: `trtllm-build` on our checkpoint, then `ModelRunnerCpp` in every rank."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.backends import ForeignArtifact, overflows_float16
from pipeline.backends.trtllm import export
from pipeline.backends.trtllm.architectures import GEMMA, model_problems
from pipeline.backends.trtllm.builder import build, built_with, gpus_per_node
from pipeline.backends.trtllm.config import read_artifact
from pipeline.backends.trtllm.foreign import Foreign
from pipeline.backends.trtllm.memory import TOKEN_BUDGET, Options, fuses_attention
from pipeline.backends.trtllm.shared import (
    INSTALL,
    TensorRtLlm,
    flag_name,
    missing_runtime,
    option_problem,
    owners,
    restated,
    uneven,
    unsplittable,
)
from pipeline.backends.trtllm.toolchain import (
    BUILDER,
    LAST_WITH_ENGINES,
    OLDEST,
    builder_release,
    find_builder,
    too_old,
)
from pipeline.backends.trtllm.triton import TENSORRTLLM
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.runtime.rank import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Plan
from pipeline.store.files import absolute
from pipeline.system.gpus import survey
from pipeline.system.host import installed

_EXPORT = "`pipeline export` to build on another machine"
_OWNERS = owners(
    {
        "model.source": "checkpoint_dir model_config model_cls_file model_cls_name",
        "model.adapter": "lora_dir lora_plugin",
        "cache_dir": "output_dir",
        "backend.prompt_logits": "gather_context_logits gather_all_token_logits",
    }
)
# The runner loads only a whole engine with a paged cache, packed input and the attention plugin.
_FIXED = ("kv_cache_type", "paged_kv_cache", "remove_input_padding", "gpt_attention_plugin", "dry_run", "help")
_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)  # of its attention kernels
_TILE = 64  # its int8 and int4 kernels take only multiples of this width


class EngineFlow(TensorRtLlm):
    needs_open_mpi = True
    builder_version = 2
    reads = ("prompt_logits", "options")
    toolchain = export
    triton = TENSORRTLLM
    build = staticmethod(build)
    stack = staticmethod(export.stack)

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        flags, world_size = _flags(settings), engine.parallel.world_size
        scored = None if fuses_attention(flags) else engine.limits.max_input_len + 1
        tools = {"tensorrt_llm": builder_release() or "absent", "tensorrt": installed("tensorrt") or "absent"}
        return replace(
            engine,
            checkpoint=replace(
                engine.checkpoint,
                split_embedding=engine.model.family in GEMMA and engine.parallel.tp > 1,
                kv_scales=engine.kv_cache == "fp8",
            ),
            versions=self.versions | tools,
            options=msgspec.to_builtins(Options(flags, gpus_per_node(device.ranks or world_size, world_size))),
            max_scored_len=scored if settings.backend.prompt_logits else 0,
        )

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        super().check(config, engine, device, findings)
        settings, flags = config.settings, Options.of(engine).flags
        if settings.engine:
            if settings.backend.options and _flags(settings) != flags:
                cause, fix = "are not those that the engine was built with", {"backend.options": None}
                findings.add(config.problem("backend.options", cause, fix, {"engine": None}))
            release = built_with(engine, absolute(settings.engine))
            findings.obstruct("run", *(self._other_release(config, engine, release) or missing_runtime()))
            return
        lacking = list(model_problems(engine.model))
        if (packing := engine.checkpoint.packing) and not lacking:  # or else float weights would not help
            cause = f"is already quantized ({packing.format}), and backend=trtllm builds only from float weights"
            others = [{"backend": "tensorrt"}, {"backend": "trtllm_torch"}]
            findings.add(config.problem("model.source", cause, *others, advice="Give the unquantized model"))
        findings.add(*lacking, *_dtype_problems(config, engine, device))
        for name, value in (settings.backend.options or {}).items():
            if owner := _owner(name):
                findings.add(restated(config, name, owner))
            elif fault := _fault(name, value):
                findings.add(option_problem(config, name, *fault))
        _check_kernels(config, engine, findings)
        findings.obstruct("build", *_missing_builder(), *_missing_gpu(config, engine))
        findings.obstruct("run", *(missing_runtime() or self._other_release(config, engine, built_with(engine))))

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        return missing_runtime() or _missing_builder()

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        from pipeline.backends.trtllm.runner import EngineRuntime

        return EngineRuntime(plan, folder, world)

    def read_foreign(self, folder: Path, file: str) -> ForeignArtifact | None:
        return Foreign(artifact, folder) if (artifact := read_artifact(folder, file)) else None

    def fixed_settings(self, engine: EngineSpec) -> dict[str, Any]:
        return super().fixed_settings(engine) | {"backend.prompt_logits": engine.max_scored_len != 0}

    def _other_release(self, config: Config, engine: EngineSpec, release: str | None) -> list[Problem]:
        if release in (None, version := installed("tensorrt_llm")):
            return []
        here, install = f"{version or 'none'} is installed", f"Try `pip install tensorrt_llm=={release}`. "
        if too_old(str(release)):
            here, install = f"the oldest that is supported is {OLDEST}", ""
        cause = f"by TensorRT-LLM {release}, and {here}. An engine loads only in the release that built it"
        if not config.settings.engine:
            return [Problem(f"With {find_builder()}, the engine is built {cause}", (), "Take that one off PATH")]
        return [Problem(f"The engine was built {cause}", (), install + self.rebuild_advice(config, engine))]


def _flags(settings: Settings) -> dict[str, Any]:
    """Without those that `check` will refuse."""
    options = settings.backend.options or {}
    return {flag_name(name): value for name, value in options.items() if not (_owner(name) or _fault(name, value))}


def _owner(name: str) -> str | None:
    """Like any argparse program, the builder takes the start of a flag for the whole."""
    flag = flag_name(name)
    return next((_OWNERS[full] for full in (flag, *_OWNERS) if full.startswith(flag) and full in _OWNERS), None)


def _fault(name: str, value: Any) -> tuple[str, object] | None:
    """What is wrong with an option, and the value that mends it, if any does."""
    flag, values = flag_name(name), value if isinstance(value, list) else [value]
    if not re.fullmatch(r"\w+", flag, re.ASCII):
        return ", which is no flag's name, as gemm_plugin is", None
    if any(full.startswith(flag) for full in _FIXED):
        return ", but TensorRT-LLM's runner needs that flag as the Plan has it", None
    if flag != TOKEN_BUDGET and TOKEN_BUDGET.startswith(flag):
        return f", which must be written in full, as {TOKEN_BUDGET}", None
    if flag.endswith("_plugin") and value in ("float16", "bfloat16", "float32"):
        return f"={value}, which states the dtype again", "auto"
    if not all(isinstance(each, str | int | float) and not str(each).startswith("--") for each in values):
        return " with a value that is no flag's: they take text, a number, true or false", None
    if flag == "tokens_per_block" and not (type(value) is int and value > 1 and value.bit_count() == 1):
        return f"={value}, which is not a power of two", 32
    return None


def _check_kernels(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """A model that no layout mends blocks only the build, since its checkpoint is valid."""
    model, blocked = engine.model, []
    if model.head_size not in _HEAD_SIZES:
        sizes = ", ".join(map(str, _HEAD_SIZES))
        cause = f"The model's heads have size {model.head_size}, and TensorRT-LLM's attention takes only {sizes}"
        blocked.append(Problem(cause, [{"backend": "tensorrt"}]))

    def odd_widths(tp: int) -> str:
        attention, mlp = model.num_heads * model.head_size // tp, model.intermediate_size // tp
        widths = {"hidden": model.hidden_size, "attention": attention, "MLP": mlp}
        return " and ".join(f"{width:,} {name}" for name, width in widths.items() if width % _TILE)

    if engine.quantization and not uneven(model, engine.parallel.tp) and (odd := odd_widths(engine.parallel.tp)):
        cause = f"gives a rank {odd} channels, and TensorRT-LLM's {engine.precision} takes only multiples of {_TILE}"
        if working := [tp for tp in range(1, model.num_heads + 1) if not (uneven(model, tp) or odd_widths(tp))]:
            findings.add(unsplittable(config, "parallel.tp", cause, working))
        else:
            blocked.append(Problem(f"The model {cause}", [{"dtype": "auto"}, {"backend": "tensorrt"}]))
    findings.obstruct("build", *blocked)
    if blocked:  # an export shows only notes
        findings.notes.append(f"{BUILDER} cannot build this model on any machine. `pipeline build` says why.")
    elif engine.quantization:
        findings.notes.append(
            f"{BUILDER} rounds to {engine.precision} with one scale for each output channel, not in groups."
        )


def _dtype_problems(config: Config, engine: EngineSpec, device: Device) -> Iterator[Problem]:
    half_precision = {"dtype.compute": "bfloat16" if overflows_float16(engine.model) else "float16"}
    if engine.kv_cache == "fp8" and engine.checkpoint.dtype == "float32":
        cause = "cannot be combined with an FP8 KV cache, which TensorRT-LLM reads in half precision"
        yield config.problem("dtype.compute", cause, half_precision)
    if not (how := engine.quantization):
        return
    if how.weights == "fp8":
        cause = f"cannot be used: {BUILDER} takes FP8 only from a checkpoint that was calibrated"
        yield config.problem("dtype.weights", cause, {"backend": "tensorrt"}, {"dtype": "int8"})
        return
    if engine.checkpoint.dtype == "float32":
        cause = (
            f"cannot be combined with {how.weights} weights: TensorRT-LLM's kernels for them compute in half precision"
        )
        yield config.problem("dtype.compute", cause, half_precision)
    for name, usual in (("group_size", device.usual_group_size), ("method", "search")):
        if getattr(how, name) != usual:
            yield config.problem(
                f"dtype.{name}", f"cannot be used: {BUILDER} quantizes its own way", {f"dtype.{name}": usual}
            )


def _missing_builder() -> list[Problem]:
    if find_builder():
        return []
    if version := installed("tensorrt_llm"):
        cause = f"TensorRT-LLM {version} has no {BUILDER}: the engine flow ended with {LAST_WITH_ENGINES}"
        return [Problem(cause, [{"backend": "trtllm_torch"}], f"Run {INSTALL}")]
    return [Problem(f"{BUILDER} was not found", (), f"Try {INSTALL}, or {_EXPORT}")]


def _missing_gpu(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """The builder times kernels on the GPU that it finds, and the engine runs only on that kind."""
    here, listed = survey(), config.settings.launch.devices
    gpus = list(here.chosen(listed).values())
    if not here.gpus:
        yield Problem(f"{BUILDER} needs a GPU, and this machine has none: {here.why_none}", (), f"Try {_EXPORT}")
    elif len(gpus) < len(set(listed)):
        yield config.problem(
            "launch.devices", f"names a GPU that {BUILDER} would not find here", {"launch.devices": []}
        )
    elif engine.target and gpus[0].sm != engine.target.sm:
        cause = f"{BUILDER} would build for this {gpus[0].target}, not {engine.target}"
        yield Problem(cause, [{"hardware": "auto"}], f"Use {_EXPORT}")


BACKEND = EngineFlow()
