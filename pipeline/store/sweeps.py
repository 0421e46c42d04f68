"""A sweep's folder: sweep.json, which lists its points, and a run's folder for each point."""

from pathlib import Path
from typing import Any

from pipeline.errors import Refused
from pipeline.spec.base import Frozen
from pipeline.store.files import read_versioned, to_json, write_atomically

SWEEP_FILE = "sweep.json"
SWEEP_VERSION = 1


class SweepPoint(Frozen, frozen=True, omit_defaults=True):
    """One combination of the values that a sweep tries."""

    values: dict[str, str]  # its value of each key that varies, as it would be typed
    command: tuple[str, ...]  # the command that runs this point alone
    folder: str | None = None  # its folder within the sweep's, if hydra.sweep.subdir named one


class SweepRecord(Frozen, frozen=True):
    """The content of sweep.json."""

    format_version: int
    command: tuple[str, ...]
    select: dict[str, Any]  # the `select` settings, by dotted key
    points: tuple[SweepPoint, ...]


def point_folder(sweep: Path, number: int, name: str | None = None) -> Path:
    """Returns the folder of a sweep's point: `sweep/name`, or without a name, one such as `sweep/007`."""
    return sweep / (name or f"{number:03}")


def is_sweep(folder: Path) -> bool:
    """Returns whether the folder holds a sweep.

    Raises Refused if the folder is another user's. Every command calls this first on a record, so it is checked here.
    """
    try:
        return (folder / SWEEP_FILE).is_file()
    except PermissionError:
        raise Refused(
            f"{folder} belongs to another user, and cannot be read. Its owner can share it with `chmod -R g+rX`."
        ) from None


def write_sweep(folder: Path, record: SweepRecord) -> None:
    write_atomically(folder / SWEEP_FILE, to_json(record))


def read_sweep(folder: Path) -> SweepRecord:
    """Returns a sweep's record. Raises Refused if sweep.json is missing, damaged or too new."""
    return read_versioned(folder / SWEEP_FILE, SweepRecord, SWEEP_VERSION)
