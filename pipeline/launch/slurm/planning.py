"""Plans `launch=slurm`: the ranks' nodes inside an allocation, or the batch job that will get an allocation."""

import re
import shlex

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.errors import Problem, Refused
from pipeline.launch import slurm
from pipeline.launch.hosts import driver_address_for
from pipeline.launch.placement import RanksByHost, total_ranks_by_host, with_replicas
from pipeline.launch.topology import Topology
from pipeline.redaction import MASK
from pipeline.spec.hardware import Device
from pipeline.spec.launch import Host, Launch, ReplicaLaunch, SlurmJob
from pipeline.spec.plan import Findings
from pipeline.system.mpi import MpiLibrary, require_mpi
from pipeline.text import pluralize

_MAX_RANKS = 65_536
_UNPRINTABLE = "holds a line break or a control character"
_NAME_THE_HARDWARE = "Name the hardware, as in hardware=h100 hardware.count=8"
# Patterns of the sbatch options that the plan decides, and the settings to use instead.
_RESERVED_SBATCH_OPTIONS = {
    "-N|--nodes": "launch.nodes",
    "-n|--ntasks(-per-(node|gpu))?": "parallel.tp, parallel.pp and parallel.dp",
    "-G|--gpus(-per-(node|task|socket))?|--gres=.*gpu.*": "hardware and launch.gpu_type",
    "-o|-e|--output|--error": "output_dir",
    "-W|--wait|--wrap": "launch.detach",
    "-a|--array": "a sweep with -m",
}


def plan_slurm_launch(
    launch: Launch,
    config: Config,
    topology: Topology,
    device: Device,
    gpus_per_node: int | None,
    library: MpiLibrary | None,
    findings: Findings,
) -> Launch:
    """Returns a launch through srun. Unless this process is on a node of an allocation, the launch also has a job.

    That is a batch job to submit, or a step in the allocation that this shell holds. Adds problems, obstacles and notes
    to `findings`.
    """
    allocation = slurm.allocation_id()
    if not allocation:
        with findings.gather():
            launch = _plan_batch_job(launch, config, topology, gpus_per_node, findings)
    launch = _plan_srun(launch, config, topology, gpus_per_node, library, findings)
    if slurm.on_allocated_node():
        return launch

    _check_hardware_is_known(config, device, findings)
    if config.settings.evaluate.tasks:
        findings.notes.append("The job uses no network, so the data of evaluate.tasks must have been downloaded.")

    if allocation:
        job = SlurmJob(nodes=max(1, len(launch.hosts)), options=(), detach=False, gpu_type=None, allocation=allocation)
        return replace(launch, job=job)
    return launch


def _plan_srun(
    launch: Launch,
    config: Config,
    topology: Topology,
    gpus_per_node: int | None,
    library: MpiLibrary | None,
    findings: Findings,
) -> Launch:
    """Returns the launch with its srun commands, which name their nodes only inside an allocation.

    Whatever Slurm, MPI or the allocation lacks is added as an obstacle.
    """
    pmi = "none"
    replicas: list[ReplicaLaunch] = []
    num_workers = topology.workers_per_job(launch.ranks_per_host)
    # Only an obstacle to the first stage keeps a job from being submitted.
    with findings.gather_obstacles("run" if slurm.on_allocated_node() else "convert"):
        slurm.require_program("srun")
        placements = []
        if slurm.allocation_id():
            nodes = slurm.allocated_nodes()
            placements = _place_in_allocation(topology, nodes, gpus_per_node)
            num_workers = topology.workers_per_job(max(placements[0].values()))
        if num_workers > 1:
            library = library or require_mpi(num_workers)
            launch = replace(launch, env=launch.env | library.env)
            pmi = library.pmi if config.settings.launch.pmi == "auto" else config.settings.launch.pmi
            _check_pmi_is_offered(config, pmi, library)
        replicas = [_plan_step(launch, config, topology, nodes, placement, pmi) for placement in placements]

    if not replicas:
        srun = slurm.srun_command(pmi, num_workers, hosts=(), cpus_per_rank=None)
        replicas = [ReplicaLaunch((*srun, *launch.command))]
    return with_replicas(launch, replicas)


