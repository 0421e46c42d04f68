"""Running a sweep, continuing one, and comparing any runs."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from pipeline.api import check_lists, check_stage
from pipeline.api.recorded import check_placement, save_request
from pipeline.api.replay import resume
from pipeline.api.sweep_plan import Point, SweepPlan, plan_points
from pipeline.config import Config
from pipeline.config.compose import Base, compose
from pipeline.config.overrides import split
from pipeline.config.schema import SelectSettings
from pipeline.config.sweeps import expand
from pipeline.errors import Failed, Problems, Refused
from pipeline.launch.outer import check_runs
from pipeline.report import Comparison
from pipeline.report.choice import check_metrics
from pipeline.report.files import write_files
from pipeline.report.rows import UNFINISHED, Row, read_row, read_rows
from pipeline.spec.plan import STAGES, Plan, Stage
from pipeline.spec.record import RECORD_VERSION, Result, StageResult, Status
from pipeline.stages.observer import Observer
from pipeline.store.cache import artifacts_of
from pipeline.store.files import absolute
from pipeline.store.locks import leased, locked
from pipeline.store.records import (
    REQUEST,
    SWEEP_VERSION,
    Busy,
    RunFolder,
    SweepPoint,
    SweepRecord,
    is_sweep,
    mark_latest,
    new_folder,
    point_folder,
    read_sweep,
    write_sweep,
)
from pipeline.tracking import track_sweep

_WORST_FIRST: tuple[Status, ...] = ("interrupted", "failed", "refused", "below_threshold")


class SweepObserver(Observer):
    """Hears each point's stages too."""

    def planning(self, points: int) -> None: ...

    def sweep_planned(self, plan: SweepPlan, folder: Path) -> None: ...

    def point_started(self, row: Row, total: int) -> None: ...

    def point_finished(self, row: Row) -> None: ...


class Sweep(Comparison):
    """A sweep's points, compared."""

    @property
    def status(self) -> Status:
        """The worst that any point had. Where all went well, whether one of them qualifies."""
        statuses = {row.status for row in self.rows}
        # With nothing gone wrong, a point is left unfinished only by a job that is still to run it.
        usual: Status = "submitted" if self.pending else "below_threshold" if self.none_qualifies else "ok"
        return next((status for status in _WORST_FIRST if status in statuses), usual)

    @property
    def unfinished(self) -> list[Row]:
        """The points that resuming would run. One that was refused while planning has no request to run."""
        return [row for row in self.rows if not row.finished and (row.path / REQUEST).exists()]


def sweep(
    overrides: Sequence[str],
    *,
    until: Stage = "evaluate",
    config_dirs: Sequence[str] = (),
    multirun: bool = True,
    fail_fast: bool = False,
    observer: SweepObserver | None = None,
    command: Sequence[str] | None = None,
) -> Sweep:
    """Plans every point, then runs each. Raises Refused if none can run; any other problem is kept in its row."""
    check_lists(overrides=overrides, config_dirs=config_dirs)
    check_stage(until)
    check_runs(2)
    observer = observer or SweepObserver()
    words = ["pipeline", *[until] * (until != STAGES[-1]), *(f"--config-dir={folder}" for folder in config_dirs)]
    draft = _Draft(words, until)
    grid = expand(overrides, config_dirs, multirun=multirun)
    observer.planning(len(grid.points))
    try:
        plan = plan_points(grid, until, config_dirs, draft.keep)
        folder = draft.finish(plan, command or [*words, "-m", *overrides])
    except BaseException:
        draft.discard()
        raise
    observer.sweep_planned(plan, folder)
    if fail_fast and any(point.problems for point in plan.points):
        return _compared(folder)
    # All of them from the start, so that pruning between two points cannot take what a later one shares.
    with leased(path for point in plan.points if point.plan for path in artifacts_of(point.plan)):
        return resume_sweep(folder, fail_fast=fail_fast, observer=observer)


def resume_sweep(
    folder: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    fail_fast: bool = False,
    observer: SweepObserver | None = None,
) -> Sweep:
    """Runs the points that have not finished, each from its own record. The summary is written however it ends."""
    check_lists(overrides=overrides, config_dirs=config_dirs)
    folder, observer = absolute(str(folder)).resolve(), observer or SweepObserver()
    check_placement(overrides)
    compose(overrides, config_dirs, Base({}))  # a mistake in these is no fault of the points
    with _claimed(folder), ExitStack() as ending:
        before = _read(folder)
        ending.callback(_compared, folder)
        for row in before.unfinished:
            observer.point_started(row, len(before.rows))
            outcome = replace(_run_point(row, overrides, config_dirs, observer), number=row.number, swept=row.swept)
            observer.point_finished(outcome)
            if fail_fast and outcome.status not in ("ok", UNFINISHED):
                break
        ending.pop_all()
        return _compared(folder, overrides, config_dirs)


