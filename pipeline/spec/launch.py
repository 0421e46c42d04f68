"""How the ranks are started."""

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


class Launch(Frozen, frozen=True):
    command: tuple[str, ...]  # the run folder and the driver's address are appended
    env: dict[str, str]
    threads: int
    stall_timeout_s: float
    ranks_per_host: int  # on the fullest host
    devices: tuple[int, ...] = ()  # the GPU for each place on a host; empty counts from 0
    share_cores: bool = False  # each rank works out its threads from the host that it finds itself on
    hosts: tuple[Host, ...] = ()  # in rank order; empty where we do not choose them
    forwarded: tuple[str, ...] = ()  # the variables that reach other hosts, where we choose them
    address: str | None = None  # the driver's, or "auto"; None where every rank is on this machine
    inherited: bool = False  # the user's own mpiexec or srun has started the ranks
    job: SlurmJob | None = None
