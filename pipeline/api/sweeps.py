"""Running a sweep, continuing one, and comparing any runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from pipeline.api import check_stage, check_string_lists
from pipeline.api.recorded import check_resume_overrides
from pipeline.api.sweep_folder import SweepFolder
from pipeline.api.sweep_plan import SweepPlan, SweepPlanner
from pipeline.api.sweep_points import PointRunner, SweepObserver
from pipeline.config import HydraJob
from pipeline.config.compose import compose
from pipeline.config.loading import BaseSettings
from pipeline.config.overrides import CONFIG_NAME_KEY, split_override, without_secrets
from pipeline.config.plugins import HydraHooks
from pipeline.config.schema import SelectSettings
from pipeline.config.sweeps import SweepGrid, expand_sweep
from pipeline.errors import Problem, ProblemCollector, Refused
from pipeline.launch.external_launcher import check_launcher_can_serve
from pipeline.report import RunComparison
from pipeline.report.choice import check_select_metrics, objective_value, prefers_highest
from pipeline.report.files import write_report_files
from pipeline.report.rows import RunRow, read_rows
from pipeline.spec.plan import STAGES, Stage
from pipeline.spec.record import Status
from pipeline.store.cache import artifact_paths
from pipeline.store.files import absolute
from pipeline.store.locks import hold_leases, hold_lock
from pipeline.store.records import REQUEST, create_record_folder
from pipeline.store.sweeps import is_sweep, read_sweep
from pipeline.tracking import track_sweep

_WORST_FIRST: tuple[Status, ...] = ("interrupted", "failed", "refused", "below_threshold")
_MOST_LEASES = 256  # each holds a file open


class Sweep(RunComparison):
    """A sweep's points, compared."""

    @property
    def status(self) -> Status:
        """The worst that any point had. Where all went well, whether one of them qualifies."""
        statuses = {row.status for row in self.rows}
        for status in _WORST_FIRST:
            if status in statuses:
                return status
        # With nothing gone wrong, a point is left unfinished only by a job that is still to run it.
        if self.pending:
            return "submitted"
        if self.none_qualifies:
            return "below_threshold"
        return "unchecked" if "unchecked" in statuses else "ok"

    @property
    def unfinished(self) -> list[RunRow]:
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
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    check_stage(until)
    check_launcher_can_serve(2)
    observer = observer or SweepObserver()
    words = ["pipeline", *[until] * (until != STAGES[-1]), *(f"--config-dir={folder}" for folder in config_dirs)]
    folder = SweepFolder(words, until, command or [*words, "-m", *overrides])
    grid = expand_sweep(overrides, config_dirs, multirun=multirun)
    planner = SweepPlanner(grid, until, config_dirs)
    if grid.space:
        return _search(grid, planner, folder, fail_fast, observer)
    observer.planning(len(points := grid.points))
    with _discarded_on_error(folder):
        plan = planner.plan(points, folder.keep)
        planner.check()
        hooks = HydraHooks(folder.job, folder.jobs)
        folder.add(plan.points)
    observer.sweep_planned(plan, folder.path)
    if fail_fast and any(point.problems for point in plan.points):
        return _compared(folder.path)
    with _leased(plan):
        return _finish(folder.path, folder.job, hooks, observer, fail_fast)


class _Stopped(Refused):
    """Ends a search under --fail-fast, through the sweeper."""


def _search(
    grid: SweepGrid, planner: SweepPlanner, folder: SweepFolder, fail_fast: bool, observer: SweepObserver
) -> Sweep:
    """A sweeper plugin proposes the points, a batch at a time, and hears the objective of each."""

    def run(proposals: list[Sequence[str]]) -> list[float]:
        plan = planner.plan(list(map(grid.point_from_overrides, proposals)), folder.keep)
        folder.add(plan.points)
        observer.sweep_planned(plan, folder.path)
        batch = slice(plan.points[0].number - 1, None)
        runnable = [row for row in read_rows([folder.path])[batch] if row.status != "refused"]
        if fail_fast and len(runnable) < len(proposals):
            raise _Stopped
        with _leased(plan):
            if not runner.run(runnable, len(planner.points), folder.job, hooks, observer):
                raise _Stopped
        rows = read_rows([folder.path])
        sign = 1 if prefers_highest(select, rows) == highest else -1  # a task tells its direction only once it has run
        return [sign * objective_value(row, select, rows) for row in rows[batch]]

    corners = planner.sample()
    select, highest = corners.settings.select, prefers_highest(corners.settings.select, ())
    if grid.direction not in (None, "maximize" if highest else "minimize"):
        cause = f"contradicts select.objective={select.objective}, which is best when {'high' if highest else 'low'}"
        fixes = [{"select.prefer": "lowest" if highest else "highest"}]
        raise Refused(Problem(cause, fixes, "Remove it", "hydra.sweeper.direction", grid.direction))
    hooks = HydraHooks(corners.job, folder.jobs)
    folder.open(corners)
    runner = PointRunner(folder.path, select, fail_fast=fail_fast)
    try:
        with hold_lock(folder.path / ".lock", lambda _: None), hooks.multirun(folder.path), suppress(_Stopped):
            hooks.search(grid.space, highest, run)
    finally:
        if is_sweep(folder.path):
            compared = _compared(folder.path)
        else:  # the sweeper could not be loaded
            folder.discard()
    return compared


