"""What `select` asks for, which run is then best, which are as good within the noise, and the Pareto front."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pipeline.config.schema import SelectSettings
from pipeline.errors import ProblemCollector
from pipeline.evaluation.checks import check_that_measures, get_metric, is_accuracy, planned_checks
from pipeline.evaluation.checks.agreement import FAITHFUL_KL
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.evaluation.metrics import (
    ACCEPTANCE_RATE,
    CACHED_TOKENS,
    ENGINE_SIZE,
    GUESSED_TOKENS,
    SPREAD,
    noise_margin,
)
from pipeline.planning.bounds import Bound, bounds_of
from pipeline.report.rows import RunRow
from pipeline.spec.plan import Plan
from pipeline.text import join_first, nearest

_DEFAULT_BOUND = Bound("kl", "max", FAITHFUL_KL)


def select_metrics(select: SelectSettings) -> list[str]:
    return [select.objective, *(bound.metric for bound in bounds_of(select))]


def is_choice_requested(select: SelectSettings) -> bool:
    """Whether the user wants a choice. Otherwise one is made only where speed was measured."""
    return select_metrics(select) != [THROUGHPUT_PER_DEVICE]


def expected_metrics(plans: Sequence[Plan], select: SelectSettings) -> list[str]:
    """What some of these runs will measure."""
    evaluated = [plan.evaluation for plan in plans if plan.stages["evaluate"].action == "run"]
    checks = dict.fromkeys(check for evaluation in evaluated for check in planned_checks(evaluation))
    metrics = [metric for check in checks for metric in check.metrics]
    names = [metric.name for metric in metrics] + [metric.name + SPREAD for metric in metrics if metric.timed]
    names += [name for name in select_metrics(select) if any(check.metric(name) for check in checks)]
    names += [ACCEPTANCE_RATE.name, GUESSED_TOKENS.name] * any(plan.speculation for plan in plans)
    names += [CACHED_TOKENS.name] * any(plan.prefix_reuse for plan in plans)
    return names + [ENGINE_SIZE.name] * any(plan.stages["build"].path for plan in plans)


def check_select_metrics(select: SelectSettings, measured: Collection[str], problems: ProblemCollector) -> None:
    for metric in select_metrics(select) if is_choice_requested(select) else ():
        if metric in measured:
            continue
        if (check := check_that_measures(metric)) and check not in map(check_that_measures, measured):
            fix = check.turn_on
        else:
            guess = nearest(metric, measured)
            fix = f"Try {guess or join_first(list(measured)) or 'evaluate=default'}"
        role = "The objective" if metric == select.objective else "A bound"
        problems.add(f"{role} in `select` needs {metric}, which none of the runs measures. {fix}.")


@dataclass(frozen=True)
class RunChoice:
    objective: str
    highest: bool
    bounds: list[Bound]
    excluded: dict[int, str]  # by the row's number, why it does not qualify
    best: RunRow | None
    ties: list[RunRow]
    noise_measured: bool
    incomparable: bool = False  # several runs qualify, but their timings cannot rank them


def higher_is_better(metric: str, rows: Sequence[RunRow]) -> bool:
    """An lm-eval task says so of its own scores."""
    declared = (row.higher_is_better[metric] for row in rows if metric in row.higher_is_better)
    return next(declared, get_metric(metric).better == "higher")


def prefers_highest(select: SelectSettings, rows: Sequence[RunRow]) -> bool:
    return higher_is_better(select.objective, rows) if select.prefer == "auto" else select.prefer == "highest"


def objective_value(row: RunRow, select: SelectSettings, others: Sequence[RunRow] = ()) -> float:
    """Its objective. One that does not qualify has the worst there is, which a sweeper takes where NaN would end it."""
    rows = [row, *(other for other in others if other.number != row.number)]
    if row.number in _exclusions(rows, select, real_runs=True):
        return -math.inf if prefers_highest(select, rows) else math.inf
    return row.metrics[select.objective]


def choose_best(rows: Sequence[RunRow], select: SelectSettings, *, real_runs: bool = True) -> RunChoice | None:
    """Returns the choice, or None where none is asked for and no speed was measured. Forecasts are not `real_runs`."""
    objective, bounds = select.objective, bounds_of(select)
    if not is_choice_requested(select) and not any(objective in row.metrics for row in rows):
        return None
    highest = prefers_highest(select, rows)
    excluded = _exclusions(rows, select, real_runs=real_runs)
    if not _judges_accuracy(select) and any("kl" in row.metrics for row in rows):
        bounds.append(_DEFAULT_BOUND)
    fit = [row for row in rows if row.number not in excluded]
    if not fit:
        return RunChoice(objective, highest, bounds, excluded, None, [], False)
    if len(fit) > 1 and get_metric(objective).timed and any(row.side_by_side for row in fit):
        return RunChoice(objective, highest, bounds, excluded, None, [], False, incomparable=True)
    best, *others = fit = sorted(fit, key=lambda row: row.metrics[objective], reverse=highest)
    ties = [
        row
        for row in others
        if abs(row.metrics[objective] - best.metrics[objective]) <= noise_margin(objective, best.metrics, row.metrics)
    ]
    return RunChoice(
        objective, highest, bounds, excluded, best, ties, all(objective + SPREAD in r.metrics for r in fit)
    )


def _judges_accuracy(select: SelectSettings) -> bool:
    return any(map(is_accuracy, select_metrics(select)))


def _exclusions(rows: Sequence[RunRow], select: SelectSettings, *, real_runs: bool) -> dict[int, str]:
    """Returns the reason why each row that cannot win cannot, by its number."""
    excluded = {row.number: reason for row in rows if (reason := _unfit(row, select.objective, bounds_of(select)))}

    def remaining() -> list[RunRow]:
        return [row for row in rows if row.number not in excluded]

    if real_runs and not _judges_accuracy(select):
        for row in remaining():
            if "kl" in row.metrics and (missed := _DEFAULT_BOUND.describe_miss(row.metrics)):
                excluded[row.number] = f"{missed}. To accept a larger loss, state {_DEFAULT_BOUND.key}"
        if not all(row.quantized for row in remaining()):
            for row in remaining():
                if row.quantized and "kl" not in row.metrics:
                    excluded[row.number] = "it is quantized, and its agreement with transformers was not measured"
    if any(row.status == "ok" for row in remaining()):
        for row in remaining():
            if row.status == "unchecked":
                excluded[row.number] = "it is unchecked, and another run passed its checks"
    return excluded


def _unfit(row: RunRow, objective: str, bounds: Sequence[Bound]) -> str:
    if not row.failed_no_check:
        return row.status.replace("_", " ")
    reasons = [bound.describe_miss(row.metrics) for bound in bounds]
    if not math.isfinite(row.metrics.get(objective, math.nan)):
        reasons.append(f"{objective} {'is not finite' if objective in row.metrics else 'was not measured'}")
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def pareto_front(rows: Sequence[RunRow], *metrics: str) -> list[RunRow]:
    """The rows that no other matches on every metric and beats on one."""
    signs = {name: 1 if higher_is_better(name, rows) else -1 for name in metrics}
    scores = [[row.metrics[name] * sign for name, sign in signs.items()] for row in rows]
    return [
        row
        for row, score in zip(rows, scores, strict=True)
        if not any(other != score and all(a >= b for a, b in zip(other, score, strict=True)) for other in scores)
    ]
