"""Finds the checks and their metrics. Each module or package in this folder defines one check, as `CHECK`."""

import pkgutil
from functools import cache
from importlib import import_module

from pipeline.config.schema import Settings
from pipeline.evaluation.check import Check, CheckPlanContext
from pipeline.evaluation.metrics import SPREAD_SUFFIX, STAGE_METRICS, Metric
from pipeline.spec.evaluation import EvaluationPlan


@cache
def all_checks() -> list[Check]:
    """Returns every check, in the order in which checks are planned, measured and shown."""
    checks = [import_module(f"{__name__}.{module.name}").CHECK for module in pkgutil.iter_modules(__path__)]
    return sorted(checks, key=lambda check: check.order)


def planned_checks(evaluation: EvaluationPlan) -> list[Check]:
    """Returns the checks that a run with this plan makes."""
    return [check for check in all_checks() if check.is_planned(evaluation)]


def required_seq_len(settings: Settings) -> int:
    """Returns the sequence length that `auto` limits must allow for the checks, or 0 if any length will do."""
    return max(check.required_seq_len(settings) for check in all_checks())


def plan_checks(planning: CheckPlanContext) -> EvaluationPlan:
    """Returns the plan of all checks. A refused check is left out, and adds an obstacle to `planning.findings`."""
    evaluation = EvaluationPlan()
    for check in all_checks():
        with planning.findings.gather_obstacles("evaluate"):
            evaluation = check.plan(planning, evaluation)
    return evaluation


def declared_metrics() -> list[Metric]:
    """Returns every metric whose name is known before a run. The scores of tasks are not among them."""
    of_checks = [metric for check in all_checks() for metric in check.metrics]
    return [*of_checks, *STAGE_METRICS]


def find_check_of_metric(name: str) -> Check | None:
    """Returns the check that measures a metric or a metric's spread, or None if no check does."""
    name = name.removesuffix(SPREAD_SUFFIX)
    return next((check for check in all_checks() if check.find_metric(name)), None)


def is_accuracy(name: str) -> bool:
    """Returns whether a metric says how good the engine's answers are."""
    return any(check.find_metric(name) and check.is_accuracy(name) for check in all_checks())


@cache
def get_metric(name: str) -> Metric:
    """Returns the description of a metric. An unknown name, as from a later release, gets the default description."""
    if name.endswith(SPREAD_SUFFIX):
        unit = get_metric(name.removesuffix(SPREAD_SUFFIX)).unit
        return Metric(name, unit, "lower")

    for check in all_checks():
        if metric := check.find_metric(name):
            return metric
    return next((metric for metric in STAGE_METRICS if metric.name == name), Metric(name))
