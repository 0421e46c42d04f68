"""Prepares what a tracker is told of a run or a sweep, from the finished folders alone."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

from pipeline.config.schema import SelectSettings
from pipeline.report import RunComparison
from pipeline.report.columns import format_overrides
from pipeline.report.files import REPORT_FILES, write_report_files
from pipeline.report.rows import RunRow, differing_values, read_row
from pipeline.spec.base import Frozen
from pipeline.stages.shareable import ShareableRecord
from pipeline.store.runs import StoredRun


class TrackerEntry(Frozen, frozen=True):
    """One run in the tracker. It stands for a run, a sweep or a sweep's point."""

    folder: str
    name: str
    status: str  # the pipeline's own status, not the tracker's
    started: float  # Unix time, as is `ended`
    ended: float
    settings: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    files: tuple[str, ...]  # the paths to upload


class _ComparisonWithoutAnswers(RunComparison):
    """A comparison whose report leaves out the runs' prompts and answers."""

    @cached_property
    def outputs(self) -> None:
        return None


def run_entries(folder: Path, scratch: Path, *, with_answers: bool) -> list[TrackerEntry]:
    """Returns the run's one entry. The files to upload are written in `scratch`."""
    row, files = _shareable_copy(read_row(folder), scratch / "run", with_answers)
    comparison = RunComparison(scratch / "report" / folder.name, row.command, [row], SelectSettings())
    files += _write_report(comparison, with_answers)
    return [_run_entry(row, row.run_name or folder.name, files)]


def sweep_entries(recorded: RunComparison, scratch: Path, *, with_answers: bool) -> list[TrackerEntry]:
    """Returns an entry for the sweep and then one for each point that has ended, or [] if no point has.

    The files to upload are written in `scratch`.
    """
    copies = [_shareable_copy(row, scratch / f"point{row.number}", with_answers) for row in recorded.rows]
    command = tuple(recorded.command)
    for row in recorded.rows:  # the sweep's command may hold any point's prompts
        command = ShareableRecord(row.path, with_answers=with_answers).command(command)
    rows = [row for row, _ in copies]
    sweep = RunComparison(scratch / "report" / recorded.path.name, command, rows, recorded.select)

    points = [
        _run_entry(row, sweep.label(row).strip(), files)
        for row, files in copies
        if StoredRun(row.path).result_file.exists()
    ]
    if not points:
        return []
    return [_sweep_entry(sweep, recorded.path, points, _write_report(sweep, with_answers)), *points]


def _sweep_entry(sweep: RunComparison, folder: Path, points: list[TrackerEntry], files: list[Path]) -> TrackerEntry:
    """Returns the sweep's own entry, with what its points have in common and the best one's metrics."""
    tags = _common_items([point.tags for point in points]) | _origin_tags(folder, sweep.command)
    tags.pop("pipeline.status", None)
    tags.pop("pipeline.error", None)
    best = sweep.best
    if best:
        tags["pipeline.best"] = f"{best.name} {format_overrides(best.swept)}"
    return TrackerEntry(
        folder=str(folder),
        name=_common_items([row.labels for row in sweep.rows]).get("name", sweep.path.name),
        status=_sweep_status(sweep),
        started=min(point.started for point in points),
        ended=max(point.ended for point in points),
        settings=_common_items([row.settings for row in sweep.rows]),
        metrics=best.metrics if best else {},
        tags=tags,
        files=tuple(map(str, files)),
    )


def _sweep_status(sweep: RunComparison) -> str:
    """Returns "unfinished" while a point is pending, "ok" if any point qualifies, and otherwise "failed"."""
    if sweep.pending:
        return "unfinished"
    if any(row.failed_no_check for row in sweep.rows) and not sweep.none_qualifies:
        return "ok"
    return "failed"


def _run_entry(row: RunRow, name: str, files: list[Path]) -> TrackerEntry:
    """Returns the entry of a run or a point."""
    tags = row.tags | _origin_tags(row.path, row.command)
    tags["pipeline.status"] = row.status
    if row.git:
        tags["mlflow.source.git.commit"] = row.git.commit
        tags["mlflow.source.git.dirty"] = str(row.git.dirty).lower()
    tags["pipeline.error"] = row.error
    return TrackerEntry(
        folder=str(row.path),
        name=name,
        status=row.status,
        started=datetime.fromisoformat(row.started).timestamp(),
        ended=StoredRun(row.path).result_file.stat().st_mtime,
        settings=row.settings or row.swept,  # a point that was refused has only its swept values
        metrics=row.metrics,
        tags=tags,
        files=tuple(map(str, files)),
    )


def _shareable_copy(row: RunRow, scratch: Path, with_answers: bool) -> tuple[RunRow, list[Path]]:
    """Returns the row as a tracker may see it, and copies of its record's files, which are written in `scratch`."""
    record = ShareableRecord(row.path, with_answers=with_answers)
    scratch.mkdir()
    files = record.files()
    for name, data in files.items():
        (scratch / name).write_bytes(data)

    swept_overrides = record.command(f"{key}={value}" for key, value in row.swept.items())
    labels = record.settings({"name": row.run_name, "tags": row.tags})
    shareable_row = replace(
        row,
        command=record.command(row.command),
        error=record.message(row.error),
        swept=dict(word.split("=", 1) for word in swept_overrides),
        settings=record.settings(row.settings),
        run_name=labels["name"],
        tags=labels["tags"],
    )
    paths = [scratch / name for name in files]
    task_samples = StoredRun(row.path).task_samples_file
    if with_answers and task_samples.exists():
        paths.append(task_samples)
    return shareable_row, paths


def _write_report(comparison: RunComparison, with_answers: bool) -> list[Path]:
    """Writes the comparison's report in its own new folder, and returns the files."""
    if not with_answers:
        comparison = _ComparisonWithoutAnswers(comparison.path, comparison.command, comparison.rows, comparison.select)
    comparison.path.mkdir(parents=True)
    write_report_files(comparison)
    return [comparison.path / name for name in REPORT_FILES]


def _origin_tags(folder: Path, command: Sequence[str]) -> dict[str, str]:
    """Returns the tags that lead from the tracker back to the record."""
    return {"pipeline.folder": str(folder), "pipeline.command": shlex.join(command)}


def _common_items(mappings: list[dict[str, str]]) -> dict[str, str]:
    """Returns the items that all the mappings have in common. Empty mappings are not compared."""
    differing = differing_values(mappings)
    return {key: value for mapping in mappings for key, value in mapping.items() if key not in differing}
