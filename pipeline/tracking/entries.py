"""What a tracker is told of a run or a sweep. All of it is read from the finished folders."""

import shlex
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
from pipeline.store.records import RunFolder


class TrackerEntry(Frozen, frozen=True):
    folder: str
    name: str
    status: str  # ours
    started: float  # in seconds since the epoch
    ended: float
    settings: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    files: tuple[str, ...]


class _WithoutAnswers(RunComparison):
    @cached_property
    def outputs(self) -> None:
        return None


def run_entries(folder: Path, scratch: Path, *, with_answers: bool) -> list[TrackerEntry]:
    """Returns the run's one entry. The files to upload are written in `scratch`."""
    row, files = _shareable(read_row(folder), scratch / "run", with_answers)
    comparison = RunComparison(scratch / "report" / folder.name, row.command, [row], SelectSettings())
    return [_entry(row, row.run_name or folder.name, [*files, *_write_report(comparison, with_answers)])]


def sweep_entries(recorded: RunComparison, scratch: Path, *, with_answers: bool) -> list[TrackerEntry]:
    """Returns the sweep, with what its points have in common and the best one's metrics, then each point that ended."""
    shared = [_shareable(row, scratch / f"point{row.number}", with_answers) for row in recorded.rows]
    command = tuple(recorded.command)
    for row in recorded.rows:
        command = ShareableRecord(row.path, with_answers=with_answers).command(command)
    rows = [row for row, _ in shared]
    sweep = RunComparison(scratch / "report" / recorded.path.name, command, rows, recorded.select)
    ended = [(row, files) for row, files in shared if RunFolder(row.path).result_file.exists()]
    points = [_entry(row, sweep.label(row).strip(), files) for row, files in ended]
    if not points:
        return []
    succeeded = any(row.failed_no_check for row in sweep.rows) and not sweep.none_qualifies
    tags = _common([point.tags for point in points]) | _about(recorded.path, shlex.join(sweep.command))
    if best := sweep.best:
        tags["pipeline.best"] = f"{best.name} {format_overrides(best.swept)}"
    parent = TrackerEntry(
        folder=str(recorded.path),
        name=_common([row.labels for row in sweep.rows]).get("name", sweep.path.name),
        status="unfinished" if sweep.pending else "ok" if succeeded else "failed",
        started=min(point.started for point in points),
        ended=max(point.ended for point in points),
        settings=_common([row.settings for row in sweep.rows]),
        metrics=best.metrics if best else {},
        tags={key: value for key, value in tags.items() if key not in ("pipeline.status", "pipeline.error")},
        files=tuple(map(str, _write_report(sweep, with_answers))),
    )
    return [parent, *points]


def _shareable(row: RunRow, scratch: Path, with_answers: bool) -> tuple[RunRow, list[Path]]:
    """Returns the row as a tracker may see it, and copies of its record's files, which are written in `scratch`."""
    record = ShareableRecord(row.path, with_answers=with_answers)
    scratch.mkdir()
    files = record.files()
    for name, data in files.items():
        (scratch / name).write_bytes(data)
    swept = record.command(f"{key}={value}" for key, value in row.swept.items())
    labels = record.settings({"name": row.run_name, "tags": row.tags})
    shared = replace(
        row,
        command=record.command(row.command),
        error=record.message(row.error),
        swept=dict(word.split("=", 1) for word in swept),
        settings=record.settings(row.settings),
        run_name=labels["name"],
        tags=labels["tags"],
    )
    return shared, [scratch / name for name in files]


def _write_report(comparison: RunComparison, with_answers: bool) -> list[Path]:
    if not with_answers:
        comparison = _WithoutAnswers(comparison.path, comparison.command, comparison.rows, comparison.select)
    comparison.path.mkdir(parents=True)
    write_report_files(comparison)
    return [comparison.path / name for name in REPORT_FILES]


def _entry(row: RunRow, name: str, files: list[Path]) -> TrackerEntry:
    tags = row.tags | _about(row.path, shlex.join(row.command)) | {"pipeline.status": row.status}
    if row.git:
        tags |= {"mlflow.source.git.commit": row.git.commit, "mlflow.source.git.dirty": str(row.git.dirty).lower()}
    started, ended = datetime.fromisoformat(row.started).timestamp(), RunFolder(row.path).result_file.stat().st_mtime
    settings = row.settings or row.swept  # a point that was refused has no others
    tags["pipeline.error"] = row.error
    return TrackerEntry(
        str(row.path), name, row.status, started, ended, settings, row.metrics, tags, tuple(map(str, files))
    )


def _about(folder: Path, command: str) -> dict[str, str]:
    return {"pipeline.folder": str(folder), "pipeline.command": command}


def _common(records: list[dict[str, str]]) -> dict[str, str]:
    varied = differing_values(records)
    return {key: value for record in records for key, value in record.items() if key not in varied}
