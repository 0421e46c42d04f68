"""launch=slurm: the ranks' places in an allocation, or the job that will get one."""

import re
import shlex

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.errors import Problem, Refused
from pipeline.launch import slurm
from pipeline.launch.hosts import address_for
from pipeline.launch.placement import even_share, in_all, place, with_replicas
from pipeline.redaction import MASK
from pipeline.spec.hardware import Device
from pipeline.spec.launch import Host, Launch, Replica, SlurmJob
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.system.mpi import Mpi, required_mpi
from pipeline.text import pluralize

_MOST_RANKS = 65_536
_UNPRINTABLE = "holds a line break or a control character"
_NAME_IT = "Name the hardware, as in hardware=h100 hardware.count=8"
# sbatch's options that the Plan decides, and what to set instead.
_DERIVED = {
    "-N|--nodes": "launch.nodes",
    "-n|--ntasks(-per-(node|gpu))?": "parallel.tp, parallel.pp and parallel.dp",
    "-G|--gpus(-per-(node|task|socket))?|--gres=.*gpu.*": "hardware and launch.gpu_type",
    "-o|-e|--output|--error": "output_dir",
    "-W|--wait|--wrap": "launch.detach",
    "-a|--array": "a sweep with -m",
}


def under_slurm(
    launch: Launch,
    config: Config,
    layout: Layout,
    device: Device,
    gpus: int | None,
    library: Mpi | None,
    findings: Findings,
) -> Launch:
    settings, allocation = config.settings.launch, slurm.allocation_id()
    replicas = config.settings.parallel.replicas
    pmi, env, placed = "none", dict[str, str](), list[Replica]()
    try:
        slurm.require("srun")
        if layout.world_size > 1:
            mpi = library or required_mpi(layout.world_size)
            pmi, env = mpi.pmi if settings.pmi == "auto" else settings.pmi, mpi.env
            if pmi not in (offered := slurm.pmi_types()):
                cause = f"asks for `srun --mpi={pmi}`, and this Slurm offers {', '.join(offered)}"
                fixes = [{"launch.pmi": name} for name in offered if name.startswith(mpi.pmi)]
                advice = "" if fixes else "MPICH needs pmi2 and Open MPI needs pmix: install the other"
                raise Refused(config.problem("launch.pmi", cause, *fixes, advice=advice))
        if allocation:
            placed = _in_allocation(launch, config, layout, gpus, pmi)
    except Refused as refusal:  # only an obstacle to its first stage keeps a job from being submitted
        findings.obstruct("run" if slurm.on_allocated_node() else "convert", *refusal.details)
    anywhere = Replica((*slurm.srun(pmi, layout.world_size, (), None), *launch.command))
    launch = with_replicas(replace(launch, env=launch.env | env), placed or [anywhere])
    if slurm.on_allocated_node():
        return launch

    _check_hardware(config, device, findings)
    if config.settings.evaluate.tasks:
        findings.notes.append("The job uses no network, so the data of evaluate.tasks must have been downloaded.")
    if allocation:
        return replace(launch, job=SlurmJob(max(1, len(launch.hosts)), (), False, None, allocation))
    if (ranks := layout.world_size * replicas) > _MOST_RANKS:
        cause, advice = f"{ranks:,} ranks are more than a job can have", "Lower parallel.tp, parallel.pp or parallel.dp"
        raise Refused(Problem(cause, (), advice, value=ranks, limit=_MOST_RANKS))
    nodes = ranks if settings.nodes == "auto" else settings.nodes
    each = (gpus or ranks) if settings.nodes == "auto" else even_share(layout, replicas, nodes)
    room = dict.fromkeys(map(str, range(min(nodes, ranks))), min(each, gpus or each))
    filled = in_all(place(layout, replicas, room, config.cite("launch.nodes"), "Raise it, or try launch.nodes=auto."))
    if settings.nodes != "auto" and len(filled) < nodes:
        findings.notes.append(f"The ranks fill only {pluralize(len(filled), 'node')} of {config.cite('launch.nodes')}.")
    job = SlurmJob(len(filled), _options(config), settings.detach, settings.gpu_type)
    return replace(launch, ranks_per_host=max(filled.values()), job=job)


