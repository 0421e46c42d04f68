"""A TensorRT-LLM engine that someone else built. Its config.json stands in for a manifest."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.structs import asdict, replace

from pipeline.backends.trtllm.builder import QUANT_ALGOS
from pipeline.backends.trtllm.config import BuildConfig, TrtllmArtifact
from pipeline.backends.trtllm.export import mpirun_command
from pipeline.backends.trtllm.options import TrtllmOptions, weight_bits
from pipeline.backends.trtllm.toolchain import BUILDER, is_too_old
from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.models.resolve import Model, resolve_model, with_stated_tokenizer
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import UNAVAILABLE_WEIGHTS, CheckpointSpec, EngineSpec, Limits, Quantization, Source
from pipeline.spec.base import Dtype
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.store.digests import digest_of
from pipeline.text import Line, Section, join_first, pluralize, short_path

# What the two configs of one model must agree on. Families differ in how they count the others.
_COMPARED_SIZES = ("hidden_size", "num_layers", "num_heads")
_MAX_VOCAB_PADDING = 1024
_NEW_ENGINE = {"engine": None}


class ForeignTrtllmArtifact(NamedTuple):
    """A TensorRT-LLM engine or checkpoint that has no manifest of ours, and its folder."""

    artifact: TrtllmArtifact
    folder: Path

    def describe(self, config: Config, findings: Findings) -> tuple[EngineSpec, Model]:
        """Returns the specs of the engine and its model, and adds notes on its use and obstacles to loading it.

        Raises Refused if the artifact cannot generate text, or if `model.source` is not its model.
        """
        artifact = self.artifact
        build, limits, shape = _check_decoder(config, artifact)
        model = _resolve_engine_model(config, self.folder, shape, findings)
        # A sequence cannot exceed the model's positions, whatever the builder was told.
        max_seq_len = min(limits.max_seq_len, model.spec.max_positions)
        limits = replace(limits, max_seq_len=max_seq_len, max_input_len=min(limits.max_input_len, max_seq_len - 1))

        dtype = cast(Dtype, artifact.dtype)
        flags = None if build.fused_attention else {"context_fmha": False}
        spec = EngineSpec(
            checkpoint=CheckpointSpec(model.weights, model.adapter, model.spec, artifact.parallel, dtype, versions={}),
            backend="trtllm",
            limits=limits,
            quantization=_nearest_quantization(artifact.quant_algo, findings),
            tokenizer=digest_of(model.tokenizer_files) if model.tokenizer_files else None,
            end_token_ids=model.end_token_ids,
            versions={"tensorrt_llm": artifact.version} if artifact.version else {},
            options=msgspec.to_builtins(TrtllmOptions(flags, max_num_tokens=build.max_num_tokens)),
            max_scored_len=limits.max_input_len + 1 if build.prompt_logits else 0,
            generation_config=model.generation_config,
        )
        findings.notes += _usage_notes(artifact)
        for cause in _load_obstacles(artifact, build, self.folder):
            findings.add_obstacles("run", config.problem("engine", cause, _NEW_ENGINE))
        return spec, model

    def facts(self) -> dict[str, Any]:
        """Returns what `pipeline inspect --json` prints."""
        artifact = self.artifact
        return asdict(artifact) | {
            "world_size": artifact.world_size,
            "limits": artifact.build and artifact.build.limits,
            "missing_files": artifact.missing_files(self.folder),
            "commands": _commands(artifact, short_path(self.folder)),
            "notes": _usage_notes(artifact),
        }

    def section(self) -> Section:
        """Returns what `pipeline inspect` prints."""
        artifact = self.artifact
        lines = [
            Line("model", _format_model(artifact)),
            Line("ranks", _format_ranks(artifact)),
            Line("dtype", " · ".join(filter(None, [artifact.dtype, artifact.quant_algo]))),
        ]
        build = artifact.build
        if build:
            logits = "with prompt logits" if build.prompt_logits else "no prompt logits"
            lines.append(Line("limits", _format_limits(build)))
            lines.append(Line("built", f"{build.kv_cache} KV cache · {logits}"))

        missing = artifact.missing_files(self.folder)
        if missing:
            lines.append(Line("files", f"missing {join_first(missing)}", "yellow"))
        else:
            lines.append(Line("files", join_first(artifact.rank_files)))
        for label, command in _commands(artifact, short_path(self.folder)).items():
            lines.append(Line(label, command, wrap=False))
        lines += [Line("note", note, "yellow") for note in _usage_notes(artifact)]

        title = f"TensorRT-LLM {artifact.kind}"
        if artifact.legacy:
            title += " in the form of 2023"
        elif artifact.version:
            title += f" from {artifact.version}"
        return Section(title, lines)


def _check_decoder(config: Config, artifact: TrtllmArtifact) -> tuple[BuildConfig, Limits, ModelSpec]:
    """Returns the engine's build config, limits and shape. Raises Refused unless it is a decoder that we can run."""
    build = artifact.build
    sizes = artifact.sizes
    layout = artifact.parallel
    if build is None:
        cause = "is a TensorRT-LLM checkpoint, not an engine"
        raise Refused(config.problem("engine", cause, advice=f"Give what {BUILDER} made from it"))
    if build.limits is None or sizes is None:
        cause = f"is a {artifact.architecture} engine, which generates no text"
        raise Refused(config.problem("engine", cause, advice="Give a decoder's"))
    if artifact.cp > 1 or artifact.dtype not in FLOAT_BYTES:
        feature = f"cp_size={artifact.cp}" if artifact.cp > 1 else f"dtype {artifact.dtype}"
        raise Refused(config.problem("engine", f"was built with {feature}, which is not supported", _NEW_ENGINE))
    if sizes.num_heads % sizes.num_kv_heads or layout.tp > sizes.num_heads or layout.pp > sizes.num_layers:
        raise Refused(config.problem("engine", "has heads, layers and a mapping that do not fit together", _NEW_ENGINE))
    shape = ModelSpec(artifact.architecture, **asdict(sizes), max_positions=build.limits.max_seq_len, norm_eps=1e-5)
    return build, build.limits, shape


