"""Calls `trtllm-build`, and believes only what it wrote: it rewrites limits and merely warns."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from pipeline.backends import BuildContext
from pipeline.backends.trtllm.config import read_artifact
from pipeline.backends.trtllm.memory import TOKEN_BUDGET, Options, token_budget
from pipeline.backends.trtllm.toolchain import BUILDER, find_builder, showing
from pipeline.errors import Refused
from pipeline.spec.artifacts import EngineSpec
from pipeline.store.digests import digest_of
from pipeline.store.files import to_json
from pipeline.system.processes import Child
from pipeline.text import join_first

QUANT_ALGOS = {"int8": "W8A16", "int4": "W4A16"}
_GPUS_PER_NODE = 8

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


def build_command(engine: EngineSpec, checkpoint: str, output: str) -> list[list[str]]:
    """The program, then each flag with its values. No limit is left to a default."""
    flags = {
        "checkpoint_dir": checkpoint,
        "output_dir": output,
        **msgspec.structs.asdict(engine.limits),
        TOKEN_BUDGET: token_budget(engine),
        "kv_cache_type": "paged",
        "gather_context_logits": engine.max_scored_len != 0,
    }
    return [[BUILDER], *_words(flags | (Options.of(engine).flags or {}))]


def _words(flags: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, value in flags.items():
        if name in _SWITCHES:
            yield from [[f"--{name}"]] if value else []
        elif isinstance(value, bool):
            yield [f"--{name}", "enable" if value else "disable"]
        else:
            yield [f"--{name}", *map(str, value if isinstance(value, list) else [value])]


def gpus_per_node(ranks_per_host: int, world_size: int) -> int:
    """Upstream tells from it which ranks share a host. Its default serves for one host with no more than that."""
    return max(world_size, _GPUS_PER_NODE) if ranks_per_host >= world_size else ranks_per_host


def builder_config(engine: EngineSpec, checkpoint: Path, node_size: int) -> bytes:
    """The checkpoint's config.json, with what `trtllm-build` reads there and has no flag for."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    config["quantization"]["quant_algo"] = QUANT_ALGOS.get(engine.precision)  # it quantizes float weights itself
    config["mapping"]["gpus_per_node"] = node_size
    return to_json(config)


def built_with(engine: EngineSpec, folder: Path | None = None) -> str | None:
    """The release. An engine's config.json knows best: a builder may be a script that calls another."""
    built = read_artifact(folder) if folder else None
    release = (built and built.version) or engine.versions.get("tensorrt_llm")
    return None if release == "absent" else release


def build(engine: EngineSpec, context: BuildContext) -> None:
    options, log = Options.of(engine), context.new_log(f"{BUILDER}-{digest_of(engine)}")
    with TemporaryDirectory(dir=context.folder) as scratch:
        staged = Path(scratch)
        config = builder_config(engine, context.checkpoint, options.gpus_per_node or _GPUS_PER_NODE)
        (staged / "config.json").write_bytes(config)
        for file in context.checkpoint.glob("rank*.safetensors"):
            (staged / file.name).symlink_to(file)
        flags = build_command(engine, scratch, str(context.folder))[1:]
        command = [find_builder() or BUILDER, *(word for flag in flags for word in flag)]
        if "output_timing_cache" not in (options.flags or {}):  # or it lands in the user's folder
            command += ["--output_timing_cache", str(staged / "model.cache")]
        context.doing(f"running {BUILDER}; its log is {log}")
        log.write_text(shlex.join(command) + "\n")
        with Child(command, BUILDER, log, showing(context.devices)) as builder:
            if builder.process.wait():
                raise builder.ended()
    if faults := list(_faults(engine, context.folder)):
        raise builder.failed(f"did not build what was planned: {'; '.join(faults)}.")
    log.rename(context.folder / "build.log")


def _faults(engine: EngineSpec, folder: Path) -> Iterator[str]:
    try:
        built = read_artifact(folder)
    except Refused as refusal:
        yield refusal.problems[0]
        return
    if built is None or built.build is None:
        yield "it wrote no engine's config.json"
        return
    if missing := built.missing(folder):
        yield f"it did not write {join_first(missing)}"
    same = {
        "the layout": (built.parallel, engine.parallel),
        "the release": (built.version, built_with(engine) or built.version),
        "the dtype": (built.dtype, engine.checkpoint.dtype),
        "quant_algo": (built.quant_algo, QUANT_ALGOS.get(engine.precision)),
        "gather_context_logits": (built.build.prompt_logits, engine.max_scored_len != 0),
    }
    yield from (f"{name} is {got}, not {planned}" for name, (got, planned) in same.items() if got != planned)
    least = msgspec.structs.asdict(engine.limits) | {TOKEN_BUDGET: token_budget(engine)}
    for name, planned in least.items():
        if (got := getattr(built.build, name) or 0) < planned:
            yield f"{name} came out as {got:,}, not {planned:,}"
    if (longest := built.build.longest_prompt[0]) < engine.limits.max_input_len:
        yield f"the longest prompt came out as {longest:,}, not {engine.limits.max_input_len:,}"
