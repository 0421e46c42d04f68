"""`pipeline -m`: a sweep's plan, its progress, and the comparison of its runs."""

import math
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

import msgspec
from rich.cells import cell_len

from pipeline.api.forecasts import report_forecasts
from pipeline.api.sweep_plan import Point, SweepPlan, plan_sweep
from pipeline.api.sweep_points import SweepObserver
from pipeline.api.sweeps import Sweep, sweep
from pipeline.cli.commands import EXIT_CODES, Call, show_config
from pipeline.cli.forecast_view import show_check
from pipeline.cli.plan_view import show_plan
from pipeline.cli.run_view import StageDisplay
from pipeline.cli.terminal import Terminal
from pipeline.config.sweeps import expand
from pipeline.report import RunComparison
from pipeline.report.columns import format_figure, format_metric, format_overrides, format_setting
from pipeline.report.files import HTML_REPORT
from pipeline.report.forecasts import FORECAST_COLUMNS, forecast_ranges, format_layout, is_too_slow
from pipeline.report.outputs import PromptOutputs
from pipeline.report.rows import RunRow
from pipeline.spec.plan import STAGES, Plan, Stage
from pipeline.store.files import to_json
from pipeline.store.records import plan_json
from pipeline.text import escape_control_chars, format_bytes, pluralize, short_path, shorten

_STATUS_STYLES = {"ok": "green", "unchecked": "yellow"}
_GLANCE = {"output_tokens_per_s": "{} output tokens/s", "ttft_ms": "{} ms to the first", "top1_agreement": "top-1 {}"}
_PLANNED = {"layout": "layout", "batch": "batch"} | {
    name: " ".join(words).rstrip() for name, words in FORECAST_COLUMNS.items()
}
_AROUND_MARK = 40  # characters
_SHOWN_VALUE = 60


class SweepDisplay(StageDisplay, SweepObserver):
    folder: Path | None = None

    def planning(self, points: int) -> None:
        self._terminal.lines(f"Planning {pluralize(points, 'point')}", "dim")

    def sweep_planned(self, plan: SweepPlan, folder: Path) -> None:
        if self.folder:  # a search's next batch
            self._terminal.lines()
        show_sweep_plan(self._terminal, plan)
        if not self.folder:
            self._terminal.field("record", short_path(folder), wrap=False)
        self.folder = folder

    def point_started(self, row: RunRow, total: int) -> None:
        self.folder = row.sweep
        self._terminal.lines()
        self._terminal.heading(f"Point {row.number} of {total}  {format_overrides(row.swept)}".rstrip())

    def planned(self, plan: Plan) -> None:
        """The sweep's own plan has said it."""

    def point_finished(self, row: RunRow) -> None:
        glance = [
            text.format(format_metric(row.metrics, name)) for name, text in _GLANCE.items() if name in row.metrics
        ]
        outcome = " · ".join([row.status.replace("_", " "), *glance])
        self._terminal.field("result", outcome, _STATUS_STYLES.get(row.status, "red"))
        if row.error:
            self._terminal.field("", row.error, "red")


def multirun(call: Call) -> int:
    call.expect()
    if call.flags.cfg or call.flags.info:
        grid = expand(call.overrides, call.flags.config_dirs, multirun=call.flags.multirun)
        whole = call.flags.info or call.flags.cfg != "job" or grid.space
        if whole:  # the same for every point, or else the points are not known yet
            return show_config(replace(call, overrides=grid.overrides(grid.points[0])))
        for point in grid.points:
            if not call.flags.json:
                print(f"--- # {escape_control_chars(format_overrides(point))}", flush=True)
            show_config(replace(call, overrides=grid.overrides(point)))
        return 0
    if call.name == "plan":
        return _plan(call)
    return follow(
        call,
        lambda display: sweep(
            call.overrides,
            until=cast(Stage, call.name),
            config_dirs=call.flags.config_dirs,
            multirun=call.flags.multirun,
            fail_fast=call.flags.fail_fast,
            observer=display,
            command=call.argv,
        ),
    )


