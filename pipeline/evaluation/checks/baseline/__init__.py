"""Holds a run's figures to those of an earlier run that measured the same things."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.schema import EvaluateSettings
from pipeline.errors import Problem, Refused
from pipeline.evaluation.check import Check, Measuring, Planning, present
from pipeline.evaluation.checks import all_checks, check_of, metric_named
from pipeline.evaluation.metrics import ENGINE_SIZE, noise
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import Baseline, Conditions, Evaluation
from pipeline.spec.plan import Plan
from pipeline.spec.record import RECORD_VERSION, Result, Verdict
from pipeline.store.files import absolute
from pipeline.text import Line, Section, nearest, number, short_path


class BaselineCheck(Check):
    name, order = "baseline", 90

    def plan(self, planning: Planning, evaluation: Evaluation) -> Evaluation:
        config, settings, findings = planning.config, planning.settings, planning.findings
        if not settings.baseline:
            planning.note_idle("without evaluate.baseline", "tolerance", "tolerances")
        # A check that was refused would look like one that is missing.
        if not settings.baseline or any(stage == "evaluate" for stage, _ in findings.obstacles):
            return evaluation
        folder = _find_run(settings.baseline, config.settings.output_dir)
        metrics, theirs = _read_run(folder, config.cite("evaluate.baseline"))
        problems = [
            *_incomparable(config, evaluation, theirs, findings.notes),
            *_idle_tolerances(settings, evaluation, metrics),
        ]
        if problems:
            raise Refused(*problems)
        tolerance = None if settings.tolerance == "auto" else settings.tolerance
        return replace(evaluation, baseline=Baseline(str(folder), metrics, tolerance, settings.tolerances or {}))

    def is_planned(self, evaluation: Evaluation) -> bool:
        return evaluation.baseline is not None

    def describe(self, evaluation: Evaluation) -> str:
        baseline = present(evaluation.baseline)
        return f"against {short_path(baseline.path)}"

    def judge(self, run: Measuring) -> Iterable[Verdict]:
        baseline = present(run.plan.evaluation.baseline)
        return verdicts(run.metrics, baseline, run.higher_is_better)

    def view(self, plan: Plan, result: Result) -> Section:
        baseline = present(plan.evaluation.baseline)
        width, lines = max((len(verdict.metric) for verdict in result.checks), default=0), []
        for verdict in result.checks:
            if verdict.baseline is not None:
                text = f"{number(result.metrics[verdict.metric]):11}was {number(verdict.baseline):11}{verdict}"
                lines.append(Line(verdict.metric.ljust(width + 1), text, "green" if verdict.passed else "red"))
        return Section("Against the baseline", lines, [short_path(baseline.path)])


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
        if stated is None:  # bounded, or on a noisy machine nothing could fail
            margin += min(margin, noise(name, metrics, baseline.metrics))
        higher = higher_is_better.get(name, metric.better == "higher")
        yield Verdict.of(name, value, before - margin if higher else before + margin, at_least=higher, baseline=before)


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
        if name not in metrics:
            guess = f" Did you mean {match}?" if (match := nearest(name, metrics)) else ""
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


# Only the fields that a comparison needs, so that a baseline outlives changes to the others.
class _Result(Frozen, frozen=True):
    format_version: int
    status: str
    metrics: dict[str, float | None]


class _Evaluation(Frozen, frozen=True):
    conditions: dict[str, dict[str, str]]


class _Plan(Frozen, frozen=True):
    evaluation: _Evaluation


def _find_run(name: str, output_dir: str) -> Path:
    """A run's folder, its result.json, or its name under the output folder."""
    places = (absolute(name), absolute(output_dir) / name, absolute(output_dir) / "runs" / name)
    path = next(filter(Path.exists, places), places[0]).resolve()
    return path.parent if path.name == "result.json" else path


def _read_run(folder: Path, cited: str) -> tuple[dict[str, float], Conditions]:
    try:
        result = msgspec.json.decode((folder / "result.json").read_bytes(), type=_Result)
        if result.format_version > RECORD_VERSION:
            raise Refused(f"{cited} was written by a later release, in format {result.format_version}. Upgrade.")
        if result.status not in ("ok", "below_threshold") or result.metrics.keys() <= {ENGINE_SIZE.name}:
            raise Refused(f"{cited} was not evaluated (its status is {result.status}). Give a run that was.")
        plan = msgspec.json.decode((folder / "plan.json").read_bytes(), type=_Plan)
    except OSError as error:
        raise Refused(
            f"{cited} is not a run: {error.filename} cannot be read ({error.strerror}). "
            "Give a run's folder, or a copy of its result.json and plan.json."
        ) from None
    except msgspec.DecodeError as error:
        raise Refused(f"{cited} has a damaged record: {error}. Give another run.") from None
    metrics = {name: value for name, value in result.metrics.items() if value is not None}
    if broken := sorted(result.metrics.keys() - metrics.keys()):
        raise Refused(f"{cited} has no finite {broken[0]} to compare with. Give the run of a working engine.")
    return metrics, plan.evaluation.conditions


CHECK = BaselineCheck()
