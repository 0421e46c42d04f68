"""TensorRT-LLM's engine flow: `trtllm-build` on our checkpoint, then `ModelRunnerCpp` in every rank."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.backends import ForeignArtifact
from pipeline.backends.trtllm import export
from pipeline.backends.trtllm.builder import build, gpus_per_node
from pipeline.backends.trtllm.config import read_artifact
from pipeline.backends.trtllm.foreign import Foreign
from pipeline.backends.trtllm.memory import Options
from pipeline.backends.trtllm.shared import TensorRtLlm, missing_mpi, owners, restated
from pipeline.backends.trtllm.toolchain import BUILDER, LAST_WITH_ENGINES, OLDEST, find_builder, too_old
from pipeline.backends.trtllm.triton import TENSORRTLLM
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.runtime.rank import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings, Plan
from pipeline.system.gpus import survey
from pipeline.system.host import installed

_INSTALL = f"`pip install tensorrt_llm=={LAST_WITH_ENGINES}`"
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


class EngineFlow(TensorRtLlm):
    needs_open_mpi = True
    reads = ("prompt_logits", "options")
    toolchain = export
    triton = TENSORRTLLM
    build = staticmethod(build)

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        flags, world_size = _flags(settings), engine.parallel.world_size
        scored = None if flags.get("context_fmha") not in (False, "disable") else engine.limits.max_input_len + 1
        tools = {name: installed(name) or "absent" for name in ("tensorrt_llm", "tensorrt")}
        return replace(
            engine,
            # Raise "builder" whenever the same inputs would give another command.
            versions={"format": "1", "builder": "1"} | tools,
            options=msgspec.to_builtins(Options(flags, gpus_per_node(device.ranks or world_size, world_size))),
            max_scored_len=scored if settings.backend.prompt_logits else 0,
        )

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        settings = config.settings
        if not settings.engine:
            findings.add(*_model_problems(engine.model), *_dtype_problems(config, engine, device))
            findings.add(*filter(None, (_fault(*option) for option in (settings.backend.options or {}).items())))
            if how := engine.quantization:
                findings.notes.append(
                    f"{BUILDER} rounds to {how.weights} with one scale for each output channel, not in groups."
                )
            findings.obstruct("build", *_missing_builder(), *_missing_gpu(config, engine))
            # Without the builder, the build has said that TensorRT-LLM is missing.
            findings.obstruct("run", *(_missing_runtime() if find_builder() else []), *missing_mpi())
        else:
            if settings.backend.options and _flags(settings) != Options.of(engine).flags:
                findings.add(
                    "backend.options are not those that the engine was built with. Drop them, or drop engine=."
                )
            findings.obstruct("run", *(self._other_release(config, engine) or _missing_runtime()), *missing_mpi())
        self.note_pool(engine, device, findings)

    def missing(self) -> list[Problem]:
        return _missing_builder() or _missing_runtime() or missing_mpi()

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        from pipeline.backends.trtllm.runner import EngineRuntime

        return EngineRuntime(plan, folder, world)

    def read_foreign(self, folder: Path, file: str) -> ForeignArtifact | None:
        return Foreign(artifact, folder) if (artifact := read_artifact(folder, file)) else None

    def fixed_settings(self, engine: EngineSpec) -> dict[str, Any]:
        return super().fixed_settings(engine) | {"backend.prompt_logits": engine.max_scored_len != 0}

    def _other_release(self, config: Config, engine: EngineSpec) -> list[Problem]:
        version, built_with = installed("tensorrt_llm"), engine.versions.get("tensorrt_llm")
        if not built_with or built_with in (version, "absent"):
            return []
        here = f"{version} is installed" if version else "it is not installed"
        install = f"Try `pip install tensorrt_llm=={built_with}`. "
        if too_old(built_with):
            here, install = f"the oldest that is supported is {OLDEST}", ""
        cause = f"The engine was built by TensorRT-LLM {built_with}, and {here}"
        cause += ". An engine loads only in the release that built it"
        return [Problem(cause, (), install + self.rebuild_advice(config, engine))]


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
        return restated(name, _OWNERS[owned])
    if any(full.startswith(flag) for full in _FIXED):
        return f"backend.options has {name}, but TensorRT-LLM's runner needs that flag as the Plan has it. Drop it."
    if flag.endswith("_plugin") and value in ("float16", "bfloat16", "float32"):
        return f"backend.options has {name}={value}, which states the dtype again. Give it auto, and set dtype."
    if not all(isinstance(each, str | int | float) and not str(each).startswith("--") for each in values):
        return f"backend.options gives {name} a value that is no flag's. Give text, a number, true or false."
    if flag == "tokens_per_block" and not (type(value) is int and value > 1 and value.bit_count() == 1):
        return f"backend.options has {name}={value}, which is not a power of two. Try 32."
    return None


def _model_problems(model: ModelSpec) -> Iterator[Problem]:
    scaling = model.rope.scaling if model.rope else None
    lacking = {
        "attention that is scaled by layer, or not at all": model.attention_scales,
        "Qwen3 with attention_bias": model.family == "qwen3" and model.dense_bias,
        "YaRN with truncate=false": scaling and not scaling.truncate,
    }
    for what in filter(lacking.get, lacking):
        yield Problem(f"TensorRT-LLM's checkpoint cannot describe this model: {what}", [{"backend": "tensorrt"}])


def _dtype_problems(config: Config, engine: EngineSpec, device: Device) -> Iterator[Problem]:
    if not (how := engine.quantization):
        return
    if engine.checkpoint.dtype == "float32":
        cause = (
            f"cannot be combined with {how.weights} weights: TensorRT-LLM's kernels for them compute in half precision"
        )
        yield config.problem("dtype.compute", cause, {"dtype.compute": "float16"})
    for name, usual in (("group_size", device.usual_group_size), ("method", "search")):
        if getattr(how, name) != usual:
            yield config.problem(f"dtype.{name}", f"cannot be used: {BUILDER} quantizes its own way", advice="Drop it")


def _missing_builder() -> list[Problem]:
    if find_builder():
        return []
    if version := installed("tensorrt_llm"):
        cause = f"TensorRT-LLM {version} has no {BUILDER}: the engine flow ended with {LAST_WITH_ENGINES}"
        return [Problem(cause, [{"backend": "trtllm_torch"}], f"Run {_INSTALL}")]
    return [Problem(f"{BUILDER} was not found", (), f"Try {_INSTALL}, or {_EXPORT}")]


def _missing_runtime() -> list[Problem]:
    if (version := installed("tensorrt_llm")) is None:
        return [Problem("TensorRT-LLM is not installed in this environment", (), f"Try {_INSTALL}")]
    return [Problem(f"TensorRT-LLM {version} is older than {OLDEST}", (), f"Try {_INSTALL}")] * too_old(version)


def _missing_gpu(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """The builder times kernels on the GPU that it finds, and the engine runs only on that kind."""
    here, listed = survey(), config.settings.launch.devices
    gpus = list(here.chosen(listed).values())
    if not here.gpus:
        yield Problem(f"{BUILDER} needs a GPU, and this machine has none: {here.why_none}", (), f"Try {_EXPORT}")
    elif len(gpus) < len(set(listed)):
        yield config.problem("launch.devices", f"names a GPU that {BUILDER} would not find here", advice="Drop it")
    elif engine.target and gpus[0].sm != engine.target.sm:
        cause = f"{BUILDER} would build for this {gpus[0].target}, not {engine.target}"
        yield Problem(cause, [{"hardware": "auto"}], f"Use {_EXPORT}")


BACKEND = EngineFlow()
