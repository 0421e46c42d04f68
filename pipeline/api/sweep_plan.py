"""Every point of a sweep, planned before the first is run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from pipeline.api import check_lists
from pipeline.config import Config
from pipeline.config.compose import compose
from pipeline.config.sweeps import Grid, expand
from pipeline.errors import Problems, Refused
from pipeline.planning.planner import make_plan
from pipeline.report.choice import check_metrics, expected_metrics
from pipeline.report.columns import label
from pipeline.requests.workload import read_contents
from pipeline.spec.plan import Plan, Stage


@dataclass(frozen=True)
class Point:
    number: int
    values: dict[str, str]  # of the keys that vary
    overrides: list[str]
    plan: Plan | None  # None if the point is refused; without its prompts, which would fill the memory
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class SweepPlan:
    points: list[Point]

    def artifacts(self, stage: Stage) -> set[str]:
        """The distinct folders that the stage will make."""
        stages = (point.plan.stages[stage] for point in self.points if point.plan)
        return {each.path for each in stages if each.action == "build" and each.path}


def plan_sweep(overrides: Sequence[str], *, config_dirs: Sequence[str] = (), multirun: bool = True) -> SweepPlan:
    """Plans each point without fetching weights. Raises Refused if none of them can run."""
    check_lists(overrides=overrides, config_dirs=config_dirs)
    return plan_points(expand(overrides, config_dirs, multirun=multirun), None, config_dirs, lambda *_: None)


def plan_points(
    grid: Grid, until: Stage | None, config_dirs: Sequence[str], keep: Callable[[Point, Config, Plan], None]
) -> SweepPlan:
    """`keep` is handed each point that can run, while its Plan is whole."""
    points, select, prompts = [], None, dict[object, Any]()
    for number, values in enumerate(grid.points, 1):
        overrides = grid.overrides(values)
        try:
            config = _with_prompts(compose(overrides, config_dirs), prompts)
            plan = make_plan(config, until)
        except Refused as refusal:
            points.append(Point(number, values, overrides, None, refusal.problems))
            continue
        points.append(Point(number, values, overrides, msgspec.structs.replace(plan, prompts=(), tokenizer_files={})))
        keep(points[-1], config, plan)
        select = select or config.settings.select
    problems = Problems()
    if select:
        check_metrics(select, expected_metrics([point.plan for point in points if point.plan], select), problems)
    else:
        common = [problem for problem in points[0].problems if all(problem in point.problems for point in points)]
        problems.add(
            *common, *(f"{label(p.values)}: {each}" for p in points for each in p.problems if each not in common)
        )
    problems.check()
    return SweepPlan(points)


def _with_prompts(config: Config, read: dict[object, Any]) -> Config:
    """Each source is read once: a pipe cannot be read again, and the points must have the same prompts."""
    asked = config.settings.prompts
    if (source := (asked.text, asked.file, asked.format, asked.column)) not in read:
        with suppress(Refused):  # planning reports it, with the point's other problems
            read[source] = read_contents(config)
    return replace(config, prompts=read.get(source))
