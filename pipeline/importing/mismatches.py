"""Where commands disagree with each other, and the settings that end each disagreement."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pipeline.importing import programs
from pipeline.importing.flags import FLOAT_DTYPES
from pipeline.importing.steps import Fact, Step
from pipeline.text import MIB, pluralize

_MAX_PROMPT_FILE_CHARACTERS = 64 * MIB


@dataclass(frozen=True)
class Mismatch:
    text: str
    mend: Mapping[str, object] = field(default_factory=dict)  # None drops a setting
    certain: bool = True  # or else it turns on something that the script does not hold


def mismatches(step: Step) -> Iterator[Mismatch]:
    """Within the step, and between it and those that it follows."""
    for check in (_world_size, _restated, _plugins, _precision, _ranks, _devices, _beams, _lengths, _batch):
        yield from check(step)


def _layout(step: Step) -> tuple[int, str] | None:
    """The engine's ranks, and the flags that set them."""
    tp, pp = step.inherited("parallel.tp"), step.inherited("parallel.pp")
    if not (tp and pp):
        return None
    named = [fact for fact in (tp, pp) if fact.value > 1] or [tp]
    return tp.value * pp.value, f"{tp.program} {' '.join(fact.flag for fact in named)} ({tp.place})"


def _world_size(step: Step) -> Iterator[Mismatch]:
    if (world := step.known(programs.WORLD_SIZE)) and (layout := _layout(step)) and world.value != layout[0]:
        yield Mismatch(f"{layout[1]} makes {pluralize(layout[0], 'rank')}, but {world} says {world.value}.")


def _restated(step: Step) -> Iterator[Mismatch]:
    """A later command cannot change the layout, nor raise a limit."""
    for key, fact in step.facts.items():
        if not (step.source and (built := step.source.inherited(key))) or not isinstance(fact.value, int):
            continue
        if key.startswith("parallel.") and fact.value != built.value:
            yield Mismatch(f"{built} fixes the layout, but {fact} states another.", {key: built.value})
        elif key.startswith("limits.") and isinstance(built.value, int) and fact.value > built.value:
            yield Mismatch(f"{fact} asks for more than {built} builds.", {key: fact.value})


def _plugins(step: Step) -> Iterator[Mismatch]:
    dtype = step.inherited("dtype.compute")
    for key, fact in step.facts.items():
        is_plugin = key == programs.ATTENTION_DTYPE or key.endswith("_plugin")
        if is_plugin and dtype and dtype.value in FLOAT_DTYPES and fact.text in set(FLOAT_DTYPES) - {dtype.value}:
            yield Mismatch(f"{fact} is not the dtype of {dtype}. The recipe's plugins follow the model.")


def _precision(step: Step) -> Iterator[Mismatch]:
    precision = step.facts.get("dtype.weights")
    if precision and "use_weight_only" in step.program.own and programs.QUANTIZES not in step.facts:
        yield Mismatch(f"{precision} does nothing without --use_weight_only.", {"dtype.weights": None})


def _ranks(step: Step) -> Iterator[Mismatch]:
    if not (ranks := step.known(programs.RANKS)) or programs.MULTI_MODEL in step.facts:
        return
    if layout := _layout(step):
        if ranks.value != layout[0]:
            yield Mismatch(
                f"{layout[1]} makes an engine of {pluralize(layout[0], 'rank')}, but {ranks} starts {ranks.value}. "
                "That fails `mpiSize == tp * pp`. The recipe starts as many as the engine has."
            )
    elif not any("parallel.tp" in each.facts | each.defaults for each in step.lineage):
        yield Mismatch(
            f"{ranks} starts {pluralize(ranks.value, 'rank')}, and fails `mpiSize == tp * pp` unless that is the "
            "engine's --tp_size × --pp_size, which no command here gives. Here there is no count to give: "
            "it is the engine's, or parallel.tp × parallel.pp.",
            certain=False,
        )


def _devices(step: Step) -> Iterator[Mismatch]:
    opens_engine = step.program.stage == "run" or step.program.is_a_rank
    devices, layout = step.known(programs.DEVICES), _layout(step)
    if opens_engine and devices and layout and devices.value < layout[0]:
        seen = pluralize(devices.value, "GPU")
        yield Mismatch(f"{layout[1]} needs a GPU for each of {layout[0]} ranks, but {devices} sees {seen}.")


def _beams(step: Step) -> Iterator[Mismatch]:
    beams, width = step.known("generation.num_beams"), step.inherited("limits.max_beam_width")
    if beams and width and isinstance(width.value, int) and beams.value > width.value:
        yield Mismatch(
            f"{width} builds for {pluralize(width.value, 'beam')}, but {beams} asks for {beams.value}. "
            "That fails on the shape of `cache_indirection`. The recipe builds for the beams that it runs.",
            {"limits.max_beam_width": None},
        )


def _lengths(step: Step) -> Iterator[Mismatch]:
    def limit(key: str) -> Fact | None:
        fact = step.inherited(key)
        return fact if fact and isinstance(fact.value, int) else None

    prompt, sequence, answer = limit("limits.max_input_len"), limit("limits.max_seq_len"), limit(programs.ANSWER_LIMIT)
    if step.program.stage == "build" and prompt and prompt.text and sequence and prompt.value > sequence.value:
        yield Mismatch(f"{prompt} exceeds {sequence}, which counts the prompt too.", {"limits.max_input_len": None})
    if new := step.known("generation.max_new_tokens"):
        if answer and new.value > answer.value:
            longer = {"limits.max_seq_len": prompt.value + new.value} if prompt else {}
            yield Mismatch(f"{new} asks for longer answers than {answer} builds for.", longer)
        elif sequence and new.value >= sequence.value:
            yield Mismatch(f"{new} leaves no room for a prompt in {sequence}.", {"limits.max_seq_len": None})
    if cut := step.known(programs.PROMPT_CUT):
        # trtllm-build's default for --max_input_len binds nothing; its token budget does.
        bounds = [prompt if prompt and prompt.text else None, sequence, limit(programs.TOKEN_BUDGET)]
        if exceeded := [bound for bound in bounds if bound and cut.value > bound.value]:
            yield Mismatch(
                f"{cut} lets through longer prompts than {exceeded[0]} builds for. "
                "The recipe cuts a prompt to what its engine holds."
            )


def _batch(step: Step) -> Iterator[Mismatch]:
    file, batch = step.known("prompts.file"), step.inherited("limits.max_batch_size")
    if not (file and batch and isinstance(batch.value, int) and file.value.endswith(".txt")):
        return
    told, mended = f"{file} makes one batch of all the file's lines", "The recipe batches any number of prompts."
    if (lines := _count_lines(file.value, batch.value + 1)) is None:
        yield Mismatch(
            f"{told}, and fails if they are more than {batch}. A lone CR ends a line too. {mended}", {}, False
        )
    elif lines > batch.value:
        yield Mismatch(f"{told}, and they are more than {batch}. {mended} For one prompt, set prompts.format=whole.")


def _count_lines(name: str, most: int) -> int | None:
    """As run.py reads them. None if the file is not here."""
    try:
        if not (path := Path(name).expanduser()).is_file():
            return None
        with path.open(encoding="utf-8", errors="replace") as file:
            return sum(1 for _ in islice(iter(lambda: file.readline(_MAX_PROMPT_FILE_CHARACTERS), ""), most))
    except (OSError, RuntimeError):
        return None
