"""Runs a sweep's points from their records: one after another here, or wherever Hydra's launcher puts them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.api.replay import resume
from pipeline.api.sweep_folder import write_early_result
from pipeline.api.sweep_plan import SweepPlan
from pipeline.backends import get_backend
from pipeline.config import HydraJob, plugins
from pipeline.config.schema import SelectSettings
from pipeline.errors import Failed, Refused
from pipeline.launch.side_by_side import clear_reservations, reserve_devices
from pipeline.report.choice import objective_value
from pipeline.report.rows import UNFINISHED, RunRow, read_row
from pipeline.stages.observer import Observer
from pipeline.store.records import RunBusy, RunFolder
from pipeline.store.runs import StoredRun

# Under --fail-fast, a point that went wrong creates this file to stop the rest, which may be in other processes.
_STOP_FILE = ".stop"
_POLL_INTERVAL_S = 0.5


class SweepObserver(Observer):
    """Receives a sweep's progress, and each point's stages unless a launcher runs those in other processes."""

    def planning(self, points: int) -> None:
        """Called before a grid is planned, with its number of points."""

    def sweep_planned(self, plan: SweepPlan, folder: Path) -> None:
        """Called once a grid is planned, or for each batch that a sweeper plugin proposes."""

    def point_started(self, row: RunRow, total: int) -> None:
        """Called before a point runs. For a point that a launcher runs, it is called just before `point_finished`."""

    def point_finished(self, row: RunRow) -> None:
        """Called with a point's result."""


@dataclass(frozen=True)
class PointRunner:
    """Runs points of one sweep. A launcher pickles the runner, to send it to other processes."""

    sweep: Path
    select: SelectSettings
    overrides: Sequence[str] = ()
    config_dirs: Sequence[str] = ()
    fail_fast: bool = False

    @property
    def _stop_file(self) -> Path:
        return self.sweep / _STOP_FILE

    def run(
        self, rows: Sequence[RunRow], total: int, job: HydraJob, hooks: plugins.HydraHooks, observer: SweepObserver
    ) -> bool:
        """Runs these points, and returns False if --fail-fast stopped the sweep. `total` counts all of its points."""
        self._stop_file.unlink(missing_ok=True)
        if plugins.launcher_name(job) == "BasicLauncher":
            self._run_in_turn(rows, total, hooks, observer)
        elif rows:
            self._run_with_launcher(rows, total, hooks, observer)
        was_stopped = self._stop_file.exists()
        self._stop_file.unlink(missing_ok=True)
        return not was_stopped

    def _run_in_turn(
        self, rows: Sequence[RunRow], total: int, hooks: plugins.HydraHooks, observer: SweepObserver
    ) -> None:
        """Runs the points one after another, in this process."""
        for row in rows:
            if self._stop_file.exists():
                return
            observer.point_started(row, total)
            StoredRun(row.path).side_by_side_file.unlink(missing_ok=True)
            run_point = partial(self._run_point, observer=observer)
            hooks.launch([row.path], row.number - 1, _settings_and_overrides, run_point)
            observer.point_finished(_reread_row(row))

    def _run_with_launcher(
        self, rows: Sequence[RunRow], total: int, hooks: plugins.HydraHooks, observer: SweepObserver
    ) -> None:
        """Hands all the points to Hydra's launcher, and waits for them."""
        clear_reservations(self.sweep)
        with _reporting_results(rows, total, observer):
            folders = [row.path for row in rows]
            hooks.launch(folders, rows[0].number - 1, _settings_and_overrides, self._run_launched_point)
        clear_reservations(self.sweep)

    def _run_launched_point(self, folder: Path) -> float:
        """Runs a point in a launcher's process once its GPUs are free, and returns the value of its objective.

        The point is not run if --fail-fast has stopped the sweep by then.
        """
        settings = StoredRun(folder).read_request().settings
        reservation = reserve_devices(self.sweep, folder, _num_exclusive_gpus(settings), settings["launch.devices"])
        is_slurm_job = settings["launch.name"] == "slurm"  # Slurm then assigns the GPUs
        with nullcontext() if is_slurm_job else reservation as devices:
            if self._stop_file.exists():
                return objective_value(read_row(folder), self.select)
            overrides = list(self.overrides)
            if devices:
                overrides.insert(0, f"launch.devices={list(devices)}")
            return replace(self, overrides=overrides)._run_point(folder, SweepObserver())

    def _run_point(self, folder: Path, observer: SweepObserver) -> float:
        """Runs a point, and returns the value of its objective.

        The point's errors go into its result and are not raised, since a launcher or a sweeper would end the sweep.
        Under --fail-fast, a point that went wrong creates the stop file.
        """
        try:
            resume(folder, self.overrides, config_dirs=self.config_dirs, observer=observer)
        except RunBusy as error:  # its job is queued or running, and will write the result
            observer.queued(error.problems[0])
        except (Refused, Failed, OSError) as error:
            is_recorded = not isinstance(error, Refused) and read_row(folder).status == "failed"
            if not is_recorded:
                record = RunFolder(folder)
                with record.lock():  # it may have been refused for running elsewhere
                    write_early_result(folder, record.read_request().command, error)

        row = read_row(folder)
        went_wrong = not row.failed_no_check and row.status != UNFINISHED
        if self.fail_fast and went_wrong:
            self._stop_file.touch()
        return objective_value(row, self.select)


