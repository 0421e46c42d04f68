"""The command that starts the ranks, with the launcher that belongs to the MPI library they will load."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import Refused

if TYPE_CHECKING:  # every command imports this module, and the spec would bring numpy
    from pipeline.spec.launch import Host

# In a process of its own, so that the driver never loads MPI.
_PROBE = """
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
_LOCAL_MPICH = "mpiexec.gforker"  # unlike the usual one, it opens no port

Command = tuple[tuple[str, ...], dict[str, str]]  # words, and their environment


@dataclass(frozen=True)
class Mpi:
    vendor: str
    major: int
    library: Path  # only a name, for one that is yet to be installed

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"

    @property
    def pmi(self) -> str:
        """How the library learns of the other ranks, by the name that `srun --mpi` has for it."""
        return "pmix" if self.is_open_mpi else "pmi2"

    @property
    def env(self) -> dict[str, str]:
        return _OPEN_MPI_ENV if self.is_open_mpi else {}

    @property
    def env_on_one_host(self) -> dict[str, str]:
        """With shared memory as their only transport, the ranks open no port."""
        if self.is_open_mpi:
            return self.env | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader" if self.major < 5 else "self,sm"}
        return {"UCX_TLS": "self,sm"}

    def launcher(self, *preferred: str) -> str:
        """Found beside the library. One from PATH could be another MPI's, and start N worlds of one rank."""
        names = ("mpiexec.openmpi", "mpiexec") if self.is_open_mpi else (*preferred, "mpiexec.hydra", "mpiexec")
        if not self.library.is_absolute():
            return names[0]
        for prefix in self.library.parents[1:5]:
            for name in names:
                if (path := prefix / "bin" / name).is_file():
                    return str(path)
        raise Refused(
            f"The {self.vendor} library was found, but not its mpiexec. Install the package that has it "
            "(openmpi-bin or mpich on Debian), or `pip install mpich`."
        )


def on_this_machine(world_size: int, mpi: Mpi | None = None) -> Command:
    """What goes before a rank's command."""
    if world_size == 1:
        return (), {}
    mpi = mpi or required_mpi(world_size)
    launcher = (mpi.launcher(_LOCAL_MPICH), "-n", str(world_size))
    if mpi.is_open_mpi:
        return (*launcher, "--host", f"localhost:{world_size}", *_open_mpi_options(mpi)), mpi.env_on_one_host
    here = () if launcher[0].endswith(_LOCAL_MPICH) else ("-launcher", "fork", "-hosts", "localhost")
    return (*launcher, *here), mpi.env_on_one_host


def on_hosts(hosts: Sequence["Host"], ssh: str, forwarded: Sequence[str], mpi: Mpi | None = None) -> Command:
    """MPICH's launcher passes on all its environment. Open MPI's is told the `forwarded` names, but no value."""
    world_size = sum(host.ranks for host in hosts)
    mpi = mpi or required_mpi(world_size)
    slots = ",".join(f"{host.name}:{host.ranks}" for host in hosts)
    start = (mpi.launcher(), "-n", str(world_size), "-wdir", "/")  # the working folder may not be there
    if mpi.is_open_mpi:
        agent = ("--mca", "plm_rsh_agent" if mpi.major < 5 else "plm_ssh_agent", ssh)
        exported = (word for name in forwarded for word in ("-x", name))
        return (*start, "--host", slots, "--map-by", "slot", *_open_mpi_options(mpi), *agent, *exported), mpi.env
    return (*start, "-hosts", slots, "-launcher", "ssh", "-launcher-exec", ssh), {}


def _open_mpi_options(mpi: Mpi) -> tuple[str, ...]:
    """It would bind each rank to one core, and prefer the hosts of a Slurm allocation to ours."""
    option = "--mca" if mpi.major < 5 else "--prtemca"
    return ("--bind-to", "none", option, "ras", "^slurm", option, "plm", "^slurm")


def required_mpi(world_size: int) -> Mpi:
    if (mpi := installed_mpi()) is None:
        need, other = (f"{world_size} ranks need", "parallel=tp1") if world_size > 1 else ("Hosts need", "launch=local")
        raise Refused(
            f"{need} MPI, and no MPI library was found. Install one with `pip install mpich` "
            f"(the mpi extra) or your system's Open MPI, or try {other}."
        )
    return mpi


def open_mpi() -> Mpi:
    """The one that is loaded, or else the one that would be: installed beside another MPI, or Debian's."""
    if (mpi := installed_mpi()) and mpi.is_open_mpi:
        return mpi
    return _probe(_OPEN_MPI_LIBRARY) or Mpi("Open MPI", 4, Path(_OPEN_MPI_LIBRARY))


def find_mpi() -> tuple[str, str | None] | None:
    """The vendor, and the launcher for ranks on this machine if that is installed too."""
    if not (mpi := installed_mpi()):
        return None
    try:
        return mpi.vendor, mpi.launcher(_LOCAL_MPICH)
    except Refused:
        return mpi.vendor, None


def installed_mpi() -> Mpi | None:
    return _probe(os.environ.get("MPI4PY_LIBMPI"))


@cache
def _probe(chosen_library: str | None) -> Mpi | None:
    env = os.environ | ({"MPI4PY_LIBMPI": chosen_library} if chosen_library else {})
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], env=env, capture_output=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        return None
    vendor, major, library = json.loads(probe.stdout.splitlines()[-1])
    return Mpi(vendor, major, Path(library))
