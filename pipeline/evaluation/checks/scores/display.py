"""Shows a run's scores, and the rows that it got wrong."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pipeline.evaluation.checks.scores.names import (
    COUNT_SUFFIX,
    HIGH_SUFFIX,
    LOW_SUFFIX,
    SCORE_PREFIX,
    is_field_score,
    is_score,
)
from pipeline.spec.evaluation import ScoredRow
from pipeline.spec.plan import Plan
from pipeline.text import Line, format_number, join_first, pluralize, shorten

_MAX_ROWS_SHOWN = 5
_MAX_CHARS_SHOWN = 200


def score_lines(metrics: Mapping[str, float], rows: Iterable[ScoredRow]) -> Iterator[Line]:
    """Yields a line for each score, with its count and its interval."""
    graded = {name for row in rows for name, score in row.scores.items() if score not in (0, 1)}
    names = list(filter(is_score, metrics))
    width = 1 + max(map(len, names), default=0)
    for name in names:
        count = int(metrics[name + COUNT_SUFFIX])
        if name in graded:
            counted = f"the mean of {pluralize(count, 'row')}"
        else:
            counted = f"{round(metrics[name] * count):,} of {count:,} right"
        text = f"{format_number(metrics[name]):10} {counted}"
        if name + LOW_SUFFIX in metrics:
            text += f" · 95% interval {metrics[name + LOW_SUFFIX]:.3g} to {metrics[name + HIGH_SUFFIX]:.3g}"
        yield Line(name.ljust(width), text)


def wrong_row_lines(plan: Plan, rows: Iterable[ScoredRow]) -> Iterator[Line]:
    """Yields the lines that show the few rows with the lowest scores, and count the other wrong or cut ones."""
    wrong = [row for row in rows if _missed_scores(row)]
    for row in heapq.nsmallest(_MAX_ROWS_SHOWN, wrong, key=_total_score):
        yield from _row_lines(plan, row)
    if len(wrong) > _MAX_ROWS_SHOWN:
        yield Line("", f"and {len(wrong) - _MAX_ROWS_SHOWN:,} more: see `scores` in generations.jsonl", "dim")
    yield from _cut_lines(plan, wrong)


def _missed_scores(row: ScoredRow) -> list[str]:
    """Returns the names of the row's scores that are below 1, without their prefix."""
    return [name.removeprefix(SCORE_PREFIX) for name, score in row.scores.items() if score < 1]


def _total_score(row: ScoredRow) -> float:
    return sum(score for name, score in row.scores.items() if not is_field_score(name))


def _row_lines(plan: Plan, row: ScoredRow) -> Iterator[Line]:
    """Yields the lines of one wrong row: its name, its prompt, its label and its answer."""
    yield Line("wrong", f"{row.name}, by {join_first(_missed_scores(row))}", "yellow")
    if plan.prompts:  # a plan that was read from a record has none
        content = plan.prompts[row.index].content
        yield Line("prompt", shorten(content if isinstance(content, str) else content[-1].content, _MAX_CHARS_SHOWN))
    yield Line("expected", _one_line(row.expected))
    answer = _one_line(row.answer) or "(nothing)"
    yield Line("answer", f"{answer} …" if row.is_cut else answer)


def _one_line(text: str) -> str:
    """Returns the text's start and end on one line. Line ends are spelled out, since they may be what is wrong."""
    return shorten(text.strip().replace("\n", "\\n"), _MAX_CHARS_SHOWN)


def _cut_lines(plan: Plan, wrong: Sequence[ScoredRow]) -> Iterator[Line]:
    """Yields a line if `generation.max_new_tokens` ended any of the wrong answers."""
    cut = [row for row in wrong if row.is_cut]
    if not cut:
        return
    limit = f"generation.max_new_tokens={plan.generation.max_new_tokens}"
    text = f"{limit} cut off {len(cut):,} of {pluralize(len(wrong), 'wrong answer')}"
    num_empty = sum(not row.answer.strip() for row in cut)
    if num_empty:
        text += f", {num_empty:,} before any text outside the reasoning"
    yield Line("cut", f"{text}. Raise it if they need more room.", "yellow")