def follow(call: Call, run: Callable[[SweepDisplay], Sweep]) -> int:
    display = SweepDisplay(call.terminal)
    try:
        done = run(display)
    except KeyboardInterrupt:
        if display.folder:  # not on stdout, since Ctrl-C also ends a `tee` that reads it
            Terminal(stderr=True).lines(f"Continue with: {resume_command(display.folder)}")
        raise
    call.terminal.lines()
    show_comparison(call.terminal, done)
    if left := done.unfinished:
        call.terminal.lines(
            f"{pluralize(len(left), 'point')} did not finish. Continue with: {resume_command(done.path)}"
        )
    call.print_json(done.to_json())
    return EXIT_CODES[done.status]


def _plan(call: Call) -> int:
    plan = plan_sweep(call.overrides, config_dirs=call.flags.config_dirs, multirun=call.flags.multirun)
    forecasts = report_forecasts(plan, call.argv, call.flags.config_dirs)
    # `select` alone made this a sweep, so it is shown as any other plan is.
    alone = plan.points[0].plan if not (call.flags.multirun or plan.points[0].values) else None
    if call.flags.json:
        totals = {"conversions": len(plan.artifacts("convert")), "builds": len(plan.artifacts("build"))}
        report = {"report": str(forecasts.path / HTML_REPORT)} if forecasts else {}
        own = msgspec.json.decode(plan_json(alone)) if alone else {}
        sys.stdout.buffer.write(to_json(own | totals | report | {"points": plan.points}))
    elif alone:
        show_plan(call.terminal, alone)
        show_check(call.terminal, alone, call.flags.config_dirs)
    else:
        show_sweep_plan(call.terminal, plan)
        if forecasts:
            _show_verdict(call.terminal, forecasts)
    return EXIT_CODES["refused" if any(point.problems for point in plan.points) else "ok"]


def show_sweep_plan(terminal: Terminal, plan: SweepPlan) -> None:
    refused = [point for point in plan.points if point.problems]
    work = [pluralize(len(plan.artifacts("convert")), "conversion"), pluralize(len(plan.artifacts("build")), "build")]
    title = (
        f"Sweep of {pluralize(len(plan.points), 'point')}" if plan.points[0].number == 1 else f"{len(plan.points)} more"
    )
    terminal.heading(" · ".join([title, *work]))
    made: set[str | None] = set()
    forecasts = [_forecast_cells(point.plan) if point.plan else {} for point in plan.points]
    columns = [name for name in _PLANNED if any(name in cells for cells in forecasts)]
    header = ("#", *plan.points[0].values, "ranks", "memory a rank", "convert", "build")
    rows = (
        [*_planned_row(point, made), *(cells.get(name, "") for name in columns)]
        for point, cells in zip(plan.points, forecasts, strict=True)
    )
    terminal.table((*header, *(_PLANNED[name] for name in columns)), rows, indent=2)
    if FORECAST_COLUMNS.keys() & columns:
        terminal.field("~", "A forecast, and no measurement. A point's own plan gives the ranges.", "dim")
    for point in refused:
        terminal.field(f"#{point.number}", "Refused: " + "\n".join(point.problems), "red")
    remarks: dict[str, list[str]] = {}
    for point in plan.points:
        for remark in _remarks(point.plan) if point.plan else ():
            remarks.setdefault(remark, []).append(f"#{point.number}")
    for remark, names in remarks.items():
        where = "" if len(names) == len(plan.points) - len(refused) else f"{' '.join(names)}: "
        terminal.field("note", where + remark, "yellow")


def _forecast_cells(plan: Plan) -> dict[str, str]:
    chosen = {"layout": format_layout(plan), "batch": str(plan.engine.limits.max_batch_size)} if plan.sizing else {}
    too_slow = {"ttft_ms": "too slow"} if is_too_slow(plan) else {}
    return chosen | too_slow | {name: format_figure(each.expected) for name, each in forecast_ranges(plan).items()}


def _planned_row(point: Point, made: set[str | None]) -> list[str]:
    values = [str(point.number), *map(format_setting, point.values.values())]
    if not point.plan:
        return [*values, "", "", "refused", ""]
    actions = []
    for name in STAGES[:2]:
        due = {each.stages[name].path for each in point.plan.builds if each.stages[name].action == "build"}
        actions.append("build" if due - made else "share" if due else point.plan.stages[name].action)
        made |= due
    memory = max(rank.memory.total for rank in point.plan.ranks)
    return [*values, str(point.plan.total_ranks), format_bytes(memory), *actions]


