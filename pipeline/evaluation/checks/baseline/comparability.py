"""Decides whether a run and its baseline measure the same things, so that their figures and answers compare."""

from collections.abc import Iterator, Mapping

from pipeline.backends import get_backend
from pipeline.config import Config
from pipeline.config.schema import EvaluateSettings
from pipeline.errors import Problem, Refused, cite, did_you_mean
from pipeline.evaluation.check import CheckPlanContext, as_conditions
from pipeline.evaluation.checks import all_checks, find_check_of_metric
from pipeline.evaluation.checks.baseline.answers import CHANGED_ANSWERS
from pipeline.evaluation.checks.baseline.baseline_run import BASELINE_KEY, BaselineRun
from pipeline.evaluation.checks.tasks.sources import is_source_condition
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.evaluation import Conditions, EvaluationPlan


def check_comparable(planning: CheckPlanContext, evaluation: EvaluationPlan, earlier: BaselineRun) -> None:
    """Raises Refused if the runs measure under other conditions, or a tolerance names a metric that one lacks.

    Adds a note for each check that only one of the runs makes.
    """
    planning.findings.notes += _one_sided_check_notes(evaluation, earlier.conditions)
    problems = [
        *_condition_problems(planning.config, evaluation, earlier.conditions),
        *_tolerance_problems(planning.settings, evaluation, earlier.metrics),
    ]
    if problems:
        raise Refused(*problems)


def why_answers_are_incomparable(planning: CheckPlanContext, earlier: BaselineRun) -> str | None:
    """Returns the reason why the two runs' answers to the same prompt cannot be compared, or None if they can."""
    if planning.engine.checkpoint.weights == earlier.engine.checkpoint.weights == RANDOM_WEIGHTS:
        return "The answers of random weights mean nothing. Drop model.weights=random."
    if not earlier.answers:
        return "The baseline holds no answers. Copy its run's generations.jsonl beside it, or record it again."

    ours = as_conditions("generation", planning.config.settings.generation)
    theirs = as_conditions("generation", earlier.generation)
    if differences := _describe_differences(ours, theirs):
        return f"The baseline answered with other generation settings ({differences}). Match them."

    sampler_version = get_backend(planning.engine.backend).runner.sampler_version
    if earlier.generation.temperature and earlier.sampler_version != sampler_version:
        return "The baseline's answers come from another sampler, whose seeds give other tokens. Record it again."
    return None


def omitted_scores(config: Config, evaluation: EvaluationPlan, theirs: Conditions) -> dict[str, str]:
    """Returns a message, by check name, for each of the baseline's scores that this run omits without saying so.

    A score is that of labels, perplexity or tasks. The user says so by stating the setting that turns the check off.
    """
    reasons = {}
    for check in all_checks():
        if check.scores_model_quality and check.name in theirs and not check.is_planned(evaluation):
            ((key, off_value),) = check.disabling_overrides.items()
            is_on = bool(config.values[key])  # as evaluate.scorers is, in a run that lacks only the labels
            if is_on or not config.stated(key):
                advice = f"Give this run its {'labels' if is_on else key}, or state {cite(key, off_value)}"
                reasons[check.name] = f"The baseline measured it. {advice}."
    return reasons


def unrecorded_task_sources(evaluation: EvaluationPlan, theirs: Conditions) -> list[str]:
    """Returns the names of this run's task sources, such as a scorer's file, if the baseline's tasks recorded none.

    Otherwise the list is empty. The reader of stored runs cannot fill these in: a digest that was never taken is lost.
    """
    if not evaluation.tasks or "tasks" not in theirs:
        return []
    if any(map(is_source_condition, theirs["tasks"])):
        return []
    return list(evaluation.tasks.sources)


def _one_sided_check_notes(evaluation: EvaluationPlan, theirs: Conditions) -> list[str]:
    """Returns a note for each check that only one run makes, unless this run had to skip the check."""
    ours = evaluation.conditions
    notes = []
    for check in all_checks():
        name = check.name
        if name in ours and name not in theirs:
            notes.append(f"Only this run has {name}, so it is not compared.")
        elif name in theirs and name not in ours and name not in evaluation.skipped:
            notes.append(f"Only the baseline has {name}, so it is not compared.")
    return notes


def _condition_problems(config: Config, evaluation: EvaluationPlan, theirs: Conditions) -> Iterator[Problem]:
    """Yields a problem for each of the baseline's checks that has other conditions here, or had to be skipped.

    One more is yielded if the runs have no check in common.
    """
    ours = evaluation.conditions
    if unrecorded := unrecorded_task_sources(evaluation, theirs):
        recorded = {name: value for name, value in ours["tasks"].items() if name not in unrecorded}
        ours = ours | {"tasks": recorded}

    for check in all_checks():
        name = check.name
        if name not in theirs:
            continue
        if name in ours:
            if differences := _describe_differences(ours[name], theirs[name]):
                cause = f"cannot be compared on {name}: {differences}"
                matching = check.matching_overrides(ours[name], theirs[name])
                if matching:
                    yield config.problem(BASELINE_KEY, cause, matching, advice="Record the baseline again")
                else:
                    yield config.problem(BASELINE_KEY, cause, check.disabling_overrides, advice="Match the baseline")
        elif name in evaluation.skipped:
            yield config.problem(BASELINE_KEY, f"has {name}, which cannot be checked here. {evaluation.skipped[name]}")

    if not ours.keys() & theirs.keys():
        cause = f"measured {' and '.join(theirs)}, and this run does not"
        yield config.problem(BASELINE_KEY, cause, advice="Give this run the baseline's evaluate settings")


def _tolerance_problems(
    settings: EvaluateSettings, evaluation: EvaluationPlan, baseline_metrics: Mapping[str, float]
) -> Iterator[Problem]:
    """Yields a problem for each name in evaluate.tolerances that the baseline or this run does not measure."""
    for name in settings.tolerances or ():
        if name == CHANGED_ANSWERS.name:
            continue
        if name not in baseline_metrics:
            suggestion = did_you_mean(name, [*baseline_metrics, CHANGED_ANSWERS.name])
            yield Problem(f"evaluate.tolerances names {name}, which the baseline did not measure.{suggestion}")
            continue

        check = find_check_of_metric(name)
        if check and not check.is_planned(evaluation):
            cause = f"evaluate.tolerances names {name}, and this run does not measure {check.name}"
            yield Problem(cause, advice="Remove that tolerance")


def _describe_differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Returns how one check's conditions differ between the runs, or an empty string if they are the same."""
    if ("prompts" in ours) != ("prompts" in theirs):
        return "one is timed on a scenario and the other on its own prompts"

    differences = []
    for name in ours | theirs:
        our_value = ours.get(name, "the default")
        their_value = theirs.get(name, "the default")
        if our_value == their_value:
            continue
        is_setting = "." in name and not is_source_condition(name)
        if is_setting:
            differences.append(f"{name} is {our_value} here and {their_value} in the baseline")
        else:  # the values are digests, which would tell the reader nothing
            differences.append(f"the two differ in their {name}")
    return "; ".join(differences)
