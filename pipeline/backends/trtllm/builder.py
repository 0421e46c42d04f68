"""Runs `trtllm-build`, then checks what it wrote, since it rewrites limits with no more than a warning."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from pipeline.backends.base import BuildContext
from pipeline.backends.external import visible_devices_env
from pipeline.backends.trtllm.config import read_artifact
from pipeline.backends.trtllm.options import TOKEN_BUDGET, TrtllmOptions, token_budget
from pipeline.backends.trtllm.toolchain import ABSENT, BUILDER, find_builder
from pipeline.errors import Refused
from pipeline.spec.artifacts import EngineSpec
from pipeline.store.digests import digest_of
from pipeline.store.files import to_json
from pipeline.system.processes import ChildProcess
from pipeline.text import join_first

QUANT_ALGOS = {"int8": "W8A16", "int4": "W4A16"}
_DEFAULT_GPUS_PER_NODE = 8

# Flags that take no value. Every other flag that is on or off takes "enable" or "disable".
_SWITCHES = (
    "enable_debug_output",
    "fast_build",
    "gather_context_logits",
    "gather_generation_logits",
    "monitor_memory",
    "strip_plan",
    "weight_sparsity",
    "weight_streaming",
)


def builder_flags(engine: EngineSpec, checkpoint_dir: str, output_dir: str) -> list[list[str]]:
    """Returns each flag of trtllm-build, followed by its values. No limit is left to a default."""
    flags = {
        "checkpoint_dir": checkpoint_dir,
        "output_dir": output_dir,
        **msgspec.structs.asdict(engine.limits),
        TOKEN_BUDGET: token_budget(engine),
        "kv_cache_type": "paged",
        "gather_context_logits": engine.max_scored_len != 0,
    }
    flags |= TrtllmOptions.of(engine).flags or {}
    return [_format_flag(name, value) for name, value in flags.items() if value or name not in _SWITCHES]


def _format_flag(name: str, value: Any) -> list[str]:
    """Returns one flag and its values as command-line arguments."""
    if name in _SWITCHES:
        return [f"--{name}"]
    if isinstance(value, bool):
        return [f"--{name}", "enable" if value else "disable"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *map(str, values)]


def gpus_per_node(ranks_per_host: int, world_size: int) -> int:
    """Returns `gpus_per_node`, from which TensorRT-LLM tells which ranks share a host.

    For several hosts that is the ranks on each. For one it is TensorRT-LLM's default, or the world size if that is
    larger.
    """
    if ranks_per_host < world_size:
        return ranks_per_host
    return max(world_size, _DEFAULT_GPUS_PER_NODE)


def builder_config(engine: EngineSpec, checkpoint: Path, node_size: int) -> bytes:
    """Returns the checkpoint's config.json, plus the settings that trtllm-build reads there and has no flag for."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    config["quantization"]["quant_algo"] = QUANT_ALGOS.get(engine.precision)  # it quantizes float weights itself
    config["mapping"]["gpus_per_node"] = node_size
    return to_json(config)


def engine_release(engine: EngineSpec, folder: Path | None = None) -> str | None:
    """Returns the release of TensorRT-LLM that built the engine or will build it, or None if that is unknown.

    The config.json in `folder` overrides the spec, since trtllm-build may be a script that calls another environment's.
    """
    artifact = read_artifact(folder) if folder else None
    release = (artifact and artifact.version) or engine.versions.get("tensorrt_llm")
    return None if release == ABSENT else release


def build_engine(engine: EngineSpec, context: BuildContext) -> None:
    """Runs trtllm-build into `context.folder`. Raises Failed if it fails, or builds anything but the planned engine."""
    log = context.new_log(f"{BUILDER}-{digest_of(engine)}")
    with TemporaryDirectory(dir=context.folder) as scratch:
        staged = Path(scratch)
        _stage_checkpoint(engine, context.checkpoint, staged)

        command = [find_builder() or BUILDER]
        for flag in builder_flags(engine, scratch, str(context.folder)):
            command += flag
        if "output_timing_cache" not in (TrtllmOptions.of(engine).flags or {}):  # or it lands in the user's folder
            command += ["--output_timing_cache", str(staged / "model.cache")]

        context.report_status(f"running {BUILDER}; its log is {log}")
        log.write_text(shlex.join(command) + "\n")
        with ChildProcess(command, BUILDER, log, visible_devices_env(context.devices)) as builder:
            if builder.process.wait():
                raise builder.exit_failure()

    mismatches = list(_mismatches(engine, context.folder))
    if mismatches:
        raise builder.failure(f"did not build what was planned: {'; '.join(mismatches)}.")
    log.rename(context.folder / "build.log")


def _stage_checkpoint(engine: EngineSpec, checkpoint: Path, staged: Path) -> None:
    """Fills `staged` with the config.json for trtllm-build, and links to the checkpoint's weights."""
    node_size = TrtllmOptions.of(engine).gpus_per_node or _DEFAULT_GPUS_PER_NODE
    (staged / "config.json").write_bytes(builder_config(engine, checkpoint, node_size))
    for file in checkpoint.glob("rank*.safetensors"):
        (staged / file.name).symlink_to(file)


def _mismatches(engine: EngineSpec, folder: Path) -> Iterator[str]:
    """Yields each way in which the engine in the folder falls short of the planned one."""
    try:
        built = read_artifact(folder)
    except Refused as refusal:
        yield refusal.problems[0]
        return
    if built is None or built.build is None:
        yield "it wrote no engine's config.json"
        return

    missing = built.missing_files(folder)
    if missing:
        yield f"it did not write {join_first(missing)}"

    must_match = {
        "the layout": (built.parallel, engine.parallel),
        "the release": (built.version, engine_release(engine) or built.version),
        "the dtype": (built.dtype, engine.checkpoint.dtype),
        "quant_algo": (built.quant_algo, QUANT_ALGOS.get(engine.precision)),
        "gather_context_logits": (built.build.prompt_logits, engine.max_scored_len != 0),
    }
    for name, (actual, planned) in must_match.items():
        if actual != planned:
            yield f"{name} is {actual}, not {planned}"

    minimums = msgspec.structs.asdict(engine.limits) | {TOKEN_BUDGET: token_budget(engine)}
    for name, minimum in minimums.items():
        limit = getattr(built.build, name) or 0
        if limit < minimum:
            yield f"{name} came out as {limit:,}, not {minimum:,}"

    longest_prompt, _ = built.build.longest_prompt
    if longest_prompt < engine.limits.max_input_len:
        yield f"the longest prompt came out as {longest_prompt:,}, not {engine.limits.max_input_len:,}"
