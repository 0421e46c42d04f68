"""Rules that settings must meet, and settings that would have no effect."""

import os
from pathlib import Path

from pipeline.config.compose import Config
from pipeline.errors import Refused
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.findings import Findings
from pipeline.spec.model import ModelSpec
from pipeline.spec.work import Generation


def check_layout(config: Config, model: ModelSpec, findings: Findings) -> None:
    layout = config.settings.parallel
    most_tp, what = min((model.num_heads, "attention heads"), (model.intermediate_size, "MLP channels"))
    for key, ways, most, of in (("tp", layout.tp, most_tp, what), ("pp", layout.pp, model.num_layers, "layers")):
        if ways > most:
            findings.add(
                f"{config.cite(f'parallel.{key}')} exceeds the model's {most} {of}. Try parallel.{key}={most}."
            )


def check_generation(generation: Generation, model: ModelSpec) -> None:
    if generation.num_beams > 1 and generation.temperature > 0:
        raise Refused(
            f"generation.num_beams={generation.num_beams} searches, and generation.temperature="
            f"{generation.temperature} samples; they cannot be combined. Try generation.temperature=0."
        )
    if generation.num_beams > model.vocab_size:
        raise Refused(
            f"generation.num_beams={generation.num_beams} exceeds the vocabulary of {model.vocab_size:,} tokens. "
            "Try generation.num_beams=4."
        )


def check_scoring(tokens: int, engine: EngineSpec) -> None:
    """That the engine can score a text of this length, given that it is within max_seq_len."""
    if engine.max_scored_len == 0:
        raise Refused(
            "The engine gives no prompt logits, so it cannot score. Build it with --gather_context_logits, "
            "which here is backend.prompt_logits=true."
        )
    if tokens > (engine.max_scored_len or tokens):
        raise Refused(
            f"The engine scores a text as one prompt, of up to {engine.max_scored_len:,} tokens, and this has "
            f"{tokens:,}. Score a shorter one, or build it for longer prompts."
        )


def note_idle_settings(config: Config, findings: Findings) -> None:
    settings = config.settings
    # For each reason: whether it applies, and the keys that it leaves idle, with their neutral values.
    idle: dict[str, tuple[bool, dict[str, object]]] = {
        "with greedy decoding. Set generation.temperature above 0 to sample": (
            settings.generation.temperature == 0,
            {"generation.top_k": 0, "generation.top_p": 1, "generation.seed": 0},
        ),
        "without beams. Set generation.num_beams": (
            settings.generation.num_beams == 1,
            {"generation.length_penalty": 1},
        ),
        "without dtype=int8 or int4": (
            settings.dtype.weights == "auto",
            {"dtype.group_size": "auto", "dtype.method": "search"},
        ),
        "without backend=trtllm": (
            settings.backend.name != "trtllm" and not settings.engine,
            {"backend.prompt_logits": True},
        ),
        "without prompts.file": (not settings.prompts.file, {"prompts.format": "auto", "prompts.column": None}),
    }
    values = config.values
    for why, (applies, neutral) in idle.items():
        findings.notes += [
            f"{config.cite(key)} has no effect {why}." for key in neutral if applies and values[key] != neutral[key]
        ]


def check_writable(key: str, folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = "cannot be written to" if nearest.is_dir() else "is not a folder"
        raise Refused(f"{key}={folder} cannot be used: {nearest} {cause}. Give another {key}.")
