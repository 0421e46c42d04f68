"""Compares runs' answers with those of the first run, and finds the token at which each begins to differ."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from msgspec import structs

from pipeline.models import tokenizer as tokenizers
from pipeline.models.tokenizer import Tokenizer
from pipeline.report.rows import RunRow
from pipeline.spec.record import Completion
from pipeline.store.scored_rows import label_text
from pipeline.text import common_prefix_len, shorten

_MAX_SHOWN_PROMPTS = 10
_MAX_SHOWN_WRONG = 50  # wrong answers are what a reader came for, so more of them are shown
_MAX_ID_CHARS = 40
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
    expected: str | None = None  # the right answer, if the prompt has a label
    score: float | None = None  # 1 is right and 0 is wrong; None if the answer was not scored

    @property
    def grade(self) -> str:
        """Returns "right", "wrong" or any other score as a number, or "" if the answer was not scored."""
        if self.score is None:
            return ""
        return {0.0: "wrong", 1.0: "right"}.get(self.score, f"scored {self.score:.3g}")

    @property
    def caption(self) -> str:
        """Returns the runs' numbers, whether their answer is right, and where it begins to differ."""
        parts = [" ".join(row.name for row in self.rows)]
        if self.grade:
            parts.append(self.grade)
        if self.token:
            parts.append(f"differs at token {self.token:,}")
        return " · ".join(parts)


@dataclass(frozen=True)
class PromptOutputs:
    """One prompt, and each distinct answer that the runs gave."""

    number: int  # the prompt's position in the run, from 1
    prompt: str
    variants: list[OutputVariant]
    id: str = ""  # the row's id in the prompt file

    @property
    def expected(self) -> list[str]:
        """Returns the prompt's label. There are several only if the runs had different ones, and none without any."""
        return list(dict.fromkeys(variant.expected for variant in self.variants if variant.expected is not None))


@dataclass(frozen=True)
class OutputComparison:
    """How many of each run's answers equal the reference run's, with a few prompts to show."""

    reference: RunRow  # the first run that has answers
    num_prompts: int
    same: dict[int, tuple[int, int]]  # the numbers of equal answers and of shared prompts, by the row's number
    samples: list[PromptOutputs]  # first the prompts that a run got wrong, then those on which the runs differ
    num_wrong: int = 0  # the number of prompts that at least one run got wrong


def compare_outputs(
    rows: Sequence[RunRow], score: str | None = None, best: RunRow | None = None
) -> OutputComparison | None:
    """Returns how the runs' answers compare with those of the first run that has any, or None if no run has.

    The metric `score` says which answers are right. The prompts that `best` got wrong are shown first.
    """
    rows = [row for row in rows if next(row.generations(), None)]
    if not rows:
        return None

    reference = rows[0]
    num_prompts = sum(1 for _ in reference.generations())
    same = {}
    wrong_by_row: dict[int, list[int]] = {}
    differing_indices: set[int] = set()
    for row in rows:
        num_shared, differing, wrong_by_row[row.number] = _compare_answers(row, reference, score)
        same[row.number] = (num_shared - len(differing), num_shared)
        differing_indices.update(differing)

    wrong_indices = sorted(set(chain(*wrong_by_row.values())))
    wrong_in_best = wrong_by_row.get(best.number, []) if best else []
    in_order = dict.fromkeys(chain(wrong_in_best, wrong_indices, sorted(differing_indices), range(num_prompts)))
    num_shown = max(_MAX_SHOWN_PROMPTS, min(len(wrong_indices), _MAX_SHOWN_WRONG))
    shown_indices = list(islice(in_order, num_shown))

    answers_by_row = [(row, _read_answers(row, shown_indices)) for row in rows]
    samples = []
    for index in shown_indices:
        answers = [(row, by_index[index]) for row, by_index in answers_by_row if index in by_index]
        samples.append(_group_answers(answers, score))
    return OutputComparison(reference, num_prompts, same, samples, len(wrong_indices))


def _compare_answers(row: RunRow, reference: RunRow, score: str | None) -> tuple[int, list[int], list[int]]:
    """Returns how many prompts two runs share, the indices where their answers differ, and those `row` got wrong."""
    num_shared = 0
    differing_indices = []
    wrong_indices = []
    for answer, reference_answer in zip(row.generations(), reference.generations(), strict=False):
        if answer.prompt != reference_answer.prompt:
            continue
        num_shared += 1
        if answer.token_ids != reference_answer.token_ids:
            differing_indices.append(answer.index)
        value = _score_of(answer, score)
        if value is not None and value < 1:
            wrong_indices.append(answer.index)
    return num_shared, differing_indices, wrong_indices


def _score_of(answer: Completion, score: str | None) -> float | None:
    return answer.scores.get(score) if answer.scores and score else None


def _read_answers(row: RunRow, indices: Collection[int]) -> dict[int, Completion]:
    """Returns a run's answers to the prompts at these indices, by index."""
    answers = islice(row.generations(), max(indices) + 1)
    return {answer.index: answer for answer in answers if answer.index in indices}


def _group_answers(answers: list[tuple[RunRow, Completion]], score: str | None) -> PromptOutputs:
    """Returns the distinct answers to the first run's prompt. A run that had another prompt there is left out."""
    reference = _without_reasoning(answers[0][1])
    groups: dict[object, list[tuple[RunRow, Completion]]] = {}
    for row, answer in answers:
        if answer.prompt == reference.prompt:
            key = (_content(answer), label_text(answer.expected), _score_of(answer, score))
            groups.setdefault(key, []).append((row, _without_reasoning(answer)))

    variants = []
    for group in groups.values():
        _, answer = group[0]
        variant = _mark_first_difference([row for row, _ in group], answer, reference)
        expected = None if answer.expected is None else _head(label_text(answer.expected))
        variants.append(replace(variant, expected=expected, score=_score_of(answer, score)))

    prompt = reference.prompt if isinstance(reference.prompt, str) else reference.prompt[-1].content
    row_id = "" if reference.id is None else shorten(str(reference.id), _MAX_ID_CHARS)
    return PromptOutputs(reference.index + 1, _head(prompt), variants, row_id)


def _without_reasoning(answer: Completion) -> Completion:
    """Returns the answer with only the text that was scored. Long reasoning would push that out of sight."""
    return answer if answer.answer is None else structs.replace(answer, text=answer.answer)


def _content(answer: Completion) -> object:
    """Returns what tells one shown answer from another: its tokens, or its text once reasoning is left out."""
    return answer.token_ids if answer.answer is None else answer.answer


def _mark_first_difference(rows: list[RunRow], answer: Completion, reference: Completion) -> OutputVariant:
    """Returns the answer, split around the first token in which it differs from the reference."""
    if _content(answer) == _content(reference):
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
