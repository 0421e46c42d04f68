"""Compares runs' answers with those of the first run, and finds the token at which each begins to differ."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from pipeline.models import tokenizer as tokenizers
from pipeline.models.tokenizer import Tokenizer
from pipeline.report.rows import RunRow
from pipeline.spec.record import Completion
from pipeline.text import common_prefix_len

_MAX_SHOWN_PROMPTS = 10
_MAX_SHOWN_CHARS = 600  # the most shown of a prompt, and of an output on each side of the marked token
_END_MARK = "(end)"  # marks an output that stops where the first run's goes on
_WORD_OR_SYMBOL = re.compile(r"\w{1,24}|\W")


@dataclass(frozen=True)
class OutputVariant:
    """One answer to a prompt, and the runs that gave it. Its text is split around its first differing token."""

    rows: list[RunRow]
    before: str
    marked: str = ""
    after: str = ""
    token: int | None = None  # the position of the marked token, from 1

    @property
    def caption(self) -> str:
        """Returns the runs' numbers, and where their answer begins to differ."""
        names = " ".join(row.name for row in self.rows)
        return f"{names} · differs at token {self.token:,}" if self.token else names


@dataclass(frozen=True)
class PromptOutputs:
    """One prompt, and each distinct answer that the runs gave."""

    number: int  # the prompt's position in the run, from 1
    prompt: str
    variants: list[OutputVariant]


@dataclass(frozen=True)
class OutputComparison:
    """How many of each run's answers equal the reference run's, with a few prompts to show."""

    reference: RunRow  # the first run that has answers
    num_prompts: int
    same: dict[int, tuple[int, int]]  # the numbers of equal answers and of shared prompts, by the row's number
    samples: list[PromptOutputs]  # the prompts on which the runs differ come first


def compare_outputs(rows: Sequence[RunRow]) -> OutputComparison | None:
    """Returns how the runs' answers compare with those of the first run that has any, or None if no run has."""
    rows = [row for row in rows if next(row.generations(), None)]
    if not rows:
        return None

    reference = rows[0]
    num_prompts = sum(1 for _ in reference.generations())
    same = {}
    differing_indices: set[int] = set()
    for row in rows:
        num_shared, differing = _compare_answers(row, reference)
        same[row.number] = (num_shared - len(differing), num_shared)
        differing_indices.update(differing)

    shown_indices = sorted(differing_indices)[:_MAX_SHOWN_PROMPTS]
    equal_indices = (index for index in range(num_prompts) if index not in differing_indices)
    shown_indices += islice(equal_indices, _MAX_SHOWN_PROMPTS - len(shown_indices))

    answers_by_row = [(row, _read_answers(row, shown_indices)) for row in rows]
    samples = []
    for index in shown_indices:
        samples.append(_group_answers([(row, answers[index]) for row, answers in answers_by_row if index in answers]))
    return OutputComparison(reference, num_prompts, same, samples)


def _compare_answers(row: RunRow, reference: RunRow) -> tuple[int, list[int]]:
    """Returns how many prompts two runs have at the same index, and the indices at which their answers differ."""
    num_shared = 0
    differing_indices = []
    for answer, reference_answer in zip(row.generations(), reference.generations(), strict=False):
        if answer.prompt != reference_answer.prompt:
            continue
        num_shared += 1
        if answer.token_ids != reference_answer.token_ids:
            differing_indices.append(answer.index)
    return num_shared, differing_indices


def _read_answers(row: RunRow, indices: Collection[int]) -> dict[int, Completion]:
    """Returns a run's answers to the prompts at these indices, by index."""
    answers = islice(row.generations(), max(indices) + 1)
    return {answer.index: answer for answer in answers if answer.index in indices}


def _group_answers(answers: list[tuple[RunRow, Completion]]) -> PromptOutputs:
    """Returns the distinct answers to the first run's prompt. A run that had another prompt there is left out."""
    _, reference = answers[0]
    groups: dict[tuple[int, ...], list[tuple[RunRow, Completion]]] = {}
    for row, answer in answers:
        if answer.prompt == reference.prompt:
            groups.setdefault(answer.token_ids, []).append((row, answer))

    variants = []
    for group in groups.values():
        _, answer = group[0]
        variants.append(_mark_first_difference([row for row, _ in group], answer, reference))

    prompt = reference.prompt if isinstance(reference.prompt, str) else reference.prompt[-1].content
    return PromptOutputs(reference.index + 1, _head(prompt), variants)


def _mark_first_difference(rows: list[RunRow], answer: Completion, reference: Completion) -> OutputVariant:
    """Returns the answer, split around the first token in which it differs from the reference."""
    if answer.token_ids == reference.token_ids:
        return OutputVariant(rows, _head(answer.text))

    position = common_prefix_len(answer.token_ids, reference.token_ids)
    start, stop = _token_span(answer, position, reference.text, _load_tokenizer(rows[0].engine))
    return OutputVariant(
        rows,
        before=_tail(answer.text[:start]),
        marked=answer.text[start:stop] or _END_MARK,
        after=_head(answer.text[stop:]),
        token=position + 1,
    )


def _token_span(answer: Completion, position: int, reference_text: str, tokenizer: Tokenizer | None) -> tuple[int, int]:
    """Returns the character indices at which the token at `position` starts and stops in the answer's text.

    If there is no tokenizer, as after the engine is pruned, or if it decodes another text, the span is that of the
    first word that differs from `reference_text`.
    """
    text = answer.text
    if tokenizer and text and tokenizer.decode(answer.token_ids).startswith(text):
        start = common_prefix_len(tokenizer.decode(answer.token_ids[:position]), text)
        stop = common_prefix_len(tokenizer.decode(answer.token_ids[: position + 1]), text)
        return start, max(stop, start + 1)  # a token may be only part of a character

    first_difference = common_prefix_len(text, reference_text)
    for word in _WORD_OR_SYMBOL.finditer(text):
        if word.end() > first_difference:
            return word.span()
    return first_difference, first_difference


@lru_cache(maxsize=1)
def _load_tokenizer(engine: Path | None) -> Tokenizer | None:
    """Returns the tokenizer that is stored with an engine, or None if that is gone or damaged."""
    if not engine:
        return None
    try:
        return tokenizers.from_files(tokenizers.engine_files(engine))
    except Exception:  # the tokenizer libraries raise a bare Exception
        return None


def _head(text: str) -> str:
    """Returns the start of a text, with an ellipsis if the rest is cut."""
    return text if len(text) <= _MAX_SHOWN_CHARS else f"{text[:_MAX_SHOWN_CHARS]} …"


def _tail(text: str) -> str:
    """Returns the end of a text, with an ellipsis if the start is cut."""
    return text if len(text) <= _MAX_SHOWN_CHARS else f"… {text[-_MAX_SHOWN_CHARS:]}"
