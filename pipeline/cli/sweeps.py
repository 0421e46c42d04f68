"""`pipeline -m`: plans or runs a sweep."""

from collections.abc import Callable
from typing import Any, cast

import msgspec

from pipeline.api.forecasts import report_forecasts
from pipeline.api.sweep_plan import SweepPlan, plan_sweep
from pipeline.api.sweeps import Sweep, sweep
from pipeline.cli.command_line import EXIT_CODES, CommandLine
from pipeline.cli.comparison_view import show_comparison, show_report_path, show_verdict
from pipeline.cli.forecast_view import show_sizing_command
from pipeline.cli.plan_view import show_plan
from pipeline.cli.run_view import resume_hint
from pipeline.cli.sweep_view import SweepDisplay, show_sweep_plan
from pipeline.cli.terminal import Terminal
from pipeline.report import RunComparison
from pipeline.report.files import HTML_REPORT
from pipeline.spec.plan import Plan, Stage
from pipeline.store.files import to_json
from pipeline.store.records import plan_json
from pipeline.text import pluralize


def sweep_command(line: CommandLine) -> int:
    """Plans the sweep, and runs it too unless the command is `plan`. Returns the exit code."""
    line.expect_operands()
    if line.command == "plan":
        return _plan_sweep_command(line)

    def run_sweep(display: SweepDisplay) -> Sweep:
        return sweep(
            line.overrides,
            until=cast(Stage, line.command),
            config_dirs=line.config_dirs,
            multirun=line.flags.multirun,
            fail_fast=line.flags.fail_fast,
            observer=display,
            command=line.argv,
        )

    return follow_sweep(line, run_sweep)


def follow_sweep(line: CommandLine, run_sweep: Callable[[SweepDisplay], Sweep]) -> int:
    """Calls `run_sweep` with a display of its progress, prints the comparison, and returns the exit code."""
    terminal = line.terminal
    display = SweepDisplay(terminal)
    try:
        result = run_sweep(display)
    except KeyboardInterrupt:
        if display.folder:  # not on standard output, since Ctrl-C also ends a `tee` that reads it
            Terminal(stderr=True).print(f"Continue with: {resume_hint(display.folder)}")
        raise

    terminal.print()
    show_comparison(terminal, result)
    unfinished = result.unfinished
    if unfinished:
        terminal.print(
            f"{pluralize(len(unfinished), 'point')} did not finish. Continue with: {resume_hint(result.path)}"
        )
    line.print_json(result.to_json())
    return EXIT_CODES[result.status]


def _plan_sweep_command(line: CommandLine) -> int:
    """Plans the sweep and prints its points. Returns 2 if a point is refused and no best is named, and otherwise 0.

    Where the points have GPU forecasts to compare, it also writes a report and prints the best point first.
    """
    terminal = line.terminal
    plan = plan_sweep(line.overrides, config_dirs=line.config_dirs, multirun=line.flags.multirun)
    forecasts = report_forecasts(plan, line.argv, line.config_dirs)
    # Where `select` alone made this a sweep, its one point is shown as any other plan is.
    is_single_run = not line.flags.multirun and not plan.points[0].values
    single_plan = plan.points[0].plan if is_single_run else None

    if line.flags.json:
        line.print_json(_sweep_plan_json(plan, single_plan, forecasts))
    elif single_plan:
        show_plan(terminal, single_plan)
        show_sizing_command(terminal, single_plan, line.config_dirs)
    elif forecasts:
        show_verdict(terminal, forecasts)
        show_sweep_plan(terminal, plan)
        terminal.print()
        show_report_path(terminal, forecasts)
    else:
        show_sweep_plan(terminal, plan)
    if forecasts and forecasts.best:  # that a model does not fit some GPU is part of the answer
        return EXIT_CODES["ok"]
    return EXIT_CODES["refused" if any(point.problems for point in plan.points) else "ok"]


def _sweep_plan_json(plan: SweepPlan, single_plan: Plan | None, forecasts: RunComparison | None) -> bytes:
    """Returns the sweep's totals and points as JSON, after the fields of `single_plan` if there is one."""
    document: dict[str, Any] = msgspec.json.decode(plan_json(single_plan)) if single_plan else {}
    document["conversions"] = len(plan.artifacts("convert"))
    document["builds"] = len(plan.artifacts("build"))
    if forecasts:
        document["report"] = str(forecasts.path / HTML_REPORT)
    document["points"] = plan.points
    return to_json(document)
