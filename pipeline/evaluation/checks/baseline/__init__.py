"""Holds a run's figures and answers to those of an earlier run that measured the same things."""

import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.schema import EvaluateSettings
from pipeline.errors import Problem, Refused
from pipeline.evaluation.check import Check, Measuring, Planning, present
from pipeline.evaluation.checks import all_checks, check_of, metric_named
from pipeline.evaluation.checks.baseline.answers import (
    CHANGED,
    COMPARED,
    answers_to,
    kept_answers,
    paired,
    shown_changes,
)
from pipeline.evaluation.checks.baseline.earlier import Earlier, find_baseline, read_run
from pipeline.evaluation.metrics import noise
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE
from pipeline.spec.evaluation import Baseline, Conditions, Evaluation, KeptAnswer
from pipeline.spec.plan import Plan
from pipeline.spec.record import Result, Verdict
from pipeline.text import Line, Section, count, nearest, number, short_path


class BaselineCheck(Check):
    name, order = "baseline", 90
    metrics = (CHANGED, COMPARED)
    turn_on = "Name an earlier run in evaluate.baseline"

    def plan(self, planning: Planning, evaluation: Evaluation) -> Evaluation:
        config, settings, findings = planning.config, planning.settings, planning.findings
        if not settings.baseline:
            planning.note_idle("without evaluate.baseline", "tolerance", "tolerances")
        # A check that was refused would look like one that is missing.
        if not settings.baseline or any(stage == "evaluate" for stage, _ in findings.obstacles):
            return evaluation
        folder = present(find_baseline(config.settings))
        earlier = read_run(folder, config.cite("evaluate.baseline"))
        problems = [
            *_incomparable(config, evaluation, earlier.conditions, findings.notes),
            *_idle_tolerances(settings, evaluation, earlier.metrics),
        ]
        if problems:
            raise Refused(*problems)
        tolerance, tolerances = None if settings.tolerance == "auto" else settings.tolerance, settings.tolerances or {}
        by_default = (tolerance or 0.0) if _only_answers_judge(planning, evaluation, earlier) else None
        max_changed = tolerances.get(CHANGED.name, by_default)
        answers: tuple[KeptAnswer, ...] = ()
        try:
            answers = _comparable_answers(planning, earlier)
        except Refused as refusal:
            if CHANGED.name in tolerances:
                raise Refused(f"evaluate.tolerances names {CHANGED.name}. {refusal.problems[0]}") from None
            if max_changed is not None:
                reason = f"Nothing judges the change of weights or adapter. {refusal.problems[0]}"
                evaluation = replace(evaluation, skipped=evaluation.skipped | {"answers": reason})
        baseline = Baseline(str(folder), earlier.metrics, tolerance, tolerances, answers, max_changed)
        return replace(evaluation, baseline=baseline)

    def is_planned(self, evaluation: Evaluation) -> bool:
        return evaluation.baseline is not None

    def describe(self, evaluation: Evaluation) -> str:
        baseline = present(evaluation.baseline)
        return f"against {short_path(baseline.path)}"

    def measure(self, run: Measuring) -> None:
        if pairs := paired(present(run.plan.evaluation.baseline).answers, kept_answers(run.folder.generations())):
            run.metrics |= {CHANGED.name: sum(pair.changed for pair in pairs) / len(pairs), COMPARED.name: len(pairs)}

    def judge(self, run: Measuring) -> Iterator[Verdict]:
        baseline = present(run.plan.evaluation.baseline)
        yield from verdicts(run.metrics, baseline, run.higher_is_better)
        if baseline.answers and baseline.max_changed_answers is not None:
            yield Verdict.of(CHANGED.name, run.metrics[CHANGED.name], baseline.max_changed_answers, at_least=False)

    def view(self, plan: Plan, result: Result) -> Section:
        baseline = present(plan.evaluation.baseline)
        width, lines = max((len(verdict.metric) for verdict in result.checks), default=0), []
        for verdict in result.checks:
            if verdict.baseline is not None:
                text = f"{number(result.metrics[verdict.metric]):11}was {number(verdict.baseline):11}{verdict}"
                lines.append(Line(verdict.metric.ljust(width + 1), text, "green" if verdict.passed else "red"))
        if pairs := paired(baseline.answers, result.answers):
            held = next((verdict for verdict in result.checks if verdict.metric == CHANGED.name), None)
            tally = f"{sum(pair.changed for pair in pairs):,} of {count(len(pairs), 'answer')}"
            text = f"{number(result.metrics[CHANGED.name]):11}{tally:14} {held or 'no bound'}"
            lines.append(
                Line(CHANGED.name.ljust(width + 1), text, "" if not held else "green" if held.passed else "red")
            )
            lines += shown_changes(pairs, plan.prompts)
            if held and not held.passed and CHANGED.name not in baseline.tolerances:
                lines.append(Line("note", _UNJUDGED, "yellow"))
        return Section("Against the baseline", lines, [short_path(baseline.path)])


