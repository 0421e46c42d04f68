"""Supports a command that the user's own launcher has started, as in `mpiexec -n 2 pipeline ...` or under srun.

The launcher's first process becomes the driver. Every process, the first included, starts a child that takes its place
in MPI and is the rank. So the launcher never sees a rank die, and the driver lives to name it and to write the record.
"""

import math
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pipeline.errors import Refused
from pipeline.system.mpi import MpiLibrary, installed_mpi
from pipeline.system.processes import python_module_command

# These libraries' thread pools would compete with the engine's.
RANK_ENV = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

_LAUNCHER_VARIABLE_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "SLURM_STEP_", "SLURM_PTY_")
_UNUSED_RANK_EXIT_TIMEOUT_S = 120  # an unused rank has to finish starting before it can exit
_TIME_TO_WRITE_RECORD_S = 10

_waiting_rank_zero: list[subprocess.Popen[bytes]] = []  # in the driver, holds rank 0's process until a run takes it


@dataclass(frozen=True)
class ExternalLauncher:
    """The user's own mpiexec or srun, and this process's place among those that it started."""

    name: str
    pmi: str | None  # the process management interface through which ranks find each other
    rank: int
    size: int
    ranks_per_host: int

    @property
    def spans_hosts(self) -> bool:
        return self.ranks_per_host < self.size

    def can_start(self, library: MpiLibrary) -> bool:
        """Returns whether ranks that load this MPI library can find each other through this launcher."""
        return self.pmi == library.pmi


def detect_external_launcher() -> ExternalLauncher | None:
    """Returns the launcher that started this process, as its environment variables show, or None."""
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" in env:
        return ExternalLauncher(
            name="Open MPI's mpiexec",
            pmi="pmix",
            rank=int(env["OMPI_COMM_WORLD_RANK"]),
            size=int(env["OMPI_COMM_WORLD_SIZE"]),
            ranks_per_host=int(env["OMPI_COMM_WORLD_LOCAL_SIZE"]),
        )

    in_slurm_step = "SLURM_STEP_NUM_TASKS" in env
    # `srun --mpi=pmi2` sets PMI_SIZE too. It also sets PMI_JOBID, and does not set MPICH's MPI_LOCALNRANKS.
    pmi_is_from_srun = in_slurm_step and "PMI_JOBID" in env and "MPI_LOCALNRANKS" not in env
    if "PMI_SIZE" in env and not pmi_is_from_srun:
        size = int(env["PMI_SIZE"])
        ranks_per_host = int(env.get("MPI_LOCALNRANKS", size))
        return ExternalLauncher(
            name="MPICH's mpiexec", pmi="pmi2", rank=int(env["PMI_RANK"]), size=size, ranks_per_host=ranks_per_host
        )

    return _detect_srun() if in_slurm_step else None


def _detect_srun() -> ExternalLauncher | None:
    """Returns srun as the launcher, or None if this Slurm step is only an interactive shell or a one-task script."""
    env = os.environ
    if "SLURM_PTY_PORT" in env:  # a shell from `srun --pty` or salloc
        return None
    size = int(env["SLURM_STEP_NUM_TASKS"])
    if size == 1 and env.get("SLURM_TASK_PID") != str(os.getpid()):
        return None

    if "PMIX_RANK" in env:
        pmi = "pmix"
    elif "PMI_FD" in env:
        pmi = "pmi2"
    else:
        pmi = None
    ranks_per_host = math.ceil(size / int(env["SLURM_STEP_NUM_NODES"]))
    return ExternalLauncher(
        name=f"srun --mpi={pmi or 'none'}",
        pmi=pmi,
        rank=int(env["SLURM_PROCID"]),
        size=size,
        ranks_per_host=ranks_per_host,
    )


def without_launcher_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment without the variables by which an external launcher tells a process its rank.

    Ranks that our own launcher starts must not see those. The user's MCA parameters are kept.
    """
    return {
        name: value
        for name, value in env.items()
        if "_MCA_" in name or not name.startswith(_LAUNCHER_VARIABLE_PREFIXES)
    }


@contextmanager
def elect_driver() -> Iterator[None]:
    """Runs the block only in the driver: an external launcher's first process, or any process that has no launcher.

    Under a launcher of several processes, each first starts its rank as a child. All but the driver then wait for their
    ranks, and raise SystemExit.
    """
    launcher = detect_external_launcher()
    rank_process = None
    if launcher and launcher.size > 1:
        rank_process = _start_rank(launcher)

    if launcher and launcher.rank > 0:
        if not rank_process:  # the launcher does not match the MPI library, which the driver alone reports
            raise SystemExit(0)
        raise SystemExit(_wait_for_rank(rank_process))

    if rank_process:
        _waiting_rank_zero.append(rank_process)
    try:
        yield
    finally:
        if _waiting_rank_zero:  # no run took the ranks, and closing rank 0's input makes all of them exit
            with suppress(subprocess.TimeoutExpired):  # the rank then ends with this process
                _waiting_rank_zero.pop().communicate(timeout=_UNUSED_RANK_EXIT_TIMEOUT_S)


def check_launcher_can_serve(num_runs: int) -> None:
    """Raises Refused if an external launcher's processes cannot serve this many runs. They can start MPI only once."""
    launcher = detect_external_launcher()
    if launcher and launcher.size > 1 and num_runs > len(_waiting_rank_zero):
        raise Refused(
            f"The {launcher.size} processes of {launcher.name} can serve one run of the `pipeline` command, but not "
            "a sweep or a Python script. Start those without the launcher: they start their own ranks."
        )


def take_rank_zero() -> subprocess.Popen[bytes]:
    """Hands over the process of rank 0, which waits for `send_rendezvous`. It can be taken only once."""
    return _waiting_rank_zero.pop()


def send_rendezvous(rank_process: subprocess.Popen[bytes], folder: str, address: str, key: str) -> None:
    """Sends the run's folder, the driver's address and the job's key to a rank that was started before its run.

    This closes the rank's stdin. A rank that has died is ignored.
    """
    assert rank_process.stdin
    with suppress(OSError), rank_process.stdin as pipe:  # the supervisor reports a rank that has died
        pipe.write(b"\0".join(map(os.fsencode, (folder, address, key))))


def _start_rank(launcher: ExternalLauncher) -> subprocess.Popen[bytes] | None:
    """Starts and returns the child that takes this process's place in MPI, or None if no MPI suits the launcher."""
    library = installed_mpi()
    if not library or not launcher.can_start(library):
        return None

    command, import_env = python_module_command("pipeline.worker")
    mpi_env = library.env if launcher.spans_hosts else library.single_host_env
    return subprocess.Popen(
        command,
        env=mpi_env | RANK_ENV | dict(os.environ) | import_env,
        stdin=subprocess.PIPE if launcher.rank == 0 else subprocess.DEVNULL,
        close_fds=False,  # one of the descriptors leads to the launcher
    )


def _wait_for_rank(rank_process: subprocess.Popen[bytes]) -> int:
    """Waits until this process's rank exits, and returns the exit status for this process: 0, or 1 for any failure.

    From here on, this process ignores termination signals.
    """
    ignore_termination_signals()
    if rank_process.wait() == 0:
        return 0
    time.sleep(_TIME_TO_WRITE_RECORD_S)  # once this process exits, the launcher kills the driver
    return 1


def ignore_termination_signals() -> None:
    """Ignores the signals that a launcher forwards. The driver gets them too, and it ends the ranks."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
