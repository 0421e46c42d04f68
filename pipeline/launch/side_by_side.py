"""Coordinates sweep points that run side by side on one host.

Each point reserves GPUs of its own. Points that compute on the same cores are marked, since they slow each other.
"""

import json
import os
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.launch.external_launcher import without_launcher_variables
from pipeline.store.files import write_atomically
from pipeline.store.runs import SIDE_BY_SIDE_FILE
from pipeline.system.gpus import survey_gpus

_RESERVATIONS_DIR = ".running"
_POLL_INTERVAL_S = 0.2


@contextmanager
def reserve_devices(
    sweep_dir: Path, point_dir: Path, num_gpus: int, allowed_gpus: Sequence[int] = ()
) -> Iterator[list[int]]:
    """Waits until `num_gpus` GPUs are free, reserves them for the block, and yields their indices.

    Empty `allowed_gpus` allows any. The list is empty if the host has too few. A point that gets no GPU is marked if
    another point uses the same cores. An external launcher's variables are unset during the block.
    """
    host_dir = sweep_dir / _RESERVATIONS_DIR / socket.gethostname()
    host_dir.mkdir(parents=True, exist_ok=True)
    (point_dir / SIDE_BY_SIDE_FILE).unlink(missing_ok=True)

    with ExitStack() as stack:
        stack.enter_context(_hide_launcher_variables())
        devices = _lock_gpus(host_dir, num_gpus, allowed_gpus, stack) if num_gpus else []
        if not devices:
            stack.enter_context(_register_cores(host_dir, point_dir))
        yield devices


def clear_reservations(sweep_dir: Path) -> None:
    """Deletes the lock files and registrations that a sweep's points have left."""
    shutil.rmtree(sweep_dir / _RESERVATIONS_DIR, ignore_errors=True)


@contextmanager
def _hide_launcher_variables() -> Iterator[None]:
    """Unsets srun's variables during the block. submitit starts a job as one srun task, which is not a rank."""
    names = os.environ.keys() - without_launcher_variables(os.environ).keys()
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _lock_gpus(host_dir: Path, num_gpus: int, allowed_gpus: Sequence[int], locks: ExitStack) -> list[int]:
    """Waits for a lock on `num_gpus` GPUs, adds the locks to `locks`, and returns the GPUs' indices.

    Returns no GPU if the host has too few, which the point's own plan then reports.
    """
    gpus = survey_gpus().select(tuple(allowed_gpus))
    if num_gpus > len(gpus):
        return []

    locked: list[int] = []
    with FileLock(host_dir / "turn.lock"):  # or two points could each hold half of the GPUs that both need
        while True:
            for index, gpu in gpus.items():
                if index in locked:
                    continue
                with suppress(Timeout):
                    locks.enter_context(FileLock(host_dir / f"{gpu.uuid}.lock").acquire(blocking=False))
                    locked.append(index)
                if len(locked) == num_gpus:
                    return sorted(locked)
            time.sleep(_POLL_INTERVAL_S)


@contextmanager
def _register_cores(host_dir: Path, point_dir: Path) -> Iterator[None]:
    """Registers this point's cores during the block. If a registered point has any of them, marks both points.

    A point registers before it looks, so of two points that overlap in time at least one sees the other.
    """
    own_file = host_dir / f"{os.getpid()}.json"
    cores = os.sched_getaffinity(0)
    write_atomically(own_file, json.dumps([str(point_dir), sorted(cores)]).encode())
    try:
        for other_file in set(host_dir.glob("*.json")) - {own_file}:
            with suppress(FileNotFoundError):
                other_point_dir, other_cores = json.loads(other_file.read_bytes())
                if not cores.isdisjoint(other_cores):
                    (point_dir / SIDE_BY_SIDE_FILE).touch()
                    Path(other_point_dir, SIDE_BY_SIDE_FILE).touch()
        yield
    finally:
        own_file.unlink(missing_ok=True)
