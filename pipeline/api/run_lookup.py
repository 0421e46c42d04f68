"""The run that a folder stands for: itself, or the best point of a sweep."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.config.compose import compose
from pipeline.config.loading import BaseSettings
from pipeline.errors import ProblemCollector, Refused
from pipeline.report import RunComparison
from pipeline.report.choice import check_select_metrics
from pipeline.report.rows import read_rows
from pipeline.store.files import absolute
from pipeline.store.sweeps import is_sweep, read_sweep
from pipeline.text import join_first, short_path, shorten

_REASON_CHARS = 200


class ResolvedRun(NamedTuple):
    folder: Path
    name: str
    notes: tuple[str, ...] = ()  # which point it is, and why


def resolve_run(given: str, overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> ResolvedRun:
    """`select` overrides change the sweep's own, as in a report."""
    folder = absolute(given).resolve()
    selecting = [word for word in overrides if word.lstrip("+~").startswith("select.")]
    if not is_sweep(folder):
        if selecting:
            raise Refused(f"{selecting[0]} chooses among the points of a sweep, and {given} is none. Drop it.")
        return ResolvedRun(folder, f"{folder.parent.name}/{folder.name}" if is_sweep(folder.parent) else folder.name)
    record, rows, problems = read_sweep(folder), read_rows([folder]), ProblemCollector()
    select = compose(selecting, config_dirs, BaseSettings(record.select)).settings.select
    if measured := dict.fromkeys(name for row in rows for name in row.metrics):
        check_select_metrics(select, measured, problems)
    problems.check()
    sweep = RunComparison(folder, record.command, rows, select)
    if not (best := sweep.best):
        raise Refused(f"The sweep {given} has no best point. {_why_none(sweep)}")
    which = f"The best point of the sweep {folder.name} is {sweep.label(best)}."
    return ResolvedRun(
        best.path, f"{folder.name}/{best.path.relative_to(folder)}", (" ".join([which, *sweep.verdict[1:]]),)
    )


def _why_none(sweep: RunComparison) -> str:
    one = f"give one point's folder, such as {short_path(sweep.rows[0].path)}"
    if sweep.pending:
        return f"It has not finished. Wait for it, try `pipeline resume {short_path(sweep.path)}`, or {one}."
    if not sweep.choice and any(row.finished for row in sweep.rows):
        return f"None of its points measured speed. Name another metric in select.objective, or {one}."
    if sweep.choice and sweep.choice.incomparable:
        fix = f"Name a figure that is not timed in select.objective, or {one}"
        return f"Its points ran side by side, so their speeds are not comparable. {fix}."
    reasons = [f"{row.name}: {shorten(why, _REASON_CHARS).rstrip('.')}" for row, why in sweep.exclusion_reasons]
    return f"None qualifies ({join_first(reasons)}). Change the `select` settings, or {one}."
