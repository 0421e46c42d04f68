"""Plans how the ranks are started: on this machine, on a list of hosts, under Slurm, or by the user's own launcher."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from pipeline.backends import Backend
from pipeline.config import Config
from pipeline.errors import Problem, Refused
from pipeline.launch import external_launcher
from pipeline.launch.external_launcher import ExternalLauncher
from pipeline.launch.hosts import driver_address_for, is_this_machine, parse_list, read_hosts
from pipeline.launch.link import KEY_VARIABLE
from pipeline.launch.placement import (
    RanksByHost,
    assign_replica_devices,
    total_ranks_by_host,
    with_replicas,
)
from pipeline.launch.slurm.planning import plan_slurm_launch
from pipeline.launch.topology import NodeTopology, Topology
from pipeline.spec.hardware import Device
from pipeline.spec.launch import Host, Launch, ReplicaLaunch
from pipeline.spec.model import Layout, ModelSpec
from pipeline.spec.plan import Findings
from pipeline.system import mpi
from pipeline.system.host import host_cores
from pipeline.system.mpi import MpiLibrary
from pipeline.system.processes import python_module_command
from pipeline.text import MIB, join_first, pluralize

# The variables that locate or tune the ranks' libraries. Each host decides for itself which GPUs are visible.
_ALWAYS_FORWARDED = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHON(PATH|HOME|USERBASE)|HF_HOME|HF_HUB_(CACHE|OFFLINE|DISABLE_\w+)"
    r"|(NCCL|UCX|FI|OMP|MPIR_CVAR|MPI4PY|ORT|TLLM|TRTLLM|CUDA(?!_VISIBLE))_\w+"
    r"|VLLM_(?!\w*(KEY|SECRET))\w+"
)
# The `launch` settings that only one value of `launch.name` reads.
_SETTINGS_BY_LAUNCH_NAME = {
    "hosts": ("hosts", "hostfile", "ssh", "forward"),
    "slurm": ("nodes", "account", "partition", "time", "gpu_type", "sbatch", "pmi", "detach"),
}
# Weights are read a few percent faster from the heap, with the heap in huge pages. One heap serves all threads,
# or each thread would hold a huge page of its own.
_MALLOC_TUNABLES = {"hugetlb": 1, "arena_max": 1, "mmap_threshold": 32 * MIB, "trim_threshold": 8 * MIB}
HUGE_PAGES_ENV = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC_TUNABLES.items())
}
# Without this, a backend that spawns its own ranks gets only as many as there are spare cores.
_OVERSUBSCRIBE_ENV = {"OMPI_MCA_rmaps_base_oversubscribe": "1"}

_RUN_WITHOUT_LAUNCHER = "`pipeline` alone, which starts its own ranks"


def plan_launch(
    config: Config, backend: Backend, model: ModelSpec, layout: Layout, device: Device, findings: Findings
) -> Launch:
    """Returns the commands, environment and hosts that start the ranks. Adds problems and notes to `findings`."""
    runner = backend.runner
    num_replicas = config.settings.parallel.replicas
    if runner.starts_replicas:
        nodes = NodeTopology(layout, num_replicas, partial(runner.host_sizes, model, layout))
        launch = _plan_processes(config, backend, nodes, device, findings)
        return replace(launch, worker_per_host=True)

    if runner.starts_ranks:
        launch = _plan_processes(config, backend, Topology(Layout(), num_replicas), device, findings)
        launch = replace(launch, ranks_per_host=layout.world_size * num_replicas, env=launch.env | _OVERSUBSCRIBE_ENV)
    else:
        launch = _plan_processes(config, backend, Topology(layout, num_replicas), device, findings)
    return assign_replica_devices(launch, layout.world_size, on_gpu=device.is_gpu)


def _plan_processes(config: Config, backend: Backend, topology: Topology, device: Device, findings: Findings) -> Launch:
    """Returns the launch of the topology's worker processes.

    A launch that is refused adds its problems to `findings`, and is returned without a launcher.
    """
    settings = config.settings.launch
    # Such a backend refuses to run with any other MPI, so showing the other MPI's command would mislead.
    library = mpi.open_mpi_library() if backend.runner.needs_open_mpi else None
    gpus_per_host = None
    if device.is_gpu:
        gpus_per_host = len(settings.devices) or device.count

    launch = _base_launch(config, backend, topology, device)
    launcher = external_launcher.detect_external_launcher()
    with findings.gather():
        if launcher and (launcher.size > 1 or settings.name == "local"):
            launch = _plan_external_launch(launch, config, topology, launcher, findings)
        elif settings.name == "hosts":
            launch = _plan_hosts_launch(launch, config, topology, gpus_per_host, library, findings)
        elif settings.name == "slurm":
            launch = plan_slurm_launch(launch, config, topology, device, gpus_per_host, library, findings)
        else:
            launch = _plan_local_launch(launch, config, topology, library, findings)

    for name, keys in _SETTINGS_BY_LAUNCH_NAME.items():
        if settings.name != name:
            findings.notes += config.unused_setting_notes(f"without launch={name}", *(f"launch.{key}" for key in keys))
    return _with_threads(launch, config)


def _base_launch(config: Config, backend: Backend, topology: Topology, device: Device) -> Launch:
    """Returns a launch with the worker's own command and environment, and no launcher yet."""
    command, env = python_module_command("pipeline.worker")
    if not device.is_gpu and backend.runner.uses_our_scheduler:  # another engine's processes would inherit them
        env |= HUGE_PAGES_ENV
    return Launch(
        command=command,
        env=env | external_launcher.RANK_ENV,
        threads=1,
        stall_timeout_s=config.settings.launch.stall_timeout_s,
        ranks_per_host=topology.num_ranks,
        devices=config.settings.launch.devices,
    )


