"""Plans each of a sweep's points before any is run."""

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

_SWEEP_WIDE_PREFIXES = ("select.", "track.", "output_dir")  # the settings that a sweep takes from its first point


@dataclass(frozen=True)
class PlannedPoint:
    """One combination of a sweep's values, with its plan or the problems for which it was refused."""

    number: int  # the point's position in the sweep, from 1
    values: dict[str, str]  # the point's value for each key that varies
    overrides: list[str]
    plan: Plan | None  # None if refused; the plan has no prompts or tokenizer files, which would fill the memory
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class SweepPlan:
    """The planned points of a sweep, or of one batch of a search."""

    points: list[PlannedPoint]

    @property
    def plans(self) -> list[Plan]:
        """Returns the plans of the points that can run."""
        return [point.plan for point in self.points if point.plan]

    def artifacts(self, stage: Stage) -> set[str]:
        """Returns the distinct folders that the stage will build, over all the points."""
        stage_plans = (build.stages[stage] for plan in self.plans for build in plan.builds)
        return {planned.path for planned in stage_plans if planned.action == "build" and planned.path}


def plan_sweep(overrides: Sequence[str], *, config_dirs: Sequence[str] = (), multirun: bool = True) -> SweepPlan:
    """Returns a plan for each point, without fetching weights.

    Raises Refused if no point can run, or if `select` names a metric that will not be measured.
    """
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    grid = expand_sweep(overrides, config_dirs, multirun=multirun)
    planner = SweepPlanner(grid, until=None, config_dirs=config_dirs)
    plan = planner.plan(grid.points)
    planner.check()
    return plan


class SweepPlanner:
    """Plans a grid's points all at once, or a search's as they are proposed."""

    def __init__(self, grid: SweepGrid, until: Stage | None, config_dirs: Sequence[str]) -> None:
        self.points: list[PlannedPoint] = []
        self._grid = grid
        self._until = until
        self._config_dirs = config_dirs
        self._invocation = Invocation()
        self._prompts_by_source: dict[object, Any] = {}
        self._first_config: Config | None = None  # the config of the first point that can run
        self._now = datetime.now()

    def plan(
        self,
        points: Sequence[dict[str, str]],
        on_runnable: Callable[[PlannedPoint, Config, Plan], None] | None = None,
    ) -> SweepPlan:
        """Plans a point for each set of values, appends those points to `self.points`, and returns only them.

        A point that is refused holds its problems, and nothing is raised for it. `on_runnable` is called for each point
        that can run, with a plan that still has its prompts.
        """
        num_earlier = len(self.points)
        for values in points:
            point = self._next_point(values)
            try:
                config = self._compose(values)
                plan = self._make_plan(config)
            except Refused as refusal:
                self.points.append(replace(point, problems=refusal.problems))
                continue

            point = replace(point, plan=msgspec.structs.replace(plan, prompts=(), tokenizer_files={}))
            self.points.append(point)
            if on_runnable:
                on_runnable(point, config, plan)
            self._first_config = self._first_config or config
        return SweepPlan(self.points[num_earlier:])

    def check(self) -> None:
        """Raises Refused if no point can run, or if `select` names a metric that will not be measured."""
        problems = ProblemCollector()
        if self._first_config:
            select = self._first_config.settings.select
            check_select_metrics(select, expected_metrics(SweepPlan(self.points).plans, select), problems)
        else:
            problems.add(*_problems_of(self.points))
        problems.check()

    def check_search_space(self) -> Config:
        """Checks sample points of a search without adding them, and returns the config of the first that can run.

        Raises Refused as `check` does, so that a search that cannot work never begins.
        """
        trial = copy(self)
        trial.points = []
        trial.plan(self._grid.points)
        trial.check()
        assert trial._first_config
        return trial._first_config

    def _next_point(self, values: dict[str, str]) -> PlannedPoint:
        """Returns the next point, with no plan yet and with any secrets masked."""
        masked_words = without_secrets(f"{key}={value}" for key, value in values.items())
        masked_values = dict(word.split("=", 1) for word in masked_words)
        overrides = list(without_secrets(self._grid.overrides(values)))
        return PlannedPoint(len(self.points) + 1, masked_values, overrides, plan=None)

    def _compose(self, values: dict[str, str]) -> Config:
        """Returns the next point's config."""
        overrides = self._grid.overrides(values)
        config = compose(overrides, self._config_dirs, invocation=self._invocation, point=len(self.points))
        config = self._with_shared_prompts(config)
        return self._with_sweep_wide_notes(config)

    def _with_shared_prompts(self, config: Config) -> Config:
        """Returns the config with its prompts, and with the time at which the sweep began.

        Each source is read once: a pipe cannot be read again, and the points must have the same prompts.
        """
        settings = config.settings.prompts
        columns = (settings.column, settings.ignore_columns, config.settings.evaluate.expected)
        source = (settings.text, settings.file, settings.format, *columns)
        if source not in self._prompts_by_source:
            with suppress(Refused):  # planning reports it, with the point's other problems
                self._prompts_by_source[source] = read_given_prompts(config)
        return replace(config, prompts=self._prompts_by_source.get(source), now=self._now)

    def _with_sweep_wide_notes(self, config: Config) -> Config:
        """Returns the config with a note on each setting that is ignored because the first point's value applies.

        A swept experiment or recipe may vary a setting that holds for the whole sweep, such as `output_dir`. Raises
        Refused if that is one of Hydra's own settings.
        """
        first = self._first_config or config
        own_hydra = config.job.sweep_wide_settings
        first_hydra = first.job.sweep_wide_settings
        for key in {**own_hydra, **first_hydra}:
            if own_hydra.get(key) != first_hydra.get(key):
                raise Refused(
                    f"{key} differs from the first point's, and a sweep has only one. Run this point on its own."
                )

        notes = [
            f"{config.cite(key)} has no effect: a sweep takes that from its first point."
            for key, value in config.values.items()
            if key.startswith(_SWEEP_WIDE_PREFIXES) and value != first.values[key]
        ]
        return replace(config, notes=[*config.notes, *notes])

    def _make_plan(self, config: Config) -> Plan:
        """Returns one point's plan. What this machine lacks is no obstacle to a job that a launcher sends elsewhere.

        Raises Refused if the point cannot run, or if that launcher asks for GPUs and `hardware` names none.
        """
        runs_elsewhere = plugins.launches_elsewhere(config.job)
        hardware = config.settings.hardware
        is_for_this_machine = hardware.name == "auto" and hardware.sm is None
        if runs_elsewhere and plugins.asks_for_gpus(config.job) and is_for_this_machine:
            cause = "is this machine, but hydra.launcher asks for GPUs on another"
            raise Refused(Problem(cause, advice="Name them, as in hardware=h100", key="hardware", value="auto"))
        with plugins.job_environment(config.job):
            return make_plan(config, None if runs_elsewhere else self._until)


def _problems_of(points: Sequence[PlannedPoint]) -> list[str]:
    """Returns the problems that all points share, once each, then each other problem prefixed by its point's values."""
    common = [problem for problem in points[0].problems if all(problem in point.problems for point in points)]
    others = [
        f"{format_overrides(point.values)}: {problem}"
        for point in points
        for problem in point.problems
        if problem not in common
    ]
    return common + others