def _in_allocation(launch: Launch, config: Config, layout: Layout, gpus: int | None, pmi: str) -> list[Replica]:
    """Each replica is a step. The allocation's tasks say where the ranks belong, if it has enough of them."""
    nodes, replicas = slurm.allocated_nodes(), config.settings.parallel.replicas
    ranks = layout.world_size * replicas
    by_tasks = sum(node.tasks for node in nodes) >= ranks
    room = {node.name: node.tasks if by_tasks else node.cpus for node in nodes}
    room = {name: min(most, gpus or most) for name, most in room.items()}
    fix = f"Ask for --ntasks={ranks}{' with a GPU each' if gpus else ''}, or run this outside it."
    steps = []
    for placed in place(layout, replicas, room, f"allocation {slurm.allocation_id()}", fix):
        hosts = tuple(Host(name, taken, slurm.shell_on(name)) for name, taken in placed.items())
        # All of a node's, even if it is shared: steps that overlap and ask for a part may be given the same part.
        cpus = min(node.cpus // placed[node.name] for node in nodes if node.name in placed)
        prefix = slurm.srun(pmi, layout.world_size, hosts, max(1, cpus))
        steps.append(Replica((*prefix, *launch.command), hosts, address_for(hosts, config.settings.launch.address)))
    return steps


def _check_hardware(config: Config, device: Device, findings: Findings) -> None:
    """What a login node has says nothing of the compute nodes."""
    settings = config.settings
    if settings.hardware.name != "auto" or settings.hardware.sm:
        return
    if device.is_gpu and not device.sm:
        findings.add(Problem("cannot see the compute nodes' GPUs from here", (), _NAME_IT, "launch", "slurm"))
    elif device.is_gpu:
        findings.notes.append(f"The job is planned for the {device.name}. Set hardware= if nodes differ.")
    elif settings.backend.name == "auto" and not settings.engine:
        if slurm.has_gpus(settings.launch.partition):
            cause = "cannot see the compute nodes' hardware from here, and this machine has no GPU"
            findings.add(Problem(cause, [{"hardware": "cpu"}], _NAME_IT, "launch", "slurm"))
        findings.notes.append("Slurm offers no GPU here, so the job is planned for CPUs.")


def _options(config: Config) -> tuple[str, ...]:
    settings = config.settings.launch
    for key in ("launch.account", "launch.partition", "launch.time", "launch.gpu_type"):
        if not (config.values[key] or "").isprintable():
            raise Refused(config.problem(key, _UNPRINTABLE, advice="Remove it"))
    named = {"account": settings.account, "partition": settings.partition, "time": settings.time}
    named["cpus-per-task"] = None if settings.threads == "auto" else str(settings.threads)
    options = [f"--{name}={value}" for name, value in named.items() if value]
    for option in _more_options(config):
        for pattern, setting in _DERIVED.items():
            if re.fullmatch(f"({pattern})(=.*)?", option if option.startswith("--") else option[:2]):
                raise _bad_sbatch(config, f"has {option}, which the Plan decides", f"Remove it, and use {setting}")
        if named.get(option.partition("=")[0].lstrip("-")):
            raise _bad_sbatch(config, f"has {option}, which another launch setting gives too", "Keep one")
        if not option.isprintable():
            raise _bad_sbatch(config, _UNPRINTABLE, "Remove it")
        options.append(option)
    return tuple(options)


def _bad_sbatch(config: Config, cause: str, advice: str) -> Refused:
    return Refused(config.problem("launch.sbatch", cause, advice=advice))


def _more_options(config: Config) -> list[str]:
    """launch.sbatch, with each value joined to its option."""
    given = config.settings.launch.sbatch or ()
    if MASK in str(given):
        cause = "holds a secret, which `ps`, the job's script and Slurm's accounting would show"
        raise _bad_sbatch(config, cause, "Remove it, and export it in this shell, whose environment the job inherits")
    try:
        words = [word for text in ([given] if isinstance(given, str) else given) for word in shlex.split(text)]
    except ValueError as error:
        raise _bad_sbatch(config, f"cannot be read: {str(error).lower()}", "Write it as in a shell") from None
    options: list[str] = []
    for word in words:
        if word.startswith("-"):
            options.append(word)
        elif options and re.fullmatch(r"--[\w-]+|-\w", options[-1]):
            options[-1] += f"={word}" if options[-1].startswith("--") else word
        else:
            raise _bad_sbatch(config, f"has {word!r}, which is not an option", 'Write it as "--mem=64G --qos=short"')
    return options