def _num_exclusive_gpus(settings: dict[str, Any]) -> int:
    """Returns how many of this host's GPUs a point must have to itself, which is 0 unless it runs on local GPUs.

    A point that lists its GPUs in `launch.devices` may share them, unless its KV cache takes all the free memory.
    """
    backend = get_backend(settings["backend.name"])
    if not backend.uses_gpu(settings["hardware.name"]) or settings["launch.name"] != "local":
        return 0
    has_our_paged_cache = backend.runner.is_paged and backend.runner.uses_our_scheduler
    takes_all_free_memory = has_our_paged_cache and settings.get("limits.kv_cache_tokens", "auto") == "auto"
    if settings["launch.devices"] and not takes_all_free_memory:
        return 0
    num_ranks: int = settings["parallel.tp"] * settings["parallel.pp"] * settings.get("parallel.dp", 1)
    return num_ranks


def _settings_and_overrides(folder: Path) -> tuple[dict[str, Any], list[str]]:
    """Returns a point's settings and the overrides of its command, which Hydra's launchers and callbacks are shown."""
    request = StoredRun(folder).read_request()
    overrides = [word for word in request.command if "=" in word and not word.startswith("--")]
    return request.settings, overrides


def _reread_row(row: RunRow) -> RunRow:
    """Returns a point's row as its folder now has it."""
    return replace(read_row(row.path), number=row.number, swept=row.swept, sweep=row.sweep)


def _result_mtime_ns(row: RunRow) -> int | None:
    """Returns when the point's result.json was written, or None if it has none."""
    try:
        return StoredRun(row.path).result_file.stat().st_mtime_ns
    except OSError:
        return None


@contextmanager
def _reporting_results(rows: Sequence[RunRow], total: int, observer: SweepObserver) -> Iterator[None]:
    """Tells the observer of each point as its result appears, since a launcher returns only once all have ended."""
    earlier_mtimes = {row.number: _result_mtime_ns(row) for row in rows}
    unreported = {row.number: row for row in rows}
    block_ended = threading.Event()

    def poll() -> None:
        is_last_look = False
        while unreported and not is_last_look:
            is_last_look = block_ended.wait(_POLL_INTERVAL_S)
            for row in list(unreported.values()):
                if _result_mtime_ns(row) not in (None, earlier_mtimes[row.number]):
                    del unreported[row.number]
                    observer.point_started(row, total)
                    observer.point_finished(_reread_row(row))

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield
    finally:
        block_ended.set()
        poller.join()
