"""The command that starts the ranks."""

import os
import re
import shutil
import sys

from msgspec.structs import replace

from pipeline.backends import Backend
from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.launch import outer
from pipeline.launch.hosts import address_for, is_this_machine, listed, read_hosts
from pipeline.launch.link import KEY_VARIABLE
from pipeline.launch.placement import even_share, in_all, place, share_hosts, with_replicas
from pipeline.launch.slurm.planning import under_slurm
from pipeline.spec.hardware import Device
from pipeline.spec.launch import Host, Launch, Replica
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.system import mpi
from pipeline.system.host import host_cores
from pipeline.system.processes import python_module
from pipeline.text import MIB, join_first, pluralize

# What tunes the ranks' libraries, or finds them. Which GPUs are visible is each host's own affair.
_FORWARDED = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHON(PATH|HOME|USERBASE)|HF_HOME|HF_HUB_(CACHE|OFFLINE|DISABLE_\w+)"
    r"|(NCCL|UCX|FI|OMP|MPIR_CVAR|MPI4PY|ORT|TLLM|TRTLLM|CUDA(?!_VISIBLE))_\w+"
)
_ONLY_FOR = {
    "hosts": ("hosts", "hostfile", "ssh", "forward"),
    "slurm": ("nodes", "account", "partition", "time", "gpu_type", "sbatch", "pmi", "detach"),
}
# Weights in the heap, and the heap in huge pages, are read a few percent faster. One heap serves all threads,
# or each would hold a huge page of its own.
_MALLOC = {"hugetlb": 1, "arena_max": 1, "mmap_threshold": 32 * MIB, "trim_threshold": 8 * MIB}
HUGE_PAGES = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}


def plan_launch(config: Config, backend: Backend, layout: Layout, device: Device, findings: Findings) -> Launch:
    launch = _for_processes(config, backend, Layout() if backend.starts_ranks else layout, device, findings)
    if backend.starts_ranks:
        env = {"OMPI_MCA_rmaps_base_oversubscribe": "1"}  # or it spawns only as many ranks as there are spare cores
        launch = replace(
            launch, ranks_per_host=layout.world_size * config.settings.parallel.replicas, env=launch.env | env
        )
    return share_hosts(launch, layout.world_size, on_gpu=device.is_gpu)