def _check_pmi_is_offered(config: Config, pmi: str, library: MpiLibrary) -> None:
    """Raises Refused if this cluster's srun does not take `--mpi` with this value."""
    offered = slurm.pmi_types()
    if pmi in offered:
        return
    cause = f"asks for `srun --mpi={pmi}`, and this Slurm offers {', '.join(offered)}"
    fixes = [{"launch.pmi": name} for name in offered if name.startswith(library.pmi)]
    advice = "" if fixes else "MPICH needs pmi2 and Open MPI needs pmix: install the other"
    raise Refused(config.problem("launch.pmi", cause, *fixes, advice=advice))


def _place_in_allocation(
    topology: Topology, nodes: list[slurm.AllocatedNode], gpus_per_node: int | None
) -> list[RanksByHost]:
    """Returns each job step's ranks on the nodes of the current allocation.

    A node takes as many ranks as it has tasks. If the allocation has too few tasks, its CPUs count instead. Raises
    Refused if the ranks do not fit.
    """
    has_enough_tasks = sum(node.tasks for node in nodes) >= topology.num_ranks
    capacity = {}
    for node in nodes:
        num_slots = node.tasks if has_enough_tasks else node.cpus
        capacity[node.name] = min(num_slots, gpus_per_node or num_slots)

    request = f"--ntasks={topology.num_ranks}"
    if gpus_per_node:
        request += " with a GPU each"
    advice = f"Ask for {request}, or run this outside the allocation"
    return topology.place(capacity, f"allocation {slurm.allocation_id()}", advice)


