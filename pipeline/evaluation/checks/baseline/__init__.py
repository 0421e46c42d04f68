"""The baseline check: compares a run's figures and answers with those of an earlier run."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from pipeline.errors import Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, require, verdict_style
from pipeline.evaluation.checks import find_check_of_metric, get_metric
from pipeline.evaluation.checks.baseline.answers import (
    CHANGED_ANSWERS,
    COMPARED_ANSWERS,
    answers_to,
    changed_answer_lines,
    pair_answers,
)
from pipeline.evaluation.checks.baseline.baseline_run import BaselineRun, find_baseline, read_baseline_run
from pipeline.evaluation.checks.baseline.changes import GENERATION, JUDGED_BY_SCORES, unjudged_changes
from pipeline.evaluation.checks.baseline.comparability import (
    check_comparable,
    omitted_scores,
    unrecorded_task_sources,
    why_answers_are_incomparable,
)
from pipeline.evaluation.checks.baseline.scored_rows import covers_every_row, score_change_lines, score_changes
from pipeline.evaluation.checks.scores.names import is_score
from pipeline.evaluation.checks.scores.paired import lowest_passing_score
from pipeline.evaluation.metrics import noise_margin
from pipeline.spec.evaluation import BaselinePlan, EvaluationPlan, KeptAnswer
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult, Verdict
from pipeline.store.runs import kept_answers
from pipeline.text import Line, Section, format_number, join_first, pluralize, short_path

_ACCEPT_ANY_ANSWERS = f"evaluate.tolerances.{CHANGED_ANSWERS.name}=1"


class BaselineCheck(Check):
    """Fails a run whose figures are worse than the baseline's by more than a tolerance, or whose answers changed."""

    name = "baseline"
    order = 90  # last, since it needs the other checks' plans and figures
    metrics = (CHANGED_ANSWERS, COMPARED_ANSWERS)
    how_to_enable = "Name an earlier run in evaluate.baseline"

    def is_accuracy(self, name: str) -> bool:
        return name == CHANGED_ANSWERS.name

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        """Returns the plan with a copy of the baseline's figures and answers, if evaluate.baseline is set.

        Raises Refused if the runs cannot be compared. A comparison that is only left out is added to `skipped`.
        """
        config = planning.config
        settings = planning.settings
        if not settings.baseline:
            planning.note_unused("without evaluate.baseline", "tolerance", "tolerances")
            return evaluation
        if any(stage == "evaluate" for stage, _ in planning.findings.obstacles):
            return evaluation  # a check that was refused would look like one that is missing

        folder = require(find_baseline(config.settings))
        earlier = read_baseline_run(folder, config)
        check_comparable(planning, evaluation, earlier)

        tolerance = None if settings.tolerance == "auto" else settings.tolerance
        tolerances = settings.tolerances or {}
        changes = unjudged_changes(planning, evaluation, earlier)
        answers, why_no_answers = _comparable_answers(planning, earlier)
        max_changed = _max_changed_answers(tolerance, tolerances, changes)
        baseline = BaselinePlan(
            path=str(folder),
            metrics=earlier.metrics,
            tolerance=tolerance,
            tolerances=tolerances,
            answers=answers,
            max_changed_answers=max_changed,
            changes=changes,
            row_scores=earlier.row_scores if evaluation.scores else {},
        )

        skipped = evaluation.skipped | omitted_scores(config, evaluation, earlier.conditions)
        needs_answers = max_changed is not None and max_changed < 1
        if needs_answers and why_no_answers:
            skipped["answers"] = _reason_to_skip_answers(baseline, earlier, why_no_answers)
        if unrecorded := unrecorded_task_sources(evaluation, earlier.conditions):
            skipped["task code"] = (
                f"The baseline's scores may come from other code: it has no record of {join_first(unrecorded)}. "
                "Record the baseline again."
            )
        return replace(evaluation, baseline=baseline, skipped=skipped)

    def is_planned(self, evaluation: EvaluationPlan) -> bool:
        return evaluation.baseline is not None

    def describe(self, evaluation: EvaluationPlan) -> str:
        baseline = require(evaluation.baseline)
        return f"against {short_path(baseline.path)}"

    def measure(self, run: CheckRunContext) -> None:
        """Adds the share of answers that differ from the baseline's, if the runs have prompts in common."""
        baseline = require(run.plan.evaluation.baseline)
        pairs = pair_answers(baseline.answers, kept_answers(run.folder.generations()))
        if pairs:
            run.metrics[CHANGED_ANSWERS.name] = sum(pair.changed for pair in pairs) / len(pairs)
            run.metrics[COMPARED_ANSWERS.name] = len(pairs)

    def judge(self, run: CheckRunContext) -> Iterator[Verdict]:
        baseline = require(run.plan.evaluation.baseline)
        changes = score_changes(baseline, run.folder.path, run.metrics).values()
        by_chance = [each.metric for each in changes if each.is_within_chance and covers_every_row(each, run.metrics)]
        yield from baseline_verdicts(run.metrics, baseline, run.higher_is_better, by_chance)
        if baseline.answers and baseline.max_changed_answers is not None:
            changed = run.metrics[CHANGED_ANSWERS.name]
            yield Verdict.of(CHANGED_ANSWERS.name, changed, baseline.max_changed_answers, at_least=False)

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        baseline = require(plan.evaluation.baseline)
        changes = score_changes(baseline, Path(result.run_dir), result.metrics)
        label_width = 1 + max((len(verdict.metric) for verdict in result.checks), default=0)
        lines = []
        for verdict in result.checks:
            if verdict.baseline is not None:
                value = format_number(result.metrics[verdict.metric])
                text = f"{value:11}was {format_number(verdict.baseline):11}{verdict}"
                lines.append(Line(verdict.metric.ljust(label_width), text, verdict_style(verdict)))
                if verdict.metric in changes:
                    lines += score_change_lines(changes[verdict.metric], verdict, baseline, result)

        lines += _answer_lines(plan, result, label_width)
        return Section("Against the baseline", lines, [short_path(baseline.path)])


