"""Compares stored runs on their labelled rows. Only runs with the same rows, labels and scorers are compared."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from pipeline.evaluation.checks.scores import CHECK as SCORES
from pipeline.evaluation.checks.scores.names import is_field_score, is_score
from pipeline.evaluation.checks.scores.paired import ScoreChange, compare_scores, lowest_passing_score, scores_by_key
from pipeline.report.rows import RunRow
from pipeline.spec.evaluation import ScoredRow
from pipeline.store.digests import digest_of
from pipeline.store.runs import StoredRun
from pipeline.text import Line, Section

# The share of a score that chance may excuse. On five rows or fewer, even a loss of them all is within chance.
MAX_LOSS_BY_CHANCE = 0.15


class ScoreGap(NamedTuple):
    """How one run's score differs from another's."""

    row: RunRow
    reference: RunRow
    change: ScoreChange  # `before` is the reference's score, and `after` is the row's

    def __str__(self) -> str:
        """Returns a clause on the row, which quotes nothing from the prompt file."""
        change = self.change
        return (
            f"{change.metric} is {change.format_mean(change.after)} against {self.reference.name}'s "
            f"{change.format_mean(change.before)}: {change.summary}"
        )

    @property
    def is_excused(self) -> bool:
        """Returns whether chance could explain the row's loss, and that loss is small."""
        change = self.change
        lowest = lowest_passing_score(change.metric, change.before, MAX_LOSS_BY_CHANCE, is_within_chance=True)
        return change.is_within_chance and change.after >= lowest

    def as_json(self) -> dict[str, Any]:
        """Returns the gap's entry under `score_changes` in the JSON of a comparison."""
        return {"run": self.row.number, "against": self.reference.number} | asdict(self.change)


def score_names(row: RunRow) -> list[str]:
    """Returns the metric of each of the run's scorers, such as "score.exact". JSON fields are left out."""
    return [name for name in row.metrics if is_score(name) and not is_field_score(name)]


def comparable_groups(rows: Sequence[RunRow]) -> list[list[RunRow]]:
    """Returns the runs that have scores, in groups that share their rows, labels and scorers."""
    groups: dict[str, list[RunRow]] = {}
    for row in filter(score_names, rows):
        conditions = _read_conditions(row.path, _written_at(row))
        groups.setdefault(conditions, []).append(row)
    return list(groups.values())


def score_gap(metric: str, row: RunRow, reference: RunRow) -> ScoreGap | None:
    """Returns how the row's score differs from the reference's, or None if the two cannot be compared."""
    if [len(group) for group in comparable_groups([row, reference])] != [2]:
        return None
    before = scores_by_key(_read_scored_rows(reference.path, _written_at(reference)))
    change = compare_scores(metric, before, _read_scored_rows(row.path, _written_at(row)))
    return ScoreGap(row, reference, change) if change else None


def gaps_to_most_accurate(rows: Sequence[RunRow], metric: str | None = None) -> Iterator[ScoreGap]:
    """Yields a gap for each run and score that is below the highest in its group. `metric` picks one score."""
    for group in comparable_groups(rows):
        for name in [metric] if metric else score_names(group[0]):
            yield from _gaps_to_highest([row for row in group if name in row.metrics], name)


def _gaps_to_highest(group: Sequence[RunRow], metric: str) -> Iterator[ScoreGap]:
    """Yields a gap for each run whose score is below the highest."""
    by_score = sorted(group, key=lambda row: row.metrics[metric], reverse=True)
    for row in group:
        if row.metrics[metric] == by_score[0].metrics[metric]:
            continue
        gap = score_gap(metric, row, by_score[0])
        if gap:
            yield gap


def gaps_to_first(rows: Sequence[RunRow]) -> list[ScoreGap]:
    """Returns a gap for each score of each run against the first run of its group, even where nothing changed."""
    gaps = []
    for first, *others in comparable_groups(rows):
        gaps += [score_gap(name, row, first) for row in others for name in score_names(first)]
    return [gap for gap in gaps if gap]


def fixed_and_broken_section(rows: Sequence[RunRow]) -> Section:
    """Returns the rows that each run fixed and broke. It has their ids, so a report without answers must omit it."""
    lines = []
    for gap in gaps_to_first(rows):
        lines.append(Line(gap.row.name, str(gap)))
        lines += gap.change.row_lines()
    return Section("Fixed and broken rows", lines)


def _written_at(row: RunRow) -> int:
    """Returns when the run's result was written, so that a run that is resumed is read again."""
    return StoredRun(row.path).result_file.stat().st_mtime_ns


# These two are cached because a search compares every new point with all the earlier ones.
@lru_cache(maxsize=10_000)
def _read_conditions(path: Path, _written_at: int) -> str:
    """Returns a digest of the run's labelled rows and scorers."""
    conditions = StoredRun(path).read_plan().evaluation.conditions
    return digest_of(conditions.get(SCORES.name, str(path)))


@lru_cache(maxsize=64)
def _read_scored_rows(path: Path, _written_at: int) -> list[ScoredRow]:
    """Returns the run's scored rows, without their texts."""
    return [replace(row, expected="", answer="") for row in StoredRun(path).read_scored_rows()]
