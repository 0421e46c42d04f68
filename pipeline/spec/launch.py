"""How the ranks are started."""

from msgspec.structs import replace

from pipeline.spec.base import Frozen


class Host(Frozen, frozen=True):
    name: str
    ranks: int
    shell: tuple[str, ...]  # runs the shell command that is appended, on that host


class SlurmJob(Frozen, frozen=True):
    """The run is handed to Slurm, and planned again on the node that it gets."""

    nodes: int
    options: tuple[str, ...]  # for sbatch, beside the nodes, tasks and GPUs
    detach: bool
    gpu_type: str | None
    allocation: str | None = None  # one that this shell holds, from outside its nodes


class Replica(Frozen, frozen=True):
    """What sets one of several replicas apart. Each is an MPI job of its own, so that it can fail alone."""

    command: tuple[str, ...]
    hosts: tuple[Host, ...] = ()
    address: str | None = None
    devices: tuple[int, ...] = ()
    sharing: int = 1  # the replicas on its host, itself among them


class Launch(Frozen, frozen=True):
    command: tuple[str, ...]  # the run folder, the driver's address and the replica's number are appended
    env: dict[str, str]
    threads: int
    stall_timeout_s: float
    ranks_per_host: int  # of all replicas, on the fullest host
    devices: tuple[int, ...] = ()  # the GPU for each place on a host; empty counts from 0
    share_cores: bool = False  # each rank works out its threads from the host that it finds itself on
    hosts: tuple[Host, ...] = ()  # in rank order; empty where we do not choose them
    forwarded: tuple[str, ...] = ()  # the variables that reach other hosts, where we choose them
    address: str | None = None  # the driver's, or "auto"; None where every rank is on this machine
    inherited: bool = False  # the user's own mpiexec or srun has started the ranks
    job: SlurmJob | None = None
    replicas: tuple[Replica, ...] = ()  # where there are several, and their hosts are known

    def of_replica(self, number: int) -> "Launch":
        """As it is for that replica's own ranks."""
        if not self.replicas:
            return self
        own = self.replicas[number]
        return replace(self, command=own.command, hosts=own.hosts, address=own.address, devices=own.devices)
