"""Runs a sweep, resumes one, and compares any runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from pipeline.api import check_stage, check_string_lists
from pipeline.api.recorded import check_resume_overrides
from pipeline.api.run_lookup import check_select_was_measured, compose_select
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
from pipeline.report.choice import objective_value, prefers_highest
from pipeline.report.files import write_report_files
from pipeline.report.rows import RunRow, read_rows
from pipeline.spec.plan import STAGES, Stage
from pipeline.spec.record import Status
from pipeline.store.cache import artifact_paths
from pipeline.store.files import absolute
from pipeline.store.locks import hold_leases, hold_lock
from pipeline.store.records import create_record_folder
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep, read_sweep
from pipeline.tracking import track_sweep

_BAD_STATUSES_WORST_FIRST: tuple[Status, ...] = ("interrupted", "failed", "refused", "below_threshold")
_MAX_LEASES = 256  # each lease on an artifact holds a file open


class Sweep(RunComparison):
    """A sweep's points, compared."""

    @property
    def status(self) -> Status:
        """Returns the worst of the points' statuses, or "submitted" if none went wrong and some are still to run.

        If all went well, it is "below_threshold" when no point qualifies under `select`, else "unchecked" when any
        point is, else "ok".
        """
        statuses = {row.status for row in self.rows}
        for status in _BAD_STATUSES_WORST_FIRST:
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
        """Returns the points that resuming would run. One that was refused while planning has no request to run."""
        return [row for row in self.rows if not row.finished and StoredRun(row.path).request_file.exists()]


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
    """Plans every point, runs each, writes the sweep's folder and report, and returns the points compared.

    In a search, a sweeper plugin proposes the points, which are planned and run a batch at a time.
    Raises Refused if the sweep itself is faulty, or if no point can run. One point's problem is kept in its row.
    With `fail_fast`, a point that goes wrong ends the sweep, and one refused while planning ends it before any point
    planned with it runs. `multirun` is as in `expand_sweep`.
    """
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    check_stage(until)
    check_launcher_can_serve(num_runs=2)  # any sweep counts as more than one run
    observer = observer or SweepObserver()
    prefix = _command_prefix(until, config_dirs)
    folder = SweepFolder(prefix, until, command or [*prefix, "-m", *overrides])
    grid = expand_sweep(overrides, config_dirs, multirun=multirun)
    planner = SweepPlanner(grid, until, config_dirs)
    if grid.space:
        return _run_search(grid, planner, folder, fail_fast, observer)

    points = grid.points
    observer.planning(len(points))
    try:
        plan = planner.plan(points, folder.save_point)
        planner.check()
        hooks = HydraHooks(folder.job, folder.jobs)
        folder.write_record(plan.points)
    except BaseException:
        folder.discard()
        raise
    observer.sweep_planned(plan, folder.path)

    if fail_fast and any(point.problems for point in plan.points):
        return _write_report_and_track(folder.path)
    with _lease_artifacts(plan):
        return _run_unfinished(folder.path, folder.job, hooks, observer, fail_fast)


def resume_sweep(
    folder: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    fail_fast: bool = False,
    observer: SweepObserver | None = None,
) -> Sweep:
    """Runs the points that have not finished, each from its own record, and returns all the points compared.

    Rewrites the sweep's report. Raises Refused if the folder is no sweep, if the sweep is still running, or if an
    override would change what a point computes, and not only where it runs.
    """
    check_string_lists(overrides=overrides, config_dirs=config_dirs)
    folder = absolute(str(folder)).resolve()
    check_resume_overrides(overrides)
    # Composed now, so that a mistake in the overrides is refused once and is not recorded as each point's.
    job = compose(overrides, config_dirs, BaseSettings({}), point=0).job
    point_overrides = [word for word in overrides if not split_override(word)[0].startswith("hydra")]
    observer = observer or SweepObserver()
    return _run_unfinished(
        folder, job, HydraHooks(job), observer, fail_fast, overrides=point_overrides, config_dirs=config_dirs
    )


def report(
    folders: Sequence[str | Path],
    overrides: Sequence[str] = (),
    *,
    config_dirs: Sequence[str] = (),
    command: Sequence[str] | None = None,
) -> RunComparison:
    """Writes a comparison of runs and sweeps to a new folder, and returns the comparison.

    If `folders` is one sweep, the overrides apply over its recorded `select` settings, and not over the defaults.
    Raises Refused if an override could only have changed the runs, or `select` names a metric that none measured.
    """
    check_string_lists(folders=folders, overrides=overrides, config_dirs=config_dirs)
    paths = [absolute(str(folder)).resolve() for folder in folders]
    _check_report_overrides(overrides)
    rows = read_rows(paths)

    is_single_sweep = len(paths) == 1 and is_sweep(paths[0])
    recorded_select = read_sweep(paths[0]).select if is_single_sweep else {}
    select = compose_select(recorded_select, overrides, config_dirs)
    check_select_was_measured(select, rows)

    output_dir = absolute(compose(overrides, config_dirs).settings.output_dir)
    command = command or ["pipeline", "report", *map(str, folders), *overrides]
    comparison = RunComparison(create_record_folder(output_dir, "reports"), without_secrets(command), rows, select)
    write_report_files(comparison)
    return comparison


def _check_report_overrides(overrides: Sequence[str]) -> None:
    """Raises Refused if an override could only have changed the runs themselves."""
    problems = ProblemCollector()
    for key, _ in map(split_override, overrides):
        section = key.partition(".")[0]
        if section not in ("select", "output_dir", "recipe") and key != CONFIG_NAME_KEY:
            problems.add(f"{key} cannot change runs that are over. A report takes select.* and output_dir.")
    problems.check()


