"""Finds and reads the run that is the baseline, and refuses one that is unfit to be."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem, Refused
from pipeline.evaluation.answer_faults import CUT_ANSWERS
from pipeline.evaluation.checks.baseline.answers import CHANGED_ANSWERS, COMPARED_ANSWERS
from pipeline.evaluation.checks.scores.paired import scores_by_key
from pipeline.evaluation.metrics import STAGE_METRICS
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.evaluation import Conditions, KeptAnswer
from pipeline.spec.plan import Plan
from pipeline.spec.record import FINISHED_STATUSES, RunResult
from pipeline.spec.work import Generation
from pipeline.store.files import MissingFile, NewerFormat, absolute
from pipeline.store.runs import MAX_KEPT_ANSWERS, RESULT_FILE, StoredRun
from pipeline.text import join_first, short_path

BASELINE_KEY = "evaluate.baseline"


@dataclass(frozen=True)
class BaselineRun:
    """What a run is compared with: the baseline's figures and answers, and what they depend on."""

    metrics: dict[str, float]
    conditions: Conditions
    engine: EngineSpec
    generation: Generation
    answers: tuple[KeptAnswer, ...]
    sampler_version: int
    row_scores: dict[str, dict[str, float]]


def find_baseline(settings: Settings) -> Path | None:
    """Returns the folder that evaluate.baseline names, which may not exist, or None if the setting is empty.

    The setting gives a folder, a result.json, or a name under the output folder.
    """
    name = settings.evaluate.baseline
    if not name:
        return None

    output_dir = absolute(settings.output_dir)
    candidates = (absolute(name), output_dir / name, output_dir / "runs" / name)
    path = next(filter(os.path.exists, candidates), candidates[0]).resolve()
    return path.parent if path.name == RESULT_FILE else path


def read_baseline_run(folder: Path, config: Config) -> BaselineRun:
    """Returns the baseline in `folder`. Raises Refused if it is damaged, was not evaluated or failed its checks."""
    run = StoredRun(folder)
    with _refusing_as_baseline(config):
        result = run.read_result(with_answers=False)
        was_ok = run.was_recorded_as_ok()
    _check_evaluated(result, config, was_ok=was_ok)

    with _refusing_as_baseline(config):
        plan = run.read_plan()
        answers = run.read_kept_answers()
        row_scores = scores_by_key(run.read_scored_rows()) if plan.evaluation.scores else {}
    # A baseline that its own release passed keeps gating, even if that release skipped a check.
    if not was_ok or not all(check.passed for check in result.checks):
        raise Refused(_failed_checks_problem(result, plan, config))

    num_expected = min(plan.workload.count, MAX_KEPT_ANSWERS)
    if answers and len(answers) != num_expected:
        cause = f"has a damaged record: it holds {len(answers):,} of {num_expected:,} answers"
        raise Refused(config.problem(BASELINE_KEY, cause, advice="Give another run"))

    non_finite = sorted(name for name, value in result.metrics.items() if math.isnan(value))
    if non_finite:
        cause = f"has no finite {non_finite[0]} to compare with"
        raise Refused(config.problem(BASELINE_KEY, cause, advice="Give the run of a working engine"))

    # These two compare the baseline with its own baseline, so they say nothing of this run.
    metrics = {
        name: value
        for name, value in result.metrics.items()
        if name not in (CHANGED_ANSWERS.name, COMPARED_ANSWERS.name)
    }
    return BaselineRun(
        metrics=metrics,
        conditions=plan.evaluation.conditions,
        engine=plan.engine,
        generation=plan.generation,
        answers=answers,
        sampler_version=plan.sampler_version,
        row_scores=row_scores,
    )


@contextmanager
def _refusing_as_baseline(config: Config) -> Iterator[None]:
    """Raises any Refused from reading the baseline's files again, as a problem with evaluate.baseline."""
    try:
        yield
    except MissingFile:
        advice = "Give a run's folder, or a copy of its result.json and plan.json"
        raise Refused(
            config.problem(BASELINE_KEY, "is not a run: it lacks result.json or plan.json", advice=advice)
        ) from None
    except NewerFormat as refusal:
        raise Refused(config.problem(BASELINE_KEY, f"is from a later release. {refusal.problems[0]}")) from None
    except Refused as refusal:
        raise Refused(config.problem(BASELINE_KEY, f"has a damaged record. {refusal.problems[0]}")) from None


def _check_evaluated(result: RunResult, config: Config, *, was_ok: bool) -> None:
    """Raises Refused if the run did not finish, or passed only because it measured nothing."""
    metrics_of_any_run = {CUT_ANSWERS, *(metric.name for metric in STAGE_METRICS)}
    has_figures = bool(result.metrics.keys() - metrics_of_any_run)
    if result.status not in FINISHED_STATUSES or (was_ok and not has_figures):
        cause = f"was not evaluated (its status is {result.status})"
        raise Refused(config.problem(BASELINE_KEY, cause, advice="Give a run that was"))


def _failed_checks_problem(result: RunResult, plan: Plan, config: Config) -> Problem:
    """Returns the problem with a baseline that did not pass its own checks.

    If such a run were accepted, a command that fails against outputs/latest would pass when it is run again.
    """
    failed_metrics = [check.metric for check in result.checks if not check.passed]
    if result.status == "unchecked":
        reasons = " ".join(result.skipped_checks.values()).removesuffix(".")
        cause = f"is unchecked, so it cannot be a baseline. {reasons}"
    else:
        cause = (
            f"did not pass its own checks ({join_first(failed_metrics) or result.status}), so it cannot be a baseline"
        )

    if plan.evaluation.baseline:
        own_baseline = short_path(plan.evaluation.baseline.path)
        return config.problem(BASELINE_KEY, cause, {BASELINE_KEY: own_baseline}, advice="Give a run whose status is ok")
    if "parity" in result.skipped_checks:
        advice = "To gate without agreement, record the baseline again with evaluate.parity=false"
        return config.problem(BASELINE_KEY, cause, advice=advice)
    return config.problem(BASELINE_KEY, cause, advice="Give a run whose status is ok")
