"""Holds a run's figures and answers to those of an earlier run that measured the same things."""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from pipeline.backends import backend
from pipeline.config import Config
from pipeline.config.schema import EvaluateSettings
from pipeline.errors import Problem, Refused, cite
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, as_conditions, require
from pipeline.evaluation.checks import all_checks, find_check_of_metric, get_metric
from pipeline.evaluation.checks.baseline.answers import (
    CHANGED_ANSWERS,
    COMPARED_ANSWERS,
    answers_to,
    changed_answer_lines,
    pair_answers,
)
from pipeline.evaluation.checks.baseline.baseline_run import BaselineRun, find_baseline, read_baseline_run
from pipeline.evaluation.checks.baseline.changes import GENERATION, JUDGED_BY_SCORES, unjudged_changes
from pipeline.evaluation.checks.tasks.sources import is_source
from pipeline.evaluation.metrics import noise_margin
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.evaluation import BaselinePlan, Conditions, EvaluationPlan, KeptAnswer
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult, Verdict
from pipeline.store.runs import kept_answers
from pipeline.text import Line, Section, format_number, join_first, nearest, pluralize, short_path

_ACCEPT = f"evaluate.tolerances.{CHANGED_ANSWERS.name}=1"


class BaselineCheck(Check):
    name, order = "baseline", 90
    metrics = (CHANGED_ANSWERS, COMPARED_ANSWERS)
    how_to_enable = "Name an earlier run in evaluate.baseline"

    def is_accuracy(self, name: str) -> bool:
        return name == CHANGED_ANSWERS.name

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        config, settings, findings = planning.config, planning.settings, planning.findings
        if not settings.baseline:
            planning.note_unused("without evaluate.baseline", "tolerance", "tolerances")
        # A check that was refused would look like one that is missing.
        if not settings.baseline or any(stage == "evaluate" for stage, _ in findings.obstacles):
            return evaluation
        folder = require(find_baseline(config.settings))
        earlier = read_baseline_run(folder, config)
        problems = [
            *_incomparable(config, evaluation, earlier.conditions, findings.notes),
            *_idle_tolerances(settings, evaluation, earlier.metrics),
        ]
        if problems:
            raise Refused(*problems)
        tolerance, tolerances = None if settings.tolerance == "auto" else settings.tolerance, settings.tolerances or {}
        changes = unjudged_changes(planning, evaluation, earlier)
        max_changed = tolerances.get(CHANGED_ANSWERS.name, (tolerance or 0.0) if changes else None)
        answers, why_none = _comparable_answers(planning, earlier)
        skipped = evaluation.skipped | _scores_left_out(config, evaluation, earlier.conditions)
        if why_none and max_changed is not None and max_changed < 1:
            if CHANGED_ANSWERS.name in tolerances:
                raise Refused(f"evaluate.tolerances names {CHANGED_ANSWERS.name}. {why_none}")
            reason = f"Only the answers can judge the change of {', '.join(changes)}. {why_none}"
            if earlier.answers and changes != (GENERATION,):  # another model, which other inputs must not hide
                raise Refused(f"{reason} Or accept any answers with {_ACCEPT}.")
            skipped["answers"] = reason
        if unrecorded := _unrecorded_sources(evaluation, earlier.conditions):
            skipped["task code"] = (
                f"The baseline's scores may come from other code: it has no record of {join_first(unrecorded)}. "
                "Record the baseline again."
            )
        baseline = BaselinePlan(str(folder), earlier.metrics, tolerance, tolerances, answers, max_changed, changes)
        return replace(evaluation, baseline=baseline, skipped=skipped)

    def is_planned(self, evaluation: EvaluationPlan) -> bool:
        return evaluation.baseline is not None

    def describe(self, evaluation: EvaluationPlan) -> str:
        baseline = require(evaluation.baseline)
        return f"against {short_path(baseline.path)}"

    def measure(self, run: CheckRunContext) -> None:
        if pairs := pair_answers(require(run.plan.evaluation.baseline).answers, kept_answers(run.folder.generations())):
            run.metrics |= {
                CHANGED_ANSWERS.name: sum(pair.changed for pair in pairs) / len(pairs),
                COMPARED_ANSWERS.name: len(pairs),
            }

    def judge(self, run: CheckRunContext) -> Iterator[Verdict]:
        baseline = require(run.plan.evaluation.baseline)
        yield from baseline_verdicts(run.metrics, baseline, run.higher_is_better)
        if baseline.answers and baseline.max_changed_answers is not None:
            yield Verdict.of(
                CHANGED_ANSWERS.name, run.metrics[CHANGED_ANSWERS.name], baseline.max_changed_answers, at_least=False
            )

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        baseline = require(plan.evaluation.baseline)
        width, lines = max((len(verdict.metric) for verdict in result.checks), default=0), []
        for verdict in result.checks:
            if verdict.baseline is not None:
                value = format_number(result.metrics[verdict.metric])
                text = f"{value:11}was {format_number(verdict.baseline):11}{verdict}"
                lines.append(Line(verdict.metric.ljust(width + 1), text, "green" if verdict.passed else "red"))
        if pairs := pair_answers(baseline.answers, result.answers):
            held = next((verdict for verdict in result.checks if verdict.metric == CHANGED_ANSWERS.name), None)
            tally = f"{sum(pair.changed for pair in pairs):,} of {pluralize(len(pairs), 'answer')}"
            text = f"{format_number(result.metrics[CHANGED_ANSWERS.name]):11}{tally:14} {held or 'no bound'}"
            lines.append(
                Line(CHANGED_ANSWERS.name.ljust(width + 1), text, "" if not held else "green" if held.passed else "red")
            )
            lines += changed_answer_lines(pairs, plan.prompts)
            if held and not held.passed and CHANGED_ANSWERS.name not in baseline.tolerances:
                lines.append(Line("note", _why_answers_judge(baseline.changes), "yellow"))
        return Section("Against the baseline", lines, [short_path(baseline.path)])


