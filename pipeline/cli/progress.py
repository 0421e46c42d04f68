"""Each stage's progress: a live bar on a screen, and plain lines in a file."""

import shlex
import time
from pathlib import Path

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from pipeline.cli.plan_view import show_plan
from pipeline.cli.terminal import Terminal
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import StageResult
from pipeline.stages.observer import Observer
from pipeline.text import short_path

_PLAIN_EVERY_S = 15
_STYLES = {"done": "green", "cached": "green", "failed": "red", "skipped": "dim"}


class StageDisplay(Observer):
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._live = terminal.console.is_terminal and not terminal.console.is_dumb_terminal
        self._stage, self._activity, self._last_line = "", "", 0.0

    def planned(self, plan: Plan) -> None:
        show_plan(self._terminal, plan)
        self._terminal.lines()
        self._terminal.heading("Stages")

    def queued(self, news: str) -> None:
        self._terminal.field("slurm", news)

    def started(self, stage: Stage) -> None:
        self._stage = stage
        self._bar = Progress(
            TextColumn(f"  {stage:9}", style="dim"),
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[counted]}"),
            TimeElapsedColumn(),
            console=self._terminal.console,
            transient=True,
            refresh_per_second=4,  # it shares the cores with the ranks
        )
        self._task = self._bar.add_task("", total=None, counted="")
        if self._live:
            self._bar.start()

    def doing(self, activity: str) -> None:
        self._activity = activity
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(activity, total=None, counted="")
        self._plain(activity)

    def progress(self, done: int, total: int) -> None:
        self._bar.update(self._task, completed=done, total=total, counted=f"{done:,}/{total:,}")
        if time.monotonic() - self._last_line > _PLAIN_EVERY_S:
            self._plain(f"{self._activity}: {done:,} of {total:,}")

    def finished(self, stage: Stage, result: StageResult) -> None:
        if self._live:
            self._bar.stop()
        took = f"{result.seconds:.1f} s"
        outcome = {"done": f"done in {took}", "failed": f"{result.reason or 'failed'} after {took}"}
        parts = [outcome.get(result.status, result.status), *([short_path(result.path)] if result.path else [])]
        self._terminal.field(stage, " · ".join(parts), _STYLES[result.status], wrap=False)

    def stopped(self, folder: Path) -> None:
        self._terminal.field("continue", shlex.join(["pipeline", "resume", short_path(folder)]), wrap=False)

    def _plain(self, text: str) -> None:
        self._last_line = time.monotonic()
        if not self._live:
            self._terminal.field(self._stage, text)
