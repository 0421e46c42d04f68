"""Which run is best, which are as good within the noise, and which no other beats on two counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.schema import SelectSettings
from pipeline.evaluation.metrics import SPREAD, higher_is_better, noise
from pipeline.report.rows import Row
from pipeline.report.selecting import Bound, bounds_of, is_asked


@dataclass(frozen=True)
class Choice:
    objective: str
    highest: bool
    bounds: list[Bound]
    excluded: dict[int, str]  # by the row's number, why it does not qualify
    best: Row | None
    ties: list[Row]
    noise_measured: bool


def choose(rows: Sequence[Row], select: SelectSettings) -> Choice | None:
    objective, bounds = select.objective, bounds_of(select)
    if not is_asked(select) and not any(objective in row.metrics for row in rows):
        return None
    highest = higher_is_better(objective) if select.prefer == "auto" else select.prefer == "highest"
    excluded = {row.number: reason for row in rows if (reason := _unfit(row, objective, bounds))}
    fit = [row for row in rows if row.number not in excluded]
    if not fit:
        return Choice(objective, highest, bounds, excluded, None, [], False)
    best, *others = fit = sorted(fit, key=lambda row: row.metrics[objective], reverse=highest)
    ties = [
        row
        for row in others
        if abs(row.metrics[objective] - best.metrics[objective]) <= noise(objective, best.metrics, row.metrics)
    ]
    return Choice(objective, highest, bounds, excluded, best, ties, all(objective + SPREAD in r.metrics for r in fit))


def _unfit(row: Row, objective: str, bounds: Sequence[Bound]) -> str:
    if row.status != "ok":
        return row.status.replace("_", " ")
    reasons = [bound.missed_by(row.metrics) for bound in bounds]
    if not math.isfinite(row.metrics.get(objective, math.nan)):
        reasons.append(f"{objective} {'is not finite' if objective in row.metrics else 'was not measured'}")
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def pareto_front(rows: Sequence[Row], *metrics: str) -> list[Row]:
    """The rows that no other matches on every metric and beats on one."""
    scores = [[row.metrics[name] * (1 if higher_is_better(name) else -1) for name in metrics] for row in rows]
    return [
        row
        for row, score in zip(rows, scores, strict=True)
        if not any(other != score and all(a >= b for a, b in zip(other, score, strict=True)) for other in scores)
    ]