def _why_answers_judge(changes: Sequence[str]) -> str:
    text = f"This run differs from the baseline in its {', '.join(changes)}, and no check of both runs judges that."
    if set(changes) <= JUDGED_BY_SCORES:
        return f"{text} Give both runs evaluate.text or evaluate.tasks, or accept the change with {_ACCEPT}."
    return f"{text} If the new answers are right, accept them with {_ACCEPT}."


def baseline_verdicts(
    metrics: Mapping[str, float], baseline: BaselinePlan, higher_is_better: Mapping[str, bool]
) -> Iterator[Verdict]:
    for name, value in metrics.items():
        metric = get_metric(name)
        if name not in baseline.metrics or (metric.tolerance is None and name not in baseline.tolerances):
            continue
        before, stated = baseline.metrics[name], baseline.tolerances.get(name, baseline.tolerance)
        share = (metric.tolerance or 0.0) if stated is None else stated
        margin = math.log1p(share) if metric.logarithmic else share * abs(before)
        if stated is None:
            margin += min(
                margin, noise_margin(name, metrics, baseline.metrics)
            )  # or on a noisy machine nothing could fail
            margin += require(find_check_of_metric(name)).sampling_error(name, metrics, baseline.metrics)
        higher = higher_is_better.get(name, metric.better == "higher")
        yield Verdict.of(name, value, before - margin if higher else before + margin, at_least=higher, baseline=before)


