"""The part of a plan that says how the ranks are started. Its field names are stored in plan.json."""

from msgspec.structs import replace

from pipeline.spec.base import Frozen


class Host(Frozen, frozen=True):
    """A machine, and how many ranks run on it."""

    name: str
    ranks: int
    shell: tuple[str, ...]  # a command that runs, on this host, the shell command that is appended to it


class SlurmJob(Frozen, frozen=True):
    """The Slurm job that a run is handed to. The run is planned again on the node that the job gets."""

    nodes: int
    options: tuple[str, ...]  # sbatch's options, other than those for the nodes, tasks and GPUs
    detach: bool  # the command returns once the job is submitted
    gpu_type: str | None
    allocation: str | None = None  # the id of an allocation that this shell holds, from outside its nodes


class ReplicaLaunch(Frozen, frozen=True):
    """The launch fields that differ between replicas. Each replica is its own MPI job, so that it can fail alone."""

    command: tuple[str, ...]
    hosts: tuple[Host, ...] = ()
    address: str | None = None
    devices: tuple[int, ...] = ()
    sharing: int = 1  # the number of replicas on its host, itself included


class Launch(Frozen, frozen=True):
    """The command, environment and hosts with which the ranks are started."""

    command: tuple[str, ...]  # the run folder, the driver's address and the replica's number are appended
    env: dict[str, str]
    threads: int  # the number of threads in each rank
    stall_timeout_s: float
    ranks_per_host: int  # the ranks on the fullest host, counting those of all replicas
    devices: tuple[int, ...] = ()  # the GPU of each local rank; empty means 0, 1, 2 and so on
    share_cores: bool = False  # each rank computes its own `threads`, from the cores of the host that it is on
    hosts: tuple[Host, ...] = ()  # the hosts in rank order; empty where we do not choose them
    forwarded: tuple[str, ...] = ()  # the environment variables that reach other hosts, where we choose the hosts
    address: str | None = None  # the driver's address, or "auto"; None where every rank is on this machine
    inherited: bool = False  # the user's own mpiexec or srun has started the ranks
    worker_per_host: bool = False  # one worker on each host has the engine start all replicas' ranks there
    job: SlurmJob | None = None
    replicas: tuple[ReplicaLaunch, ...] = ()  # empty unless there are several replicas, and their hosts are known

    @property
    def peers(self) -> list[str]:
        """Returns the names by which a rank finds its route to the others: a stated `address`, and then the hosts."""
        names = [host.name for host in self.hosts]
        if self.address and self.address != "auto":
            return [self.address, *names]
        return names

    def of_replica(self, index: int) -> "Launch":
        """Returns the launch with one replica's command, hosts, address and devices, or itself without `replicas`."""
        if not self.replicas:
            return self
        replica = self.replicas[index]
        return replace(
            self, command=replica.command, hosts=replica.hosts, address=replica.address, devices=replica.devices
        )