def _remarks(plan: Plan) -> list[str]:
    evaluates = plan.stages["evaluate"].reason != "not asked for"
    skipped = [f"{check} is skipped. {reason}" for check, reason in plan.evaluation.skipped.items() if evaluates]
    blocked = [f"Before {each.stage} on this machine: {each.problem}" for each in plan.obstacles]
    if plan.sizing and blocked:  # each layout has figures of its own, which would bury the comparison
        blocked = ["This machine cannot run it. A point's own plan says why."]
    return [*plan.notes, *skipped, *blocked]


def resume_command(folder: Path) -> str:
    return shlex.join(["pipeline", "resume", short_path(folder)])


def show_comparison(terminal: Terminal, comparison: RunComparison) -> None:
    terminal.heading("Comparison")
    _show_table(terminal, comparison)
    for row, reason in comparison.exclusion_reasons:
        terminal.field(row.name, reason, "red" if row.error else "dim")
    if not comparison.is_sweep:
        terminal.lines()
        terminal.heading("Runs")
        for row in comparison.rows:
            terminal.field(row.name, short_path(row.path), wrap=False)
    if labelled := comparison.labelled:
        terminal.lines()
        terminal.heading("Names and tags")
        for key, value in labelled.items():
            terminal.field(key, value)
    if comparison.differing:
        terminal.lines()
        terminal.heading("What else differs" if comparison.is_sweep else "What differs")
        for key, values in comparison.differing.items():
            shown = (
                f"{shorten(value, _SHOWN_VALUE)} ({' '.join(row.name for row in rows)})"
                for value, rows in values.items()
            )
            terminal.field(key, " · ".join(shown))
    if comparison.outputs and len((sample := comparison.outputs.samples[0]).variants) > 1:
        terminal.lines()
        terminal.heading(f"Outputs for prompt {sample.number:,}")
        show_sample(terminal, sample)
    _show_verdict(terminal, comparison)


def _show_verdict(terminal: Terminal, comparison: RunComparison) -> None:
    if verdict := comparison.verdict:
        terminal.lines()
        terminal.lines(verdict[0], "bold green" if comparison.best else "bold red")
        for line in [*verdict[1:], *comparison.commands]:
            terminal.lines(f"  {line}")
    terminal.lines()
    terminal.lines(f"Report: {short_path(comparison.path / HTML_REPORT)}", "bold")


def _show_table(terminal: Terminal, comparison: RunComparison) -> None:
    """On a screen that is too narrow it goes on in further blocks, each with the rows' numbers."""
    numbers, *columns = zip(
        *zip(*comparison.headings, strict=True), *map(comparison.cells, comparison.rows), strict=True
    )
    room = terminal.console.width if terminal.console.is_terminal else math.inf
    blocks = [[numbers]]
    for column in columns:
        if len(blocks[-1]) > 1 and sum(2 + max(map(cell_len, each)) for each in (*blocks[-1], column)) > room:
            blocks.append([numbers])
        blocks[-1].append(column)
    for block in blocks:
        header, *rows = zip(*block, strict=True)
        terminal.table(header, filter(any, rows), indent=2)
        if block is not blocks[-1]:
            terminal.lines()


def show_sample(terminal: Terminal, sample: PromptOutputs) -> None:
    """Each output near its first differing token, which is in double brackets."""
    first, *others = sample.variants
    reach = max(len(variant.before) for variant in others) + _AROUND_MARK
    lines = [(first, first.before[:reach] + "…" * (len(first.before) > reach))]
    for each in others:
        before = "…" * (len(each.before) > _AROUND_MARK) + each.before[-_AROUND_MARK:]
        after = each.after[:_AROUND_MARK] + "…" * (len(each.after) > _AROUND_MARK)
        lines.append((each, f"{before}⟦{each.marked}⟧{after}"))
    for variant, text in lines:
        terminal.lines(f"  {variant.caption}", "dim")
        terminal.field("", text.replace("\n", "↵"))
