"""Finds out which run a rank belongs to.

A rank that our own launcher starts has the run in its arguments. A preloading rank, or one under the user's own
launcher, is started before there is a run, and is sent the rendezvous later.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from pipeline.backends import get_backend
from pipeline.launch.external_launcher import ignore_termination_signals
from pipeline.launch.link import KEY_VARIABLE
from pipeline.launch.preload import PRELOAD_FLAG
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.system.processes import python_module_command
from pipeline.worker.rank import PreloadedEngine, load_engine, run_rank

_PR_SET_PDEATHSIG = 1
_RENDEZVOUS_BYTES = 8192  # room for a path, an address and a key
_BROADCAST_POLL_INTERVAL_S = 0.02


def start_rank(arguments: Sequence[str]) -> None:
    """Runs a rank, given `RUN_FOLDER DRIVER_ADDRESS REPLICA`, or `--preload FD`, or nothing under a user's launcher."""
    with suppress(OSError):  # the OOM killer should take a rank, and leave the driver to report it
        Path("/proc/self/oom_score_adj").write_text("900")

    if not arguments:
        _run_under_external_launcher()
    elif arguments[0] == PRELOAD_FLAG:
        _preload_and_run(int(arguments[1]))
    else:
        run_folder, address, replica = arguments
        run_rank(run_folder, address, int(replica))


def _preload_and_run(plan_fd: int) -> None:
    """Loads the engine of the plan in a file descriptor, and runs it if the driver then sends a rendezvous.

    If the load failed or had to wait for the driver, this process is replaced by a fresh worker for that run.
    """
    _die_with_parent()
    preloaded = None
    with suppress(Exception), os.fdopen(plan_fd, "rb") as plan_file:
        plan = msgspec.json.decode(plan_file.read(), type=Plan)
        if get_backend(plan.engine.backend).runner.can_preload():
            runtime = load_engine(plan, 0, World(plan.engine.parallel))
            preloaded = PreloadedEngine(runtime, Path("/proc/self/fd/1").read_bytes())

    rendezvous = _accept_rendezvous(sys.stdin.buffer.read())
    if not rendezvous:
        return
    run_folder, address = rendezvous
    if not preloaded:  # a fresh process either loads the engine, or reports the fault in the usual way
        command, _ = python_module_command("pipeline.worker")
        os.execv(sys.executable, [*command, run_folder, address, "0"])
    run_rank(run_folder, address, preloaded=preloaded)


def _run_under_external_launcher() -> None:
    """Waits until rank 0 broadcasts the rendezvous that the driver sends it, and then runs this rank.

    Returns without running if no run needs the ranks. Termination signals are ignored, and the rank dies with its
    parent.
    """
    _die_with_parent()
    ignore_termination_signals()
    from mpi4py import MPI

    # These are plain bytes, since no pickle could be trusted without the key. Only rank 0 has any input.
    buffer = bytearray(sys.stdin.buffer.read().ljust(_RENDEZVOUS_BYTES, b"\0"))
    broadcast = MPI.COMM_WORLD.Ibcast(buffer)
    while not broadcast.Test():  # a blocking call would spin, and take a core from the build
        time.sleep(_BROADCAST_POLL_INTERVAL_S)

    rendezvous = _accept_rendezvous(bytes(buffer))
    if rendezvous:
        run_folder, address = rendezvous
        run_rank(run_folder, address)


def _accept_rendezvous(data: bytes) -> tuple[str, str] | None:
    """Puts the job's key from `send_rendezvous` in the environment, and returns the run folder and driver's address.

    Returns None if the data is empty, which means that no run needs this rank.
    """
    if not data.strip(b"\0"):
        return None
    run_folder, address, key = map(os.fsdecode, data.split(b"\0")[:3])
    os.environ[KEY_VARIABLE] = key
    return run_folder, address


def _die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
