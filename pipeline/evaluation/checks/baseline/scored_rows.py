"""Compares a run's scores with a baseline's row by row, and shows what was fixed and what broke."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pipeline.evaluation.checks.scores.names import COUNT_SUFFIX, is_field_score, is_score
from pipeline.evaluation.checks.scores.paired import ScoreChange, compare_scores
from pipeline.spec.evaluation import BaselinePlan
from pipeline.spec.record import RunResult, Verdict
from pipeline.store.runs import StoredRun
from pipeline.text import Line


def score_changes(baseline: BaselinePlan, folder: Path, metrics: Iterable[str]) -> dict[str, ScoreChange]:
    """Returns the change in each score that the baseline bounds, by metric, for the run in `folder`."""
    if not baseline.row_scores:
        return {}
    rows = list(StoredRun(folder).read_scored_rows())
    bounded = [name for name in metrics if is_score(name) and (name in baseline.tolerances or not is_field_score(name))]
    changes = [compare_scores(name, baseline.row_scores, rows) for name in bounded]
    return {change.metric: change for change in changes if change}


def covers_every_row(change: ScoreChange, metrics: Mapping[str, float]) -> bool:
    """Returns whether the baseline has all the rows. A copy without generations.jsonl has only the first ones."""
    return change.num_rows == metrics[change.metric + COUNT_SUFFIX]


def score_change_lines(
    change: ScoreChange, verdict: Verdict, baseline: BaselinePlan, result: RunResult
) -> Iterator[Line]:
    """Yields the lines that follow a score's verdict: the rows that changed, and what they can and cannot show."""
    yield Line("", change.summary)
    yield from change.row_lines()
    if not covers_every_row(change, result.metrics):
        yield Line("note", "To compare every row, copy the baseline's generations.jsonl beside it.", "yellow")

    is_default_bound = baseline.tolerance is None and change.metric not in baseline.tolerances
    if is_default_bound and not verdict.passed and change.is_within_chance:
        text = (
            "A loss fails even where the rows are too few to prove it. "
            f"Mend it, or state the share that may be lost in evaluate.tolerances.{change.metric}."
        )
        yield Line("note", text, "yellow")
