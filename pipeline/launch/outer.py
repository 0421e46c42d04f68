"""Running under the user's own `mpiexec -n 2 pipeline ...`, or srun.

The first process becomes the driver. Each process, that one included, has a child that takes its place in MPI and
is the rank. So the launcher does not see a rank die, and the driver lives to name it and to write the record.
"""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pipeline.errors import Refused
from pipeline.system.mpi import Mpi, installed_mpi
from pipeline.system.processes import python_module

RANK_ENV = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # their pools would fight the engine's
_TIME_TO_START_S, _TIME_TO_RECORD_S = 120, 10

_first_rank: list[subprocess.Popen[bytes]] = []  # in the driver, until a run takes it


@dataclass(frozen=True)
class Outer:
    name: str
    pmi: str | None  # how it tells ranks of each other
    rank: int
    size: int
    ranks_per_host: int

    @property
    def is_spread(self) -> bool:
        return self.ranks_per_host < self.size

    def suits(self, mpi: Mpi) -> bool:
        return self.pmi == mpi.pmi


def outer_launcher() -> Outer | None:
    """The launcher that started this process, as its environment tells."""
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" in env:
        rank, size, here = (int(env[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        return Outer("Open MPI's mpiexec", "pmix", rank, size, here)
    step = "SLURM_STEP_NUM_TASKS" in env
    if "PMI_SIZE" in env and (not step or "MPI_LOCALNRANKS" in env or "PMI_JOBID" not in env):
        size = int(env["PMI_SIZE"])
        return Outer("MPICH's mpiexec", "pmi2", int(env["PMI_RANK"]), size, int(env.get("MPI_LOCALNRANKS", size)))
    if not step or "SLURM_PTY_PORT" in env:  # a shell from `srun --pty` or salloc starts no ranks
        return None
    size, nodes = int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"])
    if size == 1 and env.get("SLURM_TASK_PID") != str(os.getpid()):  # nor does a script that runs as one task
        return None
    pmi = "pmix" if "PMIX_RANK" in env else "pmi2" if "PMI_FD" in env else None
    return Outer(f"srun --mpi={pmi or 'none'}", pmi, int(env["SLURM_PROCID"]), size, -(-size // nodes))


def without_launcher(env: Mapping[str, str]) -> dict[str, str]:
    """For a launcher of our own, whose ranks must not take an outer one's word for who they are."""
    theirs = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "SLURM_STEP_", "SLURM_PTY_")
    return {name: value for name, value in env.items() if not name.startswith(theirs) or "_MCA_" in name}


@contextmanager
def one_driver() -> Iterator[None]:
    """Only the first process that a launcher started gets past this. The others wait for their ranks, and exit."""
    outer = outer_launcher()
    rank = _start_rank(outer) if outer and outer.size > 1 else None
    if outer and outer.rank:
        raise SystemExit(_keep(rank) if rank else 0)  # the first process tells of a mismatch, once
    _first_rank.extend(filter(None, [rank]))
    try:
        yield
    finally:
        while _first_rank:  # never invited: the end of its input sends every rank home
            with suppress(subprocess.TimeoutExpired):  # or else it ends with this process
                _first_rank.pop().communicate(timeout=_TIME_TO_START_S)


def check_runs(runs: int) -> None:
    """A launcher's processes can start MPI only once."""
    if (outer := outer_launcher()) and outer.size > 1 and runs > len(_first_rank):
        raise Refused(
            f"The {outer.size} processes of {outer.name} can serve one run of the `pipeline` command, but not a sweep "
            "or a Python script. Start those without it: they start their own ranks."
        )


def send_rendezvous(folder: str, address: str, key: str) -> subprocess.Popen[bytes]:
    """Sets the waiting ranks to work, and returns the first."""
    return invite(_first_rank.pop(), folder, address, key)


def invite(rank: subprocess.Popen[bytes], folder: str, address: str, key: str) -> subprocess.Popen[bytes]:
    """Tells a rank that was started before its run where to find that."""
    assert rank.stdin
    with suppress(OSError), rank.stdin as pipe:  # the supervisor tells of one that has died
        pipe.write(b"\0".join(map(os.fsencode, (folder, address, key))))
    return rank


def _start_rank(outer: Outer) -> subprocess.Popen[bytes] | None:
    if not (mpi := installed_mpi()) or not outer.suits(mpi):
        return None
    command, env = python_module("pipeline.worker")
    return subprocess.Popen(
        command,
        env=(mpi.env if outer.is_spread else mpi.env_on_one_host) | RANK_ENV | dict(os.environ) | env,
        stdin=subprocess.DEVNULL if outer.rank else subprocess.PIPE,
        close_fds=False,  # one of them leads to the launcher
    )


def _keep(rank: subprocess.Popen[bytes]) -> int:
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the driver hears them too, and ends the ranks
        signal.signal(ending, signal.SIG_IGN)
    if rank.wait() == 0:
        return 0
    time.sleep(_TIME_TO_RECORD_S)  # once this process exits, the launcher kills the driver
    return 1