def _command_prefix(until: Stage, config_dirs: Sequence[str]) -> list[str]:
    """Returns the words that come before the overrides in the sweep's command, and in each point's.

    They are "pipeline", then `until` unless it is the last stage, then a --config-dir for each folder.
    """
    words = ["pipeline"]
    if until != STAGES[-1]:
        words.append(until)
    return words + [f"--config-dir={config_dir}" for config_dir in config_dirs]


def _run_unfinished(
    folder: Path,
    job: HydraJob,
    hooks: HydraHooks,
    observer: SweepObserver,
    fail_fast: bool,
    overrides: Sequence[str] = (),
    config_dirs: Sequence[str] = (),
) -> Sweep:
    """Runs the unfinished points of a sweep's folder, holding its lock, and returns the sweep.

    Raises Refused if another process has the lock, or the folder is no sweep.
    The sweep's report is written even if the run is interrupted or fails.
    """
    with _lock_sweep(folder), ExitStack() as on_error:
        before = _read_comparison(folder)
        on_error.callback(_write_report_and_track, folder)
        with hooks.multirun(folder):
            runner = PointRunner(folder, before.select, overrides, config_dirs, fail_fast)
            runner.run(before.unfinished, len(before.rows), job, hooks, observer)
            on_error.pop_all()
            return _write_report_and_track(folder, overrides, config_dirs)


class _SearchStopped(Refused):
    """Ends a search under --fail-fast, by being raised through the sweeper."""


def _run_search(
    grid: SweepGrid, planner: SweepPlanner, folder: SweepFolder, fail_fast: bool, observer: SweepObserver
) -> Sweep:
    """Runs the points that a sweeper plugin proposes, a batch at a time, and returns them compared.

    Creates the sweep's folder, and writes its report even if the search is interrupted or fails. If that happens
    before any batch is recorded, discards the folder instead.
    """
    sample_config = planner.check_search_space()
    select = sample_config.settings.select
    maximizes = prefers_highest(select, ())
    _check_search_direction(grid, select, maximizes)
    hooks = HydraHooks(sample_config.job, folder.jobs)
    folder.create(sample_config)
    runner = PointRunner(folder.path, select, fail_fast=fail_fast)

    def run_batch(proposals: list[Sequence[str]]) -> list[float]:
        """Plans and runs a batch, and returns each point's objective as the sweeper is to see it."""
        plan = planner.plan([grid.point_from_overrides(overrides) for overrides in proposals], folder.save_point)
        folder.write_record(plan.points)
        observer.sweep_planned(plan, folder.path)

        num_earlier = plan.points[0].number - 1
        runnable = [row for row in read_rows([folder.path])[num_earlier:] if row.status != "refused"]
        if fail_fast and len(runnable) < len(proposals):
            raise _SearchStopped
        with _lease_artifacts(plan):
            if not runner.run(runnable, len(planner.points), folder.job, hooks, observer):
                raise _SearchStopped

        rows = read_rows([folder.path])
        # A task tells its direction only once it has run, which is after the sweeper was given one.
        sign = 1 if prefers_highest(select, rows) == maximizes else -1
        return [sign * objective_value(row, select, rows) for row in rows[num_earlier:]]

    try:
        with hold_lock(folder.path / ".lock", lambda _: None), hooks.multirun(folder.path), suppress(_SearchStopped):
            hooks.search(grid.space, maximizes, run_batch)
    finally:
        if is_sweep(folder.path):
            compared = _write_report_and_track(folder.path)
        else:  # the sweeper could not be loaded
            folder.discard()
    return compared


def _check_search_direction(grid: SweepGrid, select: SelectSettings, maximizes: bool) -> None:
    """Raises Refused if `hydra.sweeper.direction` is the opposite of what is best for the objective."""
    direction = "maximize" if maximizes else "minimize"
    if grid.direction not in (None, direction):
        best = "high" if maximizes else "low"
        opposite = "lowest" if maximizes else "highest"
        cause = f"contradicts select.objective={select.objective}, which is best when {best}"
        fixes = [{"select.prefer": opposite}]
        raise Refused(Problem(cause, fixes, "Remove it", key="hydra.sweeper.direction", value=grid.direction))


def _lease_artifacts(plan: SweepPlan) -> AbstractContextManager[None]:
    """Returns a context that protects the points' artifacts from pruning: the _MAX_LEASES most shared of them.

    Enter it before the first point, so that pruning between two points cannot take what a later one needs.
    """
    num_uses = Counter(path for point_plan in plan.plans for path in artifact_paths(point_plan))
    return hold_leases(path for path, _ in num_uses.most_common(_MAX_LEASES))


def _read_comparison(folder: Path) -> Sweep:
    """Returns the sweep as its folder now has it."""
    record = read_sweep(folder)
    return Sweep(folder, record.command, read_rows([folder]), compose_select(record.select))


def _write_report_and_track(folder: Path, overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> Sweep:
    """Writes the sweep's report files, logs the sweep to any tracker, and returns the sweep."""
    compared = _read_comparison(folder)
    write_report_files(compared)
    track_sweep(compared, overrides, config_dirs)
    return compared


@contextmanager
def _lock_sweep(folder: Path) -> Iterator[None]:
    """Holds the sweep's lock during the block. Raises Refused if another process has it, or the folder is no sweep."""

    def refuse(holder: str) -> None:
        raise Refused(f"The sweep {folder} is still running, in {holder}. Let it finish, or stop it first.")

    if not is_sweep(folder):
        raise Refused(f"{folder} is not a sweep. Give a folder from outputs/sweeps.")
    with hold_lock(folder / ".lock", refuse):
        yield
