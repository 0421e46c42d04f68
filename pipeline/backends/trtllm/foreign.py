"""A TensorRT-LLM engine that someone else built. Its config.json stands in for a manifest."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.structs import asdict, replace

from pipeline.backends.trtllm.builder import QUANT_ALGOS
from pipeline.backends.trtllm.config import Artifact, Build
from pipeline.backends.trtllm.export import mpirun_command
from pipeline.backends.trtllm.options import TrtllmOptions, weight_bits
from pipeline.backends.trtllm.toolchain import BUILDER, is_too_old
from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.models.resolve import Model, resolve_model, with_stated_tokenizer
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import UNAVAILABLE_WEIGHTS, CheckpointSpec, EngineSpec, Quantization, Source
from pipeline.spec.base import Dtype
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.store.digests import digest_of
from pipeline.text import Line, Section, join_first, pluralize, short_path

# What the two configs of one model must agree on. Families differ in how they count the others.
_COMPARED = ("hidden_size", "num_layers", "num_heads")
_VOCAB_PADDING = 1024
_NEW_ENGINE = {"engine": None}


class Foreign(NamedTuple):
    artifact: Artifact
    folder: Path

    def describe(self, config: Config, findings: Findings) -> tuple[EngineSpec, Model]:
        return _describe(config, self.folder, self.artifact, findings)

    def facts(self) -> dict[str, Any]:
        artifact = self.artifact
        return asdict(artifact) | {
            "world_size": artifact.world_size,
            "limits": artifact.build and artifact.build.limits,
            "missing_files": artifact.missing(self.folder),
            "commands": _commands(artifact, short_path(self.folder)),
            "notes": pitfalls(artifact),
        }

    def section(self) -> Section:
        artifact = self.artifact
        layout, sizes, missing = artifact.parallel, artifact.sizes, artifact.missing(self.folder)
        shape = (
            [f"{sizes.num_layers} layers", f"{sizes.num_heads} heads", f"{sizes.hidden_size:,} wide"] if sizes else []
        )
        ways = f"tp {layout.tp} × pp {layout.pp}" + f" × cp {artifact.cp}" * (artifact.cp > 1)
        lines = [
            Line("model", " · ".join([artifact.architecture, *shape])),
            Line("ranks", f"{ways} = {pluralize(artifact.world_size, 'rank')}"),
            Line("dtype", " · ".join(filter(None, [artifact.dtype, artifact.quant_algo]))),
        ]
        if build := artifact.build:
            logits = f"{'with' if build.prompt_logits else 'no'} prompt logits"
            lines += [Line("limits", _limits(build)), Line("built", f"{build.kv_cache} KV cache · {logits}")]
        lines.append(
            Line("files", f"missing {join_first(missing)}", "yellow")
            if missing
            else Line("files", join_first(artifact.rank_files))
        )
        lines += [Line(*command, wrap=False) for command in _commands(artifact, short_path(self.folder)).items()]
        lines += [Line("note", note, "yellow") for note in pitfalls(artifact)]
        made_by = " in the form of 2023" if artifact.legacy else f" from {artifact.version}" * bool(artifact.version)
        return Section(f"TensorRT-LLM {artifact.kind}{made_by}", lines)


def _describe(config: Config, path: Path, artifact: Artifact, findings: Findings) -> tuple[EngineSpec, Model]:
    build = artifact.build
    if build is None:
        cause, advice = "is a TensorRT-LLM checkpoint, not an engine", f"Give what {BUILDER} made from it"
        raise Refused(config.problem("engine", cause, advice=advice))
    if build.limits is None or artifact.sizes is None:
        cause = f"is a {artifact.architecture} engine, which generates no text"
        raise Refused(config.problem("engine", cause, advice="Give a decoder's"))
    if artifact.cp > 1 or artifact.dtype not in FLOAT_BYTES:
        what = f"cp_size={artifact.cp}" if artifact.cp > 1 else f"dtype {artifact.dtype}"
        raise Refused(config.problem("engine", f"was built with {what}, which is not supported", _NEW_ENGINE))
    sizes, layout = artifact.sizes, artifact.parallel
    if sizes.num_heads % sizes.num_kv_heads or layout.tp > sizes.num_heads or layout.pp > sizes.num_layers:
        raise Refused(config.problem("engine", "has heads, layers and a mapping that do not fit together", _NEW_ENGINE))

    shape = ModelSpec(artifact.architecture, **asdict(sizes), max_positions=build.limits.max_seq_len, norm_eps=1e-5)
    model = _model(config, path, shape, findings)
    # The longest prompt cannot exceed the model's positions, whatever the builder was told.
    seq_len = min(build.limits.max_seq_len, model.spec.max_positions)
    limits = replace(build.limits, max_seq_len=seq_len, max_input_len=min(build.limits.max_input_len, seq_len - 1))
    quantization = None
    if algo := artifact.quant_algo:
        quantization = Quantization("int4" if weight_bits(algo) == 4 else "int8", 32, "search")
        if algo not in QUANT_ALGOS.values():
            findings.notes.append(f"The engine is {algo}. Its forecast and thresholds are {quantization.weights}'s.")
    unfused = None if build.fused_attention else {"context_fmha": False}
    spec = EngineSpec(
        CheckpointSpec(model.weights, model.adapter, model.spec, layout, cast(Dtype, artifact.dtype), {}),
        "trtllm",
        limits,
        quantization,
        digest_of(model.tokenizer_files) if model.tokenizer_files else None,
        model.end_token_ids,
        versions={"tensorrt_llm": artifact.version} if artifact.version else {},
        options=msgspec.to_builtins(TrtllmOptions(unfused, max_num_tokens=build.max_num_tokens)),
        max_scored_len=limits.max_input_len + 1 if build.prompt_logits else 0,
        generation_config=model.generation_config,
    )
    findings.notes += pitfalls(artifact)
    findings.add_obstacles(
        "run", *(config.problem("engine", cause, _NEW_ENGINE) for cause in _unloadable(artifact, build, path))
    )
    return spec, model


def _limits(build: Build) -> str:
    limits = {
        "batch": build.max_batch_size,
        "input": build.longest_prompt[0],
        "sequence": build.max_seq_len,
        "beams": build.max_beam_width,
        "tokens a step": build.max_num_tokens,
    }
    return " · ".join(f"{name} {value:,}" for name, value in limits.items() if value)


def _commands(artifact: Artifact, folder: str) -> dict[str, str]:
    if not artifact.build:
        return {"builder": shlex.join(["trtllm-build", "--checkpoint_dir", folder, "--output_dir", "ENGINE"])}
    commands = {"launch": f"{mpirun_command(artifact.world_size)} python3 run.py --engine_dir {shlex.quote(folder)}"}
    if artifact.build.limits:
        commands["triton"] = f"launch_triton_server.py --world_size {artifact.world_size}"
        if not (artifact.legacy or artifact.cp > 1 or (artifact.version and is_too_old(artifact.version))):
            commands["run"] = shlex.join(["pipeline", "run", f"engine={folder}", "model.source=MODEL"])
    return commands


def pitfalls(artifact: Artifact) -> list[str]:
    """For each bare assertion that upstream's runners would meet this engine with, the cause."""
    layout, build, ranks = artifact.parallel, artifact.build, artifact.world_size
    if build is None:
        return []
    alone = "One plain process, or Triton's default --world_size 1," if ranks > 1 else "A larger -n or --world_size"
    found = [
        f"It is built for tp {layout.tp} × pp {layout.pp}, so it loads in exactly {pluralize(ranks, 'MPI rank')}. "
        f'{alone} fails with "mpiSize == tp * pp".',
        f"It takes {pluralize(build.max_batch_size, 'prompt')} at once. Upstream's run.py makes one batch of all the lines "
        "of a file, and more fail an assertion on max_batch_size; `pipeline run` splits them.",
    ]
    if build.max_seq_len is None:
        return found
    if build.max_beam_width is None:
        found.append("It does not record a beam width, so it is taken to have the builder's default, 1.")
    if (build.max_beam_width or 1) == 1:
        found.append("It is built for 1 beam. More fail, in 2023's runtime with a shape error on cache_indirection.")
    longest, source = build.longest_prompt
    if longest != build.max_input_len:
        found.append(
            f"Its longest prompt is {pluralize(longest, 'token')}, set by {source}. Its max_input_len of "
            f"{build.max_input_len:,} binds only a ModelRunnerCpp that is given no other."
        )
    return found