def _plan_step(
    launch: Launch,
    config: Config,
    topology: Topology,
    nodes: list[slurm.AllocatedNode],
    placement: RanksByHost,
    pmi: str,
) -> ReplicaLaunch:
    """Returns the job step that starts one placement's workers."""
    hosts = tuple(Host(name, ranks, slurm.remote_shell(name)) for name, ranks in placement.items())
    worker_hosts = topology.worker_hosts(hosts)
    # A step asks for all of a node's CPUs even if it shares the node: overlapping steps that each ask for
    # a part may be given the same part.
    cpus = {node.name: node.cpus for node in nodes}
    cpus_per_worker = min(cpus[host.name] // host.ranks for host in worker_hosts)
    num_workers = sum(host.ranks for host in worker_hosts)
    srun = slurm.srun_command(pmi, num_workers, worker_hosts, max(1, cpus_per_worker))
    address = driver_address_for(hosts, config.settings.launch.address)
    return ReplicaLaunch((*srun, *launch.command), hosts, address)


def _plan_batch_job(
    launch: Launch, config: Config, topology: Topology, gpus_per_node: int | None, findings: Findings
) -> Launch:
    """Returns the launch with a job for sbatch, which asks for only as many nodes as the ranks fill.

    Raises Refused if the ranks do not fit `launch.nodes`, or if an option for sbatch is wrong.
    """
    settings = config.settings.launch
    num_ranks = topology.num_ranks
    if num_ranks > _MAX_RANKS:
        cause = f"{num_ranks:,} ranks are more than a job can have"
        advice = "Lower parallel.tp, parallel.pp or parallel.dp"
        raise Refused(Problem(cause, advice=advice, value=num_ranks, limit=_MAX_RANKS))

    if settings.nodes == "auto":
        max_nodes = num_ranks
        ranks_per_node = gpus_per_node or num_ranks
    else:
        max_nodes = min(settings.nodes, num_ranks)
        ranks_per_node = topology.even_ranks_per_host(settings.nodes)
        ranks_per_node = min(ranks_per_node, gpus_per_node or ranks_per_node)
    capacity = {str(index): ranks_per_node for index in range(max_nodes)}

    nodes_setting = config.cite("launch.nodes")
    placements = topology.place(capacity, nodes_setting, "Raise it, or try launch.nodes=auto")
    ranks_by_node = total_ranks_by_host(placements)
    num_nodes = len(ranks_by_node)
    if settings.nodes != "auto" and num_nodes < settings.nodes:
        findings.notes.append(f"The ranks fill only {pluralize(num_nodes, 'node')} of {nodes_setting}.")

    job = SlurmJob(num_nodes, _user_sbatch_options(config), settings.detach, settings.gpu_type)
    return replace(launch, ranks_per_host=max(ranks_by_node.values()), job=job)


def _check_hardware_is_known(config: Config, device: Device, findings: Findings) -> None:
    """Adds a problem or a note if the hardware was detected here, since compute nodes may differ from a login node."""
    settings = config.settings
    if settings.hardware.name != "auto" or settings.hardware.sm:
        return

    if device.is_gpu and not device.sm:
        cause = "cannot see the compute nodes' GPUs from here"
        findings.add(Problem(cause, advice=_NAME_THE_HARDWARE, key="launch", value="slurm"))
    elif device.is_gpu:
        findings.notes.append(f"The job is planned for the {device.name}. Set hardware= if nodes differ.")
    elif settings.backend.name == "auto" and not settings.engine:
        if slurm.may_have_gpus(settings.launch.partition):
            cause = "cannot see the compute nodes' hardware from here, and this machine has no GPU"
            findings.add(Problem(cause, [{"hardware": "cpu"}], _NAME_THE_HARDWARE, key="launch", value="slurm"))
        findings.notes.append("Slurm offers no GPU here, so the job is planned for CPUs.")


def _user_sbatch_options(config: Config) -> tuple[str, ...]:
    """Returns the sbatch options that the `launch` settings give. Raises Refused if one is unsafe or conflicts."""
    settings = config.settings.launch
    for key in ("launch.account", "launch.partition", "launch.time", "launch.gpu_type"):
        if not (config.values[key] or "").isprintable():
            raise Refused(config.problem(key, _UNPRINTABLE, advice="Remove it"))

    named_options = {
        "account": settings.account,
        "partition": settings.partition,
        "time": settings.time,
        "cpus-per-task": None if settings.threads == "auto" else str(settings.threads),
    }
    options = [f"--{name}={value}" for name, value in named_options.items() if value]
    for option in _parse_sbatch_setting(config):
        _check_not_reserved(config, option)
        name = option.partition("=")[0].lstrip("-")
        if named_options.get(name):
            raise _sbatch_refusal(config, f"has {option}, which another launch setting gives too", "Keep one")
        if not option.isprintable():
            raise _sbatch_refusal(config, _UNPRINTABLE, "Remove it")
        options.append(option)
    return tuple(options)


def _check_not_reserved(config: Config, option: str) -> None:
    """Raises Refused if an option of `launch.sbatch` is one that the plan decides."""
    flag = option if option.startswith("--") else option[:2]  # a short option's value follows it directly
    for pattern, setting in _RESERVED_SBATCH_OPTIONS.items():
        if re.fullmatch(f"({pattern})(=.*)?", flag):
            raise _sbatch_refusal(config, f"has {option}, which the plan decides", f"Remove it, and use {setting}")


def _parse_sbatch_setting(config: Config) -> list[str]:
    """Returns the options of `launch.sbatch`, each joined with its value, as in `--mem=1G` or `-Ca100`.

    Raises Refused for a word that is neither an option nor an option's value.
    """
    options: list[str] = []
    for word in _split_sbatch_setting(config):
        previous = options[-1] if options else ""
        if word.startswith("-"):
            options.append(word)
        elif re.fullmatch(r"--[\w-]+", previous):
            options[-1] = f"{previous}={word}"
        elif re.fullmatch(r"-\w", previous):
            options[-1] = previous + word
        else:
            advice = 'Write it as "--mem=64G --qos=short"'
            raise _sbatch_refusal(config, f"has {word!r}, which is not an option", advice)
    return options


def _split_sbatch_setting(config: Config) -> list[str]:
    """Returns `launch.sbatch` split as a shell would. Raises Refused if it holds a secret or cannot be split."""
    value = config.settings.launch.sbatch or ()
    if MASK in str(value):
        cause = "holds a secret, which `ps`, the job's script and Slurm's accounting would show"
        advice = "Remove it, and export it in this shell, whose environment the job inherits"
        raise _sbatch_refusal(config, cause, advice)

    texts = [value] if isinstance(value, str) else value
    try:
        return [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise _sbatch_refusal(config, f"cannot be read: {str(error).lower()}", "Write it as in a shell") from None


def _sbatch_refusal(config: Config, cause: str, advice: str) -> Refused:
    return Refused(config.problem("launch.sbatch", cause, advice=advice))