def resume_sweep(
    folder: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    fail_fast: bool = False,
    observer: SweepObserver | None = None,
) -> Sweep:
    """Runs the points that have not finished, each from its own record. The summary is written however it ends."""
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    folder, observer = absolute(str(folder)).resolve(), observer or SweepObserver()
    check_resume_overrides(overrides)
    job = compose(overrides, config_dirs, BaseSettings({}), point=0).job  # a mistake in these is no fault of the points
    settings = [word for word in overrides if not split_override(word)[0].startswith("hydra")]
    return _finish(folder, job, HydraHooks(job), observer, fail_fast, settings, config_dirs)


def _finish(
    folder: Path,
    job: HydraJob,
    hooks: HydraHooks,
    observer: SweepObserver,
    fail_fast: bool,
    overrides: Sequence[str] = (),
    config_dirs: Sequence[str] = (),
) -> Sweep:
    with _claimed(folder), ExitStack() as ending:
        before = _read(folder)
        ending.callback(_compared, folder)
        with hooks.multirun(folder):
            runner = PointRunner(folder, before.select, overrides, config_dirs, fail_fast)
            runner.run(before.unfinished, len(before.rows), job, hooks, observer)
            ending.pop_all()
            return _compared(folder, overrides, config_dirs)


def report(
    folders: Sequence[str | Path],
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    command: Sequence[str] | None = None,
) -> RunComparison:
    """Compares runs and sweeps in a new folder. One sweep alone starts from its own `select` settings."""
    check_string_lists(folders=folders, overrides=overrides, config_dirs=config_dirs)
    paths, problems = [absolute(str(folder)).resolve() for folder in folders], ProblemCollector()
    for key, _ in map(split_override, overrides):
        if key.partition(".")[0] not in ("select", "output_dir", "recipe") and key != CONFIG_NAME_KEY:
            problems.add(f"{key} cannot change runs that are over. A report takes select.* and output_dir.")
    problems.check()
    rows = read_rows(paths)
    own = read_sweep(paths[0]).select if len(paths) == 1 and is_sweep(paths[0]) else {}
    select = _select(own, overrides, config_dirs)
    if measured := dict.fromkeys(name for row in rows for name in row.metrics):
        check_select_metrics(select, measured, problems)
    problems.check()
    folder = create_record_folder(absolute(compose(overrides, config_dirs).settings.output_dir), "reports")
    comparison = RunComparison(
        folder, without_secrets(command or ["pipeline", "report", *map(str, folders), *overrides]), rows, select
    )
    write_report_files(comparison)
    return comparison


@contextmanager
def _discarded_on_error(folder: SweepFolder) -> Iterator[None]:
    try:
        yield
    except BaseException:
        folder.discard()
        raise


def _leased(plan: SweepPlan) -> AbstractContextManager[None]:
    """From the start, so that pruning between two points cannot take what a later one shares."""
    uses = Counter(path for point in plan.points if point.plan for path in artifact_paths(point.plan))
    return hold_leases(path for path, _ in uses.most_common(_MOST_LEASES))


def _select(own: dict[str, object], overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> SelectSettings:
    return compose(overrides, config_dirs, BaseSettings(own) if own else None).settings.select


def _read(folder: Path) -> Sweep:
    record = read_sweep(folder)
    return Sweep(folder, record.command, read_rows([folder]), _select(record.select))


def _compared(folder: Path, overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Sweep:
    write_report_files(compared := _read(folder))
    track_sweep(compared, overrides, config_dirs)
    return compared


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    def refuse(holder: str) -> None:
        raise Refused(f"The sweep {folder} is still running, in {holder}. Let it finish, or stop it first.")

    if not is_sweep(folder):
        raise Refused(f"{folder} is not a sweep. Give a folder from outputs/sweeps.")
    with hold_lock(folder / ".lock", refuse):
        yield