def _nearest_quantization(quant_algo: str | None, findings: Findings) -> Quantization | None:
    """Returns our int4 or int8, whichever has the engine's bits, or None for floats.

    Adds a note if the engine's scheme is not that very one.
    """
    if not quant_algo:
        return None
    quantization = Quantization("int4" if weight_bits(quant_algo) == 4 else "int8", group_size=32, method="search")
    if quant_algo not in QUANT_ALGOS.values():
        findings.notes.append(f"The engine is {quant_algo}. Its forecast and thresholds are {quantization.weights}'s.")
    return quantization


def _format_model(artifact: TrtllmArtifact) -> str:
    """Returns the architecture as text, with its dimensions if the config has them."""
    sizes = artifact.sizes
    if not sizes:
        return artifact.architecture
    return f"{artifact.architecture} · {sizes.num_layers} layers · {sizes.num_heads} heads · {sizes.hidden_size:,} wide"


def _format_ranks(artifact: TrtllmArtifact) -> str:
    """Returns the layout as text, such as "tp 2 × pp 1 = 2 ranks"."""
    layout = f"tp {artifact.parallel.tp} × pp {artifact.parallel.pp}"
    if artifact.cp > 1:
        layout += f" × cp {artifact.cp}"
    return f"{layout} = {pluralize(artifact.world_size, 'rank')}"


def _format_limits(build: BuildConfig) -> str:
    """Returns the limits that the builder recorded, as text."""
    limits = {
        "batch": build.max_batch_size,
        "input": build.longest_prompt[0],
        "sequence": build.max_seq_len,
        "beams": build.max_beam_width,
        "tokens a step": build.max_num_tokens,
    }
    return " · ".join(f"{name} {value:,}" for name, value in limits.items() if value)


def _commands(artifact: TrtllmArtifact, folder: str) -> dict[str, str]:
    """Returns commands by label: "builder" for a checkpoint; "launch", and any of "triton" and "run", otherwise."""
    if not artifact.build:
        return {"builder": shlex.join([BUILDER, "--checkpoint_dir", folder, "--output_dir", "ENGINE"])}
    commands = {"launch": f"{mpirun_command(artifact.world_size)} python3 run.py --engine_dir {shlex.quote(folder)}"}
    if not artifact.build.limits:
        return commands

    commands["triton"] = f"launch_triton_server.py --world_size {artifact.world_size}"
    is_outdated = artifact.legacy or (artifact.version and is_too_old(artifact.version))
    if not is_outdated and artifact.cp == 1:
        commands["run"] = shlex.join(["pipeline", "run", f"engine={folder}", "model.source=MODEL"])
    return commands