def report(
    folders: Sequence[str | Path],
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    command: Sequence[str] | None = None,
) -> Comparison:
    """Compares runs and sweeps in a new folder. One sweep alone starts from its own `select` settings."""
    check_lists(folders=folders, overrides=overrides, config_dirs=config_dirs)
    paths, problems = [absolute(str(folder)).resolve() for folder in folders], Problems()
    for key, _ in map(split, overrides):
        if key.partition(".")[0] not in ("select", "output_dir", "recipe"):
            problems.add(f"{key} cannot change runs that are over. A report takes select.* and output_dir.")
    problems.check()
    rows = read_rows(paths)
    own = read_sweep(paths[0]).select if len(paths) == 1 and is_sweep(paths[0]) else {}
    select = _select(own, overrides, config_dirs)
    if measured := dict.fromkeys(name for row in rows for name in row.metrics):
        check_metrics(select, measured, problems)
    problems.check()
    folder = new_folder(absolute(compose(overrides, config_dirs).settings.output_dir), "reports")
    comparison = Comparison(folder, command or ["pipeline", "report", *map(str, folders), *overrides], rows, select)
    write_files(comparison)
    return comparison


class _Draft:
    """A sweep's folder while it is planned. It appears with the first point that can run."""

    def __init__(self, words: list[str], until: Stage) -> None:
        self._words, self._until = words, until
        self._folder: Path | None = None
        self._select: dict[str, object] = {}

    def keep(self, point: Point, config: Config, plan: Plan) -> None:
        if not self._folder:
            self._folder = new_folder(Path(plan.output_dir), "sweeps")
            self._select = {key: value for key, value in config.values.items() if key.startswith("select.")}
        save_request(point_folder(self._folder, point.number), config, plan, self._until, self._command(point))

    def finish(self, plan: SweepPlan, command: Sequence[str]) -> Path:
        assert self._folder, "planning refuses a sweep with no point to run"
        for point in plan.points:
            if point.problems:
                _write_end(point_folder(self._folder, point.number), self._command(point), Refused(*point.problems))
        points = tuple(SweepPoint(point.values, self._command(point)) for point in plan.points)
        write_sweep(self._folder, SweepRecord(SWEEP_VERSION, tuple(command), self._select, points))
        mark_latest(self._folder.parents[1], self._folder)
        return self._folder

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _command(self, point: Point) -> tuple[str, ...]:
        return (*self._words, *(word for word in point.overrides if not word.lstrip("~").startswith("select.")))


def _run_point(row: Row, overrides: Sequence[str], config_dirs: Sequence[str], observer: SweepObserver) -> Row:
    try:
        resume(row.path, overrides, config_dirs=config_dirs, observer=observer)
    except (Refused, Failed, OSError) as error:
        if isinstance(error, Busy):  # its job is queued or running, and will write the result
            observer.queued(error.problems[0])
        elif isinstance(error, Refused) or read_row(row.path).status != "failed":
            with RunFolder(row.path).claimed():  # it may have been refused for running elsewhere
                _write_end(row.path, row.command, error)
    return read_row(row.path)


def _write_end(folder: Path, command: Sequence[str], error: Exception) -> None:
    """The result of a point that ended before its first stage."""
    folder.mkdir(exist_ok=True)
    result = Result(
        format_version=RECORD_VERSION,
        status="refused" if isinstance(error, Refused) else "failed",
        run_dir=str(folder),
        command=tuple(command),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        model={},
        stages=dict.fromkeys(STAGES, StageResult("skipped", 0.0, reason="not reached")),
        metrics={},
        checks=(),
        skipped_checks={},
        notes=(),
        versions={},
        hardware={},
        error="\n".join(error.problems) if isinstance(error, Refused) else str(error),
    )
    RunFolder(folder).write_result(result)


def _select(own: dict[str, object], overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> SelectSettings:
    return compose(overrides, config_dirs, Base(own) if own else None).settings.select


def _read(folder: Path) -> Sweep:
    record = read_sweep(folder)
    return Sweep(folder, record.command, read_rows([folder]), _select(record.select))


def _compared(folder: Path, overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Sweep:
    write_files(compared := _read(folder))
    track_sweep(compared, overrides, config_dirs)
    return compared


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    def refuse(holder: str) -> None:
        raise Refused(f"The sweep {folder} is still running, in {holder}. Let it finish, or stop it first.")

    if not is_sweep(folder):
        raise Refused(f"{folder} is not a sweep. Give a folder from outputs/sweeps.")
    with locked(folder / ".lock", refuse):
        yield