def _for_processes(config: Config, backend: Backend, layout: Layout, device: Device, findings: Findings) -> Launch:
    settings, replicas = config.settings.launch, config.settings.parallel.replicas
    # Its rules keep any other MPI from running, so that one's command would mislead.
    library = mpi.open_mpi() if backend.needs_open_mpi else None
    command, env = python_module("pipeline.worker")
    env |= {} if device.is_gpu else HUGE_PAGES
    ranks = layout.world_size * replicas
    launch = Launch(command, env | outer.RANK_ENV, 1, settings.stall_timeout_s, ranks, settings.devices)
    gpus = len(settings.devices) or device.count if device.is_gpu else None
    launcher = outer.outer_launcher()
    with findings.gather():
        if launcher and (launcher.size > 1 or settings.name == "local"):
            launch = _inherited(launch, config, layout, launcher, findings)
        elif settings.name == "hosts":
            launch = _on_hosts(launch, config, layout, gpus, library, findings)
        elif settings.name == "slurm":
            launch = under_slurm(launch, config, layout, device, gpus, library, findings)
        else:
            launch = _local(launch, layout, replicas, library, findings)
    for name, keys in _ONLY_FOR.items():
        if settings.name != name:
            findings.notes += config.idle(f"without launch={name}", *(f"launch.{key}" for key in keys))
    if settings.threads != "auto":
        return replace(launch, threads=settings.threads)
    elsewhere = bool(launch.address or launch.inherited or launch.job)
    return replace(launch, threads=max(1, host_cores() // launch.ranks_per_host), share_cores=elsewhere)


def _local(launch: Launch, layout: Layout, replicas: int, library: mpi.Mpi | None, findings: Findings) -> Launch:
    try:
        prefix, env = mpi.on_this_machine(layout.world_size, library)
    except Refused as refusal:
        findings.obstruct("run", *refusal.problems)
        prefix, env = ("mpiexec", "-n", str(layout.world_size)), {}
    return with_replicas(replace(launch, env=launch.env | env), [Replica((*prefix, *launch.command))] * replicas)


def _on_hosts(
    launch: Launch, config: Config, layout: Layout, gpus: int | None, library: mpi.Mpi | None, findings: Findings
) -> Launch:
    settings, replicas, slots = config.settings.launch, config.settings.parallel.replicas, read_hosts(config)
    usual = gpus or even_share(layout, replicas, len(slots))
    room = {name: min(stated or usual, gpus or sys.maxsize) for name, stated in slots.items()}
    holder = f"the list of {pluralize(len(room), 'host')}" + (f", with {pluralize(gpus, 'GPU')} each," if gpus else "")
    lowered = "parallel.dp" if replicas > 1 else "parallel.tp or parallel.pp"
    placed = in_all(places := place(layout, replicas, room, holder, f"Add hosts, or lower {lowered}."))
    if idle := [name for name in room if name not in placed]:
        findings.notes.append(f"No rank is left for {join_first(idle)}.")
    ssh = shutil.which(os.path.expanduser(settings.ssh))  # noqa: PTH111 - a Path would drop the ./ of ./program
    if not ssh and not all(map(is_this_machine, placed)):
        findings.obstruct(
            "run", config.problem("launch.ssh", "is not a program here", advice="Install it, or name another")
        )
    ssh = os.path.abspath(ssh) if ssh else settings.ssh  # noqa: PTH100 - its links stay as they are
    groups = [tuple(Host(name, ranks, (ssh, name)) for name, ranks in each.items()) for each in places]

    asked = listed(settings.forward)
    if unset := [name.partition("=")[0] for name in asked if name not in os.environ]:
        raise Refused(
            f"launch.forward names {join_first(unset)}, which is not set here. Export it, and give only its name."
        )
    forwarded = tuple(sorted({KEY_VARIABLE, *launch.env, *asked, *filter(_FORWARDED.fullmatch, os.environ)}))
    try:
        starts = [mpi.on_hosts(hosts, ssh, forwarded, library) for hosts in groups]
    except Refused as refusal:
        findings.obstruct("run", *refusal.problems)
        starts = [(("mpiexec", "-n", str(layout.world_size)), {})] * replicas
    each = [
        Replica((*prefix, *launch.command), hosts, address_for(hosts, settings.address))
        for hosts, (prefix, _) in zip(groups, starts, strict=True)
    ]
    return with_replicas(replace(launch, env=launch.env | starts[0][1], forwarded=forwarded), each)


def _inherited(launch: Launch, config: Config, layout: Layout, launcher: outer.Outer, findings: Findings) -> Launch:
    settings, replicas, wanted = config.settings.launch, config.settings.parallel.replicas, layout.world_size
    if replicas > 1 and launcher.size > 1:
        cause = f"needs an MPI job for each replica, and the {launcher.size} processes of {launcher.name} are one"
        advice = "Run `pipeline` alone, which starts its own ranks"
        raise Refused(config.problem("parallel.dp", cause, advice=advice, limit=1))
    if launcher.size != wanted:
        findings.add(
            f"{launcher.name} started {launcher.size} {'process' if launcher.size == 1 else 'processes'}, and "
            f"parallel.tp={layout.tp} × pp={layout.pp} needs {wanted}. Try -n {wanted}, "
            "or run `pipeline` alone, which starts its own ranks."
        )
    if launcher.size == 1:
        return with_replicas(launch, [Replica(launch.command)] * replicas)
    if not launcher.suits(loaded := mpi.required_mpi(launcher.size)):
        fitting = f"`srun --mpi={loaded.pmi}`" if "srun" in launcher.name else loaded.launcher()
        raise Refused(
            f"This was started by {launcher.name}, but the MPI library is {loaded.vendor} ({loaded.library}), "
            f"so each process would be alone. Use {fitting}, or run `pipeline` alone, which starts its own ranks."
        )
    outer.check_runs(1)
    findings.notes.append(f"The ranks are the {launcher.size} processes of {launcher.name}.")
    address = settings.address if launcher.is_spread else None
    return replace(launch, inherited=True, ranks_per_host=launcher.ranks_per_host, address=address)
