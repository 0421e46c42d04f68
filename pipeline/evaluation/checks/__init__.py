"""The checks. Each module or package in this folder is one, and gives it as `CHECK`."""

import pkgutil
from functools import cache
from importlib import import_module

from pipeline.config.schema import Settings
from pipeline.evaluation.check import Check, CheckPlanContext
from pipeline.evaluation.metrics import SPREAD_SUFFIX, STAGE_METRICS, Metric
from pipeline.spec.evaluation import EvaluationPlan


@cache
def all_checks() -> list[Check]:
    found = (import_module(f"{__name__}.{module.name}").CHECK for module in pkgutil.iter_modules(__path__))
    return sorted(found, key=lambda check: check.order)


def planned_checks(evaluation: EvaluationPlan) -> list[Check]:
    return [check for check in all_checks() if check.is_planned(evaluation)]


def required_seq_len(settings: Settings) -> int:
    return max(check.required_seq_len(settings) for check in all_checks())


def plan_checks(planning: CheckPlanContext) -> EvaluationPlan:
    evaluation = EvaluationPlan()
    for check in all_checks():
        with planning.findings.gather_obstacles("evaluate"):
            evaluation = check.plan(planning, evaluation)
    return evaluation


def declared_metrics() -> list[Metric]:
    return [*(metric for check in all_checks() for metric in check.metrics), *STAGE_METRICS]


def find_check_of_metric(name: str) -> Check | None:
    """The one that measures this metric, or its spread."""
    return next((check for check in all_checks() if check.metric(name.removesuffix(SPREAD_SUFFIX))), None)


def is_accuracy(name: str) -> bool:
    return any(check.metric(name) and check.is_accuracy(name) for check in all_checks())


@cache
def get_metric(name: str) -> Metric:
    """A record from a later release may hold one that nothing here declares."""
    if name.endswith(SPREAD_SUFFIX):
        return Metric(name, get_metric(name.removesuffix(SPREAD_SUFFIX)).unit, "lower")
    declared = (check.metric(name) for check in all_checks())
    return next(filter(None, declared), {each.name: each for each in STAGE_METRICS}.get(name, Metric(name)))
