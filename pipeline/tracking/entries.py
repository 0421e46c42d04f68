"""What a tracker is told of a run or a sweep. All of it is read from the finished folders."""

import shlex
from datetime import datetime
from pathlib import Path

from pipeline.config.schema import SelectSettings
from pipeline.report import Comparison
from pipeline.report.columns import label
from pipeline.report.files import FILES, write_files
from pipeline.report.rows import Row, differences, read_row
from pipeline.spec.base import Frozen
from pipeline.store.records import RunFolder

_RUN_FILES = ("result.json", "config.yaml", "plan.json")


class Entry(Frozen, frozen=True):
    folder: str
    name: str
    status: str  # ours
    started: float  # in seconds since the epoch
    ended: float
    settings: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    files: tuple[str, ...]


def run_entries(folder: Path, scratch: Path) -> list[Entry]:
    """A run has no report in its folder, so one is made in `scratch`."""
    row = read_row(folder)
    (report := scratch / folder.name).mkdir()
    write_files(Comparison(report, row.command, [row], SelectSettings()))
    return [_entry(row, row.run_name or folder.name, [report / name for name in FILES])]


def sweep_entries(sweep: Comparison) -> list[Entry]:
    """The sweep, with what its points have in common and the best one's metrics; then each point that has ended."""
    ended = [row for row in sweep.rows if RunFolder(row.path).result_file.exists()]
    points = [_entry(row, sweep.label(row).strip(), []) for row in ended]
    if not points:
        return []
    succeeded = any(row.failed_no_check for row in sweep.rows) and not sweep.none_qualifies
    tags = _common([point.tags for point in points]) | _about(sweep.path, shlex.join(sweep.command))
    if best := sweep.best:
        tags["pipeline.best"] = f"{best.name} {label(best.swept)}"
    parent = Entry(
        folder=str(sweep.path),
        name=_common([row.labels for row in sweep.rows]).get("name", sweep.path.name),
        status="unfinished" if sweep.pending else "ok" if succeeded else "failed",
        started=min(point.started for point in points),
        ended=max(point.ended for point in points),
        settings=_common([row.settings for row in sweep.rows]),
        metrics=best.metrics if best else {},
        tags={key: value for key, value in tags.items() if key not in ("pipeline.status", "pipeline.error")},
        files=tuple(str(sweep.path / name) for name in FILES),
    )
    return [parent, *points]


def _entry(row: Row, name: str, reports: list[Path]) -> Entry:
    tags = row.tags | _about(row.path, shlex.join(row.command)) | {"pipeline.status": row.status}
    if row.git:
        tags |= {"mlflow.source.git.commit": row.git.commit, "mlflow.source.git.dirty": str(row.git.dirty).lower()}
    started, ended = datetime.fromisoformat(row.started).timestamp(), RunFolder(row.path).result_file.stat().st_mtime
    files = [*filter(Path.exists, (row.path / file for file in _RUN_FILES)), *reports]
    settings = row.settings or row.swept  # a point that was refused has no others
    tags["pipeline.error"] = row.error
    return Entry(str(row.path), name, row.status, started, ended, settings, row.metrics, tags, tuple(map(str, files)))


def _about(folder: Path, command: str) -> dict[str, str]:
    return {"pipeline.folder": str(folder), "pipeline.command": command}


def _common(records: list[dict[str, str]]) -> dict[str, str]:
    varied = differences(records)
    return {key: value for record in records for key, value in record.items() if key not in varied}
