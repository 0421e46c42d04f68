"""Picks the metric that stands for the quality of runs' answers, and words its figures."""

import math
from collections.abc import Sequence

from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.checks.scores.names import COUNT_SUFFIX, HIGH_SUFFIX, LOW_SUFFIX, is_field_score, is_score
from pipeline.evaluation.metrics import STDERR_SUFFIX
from pipeline.report.columns import format_figure
from pipeline.report.names import is_task_score, metric_name
from pipeline.report.rows import RunRow
from pipeline.text import pluralize

_Z = 1.96  # the standard errors on each side of a 95% interval


def quality_metric(rows: Sequence[RunRow], selected: Sequence[str]) -> str | None:
    """Returns the measured metric that best says how good the answers are, or None if none does.

    A score on labels comes first, then a metric in `selected`, a task's score, KL, and any other of accuracy.
    """
    measured = dict.fromkeys(name for row in rows for name in row.metrics if get_metric(name).kind == "accuracy")

    def preference(name: str) -> tuple[bool, ...]:
        return is_score(name), name in selected, not is_field_score(name), is_task_score(name), name == "kl"

    return max(measured, key=preference, default=None)


def quality_interval(row: RunRow, metric: str) -> tuple[float, float] | None:
    """Returns the 95% interval of a score on labels or on a task, or None for any other metric."""
    metrics = row.metrics
    if metric + LOW_SUFFIX in metrics:
        return metrics[metric + LOW_SUFFIX], metrics[metric + HIGH_SUFFIX]
    margin = _Z * metrics.get(metric + STDERR_SUFFIX, math.nan)
    if is_task_score(metric) and margin > 0:
        return metrics[metric] - margin, metrics[metric] + margin
    return None


def format_score(row: RunRow, metric: str) -> str:
    """Returns a table's cell for a score on labels or on a task, with its count and its interval."""
    counted = _count_right(row, metric)
    num_rows = _count_rows(row, metric)
    if counted:
        text = f"{counted[0]:,}/{counted[1]:,}"
    elif num_rows:
        text = f"{format_figure(row.metrics[metric])} on {num_rows:,}"
    else:
        text = format_figure(row.metrics[metric])

    interval = quality_interval(row, metric)
    if not interval:
        return text
    if counted:  # rounded outwards, so that the interval is never shown narrower than it is
        return f"{text} ({math.floor(interval[0] * 100)}% to {math.ceil(interval[1] * 100)}%)"
    return f"{text} ({format_figure(interval[0])} to {format_figure(interval[1])})"


def describe_quality(row: RunRow, metric: str) -> str:
    """Returns what follows a run's name to say how good its answers are, such as "gets all 16 right"."""
    counted = _count_right(row, metric)
    if counted:
        return _describe_count(row, metric, *counted)

    agreement = row.metrics.get("top1_agreement", math.nan)
    if metric in ("kl", "top1_agreement") and math.isfinite(agreement):
        percent = math.floor(round(agreement * 100, 6))  # 99.6% is not all of them
        return f"agrees with the original model on {percent}% of tokens"

    figure = format_figure(row.metrics[metric])
    num_rows = _count_rows(row, metric)
    if num_rows:
        return f"averages {figure} in {metric_name(metric)} over {pluralize(num_rows, 'example')}"
    return f"measures {figure} in {metric_name(metric)}"


def _describe_count(row: RunRow, metric: str, num_right: int, num_rows: int) -> str:
    """Returns how many answers are right. It names the scorer if the run has another, which may disagree."""
    text = f"gets {num_right:,} of {num_rows:,} right"
    if num_right == num_rows > 1:
        text = f"gets all {num_rows:,} right"
    if any(is_score(name) and not is_field_score(name) and name != metric for name in row.metrics):
        text += f" by the {metric_name(metric)}"
    return text


def _count_rows(row: RunRow, metric: str) -> int:
    """Returns the number of examples that a score is the mean of, or 0 if that was not recorded."""
    return int(row.metrics.get(metric + COUNT_SUFFIX, row.task_counts.get(metric, 0)))


def _count_right(row: RunRow, metric: str) -> tuple[int, int] | None:
    """Returns the numbers of right answers and of all answers, or None unless each was scored right or wrong."""
    if not is_score(metric) or metric not in row.right_or_wrong_scores:
        return None
    num_rows = _count_rows(row, metric)
    return round(row.metrics[metric] * num_rows), num_rows