def _comparable_answers(planning: CheckPlanContext, earlier: BaselineRun) -> tuple[tuple[KeptAnswer, ...], str]:
    """Returns the baseline's answers to this run's prompts, and the reason if there are none."""
    if planning.engine.checkpoint.weights == earlier.engine.checkpoint.weights == RANDOM_WEIGHTS:
        return (), "The answers of random weights mean nothing. Drop model.weights=random."
    if not earlier.answers:
        return (), "The baseline holds no answers. Copy its run's generations.jsonl beside it, or record it again."
    generations = (planning.config.settings.generation, earlier.generation)
    if differences := _differences(*(as_conditions("generation", each) for each in generations)):
        return (), f"The baseline answered with other generation settings ({differences}). Match them."
    if earlier.generation.temperature and earlier.sampler_version != backend(planning.engine.backend).sampler_version:
        return (), "The baseline's answers come from another sampler, whose seeds give other tokens. Record it again."
    answers = answers_to(planning.prompts, earlier.answers)
    return answers, "" if answers else "The baseline answered other prompts. Give this run the same ones."


def _scores_left_out(config: Config, evaluation: EvaluationPlan, theirs: Conditions) -> dict[str, str]:
    """Returns a reason for each score of the baseline's that this run neither measures nor turns off."""
    reasons = {}
    for check in all_checks():
        if check.scores_model_quality and check.name in theirs and not check.is_planned(evaluation):
            ((key, off),) = check.disabling_overrides.items()
            if not config.stated(key):
                reasons[check.name] = f"The baseline measured it. Give this run its {key}, or state {cite(key, off)}."
    return reasons


def _unrecorded_sources(evaluation: EvaluationPlan, theirs: Conditions) -> list[str]:
    """Returns the sources of this run's tasks, if the baseline was written by a release that recorded none."""
    if not evaluation.tasks or "tasks" not in theirs or any(map(is_source, theirs["tasks"])):
        return []
    return list(evaluation.tasks.sources)


def _incomparable(
    config: Config, evaluation: EvaluationPlan, theirs: Conditions, notes: list[str]
) -> Iterator[Problem]:
    key, ours = "evaluate.baseline", evaluation.conditions
    if unrecorded := _unrecorded_sources(evaluation, theirs):
        ours = ours | {"tasks": {name: value for name, value in ours["tasks"].items() if name not in unrecorded}}
    for check in all_checks():
        if (name := check.name) in ours and name in theirs:
            if differences := _differences(ours[name], theirs[name]):
                yield config.problem(
                    key, f"cannot be compared on {name}: {differences}", check.disabling_overrides, advice="Match it"
                )
        elif name in theirs and name in evaluation.skipped:
            yield config.problem(key, f"has {name}, which cannot be checked here. {evaluation.skipped[name]}")
        elif name in ours or name in theirs:
            notes.append(f"Only {'this run' if name in ours else 'the baseline'} has {name}, so it is not compared.")
    if not ours.keys() & theirs.keys():
        cause = f"measured {' and '.join(theirs)}, and this run does not"
        yield config.problem(key, cause, advice="Give it the baseline's evaluate settings")


def _idle_tolerances(
    settings: EvaluateSettings, evaluation: EvaluationPlan, metrics: Mapping[str, float]
) -> Iterator[Problem]:
    for name in settings.tolerances or ():
        if name == CHANGED_ANSWERS.name:
            continue
        if name not in metrics:
            guess = f" Did you mean {match}?" if (match := nearest(name, [*metrics, CHANGED_ANSWERS.name])) else ""
            yield Problem(f"evaluate.tolerances names {name}, which the baseline did not measure.{guess}")
        elif (check := find_check_of_metric(name)) and not check.is_planned(evaluation):
            yield Problem(
                f"evaluate.tolerances names {name}, and this run does not measure {check.name}", (), "Drop it"
            )


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    if ("prompts" in ours) != ("prompts" in theirs):
        return "one is timed on a scenario and the other on its own prompts"
    return "; ".join(
        f"{name} is {here} here and {there} there"
        if "." in name and not is_source(name)
        else f"the two differ in their {name}"
        for name in ours | theirs
        if (here := ours.get(name, "the default")) != (there := theirs.get(name, "the default"))
    )


CHECK = BaselineCheck()
