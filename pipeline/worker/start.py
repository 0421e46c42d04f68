"""Finds out which run a rank belongs to.

A rank that our own launcher starts has the run in its arguments. One under the user's own launcher is started
before there is a run, and is sent the rendezvous later.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.launch.external_launcher import ignore_termination_signals
from pipeline.launch.link import KEY_VARIABLE
from pipeline.worker.rank import run_rank

_PR_SET_PDEATHSIG = 1
_RENDEZVOUS_BYTES = 8192  # room for a path, an address and a key
_BROADCAST_POLL_INTERVAL_S = 0.02


def start_rank(arguments: Sequence[str]) -> None:
    """Runs a rank, given `RUN_FOLDER DRIVER_ADDRESS REPLICA`, or nothing under a user's launcher."""
    with suppress(OSError):  # the OOM killer should take a rank, and leave the driver to report it
        Path("/proc/self/oom_score_adj").write_text("900")

    if not arguments:
        _run_under_external_launcher()
    else:
        run_folder, address, replica = arguments
        run_rank(run_folder, address, int(replica))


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
