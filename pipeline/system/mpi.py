"""Finds the MPI library that the ranks will load, and builds the command of the launcher that belongs to it."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipeline.errors import Problem, Refused

if TYPE_CHECKING:  # every command imports this module, and the spec would import numpy
    from pipeline.spec.launch import Host

# This runs in a process of its own, so that the driver never loads MPI.
_PROBE_SCRIPT = """
import json, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
mapped = [line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps") if "/libmpi" in line]
print(json.dumps([MPI.get_vendor()[0], MPI.get_vendor()[1][0], mapped[0]]))
"""

_OPEN_MPI_ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",  # without it, ranks that share a core are a thousand times slower
}
_OPEN_MPI_LIBRARY = "libmpi.so.40"
_MPICH_LOCAL_LAUNCHER = "mpiexec.gforker"  # unlike mpiexec.hydra, it opens no port


class LauncherCommand(NamedTuple):
    """The words that go before a rank's own command, and the environment that the launcher needs."""

    prefix: tuple[str, ...]
    env: dict[str, str]


@dataclass(frozen=True)
class MpiLibrary:
    """An MPI implementation that mpi4py can load: Open MPI, or MPICH and its relatives."""

    vendor: str
    major_version: int
    path: Path  # only a file name, for a library that is not installed yet

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"

    @property
    def pmi(self) -> str:
        """Returns the process management interface that the library speaks, as `srun --mpi` names it."""
        return "pmix" if self.is_open_mpi else "pmi2"

    @property
    def env(self) -> dict[str, str]:
        """Returns the environment variables that the launcher and the ranks always need."""
        return _OPEN_MPI_ENV if self.is_open_mpi else {}

    @property
    def single_host_env(self) -> dict[str, str]:
        """Returns `env` with shared memory as the only transport, so that the ranks open no port."""
        if not self.is_open_mpi:
            return {"UCX_TLS": "self,sm"}
        transports = "self,vader" if self.major_version < 5 else "self,sm"
        return self.env | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": transports}

    def find_launcher(self, *, single_host: bool = False) -> str:
        """Returns the path of the mpiexec that is installed beside the library. Raises Refused if there is none.

        An mpiexec from PATH could belong to another MPI, and would then start N worlds of one rank each. For a library
        that is not installed yet, only the program's name is returned.
        """
        if self.is_open_mpi:
            names = ["mpiexec.openmpi", "mpiexec"]
        elif single_host:
            names = [_MPICH_LOCAL_LAUNCHER, "mpiexec.hydra", "mpiexec"]
        else:
            names = ["mpiexec.hydra", "mpiexec"]
        if not self.path.is_absolute():
            return names[0]

        for install_prefix in self.path.parents[1:5]:
            for name in names:
                launcher = install_prefix / "bin" / name
                if launcher.is_file():
                    return str(launcher)
        raise Refused(
            f"The {self.vendor} library was found, but not its mpiexec. Install the package that has it "
            "(openmpi-bin or mpich on Debian), or `pip install mpich`."
        )


def local_launcher(world_size: int, library: MpiLibrary | None = None) -> LauncherCommand:
    """Returns the command that starts this many ranks on this machine. One rank needs no launcher.

    Raises Refused if several ranks have no MPI or no mpiexec.
    """
    if world_size == 1:
        return LauncherCommand((), {})

    library = library or require_mpi(world_size)
    launcher = library.find_launcher(single_host=True)
    prefix = [launcher, "-n", str(world_size)]
    if library.is_open_mpi:
        prefix += ["--host", f"localhost:{world_size}", *_open_mpi_options(library)]
    elif not launcher.endswith(_MPICH_LOCAL_LAUNCHER):
        prefix += ["-launcher", "fork", "-hosts", "localhost"]
    return LauncherCommand(tuple(prefix), library.single_host_env)


def remote_launcher(
    hosts: Sequence["Host"], ssh: str, forwarded: Sequence[str], library: MpiLibrary | None = None
) -> LauncherCommand:
    """Returns the command that starts ranks on these hosts over ssh.

    MPICH's launcher passes on its whole environment. Open MPI's is given the `forwarded` names, but never a value.
    Raises Refused if there is no MPI or no mpiexec.
    """
    world_size = sum(host.ranks for host in hosts)
    library = library or require_mpi(world_size)
    host_list = ",".join(f"{host.name}:{host.ranks}" for host in hosts)
    prefix = [library.find_launcher(), "-n", str(world_size)]
    prefix += ["-wdir", "/"]  # the working folder may not exist on the other hosts

    if library.is_open_mpi:
        ssh_parameter = "plm_rsh_agent" if library.major_version < 5 else "plm_ssh_agent"
        prefix += ["--host", host_list, "--map-by", "slot", *_open_mpi_options(library), "--mca", ssh_parameter, ssh]
        for name in forwarded:
            prefix += ["-x", name]
    else:
        prefix += ["-hosts", host_list, "-launcher", "ssh", "-launcher-exec", ssh]
    return LauncherCommand(tuple(prefix), library.env)


def _open_mpi_options(library: MpiLibrary) -> tuple[str, ...]:
    """Returns the options that stop Open MPI from binding each rank to one core, and from using Slurm's host list."""
    mca_flag = "--mca" if library.major_version < 5 else "--prtemca"
    return ("--bind-to", "none", mca_flag, "ras", "^slurm", mca_flag, "plm", "^slurm")


def require_mpi(world_size: int) -> MpiLibrary:
    """Returns the installed MPI library. Raises Refused if there is none."""
    library = installed_mpi()
    if library:
        return library

    if world_size > 1:
        subject = f"{world_size} ranks"
        fix = {"parallel": "tp1"}
    else:
        subject = "Hosts"
        fix = {"launch": "local"}
    advice = "Install one with `pip install mpich` (the mpi extra) or your system's Open MPI"
    raise Refused(Problem("need MPI, and no MPI library was found", [fix], advice, subject=subject))


def open_mpi_library() -> MpiLibrary:
    """Returns the Open MPI that mpi4py loads, or else one that is installed beside another MPI.

    If there is neither, returns a placeholder for Debian's Open MPI 4, whose `path` is only a file name.
    """
    library = installed_mpi()
    if library and library.is_open_mpi:
        return library
    return _probe(_OPEN_MPI_LIBRARY) or MpiLibrary("Open MPI", 4, Path(_OPEN_MPI_LIBRARY))


def mpi_vendor_and_launcher() -> tuple[str, str | None] | None:
    """Returns the installed MPI's vendor and its launcher for local ranks (None if missing), or None without MPI."""
    library = installed_mpi()
    if not library:
        return None
    try:
        return library.vendor, library.find_launcher(single_host=True)
    except Refused:
        return library.vendor, None


def installed_mpi() -> MpiLibrary | None:
    """Returns the library that mpi4py would load, or None if it finds none."""
    return _probe(os.environ.get("MPI4PY_LIBMPI"))


@cache
def _probe(library_name: str | None) -> MpiLibrary | None:
    """Returns the library that mpi4py loads when asked for this one (None is its default), or None if that fails."""
    env = dict(os.environ)
    if library_name:
        env["MPI4PY_LIBMPI"] = library_name
    command = [sys.executable, "-P", "-c", _PROBE_SCRIPT]
    process = subprocess.run(command, env=env, capture_output=True, stdin=subprocess.DEVNULL)
    if process.returncode:
        return None
    vendor, major_version, path = json.loads(process.stdout.splitlines()[-1])
    return MpiLibrary(vendor, major_version, Path(path))