def _with_threads(launch: Launch, config: Config) -> Launch:
    """Returns the launch with each rank's number of threads. With `auto`, a host's ranks divide its cores."""
    threads = config.settings.launch.threads
    if threads != "auto":
        return replace(launch, threads=threads)
    cores_are_unknown = bool(launch.address or launch.inherited or launch.job)
    return replace(launch, threads=max(1, host_cores() // launch.ranks_per_host), share_cores=cores_are_unknown)


def _placeholder_launcher(num_workers: int) -> mpi.LauncherCommand:
    """Returns the launcher that a plan shows on a machine without MPI, where the plan cannot run."""
    return mpi.LauncherCommand(("mpiexec", "-n", str(num_workers)), {})


def _plan_local_launch(
    launch: Launch, config: Config, topology: Topology, library: MpiLibrary | None, findings: Findings
) -> Launch:
    """Returns the launch for `launch=local`, in which every rank is on this machine.

    A missing MPI is added as an obstacle to the run.
    """
    num_workers = topology.workers_per_job(topology.num_ranks)
    launcher = _placeholder_launcher(num_workers)
    with findings.gather_obstacles("run"):
        launcher = mpi.local_launcher(num_workers, library)

    replica = ReplicaLaunch((*launcher.prefix, *launch.command))
    launch = replace(launch, env=launch.env | launcher.env)
    return with_replicas(launch, [replica] * topology.num_jobs)


def _plan_hosts_launch(
    launch: Launch,
    config: Config,
    topology: Topology,
    gpus_per_host: int | None,
    library: MpiLibrary | None,
    findings: Findings,
) -> Launch:
    """Returns the launch for `launch=hosts`, in which mpiexec starts the ranks over ssh.

    Raises Refused if the hosts or the forwarded variables are wrong. A missing MPI or ssh is added as an obstacle.
    """
    placements = _place_on_hosts(config, topology, gpus_per_host, findings)
    ssh = _find_ssh(config, list(total_ranks_by_host(placements)), findings)
    forwarded = _forwarded_variables(config, launch)
    hosts_by_replica = []
    for placement in placements:
        hosts_by_replica.append(tuple(Host(name, ranks, (ssh, name)) for name, ranks in placement.items()))

    num_workers = topology.workers_per_job(max(placements[0].values()))
    launchers = [_placeholder_launcher(num_workers)] * len(placements)
    with findings.gather_obstacles("run"):
        launchers = [
            mpi.remote_launcher(topology.worker_hosts(hosts), ssh, forwarded, library) for hosts in hosts_by_replica
        ]

    replicas = []
    for hosts, launcher in zip(hosts_by_replica, launchers, strict=True):
        address = driver_address_for(hosts, config.settings.launch.address)
        replicas.append(ReplicaLaunch((*launcher.prefix, *launch.command), hosts, address))
    launch = replace(launch, env=launch.env | launchers[0].env, forwarded=forwarded)
    return with_replicas(launch, replicas)


def _place_on_hosts(
    config: Config, topology: Topology, gpus_per_host: int | None, findings: Findings
) -> list[RanksByHost]:
    """Returns each replica's ranks on the listed hosts, and notes the hosts that get no rank.

    Raises Refused if the list is malformed, or has no room for the ranks.
    """
    slots = read_hosts(config)
    default_slots = gpus_per_host or topology.even_ranks_per_host(len(slots))
    max_slots = gpus_per_host or sys.maxsize
    capacity = {host: min(num_slots or default_slots, max_slots) for host, num_slots in slots.items()}

    description = f"the list of {pluralize(len(capacity), 'host')}"
    if gpus_per_host:
        description += f", with {pluralize(gpus_per_host, 'GPU')} each,"
    setting_to_lower = "parallel.dp" if topology.num_replicas > 1 else "parallel.tp or parallel.pp"
    placements = topology.place(capacity, description, f"Add hosts, or lower {setting_to_lower}")

    used_hosts = total_ranks_by_host(placements)
    unused_hosts = [host for host in capacity if host not in used_hosts]
    if unused_hosts:
        findings.notes.append(f"No rank is left for {join_first(unused_hosts)}.")
    return placements


def _find_ssh(config: Config, hosts: Sequence[str], findings: Findings) -> str:
    """Returns the absolute path of `launch.ssh`, or the setting as it is if no such program is found.

    A missing program is an obstacle to the run, unless every host is this machine.
    """
    configured = config.settings.launch.ssh
    path = shutil.which(os.path.expanduser(configured))  # noqa: PTH111 - a Path would drop the ./ of ./program
    if path:
        return os.path.abspath(path)  # noqa: PTH100 - symbolic links must stay unresolved

    if not all(is_this_machine(host) for host in hosts):
        problem = config.problem("launch.ssh", "is not a program here", advice="Install it, or name another")
        findings.add_obstacles("run", problem)
    return configured


def _forwarded_variables(config: Config, launch: Launch) -> tuple[str, ...]:
    """Returns the names of the variables that reach other hosts. Raises Refused if a requested one is unset."""
    requested = parse_list(config.settings.launch.forward)
    # An entry that was written as NAME=value may hold a secret, so only its name is reported.
    unset = [entry.partition("=")[0] for entry in requested if entry not in os.environ]
    if unset:
        cause = f"names {join_first(unset)}, which is not set here"
        advice = "Export it, and give only its name"
        raise Refused(Problem(cause, advice=advice, key="launch.forward", value=unset, subject="launch.forward"))

    automatic = [name for name in os.environ if _ALWAYS_FORWARDED.fullmatch(name)]
    return tuple(sorted({KEY_VARIABLE, *launch.env, *requested, *automatic}))


def _plan_external_launch(
    launch: Launch, config: Config, topology: Topology, launcher: ExternalLauncher, findings: Findings
) -> Launch:
    """Returns the launch under the user's own mpiexec or srun, whose processes are the ranks.

    Adds a problem if their number is wrong. Raises Refused if they cannot serve this run, as with several replicas or
    another MPI.
    """
    if topology.num_jobs > 1 and launcher.size > 1:
        cause = f"needs an MPI job for each replica, and the {launcher.size} processes of {launcher.name} are one job"
        raise Refused(config.problem("parallel.dp", cause, advice=f"Run {_RUN_WITHOUT_LAUNCHER}", limit=1))
    ranks_per_host = launcher.ranks_per_host
    if isinstance(topology, NodeTopology):
        ranks_per_host = _ranks_per_process(launcher, topology)
    elif launcher.size != topology.layout.world_size:
        findings.add(_wrong_size_problem(launcher, topology.layout))
    if launcher.size == 1:
        return with_replicas(launch, [ReplicaLaunch(launch.command)] * topology.num_jobs)

    _check_launcher_matches_mpi(launcher)
    external_launcher.check_launcher_can_serve(1)
    findings.notes.append(f"The ranks are the {launcher.size} processes of {launcher.name}.")
    address = config.settings.launch.address if launcher.spans_hosts else None
    return replace(launch, inherited=True, ranks_per_host=ranks_per_host, address=address)


def _ranks_per_process(launcher: ExternalLauncher, topology: NodeTopology) -> int:
    """Returns the ranks that each of the launcher's processes starts on its host.

    Raises Refused unless each has a host of its own, and the engine can divide its ranks over that many hosts.
    """
    host_counts = sorted(map(topology.workers_per_job, topology.host_sizes(topology.num_replicas)))
    if launcher.ranks_per_host == 1 and launcher.size in host_counts:
        return topology.num_ranks // launcher.size
    cause = (
        f"started {launcher.size} processes, up to {launcher.ranks_per_host} on a host, and this engine starts its own "
        f"ranks from one process on each host. The numbers of hosts that work are {join_first(host_counts)}"
    )
    raise Refused(Problem(cause, advice=f"Run {_RUN_WITHOUT_LAUNCHER}", value=launcher.size, subject=launcher.name))


def _wrong_size_problem(launcher: ExternalLauncher, layout: Layout) -> Problem:
    """Returns the problem with a launcher that started another number of processes than there are ranks."""
    noun = "process" if launcher.size == 1 else "processes"
    cause = f"started {launcher.size} {noun}, and parallel.tp={layout.tp} × pp={layout.pp} needs {layout.world_size}"
    advice = f"Try -n {layout.world_size}, or run {_RUN_WITHOUT_LAUNCHER}"
    return Problem(cause, advice=advice, value=launcher.size, limit=layout.world_size, subject=launcher.name)


def _check_launcher_matches_mpi(launcher: ExternalLauncher) -> None:
    """Raises Refused if no MPI is installed, or the launcher belongs to another MPI than the ranks will load."""
    library = mpi.require_mpi(launcher.size)
    if launcher.can_start(library):
        return
    right_launcher = f"`srun --mpi={library.pmi}`" if "srun" in launcher.name else library.find_launcher()
    cause = (
        f"This command was started by {launcher.name}, but the MPI library is {library.vendor} ({library.path}), "
        "so the processes could not find each other"
    )
    raise Refused(Problem(cause, advice=f"Use {right_launcher}, or run {_RUN_WITHOUT_LAUNCHER}"))
