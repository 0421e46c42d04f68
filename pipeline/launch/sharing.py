"""Points that run side by side on one host. Each gets GPUs of its own; those that share cores are marked."""

import json
import os
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.launch.outer import without_launcher
from pipeline.store.files import write_atomically
from pipeline.store.records import SIDE_BY_SIDE
from pipeline.system.gpus import survey

_RUNNING = ".running"
_POLL_S = 0.2


@contextmanager
def side_by_side(sweep: Path, point: Path, gpus: int, among: Sequence[int] = ()) -> Iterator[list[int]]:
    """Waits for so many GPUs, and gives their numbers. With none, the point computes on the cores that it may use.

    `among` has the GPUs that it may take. Empty means any.
    """
    (here := sweep / _RUNNING / socket.gethostname()).mkdir(parents=True, exist_ok=True)
    (point / SIDE_BY_SIDE).unlink(missing_ok=True)
    with ExitStack() as held:
        held.enter_context(_own_ranks())
        devices = _take_gpus(here, gpus, among, held) if gpus else []
        if not devices:
            held.enter_context(_sharing_cores(here, point))
        yield devices


def forget_sharing(sweep: Path) -> None:
    shutil.rmtree(sweep / _RUNNING, ignore_errors=True)


@contextmanager
def _own_ranks() -> Iterator[None]:
    """submitit starts a job under srun, as one task. That is no rank of ours."""
    theirs = {name: os.environ.pop(name) for name in os.environ.keys() - without_launcher(os.environ).keys()}
    try:
        yield
    finally:
        os.environ.update(theirs)


def _take_gpus(here: Path, wanted: int, among: Sequence[int], held: ExitStack) -> list[int]:
    if wanted > len(gpus := survey().chosen(tuple(among))):
        return []  # its plan will say so
    taken: list[int] = []
    with FileLock(here / "turn.lock"):  # or two points could each hold half of what both need
        while True:
            for index, gpu in gpus.items():
                if index not in taken and len(taken) < wanted:
                    with suppress(Timeout):
                        held.enter_context(FileLock(here / f"{gpu.uuid}.lock").acquire(blocking=False))
                        taken.append(index)
            if len(taken) == wanted:
                return sorted(taken)
            time.sleep(_POLL_S)


@contextmanager
def _sharing_cores(here: Path, point: Path) -> Iterator[None]:
    """A point signs in before it looks, so of two that overlap at least one sees the other."""
    own, cores = here / f"{os.getpid()}.json", os.sched_getaffinity(0)
    write_atomically(own, json.dumps([str(point), sorted(cores)]).encode())
    try:
        for file in set(here.glob("*.json")) - {own}:
            with suppress(FileNotFoundError):
                other, its_cores = json.loads(file.read_bytes())
                for folder in (point, Path(other)) if not cores.isdisjoint(its_cores) else ():
                    (folder / SIDE_BY_SIDE).touch()
        yield
    finally:
        own.unlink(missing_ok=True)
