"""Finds where a script's commands disagree with each other, and the settings that resolve each disagreement."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.importing import programs
from pipeline.importing.flags import FLOAT_DTYPES
from pipeline.importing.steps import FlagValue, ScriptStep
from pipeline.text import MIB, pluralize

_MAX_LINE_CHARACTERS = 64 * MIB  # the most that is read of a prompt file at a time


@dataclass(frozen=True)
class Mismatch:
    """A disagreement between two flags."""

    note: str
    fix: Mapping[str, object] = field(default_factory=dict)  # changes to the recipe's settings. None removes one
    is_certain: bool = True  # False if it depends on something outside the script, such as a missing file


class _EngineRanks(NamedTuple):
    """The number of ranks that an engine is built for."""

    number: int
    flags: str  # the flags that set the number, as notes quote them


def find_mismatches(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields the disagreements among the step's own flags, and between those and its producers' flags."""
    yield from _check_world_size(step)
    yield from _check_restated_values(step)
    yield from _check_plugin_dtypes(step)
    yield from _check_weight_only(step)
    yield from _check_started_ranks(step)
    yield from _check_visible_gpus(step)
    yield from _check_beam_width(step)
    yield from _check_input_limit(step)
    yield from _check_output_length(step)
    yield from _check_truncation_length(step)
    yield from _check_prompt_count(step)


def _engine_ranks(step: ScriptStep) -> _EngineRanks | None:
    """Returns tp × pp of the step's engine, with the flags that set them, or None if either is not a known number."""
    tp = _engine_number(step, "parallel.tp")
    pp = _engine_number(step, "parallel.pp")
    if not tp or not pp:
        return None
    shown = [flag.shown for flag in (tp, pp) if flag.value > 1] or [tp.shown]
    return _EngineRanks(tp.value * pp.value, f"{tp.program} {' '.join(shown)} ({tp.place})")


def _engine_number(step: ScriptStep, key: str) -> FlagValue | None:
    """Returns the flag or default that gives `key` for the step's engine, or None unless its value is an integer."""
    flag = step.engine_value(key)
    if flag and isinstance(flag.value, int):
        return flag
    return None


