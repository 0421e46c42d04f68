"""Every run under an output folder, sweeps' points among them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from pipeline.errors import Refused
from pipeline.report.rows import RunRow, read_rows
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep

DAMAGED = "damaged"


def list_runs(output_dir: Path, wanted: Mapping[str, str | None]) -> list[RunRow]:
    """Newest first. `wanted` has a pattern for `name` or `tags.KEY`, or None for its absence."""
    folders = dict.fromkeys(path.resolve() for kind in ("runs", "sweeps") for path in output_dir.glob(f"{kind}/*"))
    found = (row for folder in folders for row in _rows_in(folder))
    matching = [row for row in found if all(_matches(row.labels.get(key), wanted[key]) for key in wanted)]
    return sorted(matching, key=lambda row: (row.started, row.sweep or row.path, row.number), reverse=True)


def _rows_in(folder: Path) -> Iterator[RunRow]:
    """One damaged record must not hide the others."""
    try:
        rows = read_rows([folder]) if is_sweep(folder) or StoredRun(folder).exists() else []
    except Refused as refusal:
        rows = [RunRow(folder, status=DAMAGED, error=refusal.problems[0])]
    for row in rows:
        yield row if row.started else replace(row, started=_modified(folder))


def _modified(folder: Path) -> str:
    return datetime.fromtimestamp(folder.stat().st_mtime, UTC).isoformat(timespec="seconds")


def _matches(value: str | None, pattern: str | None) -> bool:
    return value == pattern or (value is not None and pattern is not None and fnmatchcase(value, pattern))