_UNJUDGED = (
    "The weights or adapter are not the baseline's, and no score says whether these answers are better. Give both "
    f"runs evaluate.text or evaluate.tasks, or accept the change with evaluate.tolerances.{CHANGED.name}=1."
)


def verdicts(
    metrics: Mapping[str, float], baseline: Baseline, higher_is_better: Mapping[str, bool]
) -> Iterator[Verdict]:
    for name, value in metrics.items():
        metric = metric_named(name)
        if name not in baseline.metrics or (metric.tolerance is None and name not in baseline.tolerances):
            continue
        before, stated = baseline.metrics[name], baseline.tolerances.get(name, baseline.tolerance)
        share = (metric.tolerance or 0.0) if stated is None else stated
        margin = math.log1p(share) if metric.logarithmic else share * abs(before)
        if stated is None:
            margin += min(margin, noise(name, metrics, baseline.metrics))  # or on a noisy machine nothing could fail
            margin += present(check_of(name)).sampling_error(name, metrics, baseline.metrics)
        higher = higher_is_better.get(name, metric.better == "higher")
        yield Verdict.of(name, value, before - margin if higher else before + margin, at_least=higher, baseline=before)


def _only_answers_judge(planning: Planning, evaluation: Evaluation, earlier: Earlier) -> bool:
    """Whether this may be another model, with no score in both runs to say if it is a worse one."""
    ours = planning.engine.checkpoint
    same = ours.weights != UNAVAILABLE and (ours.weights, ours.adapter) == (earlier.weights, earlier.adapter)
    shared = evaluation.conditions.keys() & earlier.conditions.keys()
    return not same and not any(check.judges_weights and check.name in shared for check in all_checks())


def _comparable_answers(planning: Planning, earlier: Earlier) -> tuple[KeptAnswer, ...]:
    if planning.engine.checkpoint.weights == earlier.weights == RANDOM_WEIGHTS:
        raise Refused("The answers of random weights mean nothing. Drop model.weights=random.")
    if not earlier.answers:
        raise Refused("The baseline holds no answers. Copy its run's generations.jsonl beside it, or record it again.")
    if earlier.generation != planning.config.settings.generation:
        raise Refused("The baseline answered with other generation settings. Match them.")
    if not (answers := answers_to(planning.prompts, earlier.answers)):
        raise Refused("The baseline answered other prompts. Give this run the same ones.")
    return answers


def _incomparable(config: Config, evaluation: Evaluation, theirs: Conditions, notes: list[str]) -> Iterator[Problem]:
    key, ours = "evaluate.baseline", evaluation.conditions
    for check in all_checks():
        if (name := check.name) in ours and name in theirs:
            if differences := _differences(ours[name], theirs[name]):
                yield config.problem(
                    key, f"cannot be compared on {name}: {differences}", check.turn_off, advice="Match it"
                )
        elif name in theirs and name in evaluation.skipped:
            yield config.problem(key, f"has {name}, which cannot be checked here. {evaluation.skipped[name]}")
        elif name in ours or name in theirs:
            notes.append(f"Only {'this run' if name in ours else 'the baseline'} has {name}, so it is not compared.")
    if not ours.keys() & theirs.keys():
        cause = f"measured {' and '.join(theirs)}, and this run does not"
        yield config.problem(key, cause, advice="Give it the baseline's evaluate settings")


def _idle_tolerances(
    settings: EvaluateSettings, evaluation: Evaluation, metrics: Mapping[str, float]
) -> Iterator[Problem]:
    for name in settings.tolerances or ():
        if name == CHANGED.name:
            continue
        if name not in metrics:
            guess = f" Did you mean {match}?" if (match := nearest(name, [*metrics, CHANGED.name])) else ""
            yield Problem(f"evaluate.tolerances names {name}, which the baseline did not measure.{guess}")
        elif (check := check_of(name)) and not check.is_planned(evaluation):
            yield Problem(
                f"evaluate.tolerances names {name}, and this run does not measure {check.name}", (), "Drop it"
            )


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    if ("prompts" in ours) != ("prompts" in theirs):
        return "one is timed on a scenario and the other on its own prompts"
    return "; ".join(
        f"{name} is {here} here and {there} there" if "." in name else f"the two differ in their {name}"
        for name in ours | theirs
        if (here := ours.get(name, "the default")) != (there := theirs.get(name, "the default"))
    )


CHECK = BaselineCheck()