def _check_world_size(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if --world_size is not tp × pp."""
    world_size = step.known_value(programs.WORLD_SIZE)
    ranks = _engine_ranks(step)
    if world_size and ranks and world_size.value != ranks.number:
        yield Mismatch(
            f"{ranks.flags} makes {pluralize(ranks.number, 'rank')}, but {world_size} says {world_size.value}."
        )


def _check_restated_values(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch for each flag that changes an earlier step's layout, or raises one of its limits."""
    if not step.producer:
        return
    for key, flag in step.given.items():
        built = step.producer.engine_value(key)
        if not built or not isinstance(flag.value, int):
            continue
        if key.startswith("parallel.") and flag.value != built.value:
            yield Mismatch(f"{built} fixes the layout, but {flag} states another.", {key: built.value})
        elif key.startswith("limits.") and isinstance(built.value, int) and flag.value > built.value:
            yield Mismatch(f"{flag} asks for more than {built} builds for.", {key: flag.value})


def _check_plugin_dtypes(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch for each plugin that is given another float dtype than the model's."""
    dtype = step.engine_value("dtype.compute")
    if not dtype or dtype.value not in FLOAT_DTYPES:
        return
    for key, flag in step.given.items():
        is_plugin = key == programs.ATTENTION_DTYPE or key.endswith("_plugin")
        if is_plugin and flag.text in FLOAT_DTYPES and flag.text != dtype.value:
            yield Mismatch(f"{flag} is not the dtype of {dtype}. The recipe's plugins use the model's dtype.")


def _check_weight_only(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if --weight_only_precision lacks the switch that turns it on."""
    precision = step.given.get("dtype.weights")
    needs_switch = "use_weight_only" in step.program.special_flags
    if precision and needs_switch and programs.USE_WEIGHT_ONLY not in step.given:
        yield Mismatch(f"{precision} does nothing without --use_weight_only.", {"dtype.weights": None})


def _check_started_ranks(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if the step starts another number of ranks than its engine has, or may do so."""
    started = step.known_value(programs.STARTED_RANKS)
    if not started or programs.MULTI_MODEL in step.given:
        return
    ranks = _engine_ranks(step)
    if ranks and started.value != ranks.number:
        yield Mismatch(
            f"{ranks.flags} makes an engine of {pluralize(ranks.number, 'rank')}, but {started} starts "
            f"{started.value}. That fails `mpiSize == tp * pp`. The recipe starts as many as the engine has."
        )
    elif not any(each.defines("parallel.tp") for each in step.chain):
        yield Mismatch(
            f"{started} starts {pluralize(started.value, 'rank')}, and fails `mpiSize == tp * pp` unless that is the "
            "engine's --tp_size × --pp_size, which no command gives. A recipe needs no rank count: it starts the "
            "engine's, or parallel.tp × parallel.pp.",
            is_certain=False,
        )


def _check_visible_gpus(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if the step loads an engine that has more ranks than the step has GPUs."""
    loads_engine = step.program.stage == "run" or step.program.runs_as_rank
    gpus = step.known_value(programs.VISIBLE_GPUS)
    ranks = _engine_ranks(step)
    if loads_engine and gpus and ranks and gpus.value < ranks.number:
        visible = pluralize(gpus.value, "GPU")
        yield Mismatch(f"{ranks.flags} needs a GPU for each of {ranks.number} ranks, but {gpus} sees {visible}.")


def _check_beam_width(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if the step asks for more beams than its engine is built for."""
    beams = step.known_value("generation.num_beams")
    width = _engine_number(step, "limits.max_beam_width")
    if beams and width and beams.value > width.value:
        yield Mismatch(
            f"{width} builds for {pluralize(width.value, 'beam')}, but {beams} asks for {beams.value}. "
            "That fails on the shape of `cache_indirection`. The recipe builds for the beams that it runs.",
            {"limits.max_beam_width": None},
        )


def _explicit_input_limit(step: ScriptStep) -> FlagValue | None:
    """Returns the engine's --max_input_len, or None unless a command gives it as a number.

    A default does not count, since it limits nothing in trtllm-build.
    """
    max_input = _engine_number(step, "limits.max_input_len")
    if max_input and max_input.text:
        return max_input
    return None


def _check_input_limit(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if a build allows a longer prompt than a whole sequence."""
    max_input = _explicit_input_limit(step)
    max_seq = _engine_number(step, "limits.max_seq_len")
    if step.program.stage == "build" and max_input and max_seq and max_input.value > max_seq.value:
        yield Mismatch(f"{max_input} exceeds {max_seq}, which counts the prompt too.", {"limits.max_input_len": None})


def _check_output_length(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if the step asks for more new tokens than its engine holds."""
    new_tokens = step.known_value("generation.max_new_tokens")
    if not new_tokens:
        return
    max_input = _engine_number(step, "limits.max_input_len")
    max_output = _engine_number(step, programs.MAX_OUTPUT_LEN)
    max_seq = _engine_number(step, "limits.max_seq_len")
    if max_output and new_tokens.value > max_output.value:
        fix = {"limits.max_seq_len": max_input.value + new_tokens.value} if max_input else {}
        yield Mismatch(f"{new_tokens} asks for longer answers than {max_output} builds for.", fix)
    elif max_seq and new_tokens.value >= max_seq.value:
        yield Mismatch(f"{new_tokens} leaves no room for a prompt in {max_seq}.", {"limits.max_seq_len": None})


def _check_truncation_length(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if the step truncates prompts to a length that its engine does not hold."""
    length = step.known_value(programs.TRUNCATION_LENGTH)
    if not length:
        return
    limits = (
        _explicit_input_limit(step),
        _engine_number(step, "limits.max_seq_len"),
        _engine_number(step, programs.MAX_NUM_TOKENS),
    )
    exceeded = [limit for limit in limits if limit and length.value > limit.value]
    if exceeded:
        yield Mismatch(
            f"{length} allows longer prompts than {exceeded[0]} builds for. "
            "The recipe cuts a prompt to what its engine holds."
        )


def _check_prompt_count(step: ScriptStep) -> Iterator[Mismatch]:
    """Yields a mismatch if run.py's text file has more lines than the engine's batch holds, or may have."""
    file = step.known_value("prompts.file")
    max_batch = _engine_number(step, "limits.max_batch_size")
    if not file or not max_batch or not file.value.endswith(".txt"):
        return
    num_lines = _count_lines(file.value, stop_at=max_batch.value + 1)
    if num_lines is None:
        yield Mismatch(
            f"{file} makes one batch of all the file's lines, and fails if there are more than {max_batch}. "
            "A lone CR ends a line too. The recipe batches any number of prompts.",
            is_certain=False,
        )
    elif num_lines > max_batch.value:
        yield Mismatch(
            f"{file} makes one batch of all the file's lines, and there are more than {max_batch}. "
            "The recipe batches any number of prompts. To read the file as one prompt, set prompts.format=whole."
        )


def _count_lines(name: str, stop_at: int) -> int | None:
    """Returns how many lines run.py would read from the file, up to `stop_at`, or None if the file cannot be read."""
    try:
        path = Path(name).expanduser()
        if not path.is_file():
            return None
        num_lines = 0
        with path.open(encoding="utf-8", errors="replace") as file:
            while num_lines < stop_at and file.readline(_MAX_LINE_CHARACTERS):
                num_lines += 1
        return num_lines
    except (OSError, RuntimeError):
        return None