def _unloadable(artifact: Artifact, build: Build, path: Path) -> Iterator[str]:
    if missing := artifact.missing(path):
        yield f"lacks {join_first(missing)}, so it was not copied or built in full"
    if artifact.legacy:
        yield "is in the form of 2023, which only TensorRT-LLM 0.7 and older load"
    elif build.kv_cache != "paged" or not build.packed:
        yield "was built without a paged KV cache or packed input, and ModelRunnerCpp needs both"


def _model(config: Config, path: Path, shape: ModelSpec, findings: Findings) -> Model:
    """An engine has no tokenizer, end tokens or reference. The model that it was built from has."""
    settings = config.settings.model
    if not config.stated("model.source"):
        bare = Model(Source(str(path)), shape, UNAVAILABLE_WEIGHTS)
        if settings.tokenizer:
            return with_stated_tokenizer(settings, bare, findings)
        findings.add_obstacles(
            "run", "A TensorRT-LLM engine has no tokenizer. Give the model that it was built from as model.source."
        )
        return bare
    try:
        model = resolve_model(settings, findings)
    except Refused as refusal:
        hint = "To run the engine with no reference, give its tokenizer as model.tokenizer, and no model.source."
        raise Refused(f"{refusal.problems[0]} {hint}", *refusal.details[1:]) from None
    differing = [name for name in _COMPARED if getattr(model.spec, name) != getattr(shape, name)]
    differing += ["vocab_size"] * (not 0 <= shape.vocab_size - model.spec.vocab_size < _VOCAB_PADDING)
    if differing:
        pairs = ", ".join(
            f"{name} {getattr(model.spec, name):,} against {getattr(shape, name):,}" for name in differing
        )
        cause = f"is not the model that the engine was built from: {pairs}"
        raise Refused(config.problem("model.source", cause, advice="Give that one"))
    return model
