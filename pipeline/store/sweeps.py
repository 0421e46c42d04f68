"""A sweep's folder: sweep.json, and a run's folder for each point."""

from pathlib import Path
from typing import Any

from pipeline.spec.base import Frozen
from pipeline.store.files import read_versioned, to_json, write_atomically

SWEEP = "sweep.json"
SWEEP_VERSION = 1


class SweepPoint(Frozen, frozen=True):
    values: dict[str, str]  # of the keys that vary, as they would be typed
    command: tuple[str, ...]  # runs this point alone


class SweepRecord(Frozen, frozen=True):
    format_version: int
    command: tuple[str, ...]
    select: dict[str, Any]  # the `select` settings, by dotted key
    points: tuple[SweepPoint, ...]


def point_folder(sweep: Path, number: int) -> Path:
    return sweep / f"{number:03}"


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP).is_file()


def write_sweep(folder: Path, record: SweepRecord) -> None:
    write_atomically(folder / SWEEP, to_json(record))


def read_sweep(folder: Path) -> SweepRecord:
    return read_versioned(folder / SWEEP, SweepRecord, SWEEP_VERSION)
