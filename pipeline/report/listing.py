"""Lists every run under an output folder, including the points of sweeps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from pipeline.errors import Refused
from pipeline.report.rows import RunRow, read_rows
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep

DAMAGED = "damaged"  # the status of a record that cannot be read


def list_runs(output_dir: Path, patterns: Mapping[str, str | None]) -> list[RunRow]:
    """Returns the runs whose labels match, newest first.

    `patterns` maps `name` or `tags.KEY` to a glob, or to None for runs that lack that label.
    """
    paths = [*output_dir.glob("runs/*"), *output_dir.glob("sweeps/*")]
    folders = dict.fromkeys(path.resolve() for path in paths)

    rows = []
    for folder in folders:
        for row in _listed_rows(folder):
            if all(_matches(row.labels.get(key), pattern) for key, pattern in patterns.items()):
                rows.append(row)
    return sorted(rows, key=lambda row: (row.started, row.sweep or row.path, row.number), reverse=True)


def _listed_rows(folder: Path) -> Iterator[RunRow]:
    """Yields the rows of a run or a sweep, or none for any other folder. A damaged record gives one DAMAGED row.

    A row that has no start time gets the folder's modification time.
    """
    rows = []
    try:
        if is_sweep(folder) or StoredRun(folder).exists():
            rows = read_rows([folder])
    except Refused as refusal:
        rows = [RunRow(folder, status=DAMAGED, error=refusal.problems[0])]

    for row in rows:
        yield row if row.started else replace(row, started=_modification_time(folder))


def _modification_time(folder: Path) -> str:
    return datetime.fromtimestamp(folder.stat().st_mtime, UTC).isoformat(timespec="seconds")


def _matches(value: str | None, pattern: str | None) -> bool:
    """Returns whether a label equals the pattern or matches it as a glob. None matches only None."""
    if value == pattern:
        return True
    return value is not None and pattern is not None and fnmatchcase(value, pattern)
