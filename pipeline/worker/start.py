"""The three ways in which a rank learns of its run: from its arguments, or later, with or without its engine loaded."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from pipeline.launch.head_start import AHEAD
from pipeline.launch.link import KEY_VARIABLE
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.system.processes import python_module
from pipeline.worker.rank import Loaded, load, main

_PR_SET_PDEATHSIG = 1
_ROOM = 8192  # bytes: a path, an address and a key


def start(arguments: Sequence[str]) -> None:
    with suppress(OSError):  # short of memory, the kernel should take a rank and leave the driver to say so
        Path("/proc/self/oom_score_adj").write_text("900")
    if arguments and arguments[0] == AHEAD:
        _ahead(int(arguments[1]))
    elif arguments := arguments or _under_a_launcher():
        main(*arguments)


def _ahead(descriptor: int) -> None:
    """Loads the Plan that the driver expects, and then waits to be told that it was right."""
    _end_with_parent()
    loaded = None
    with suppress(Exception), os.fdopen(descriptor, "rb") as file:
        plan = msgspec.json.decode(file.read(), type=Plan)
        runtime = load(plan, 0, World(plan.engine.parallel))
        loaded = Loaded(runtime, Path("/proc/self/fd/1").read_bytes())
    if not (arguments := _invitation(sys.stdin.buffer.read())):
        return
    if not loaded:  # a fresh process either loads it, or reports the fault in the usual way
        os.execv(sys.executable, [*python_module("pipeline.worker")[0], *arguments])
    main(*arguments, ahead=loaded)


def _under_a_launcher() -> list[str]:
    """The user's own, which started every rank before there was a run."""
    _end_with_parent()
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the driver hears them too, and ends the ranks
        signal.signal(ending, signal.SIG_IGN)
    from mpi4py import MPI

    # Plain bytes, since without the key no pickle could be trusted. Only rank 0 has any input.
    rendezvous = bytearray(sys.stdin.buffer.read().ljust(_ROOM, b"\0"))
    arrival = MPI.COMM_WORLD.Ibcast(rendezvous)
    while not arrival.Test():  # a blocking call would take a core from the build
        time.sleep(0.02)
    return _invitation(bytes(rendezvous))


def _invitation(sent: bytes) -> list[str]:
    """The run folder and the driver's address, or nothing if no rank is needed."""
    if not sent.strip(b"\0"):
        return []
    folder, address, os.environ[KEY_VARIABLE] = map(os.fsdecode, sent.split(b"\0")[:3])
    return [folder, address]


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
