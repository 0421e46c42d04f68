"""A sweep's points, each planned before any is run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import msgspec

from pipeline.api import check_string_lists
from pipeline.config import Config, plugins
from pipeline.config.compose import compose
from pipeline.config.loading import Invocation
from pipeline.config.overrides import without_secrets
from pipeline.config.sweeps import SweepGrid, expand_sweep
from pipeline.errors import Problem, ProblemCollector, Refused
from pipeline.planning.planner import make_plan
from pipeline.report.choice import check_select_metrics, expected_metrics
from pipeline.report.columns import format_overrides
from pipeline.requests.workload import read_given_prompts
from pipeline.spec.plan import Plan, Stage


@dataclass(frozen=True)
class PlannedPoint:
    number: int
    values: dict[str, str]  # of the keys that vary
    overrides: list[str]
    plan: Plan | None  # None if the point is refused; without its prompts, which would fill the memory
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class SweepPlan:
    points: list[PlannedPoint]

    def artifacts(self, stage: Stage) -> set[str]:
        """The distinct folders that the stage will make."""
        stages = (each.stages[stage] for point in self.points if point.plan for each in point.plan.builds)
        return {each.path for each in stages if each.action == "build" and each.path}


def plan_sweep(overrides: Sequence[str], *, config_dirs: Sequence[str] = (), multirun: bool = True) -> SweepPlan:
    """Plans each point without fetching weights. Raises Refused if none of them can run."""
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    planner = SweepPlanner(grid := expand_sweep(overrides, config_dirs, multirun=multirun), None, config_dirs)
    plan = planner.plan(grid.points, lambda *_: None)
    planner.check()
    return plan


class SweepPlanner:
    """Plans a grid's points all at once, or a search's as they are proposed."""

    def __init__(self, grid: SweepGrid, until: Stage | None, config_dirs: Sequence[str]) -> None:
        self._grid, self._until, self._config_dirs = grid, until, config_dirs
        self._invocation, self._prompts = Invocation(), dict[object, Any]()
        self._first: Config | None = None
        self._now = datetime.now()
        self.points: list[PlannedPoint] = []

    def sample(self) -> Config:
        """Holds some of a search's points to `check`, so that a search that cannot work is refused before it begins."""
        trial, runnable = copy(self), list[Config]()
        trial.points = []
        trial.plan(self._grid.points, lambda _, config, __: runnable.append(config) if not runnable else None)
        trial.check()
        return runnable[0]

    def _compose(self, values: dict[str, str]) -> Config:
        overrides = self._grid.overrides(values)
        return compose(overrides, self._config_dirs, invocation=self._invocation, point=len(self.points))

    def plan(self, points: Sequence[dict[str, str]], keep: Callable[[PlannedPoint, Config, Plan], None]) -> SweepPlan:
        """`keep` is handed each point that can run, while its Plan is whole."""
        first = len(self.points)
        for values in points:
            shown = dict(
                word.split("=", 1) for word in without_secrets(f"{key}={value}" for key, value in values.items())
            )
            point = PlannedPoint(len(self.points) + 1, shown, list(without_secrets(self._grid.overrides(values))), None)
            try:
                config = self._like_the_first(self._with_prompts(self._compose(values)))
                plan = self._planned(config)
            except Refused as refusal:
                self.points.append(replace(point, problems=refusal.problems))
                continue
            self.points.append(replace(point, plan=msgspec.structs.replace(plan, prompts=(), tokenizer_files={})))
            keep(self.points[-1], config, plan)
            self._first = self._first or config
        return SweepPlan(self.points[first:])

    def check(self) -> None:
        """That some point can run, and that what `select` names will be measured."""
        points, problems = self.points, ProblemCollector()
        if self._first:
            select = self._first.settings.select
            check_select_metrics(
                select, expected_metrics([point.plan for point in points if point.plan], select), problems
            )
        else:
            common = [problem for problem in points[0].problems if all(problem in point.problems for point in points)]
            problems.add(*common)
            problems.add(
                *(f"{format_overrides(p.values)}: {each}" for p in points for each in p.problems if each not in common)
            )
        problems.check()

    def _like_the_first(self, config: Config) -> Config:
        """An experiment or a recipe that is swept may set what a sweep has only one of."""
        first = self._first or config
        ours, theirs = config.job.sweep_wide_settings, first.job.sweep_wide_settings
        if differing := [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
            raise Refused(f"{differing[0]} differs from the first point's, and a sweep has one. Run this point apart.")
        shared = [key for key in config.values if key.startswith(("select.", "track.", "output_dir"))]
        told = "has no effect: a sweep takes that from its first point."
        notes = [f"{config.cite(key)} {told}" for key in shared if config.values[key] != first.values[key]]
        return replace(config, notes=[*config.notes, *notes])

    def _planned(self, config: Config) -> Plan:
        """What this machine lacks is no obstacle to a job that a launcher sends elsewhere."""
        elsewhere, hardware = plugins.launches_elsewhere(config.job), config.settings.hardware
        if elsewhere and plugins.asks_for_gpus(config.job) and hardware.name == "auto" and hardware.sm is None:
            cause = "is this machine, but hydra.launcher asks for GPUs on another"
            raise Refused(Problem(cause, (), "Name them, as in hardware=h100", "hardware", "auto"))
        with plugins.job_environment(config.job):
            return make_plan(config, None if elsewhere else self._until)

    def _with_prompts(self, config: Config) -> Config:
        """Each source is read once: a pipe cannot be read again, and the points must have the same prompts."""
        asked = config.settings.prompts
        if (source := (asked.text, asked.file, asked.format, asked.column)) not in self._prompts:
            with suppress(Refused):  # planning reports it, with the point's other problems
                self._prompts[source] = read_given_prompts(config)
        return replace(config, prompts=self._prompts.get(source), now=self._now)
