"""Running a sweep's points from their records: one after another here, or wherever Hydra's launcher puts them."""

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
from pipeline.backends import backend
from pipeline.config import HydraJob, plugins
from pipeline.config.schema import SelectSettings
from pipeline.errors import Failed, Refused
from pipeline.launch.side_by_side import clear_reservations, reserve_devices
from pipeline.report.choice import objective_value
from pipeline.report.rows import UNFINISHED, RunRow, read_row
from pipeline.stages.observer import Observer
from pipeline.store.records import SIDE_BY_SIDE, RunBusy, RunFolder, read_request

_STOP = ".stop"  # under --fail-fast, how a point in another process tells the rest
_WATCH_EVERY_S = 0.5


class SweepObserver(Observer):
    """Hears each point's stages too, unless a launcher runs them in other processes."""

    def planning(self, points: int) -> None: ...

    def sweep_planned(self, plan: SweepPlan, folder: Path) -> None:
        """Once, or for each batch that a sweeper plugin proposes."""

    def point_started(self, row: RunRow, total: int) -> None: ...

    def point_finished(self, row: RunRow) -> None: ...


@dataclass(frozen=True)
class PointRunner:
    """A launcher pickles it."""

    sweep: Path
    select: SelectSettings
    overrides: Sequence[str] = ()
    config_dirs: Sequence[str] = ()
    fail_fast: bool = False

    def run(
        self, rows: Sequence[RunRow], total: int, job: HydraJob, hooks: plugins.HydraHooks, observer: SweepObserver
    ) -> bool:
        """Returns whether the sweep is to go on."""
        (stop := self.sweep / _STOP).unlink(missing_ok=True)
        if plugins.launcher_name(job) == "BasicLauncher":
            for row in rows:
                if not stop.exists():
                    observer.point_started(row, total)
                    (row.path / SIDE_BY_SIDE).unlink(missing_ok=True)
                    hooks.launch([row.path], row.number - 1, _described, partial(self._point, observer=observer))
                    observer.point_finished(_now(row))
        elif rows:
            clear_reservations(self.sweep)
            with _watched(rows, total, observer):
                hooks.launch([row.path for row in rows], rows[0].number - 1, _described, self._launched_point)
            clear_reservations(self.sweep)
        stopped = stop.exists()
        stop.unlink(missing_ok=True)
        return not stopped

    def _launched_point(self, folder: Path) -> float:
        settings = read_request(folder).settings
        sharing = reserve_devices(self.sweep, folder, _num_exclusive_gpus(settings), settings["launch.devices"])
        with sharing if settings["launch.name"] != "slurm" else nullcontext() as devices:
            if (self.sweep / _STOP).exists():
                return objective_value(read_row(folder), self.select)
            own = [f"launch.devices={list(devices)}"] if devices else []
            return replace(self, overrides=[*own, *self.overrides])._point(folder, SweepObserver())

    def _point(self, folder: Path, observer: SweepObserver) -> float:
        """It raises nothing of the point's own, since a launcher or a sweeper would end the sweep at that."""
        try:
            resume(folder, self.overrides, config_dirs=self.config_dirs, observer=observer)
        except (Refused, Failed, OSError) as error:
            if isinstance(error, RunBusy):  # its job is queued or running, and will write the result
                observer.queued(error.problems[0])
            elif isinstance(error, Refused) or read_row(folder).status != "failed":
                with RunFolder(folder).lock():  # it may have been refused for running elsewhere
                    write_early_result(folder, read_request(folder).command, error)
        row = read_row(folder)
        if self.fail_fast and not row.failed_no_check and row.status != UNFINISHED:
            (self.sweep / _STOP).touch()
        return objective_value(row, self.select)


def _num_exclusive_gpus(settings: dict[str, Any]) -> int:
    """Returns how many of this host's GPUs a point waits for. Points that list their GPUs may share them."""
    chosen = backend(settings["backend.name"])
    if not chosen.computes_on_gpu(settings["hardware.name"]) or settings["launch.name"] != "local":
        return 0
    takes_what_is_free = chosen.paged and chosen.stepped and settings.get("limits.kv_cache_tokens", "auto") == "auto"
    if settings["launch.devices"] and not takes_what_is_free:
        return 0
    ranks: int = settings["parallel.tp"] * settings["parallel.pp"] * settings.get("parallel.dp", 1)
    return ranks


def _described(folder: Path) -> tuple[dict[str, Any], list[str]]:
    request = read_request(folder)
    return request.settings, [word for word in request.command if "=" in word and not word.startswith("--")]


def _now(row: RunRow) -> RunRow:
    return replace(read_row(row.path), number=row.number, swept=row.swept, sweep=row.sweep)


@contextmanager
def _watched(rows: Sequence[RunRow], total: int, observer: SweepObserver) -> Iterator[None]:
    """Tells of each point when its result appears, since a launcher returns only once all have ended."""

    def written(row: RunRow) -> int | None:
        try:
            return RunFolder(row.path).result_file.stat().st_mtime_ns
        except OSError:
            return None

    def watch() -> None:
        last = False
        while waiting and not last:
            last = over.wait(_WATCH_EVERY_S)
            for row in [
                row for row in rows if row.number in waiting and written(row) not in (None, waiting[row.number])
            ]:
                del waiting[row.number]
                observer.point_started(row, total)
                observer.point_finished(_now(row))

    waiting, over = {row.number: written(row) for row in rows}, threading.Event()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