def baseline_verdicts(
    metrics: Mapping[str, float],
    baseline: BaselinePlan,
    higher_is_better: Mapping[str, bool],
    by_chance: Collection[str] = (),
) -> Iterator[Verdict]:
    """Yields a verdict for each metric that both runs measured and that has a tolerance.

    `by_chance` names the scores whose change is within chance.
    """
    for name, value in metrics.items():
        metric = get_metric(name)
        has_tolerance = metric.tolerance is not None or name in baseline.tolerances
        if name not in baseline.metrics or not has_tolerance:
            continue

        before = baseline.metrics[name]
        if is_score(name):
            stated_tolerance = baseline.tolerances.get(name, baseline.tolerance)
            bound = lowest_passing_score(name, before, stated_tolerance, is_within_chance=name in by_chance)
            yield Verdict.of(name, value, bound, at_least=True, baseline=before)
            continue

        margin = _allowed_margin(name, metrics, baseline)
        if higher_is_better.get(name, metric.better == "higher"):
            yield Verdict.of(name, value, before - margin, at_least=True, baseline=before)
        else:
            yield Verdict.of(name, value, before + margin, at_least=False, baseline=before)


def _allowed_margin(name: str, metrics: Mapping[str, float], baseline: BaselinePlan) -> float:
    """Returns how much worse than the baseline's a metric may be, in the metric's own unit.

    A tolerance that the user stated is the whole margin. A default one is widened for noise and for a small sample.
    """
    metric = get_metric(name)

    def margin_of(tolerance: float) -> float:
        if metric.logarithmic:
            return math.log1p(tolerance)
        return tolerance * abs(baseline.metrics[name])

    stated_tolerance = baseline.tolerances.get(name, baseline.tolerance)
    if stated_tolerance is not None:
        return margin_of(stated_tolerance)

    margin = margin_of(metric.tolerance or 0.0)
    # Noise may at most double the margin, or nothing could fail on a noisy machine.
    margin += min(margin, noise_margin(name, metrics, baseline.metrics))
    check = require(find_check_of_metric(name))
    return margin + check.sampling_error(name, metrics, baseline.metrics)


