"""Finds the run that a folder stands for: the run in it, or the best point of a sweep."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.config.compose import compose
from pipeline.config.loading import BaseSettings
from pipeline.config.schema import SelectSettings
from pipeline.errors import ProblemCollector, Refused
from pipeline.report import RunComparison
from pipeline.report.choice import check_select_metrics
from pipeline.report.rows import RunRow, read_rows
from pipeline.store.files import absolute
from pipeline.store.sweeps import is_sweep, read_sweep
from pipeline.text import join_first, short_path, shorten

_MAX_REASON_CHARS = 200


class ResolvedRun(NamedTuple):
    """The run that a user's folder stands for."""

    folder: Path
    name: str  # the folder's name, or SWEEP/POINT for a point of a sweep
    notes: tuple[str, ...] = ()  # for a sweep, which point was chosen and why


def resolve_run(given: str, overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> ResolvedRun:
    """Returns the run in the folder `given`, or the best point if that is a sweep. Raises Refused if none is best.

    Any `select` overrides change the sweep's own settings, as in a report, and are refused for a single run. Other
    overrides are ignored.
    """
    folder = absolute(given).resolve()
    select_overrides = [word for word in overrides if word.lstrip("+~").startswith("select.")]
    if not is_sweep(folder):
        if select_overrides:
            cause = f"{select_overrides[0]} chooses among the points of a sweep, and {given} is not a sweep"
            raise Refused(f"{cause}. Drop it.")
        if is_sweep(folder.parent):
            return ResolvedRun(folder, f"{folder.parent.name}/{folder.name}")
        return ResolvedRun(folder, folder.name)

    record = read_sweep(folder)
    rows = read_rows([folder])
    select = compose_select(record.select, select_overrides, config_dirs)
    check_select_was_measured(select, rows)
    sweep = RunComparison(folder, record.command, rows, select)
    best = sweep.best
    if not best:
        raise Refused(f"The sweep {given} has no best point. {_explain_no_best_point(sweep)}")

    note = " ".join([f"The best point of the sweep {folder.name} is {sweep.label(best)}.", *sweep.verdict[1:]])
    return ResolvedRun(best.path, f"{folder.name}/{best.path.relative_to(folder)}", (note,))


def compose_select(
    recorded: dict[str, object], overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()
) -> SelectSettings:
    """Returns the `select` settings that a sweep recorded, or the defaults if none are given, after the overrides."""
    base = BaseSettings(recorded) if recorded else None
    return compose(overrides, config_dirs, base).settings.select


def check_select_was_measured(select: SelectSettings, rows: Sequence[RunRow]) -> None:
    """Raises Refused if `select` names a metric that none of the runs has. Runs with no metrics at all pass."""
    measured = dict.fromkeys(name for row in rows for name in row.metrics)
    problems = ProblemCollector()
    if measured:
        check_select_metrics(select, measured, problems)
    problems.check()


def _explain_no_best_point(sweep: RunComparison) -> str:
    """Returns sentences that say why the sweep has no best point, and what to do."""
    give_a_point = f"give one point's folder, such as {short_path(sweep.rows[0].path)}"
    if sweep.pending:
        return f"It has not finished. Wait for it, try `pipeline resume {short_path(sweep.path)}`, or {give_a_point}."
    if not sweep.choice and any(row.finished for row in sweep.rows):
        return f"None of its points measured speed. Name another metric in select.objective, or {give_a_point}."
    if sweep.choice and sweep.choice.incomparable:
        advice = f"Name a metric that is not timed in select.objective, or {give_a_point}"
        return f"Its points ran side by side, so their speeds are not comparable. {advice}."

    reasons = [
        f"{row.name}: {shorten(reason, _MAX_REASON_CHARS).rstrip('.')}" for row, reason in sweep.exclusion_reasons
    ]
    return f"None qualifies ({join_first(reasons)}). Change the `select` settings, or {give_a_point}."
