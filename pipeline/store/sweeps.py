"""A sweep's folder: sweep.json, which lists its points, and a run's folder for each point."""

from pathlib import Path
from typing import Any

from pipeline.errors import Refused
from pipeline.spec.base import Frozen
from pipeline.store.files import read_versioned, to_json, write_atomically

SWEEP = "sweep.json"
SWEEP_VERSION = 1


class SweepPoint(Frozen, frozen=True, omit_defaults=True):
    values: dict[str, str]  # of the keys that vary, as they would be typed
    command: tuple[str, ...]  # runs this point alone
    folder: str | None = None  # within the sweep's, where hydra.sweep.subdir named it


class SweepRecord(Frozen, frozen=True):
    format_version: int
    command: tuple[str, ...]
    select: dict[str, Any]  # the `select` settings, by dotted key
    points: tuple[SweepPoint, ...]


def point_folder(sweep: Path, number: int, name: str | None = None) -> Path:
    return sweep / (name or f"{number:03}")


def is_sweep(folder: Path) -> bool:
    """Every command asks this of a record first, so another user's is refused here."""
    try:
        return (folder / SWEEP).is_file()
    except PermissionError:
        raise Refused(
            f"{folder} belongs to another user, and cannot be read. Its owner can share it with `chmod -R g+rX`."
        ) from None


def write_sweep(folder: Path, record: SweepRecord) -> None:
    write_atomically(folder / SWEEP, to_json(record))


def read_sweep(folder: Path) -> SweepRecord:
    return read_versioned(folder / SWEEP, SweepRecord, SWEEP_VERSION)
