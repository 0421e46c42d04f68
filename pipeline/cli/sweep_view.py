"""Prints a sweep's plan and its progress."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.api.sweep_plan import PlannedPoint, SweepPlan
from pipeline.api.sweep_points import SweepObserver
from pipeline.cli.plan_view import is_requested
from pipeline.cli.run_view import StageDisplay
from pipeline.cli.terminal import Terminal
from pipeline.report.columns import format_figure, format_metric, format_overrides, format_setting
from pipeline.report.forecasts import FORECAST_COLUMNS, forecast_ranges, format_layout, is_too_slow
from pipeline.report.rows import RunRow
from pipeline.report.scores import score_names
from pipeline.spec.plan import Plan, Stage
from pipeline.text import format_bytes, pluralize, short_path

_STATUS_STYLES = {"ok": "green", "unchecked": "yellow"}
_HEADLINE_METRICS = {"output_tokens_per_s": "{} output tokens/s", "ttft_ms": "TTFT {} ms", "top1_agreement": "top-1 {}"}
_FORECAST_HEADINGS = {name: " ".join(words).rstrip() for name, words in FORECAST_COLUMNS.items()}
_OPTIONAL_HEADINGS = {"layout": "layout", "batch": "batch"} | _FORECAST_HEADINGS


class SweepDisplay(StageDisplay, SweepObserver):
    """An observer that prints a sweep's plan, and each point's stages and result."""

    folder: Path | None = None  # the sweep's folder, once it is known

    def planning(self, points: int) -> None:
        self.terminal.print(f"Planning {pluralize(points, 'point')}", "dim")

    def sweep_planned(self, plan: SweepPlan, folder: Path) -> None:
        """Prints the table of points. The first table of a sweep is followed by the sweep's folder."""
        if self.folder:  # a later batch of a search
            self.terminal.print()
            show_sweep_plan(self.terminal, plan)
        else:
            show_sweep_plan(self.terminal, plan)
            self.terminal.field("record", short_path(folder), wrap=False)
        self.folder = folder

    def point_started(self, row: RunRow, total: int) -> None:
        """Prints a heading with the point's number and values."""
        self.folder = row.sweep
        self.terminal.print()
        self.terminal.heading(f"Point {row.number} of {total}  {format_overrides(row.swept)}".rstrip())

    def planned(self, plan: Plan) -> None:
        """Prints nothing, since the sweep's plan has a row for the point."""

    def point_finished(self, row: RunRow) -> None:
        """Prints the point's status, its headline metrics and any error."""
        phrases = [row.status.replace("_", " ")]
        phrases += [f"{name} {format_metric(row.metrics, name)}" for name in score_names(row)]
        for metric, template in _HEADLINE_METRICS.items():
            if metric in row.metrics:
                phrases.append(template.format(format_metric(row.metrics, metric)))
        self.terminal.field("result", " · ".join(phrases), _STATUS_STYLES.get(row.status, "red"))
        if row.error:
            self.terminal.field("", row.error, "red")


def show_sweep_plan(terminal: Terminal, plan: SweepPlan) -> None:
    """Prints the sweep's totals, a row for each point, and the points' refusals and notes."""
    refused = [point for point in plan.points if point.problems]
    is_first_batch = plan.points[0].number == 1
    totals = [
        f"Sweep of {pluralize(len(plan.points), 'point')}" if is_first_batch else f"{len(plan.points)} more",
        pluralize(len(plan.artifacts("convert")), "conversion"),
        pluralize(len(plan.artifacts("build")), "build"),
    ]
    if refused:
        totals.append(f"{len(refused):,} refused")
    terminal.heading(" · ".join(totals))

    _show_points(terminal, plan.points)
    for point in refused:
        terminal.field(f"#{point.number}", "Refused: " + "\n".join(point.problems), "red")
    _show_notes(terminal, plan.points)


def _show_points(terminal: Terminal, points: Sequence[PlannedPoint]) -> None:
    """Prints the table of points. It has a forecast's column only if some point has a figure for it."""
    optional_cells = [_optional_cells(point.plan) if point.plan else {} for point in points]
    columns = [name for name in _OPTIONAL_HEADINGS if any(name in cells for cells in optional_cells)]
    on_gpus = {point.plan.device.is_gpu for point in points if point.plan} == {True}
    rank = "GPU" if on_gpus else "rank"
    header = ["#", *points[0].values, f"{rank}s", f"memory a {rank}", "convert", "build"]
    header += [_OPTIONAL_HEADINGS[name] for name in columns]

    rows = []
    earlier_artifacts: set[str | None] = set()
    for point, cells in zip(points, optional_cells, strict=True):
        rows.append(_point_cells(point, earlier_artifacts) + [cells.get(name, "") for name in columns])
    terminal.table(header, rows, indent=2)
    if _FORECAST_HEADINGS.keys() & columns:
        terminal.field("~", "A forecast, not a measurement. A point's own plan gives the ranges.", "dim")


def _optional_cells(plan: Plan) -> dict[str, str]:
    """Returns, by column, the layout and batch that `parallel=auto` chose and the forecast's expected figures."""
    cells = {}
    if plan.sizing:
        cells["layout"] = format_layout(plan)
        cells["batch"] = str(plan.engine.limits.max_batch_size)
    if is_too_slow(plan):
        cells["ttft_ms"] = "too slow"
    for name, values in forecast_ranges(plan).items():
        cells[name] = format_figure(values.expected)
    return cells


def _point_cells(point: PlannedPoint, earlier_artifacts: set[str | None]) -> list[str]:
    """Returns a point's cells: its number, values, ranks, memory, and the state of its convert and build stages.

    Also adds the artifacts that the point will make to `earlier_artifacts`, so that later points show them as shared.
    """
    cells = [str(point.number), *map(format_setting, point.values.values())]
    plan = point.plan
    if not plan:
        return [*cells, "", "", "refused", ""]

    cells.append(str(plan.total_ranks))
    cells.append(format_bytes(max(rank.memory.total for rank in plan.ranks)))
    stages: tuple[Stage, ...] = ("convert", "build")
    for stage in stages:
        to_make = {build.stages[stage].path for build in plan.builds if build.stages[stage].action == "build"}
        if to_make - earlier_artifacts:
            cells.append("needed")
        elif to_make:
            cells.append("shared")
        else:
            cells.append("cached" if plan.stages[stage].action == "reuse" else "skipped")
        earlier_artifacts |= to_make
    return cells


def _show_notes(terminal: Terminal, points: Sequence[PlannedPoint]) -> None:
    """Prints each distinct note once, after the numbers of its points unless every runnable point has the note."""
    plans = {point.number: point.plan for point in points if point.plan}
    points_by_note: dict[str, list[str]] = {}
    for number, plan in plans.items():
        for note in _notes_of(plan):
            points_by_note.setdefault(note, []).append(f"#{number}")
    for note, names in points_by_note.items():
        text = note if len(names) == len(plans) else f"{' '.join(names)}: {note}"
        terminal.field("note", text, "yellow")


def _notes_of(plan: Plan) -> list[str]:
    """Returns a point's notes, its skipped checks, and what this machine lacks for it."""
    notes = list(plan.notes)
    if is_requested(plan, "evaluate"):
        notes += [f"{check} is skipped. {reason}" for check, reason in plan.evaluation.skipped.items()]
    if plan.sizing and plan.obstacles:  # each layout's obstacles have their own figures, which would bury the table
        notes.append("This machine cannot run it. A point's own plan says why.")
    else:
        notes += [f"Before {obstacle.stage} on this machine: {obstacle.problem}" for obstacle in plan.obstacles]
    return notes