def _usage_notes(artifact: TrtllmArtifact) -> list[str]:
    """Returns notes on an engine's ranks, batch, beams and longest prompt, or no notes for a checkpoint.

    TensorRT-LLM's own runners report these limits only as bare assertions.
    """
    layout = artifact.parallel
    build = artifact.build
    if build is None:
        return []
    wrong_launch = "A larger -n or --world_size"
    if artifact.world_size > 1:
        wrong_launch = "One plain process, or Triton's default --world_size 1,"
    ranks = pluralize(artifact.world_size, "MPI rank")
    prompts = pluralize(build.max_batch_size, "prompt")
    notes = [
        f"It is built for tp {layout.tp} × pp {layout.pp}, so it loads in exactly {ranks}. "
        f'{wrong_launch} fails with "mpiSize == tp * pp".',
        f"It takes {prompts} at once. Upstream's run.py makes one batch of all the lines of a file, and more fail an "
        "assertion on max_batch_size; `pipeline run` splits them.",
    ]
    if build.max_seq_len is None:
        return notes

    if build.max_beam_width is None:
        notes.append("It does not record a beam width, so it is taken to have the builder's default, 1.")
    if (build.max_beam_width or 1) == 1:
        notes.append("It is built for 1 beam. More fail, in 2023's runtime with a shape error on cache_indirection.")
    longest, field = build.longest_prompt
    if longest != build.max_input_len:
        notes.append(
            f"Its longest prompt is {pluralize(longest, 'token')}, set by {field}. Its max_input_len of "
            f"{build.max_input_len:,} binds only a ModelRunnerCpp that is given no other."
        )
    return notes


def _load_obstacles(artifact: TrtllmArtifact, build: BuildConfig, folder: Path) -> Iterator[str]:
    """Yields each reason why `ModelRunnerCpp` could not load the engine."""
    missing = artifact.missing_files(folder)
    if missing:
        yield f"lacks {join_first(missing)}, so it was not copied or built in full"
    if artifact.legacy:
        yield "is in the form of 2023, which only TensorRT-LLM 0.7 and older load"
    elif build.kv_cache != "paged" or not build.packed:
        yield "was built without a paged KV cache or packed input, and ModelRunnerCpp needs both"


def _resolve_engine_model(config: Config, folder: Path, shape: ModelSpec, findings: Findings) -> Model:
    """Returns the model that the engine was built from, which has the tokenizer, end tokens and reference.

    Raises Refused if `model.source` is unusable or has other sizes. Without that setting, the model has only the
    engine's shape and the tokenizer of `model.tokenizer`. With neither, an obstacle to running is added.
    """
    settings = config.settings.model
    if not config.stated("model.source"):
        shape_only = Model(Source(str(folder)), shape, UNAVAILABLE_WEIGHTS)
        if settings.tokenizer:
            return with_stated_tokenizer(settings, shape_only, findings)
        findings.add_obstacles(
            "run", "A TensorRT-LLM engine has no tokenizer. Give the model that it was built from as model.source."
        )
        return shape_only

    try:
        model = resolve_model(settings, findings)
    except Refused as refusal:
        advice = "To run the engine with no reference, give its tokenizer as model.tokenizer, and no model.source"
        unusable = config.problem("model.source", "cannot be the engine's reference", advice=advice)
        raise Refused(*refusal.details, unusable) from None
    _check_same_shape(config, model.spec, shape)
    return model


def _check_same_shape(config: Config, model: ModelSpec, engine_shape: ModelSpec) -> None:
    """Raises Refused if the model's sizes are not the engine's. The engine's vocabulary may be padded."""
    differing = [name for name in _COMPARED_SIZES if getattr(model, name) != getattr(engine_shape, name)]
    if not 0 <= engine_shape.vocab_size - model.vocab_size < _MAX_VOCAB_PADDING:
        differing.append("vocab_size")
    if differing:
        pairs = [f"{name} {getattr(model, name):,} against {getattr(engine_shape, name):,}" for name in differing]
        cause = f"is not the model that the engine was built from: {', '.join(pairs)}"
        raise Refused(config.problem("model.source", cause, advice="Give that one"))
