"""Where runs' outputs part from those of the first."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from pipeline.models import tokenizer as tokenizers
from pipeline.models.tokenizer import Tokenizer
from pipeline.report.rows import RunRow
from pipeline.spec.record import Completion
from pipeline.text import common_prefix_len

SHOWN_PROMPTS = 10
_SHOWN_CHARS = 600  # of a prompt, and of an output on each side of the mark
END = "(end)"  # marks an output that stops where the first goes on


@dataclass(frozen=True)
class OutputVariant:
    """One output, and the runs that gave it. `marked` is its first token that differs, number `token` from 1."""

    rows: list[RunRow]
    before: str
    marked: str = ""
    after: str = ""
    token: int | None = None

    @property
    def caption(self) -> str:
        names = " ".join(row.name for row in self.rows)
        return f"{names} · differs at token {self.token:,}" if self.token else names


@dataclass(frozen=True)
class PromptOutputs:
    number: int
    prompt: str
    variants: list[OutputVariant]


@dataclass(frozen=True)
class OutputComparison:
    reference: RunRow
    total: int
    same: dict[int, tuple[int, int]]  # by the row's number: outputs equal to the reference's, of prompts in common
    samples: list[PromptOutputs]  # first those on which the runs differ


def compare_outputs(rows: Sequence[RunRow]) -> OutputComparison | None:
    rows = [row for row in rows if next(row.generations(), None)]
    if not rows:
        return None
    same, differing, total = {}, set[int](), sum(1 for _ in rows[0].generations())
    for row in rows:
        equal = shared = 0
        for ours, theirs in zip(row.generations(), rows[0].generations(), strict=False):
            if ours.prompt == theirs.prompt:
                shared += 1
                if ours.token_ids == theirs.token_ids:
                    equal += 1
                else:
                    differing.add(theirs.index)
        same[row.number] = equal, shared
    agreed = (index for index in range(total) if index not in differing)
    shown = [*sorted(differing)[:SHOWN_PROMPTS], *islice(agreed, SHOWN_PROMPTS)][:SHOWN_PROMPTS]
    found = [(row, {c.index: c for c in islice(row.generations(), max(shown) + 1) if c.index in shown}) for row in rows]
    samples = [_sample([(row, each[index]) for row, each in found if index in each]) for index in shown]
    return OutputComparison(rows[0], total, same, samples)


def _sample(answers: list[tuple[RunRow, Completion]]) -> PromptOutputs:
    first = answers[0][1]
    groups: dict[tuple[int, ...], list[tuple[RunRow, Completion]]] = {}
    for row, answer in answers:
        if answer.prompt == first.prompt:
            groups.setdefault(answer.token_ids, []).append((row, answer))
    variants = [_variant([row for row, _ in group], group[0][1], first) for group in groups.values()]
    prompt = first.prompt if isinstance(first.prompt, str) else first.prompt[-1].content
    return PromptOutputs(first.index + 1, _start_of(prompt), variants)


def _variant(rows: list[RunRow], answer: Completion, first: Completion) -> OutputVariant:
    if answer.token_ids == first.token_ids:
        return OutputVariant(rows, _start_of(answer.text))
    shared = common_prefix_len(answer.token_ids, first.token_ids)
    start, stop = _span(answer, shared, first.text, _tokenizer(rows[0].engine))
    before = answer.text[:start] if start <= _SHOWN_CHARS else f"… {answer.text[start - _SHOWN_CHARS : start]}"
    return OutputVariant(rows, before, answer.text[start:stop] or END, _start_of(answer.text[stop:]), shared + 1)


def _span(answer: Completion, token: int, other: str, tokenizer: Tokenizer | None) -> tuple[int, int]:
    """Where a token lies in the text. Once the engine and its tokenizer are gone, the word that differs."""
    text = answer.text
    if tokenizer and text and tokenizer.decode(answer.token_ids).startswith(text):
        start, stop = (common_prefix_len(tokenizer.decode(answer.token_ids[:n]), text) for n in (token, token + 1))
        return start, max(stop, start + 1)  # a token may be only part of a character
    at = common_prefix_len(text, other)
    words = (word.span() for word in re.finditer(r"\w{1,24}|\W", text))
    return next((span for span in words if span[1] > at), (at, at))


@lru_cache(maxsize=1)
def _tokenizer(engine: Path | None) -> Tokenizer | None:
    try:
        return tokenizers.from_files(tokenizers.engine_files(engine)) if engine else None
    except Exception:  # pruned or damaged, and the libraries raise a bare Exception
        return None


def _start_of(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]} …"