def _max_changed_answers(
    tolerance: float | None, tolerances: Mapping[str, float], changes: Sequence[str]
) -> float | None:
    """Returns the share of answers that may differ from the baseline's, or None if changed answers are only shown."""
    if CHANGED_ANSWERS.name in tolerances:
        return tolerances[CHANGED_ANSWERS.name]
    if changes:
        return tolerance or 0.0
    return None


def _comparable_answers(planning: CheckPlanContext, earlier: BaselineRun) -> tuple[tuple[KeptAnswer, ...], str | None]:
    """Returns the baseline's answers to this run's prompts and None, or no answers and the reason for that."""
    if reason := why_answers_are_incomparable(planning, earlier):
        return (), reason
    answers = answers_to(planning.prompts, earlier.answers)
    if not answers:
        return (), "The baseline answered other prompts. Give this run the same ones."
    return answers, None


def _reason_to_skip_answers(baseline: BaselinePlan, earlier: BaselineRun, why_no_answers: str) -> str:
    """Returns the message that says why the answers are not compared, although they need to be.

    Raises Refused instead if the user bounded the changed answers, or if the baseline has answers and more than the
    generation settings changed.
    """
    if CHANGED_ANSWERS.name in baseline.tolerances:
        raise Refused(f"evaluate.tolerances names {CHANGED_ANSWERS.name}. {why_no_answers}")

    reason = f"Only comparing answers can check the change of {', '.join(baseline.changes)}. {why_no_answers}"
    # A changed model must not get past the gate by being given other prompts or settings.
    if earlier.answers and baseline.changes != (GENERATION,):
        raise Refused(f"{reason} Or accept any answers with {_ACCEPT_ANY_ANSWERS}.")
    return reason


def _answer_lines(plan: Plan, result: RunResult, label_width: int) -> list[Line]:
    """Returns the lines that count the changed answers and show the first few, or [] if no answer was compared."""
    baseline = require(plan.evaluation.baseline)
    pairs = pair_answers(baseline.answers, result.answers)
    if not pairs:
        return []

    verdict = next((each for each in result.checks if each.metric == CHANGED_ANSWERS.name), None)
    share = format_number(result.metrics[CHANGED_ANSWERS.name])
    count = f"{sum(pair.changed for pair in pairs):,} of {pluralize(len(pairs), 'answer')}"
    text = f"{share:11}{count:14} {verdict or 'no bound'}"
    style = verdict_style(verdict) if verdict else ""
    lines = [Line(CHANGED_ANSWERS.name.ljust(label_width), text, style), *changed_answer_lines(pairs, plan.prompts)]

    if verdict and not verdict.passed and CHANGED_ANSWERS.name not in baseline.tolerances:
        lines.append(Line("note", _explain_answer_bound(baseline.changes), "yellow"))
    return lines


def _explain_answer_bound(changes: Sequence[str]) -> str:
    """Returns why changed answers failed a run although the user set no bound on them, and what to do about it."""
    text = f"This run differs from the baseline in its {', '.join(changes)}, and no score of both runs covers that."
    if set(changes) <= JUDGED_BY_SCORES:
        return (
            f"{text} Give both runs labels, evaluate.text or evaluate.tasks, "
            f"or accept the change with {_ACCEPT_ANY_ANSWERS}."
        )
    return f"{text} If the new answers are right, accept them with {_ACCEPT_ANY_ANSWERS}."


CHECK = BaselineCheck()
