"""The machine that a Plan is for: this one, or one that `hardware` describes."""

from collections.abc import Iterator
from itertools import islice

from pipeline.backends import Backend, auto_backends, backend, default_backend, installed_for
from pipeline.config import Config
from pipeline.config.schema import BackendSettings
from pipeline.errors import Fix, Problem, Refused
from pipeline.launch.hosts import is_this_machine
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import CPU, Device
from pipeline.spec.launch import Launch
from pipeline.spec.plan import Findings
from pipeline.system.gpus import GpuSurvey, survey_gpus
from pipeline.system.host import host_memory_bytes
from pipeline.text import GIB, pluralize


def resolve_hardware(config: Config, given: EngineSpec | None, findings: Findings) -> tuple[Backend, Device]:
    """The backend, and the device that it computes on."""
    hardware = config.settings.hardware
    names_gpu = hardware.name not in ("auto", CPU) or hardware.sm is not None
    if names_gpu and (hardware.sm is None or hardware.memory_gib == "auto"):
        raise Refused("A GPU is described by both hardware.sm and hardware.memory_gib. Set both, or try hardware=l4.")
    if (name := given.backend if given else config.settings.backend.name) == "auto":
        chosen = _automatic_backend(config, findings, names_gpu=names_gpu)
    else:
        chosen = backend(name)
    on_gpu = chosen.computes_on_gpu(hardware.name)
    if hardware.name == CPU if on_gpu else names_gpu:
        cause = f"computes on a {'GPU' if on_gpu else 'CPU'}, which contradicts {config.cite('hardware.name')}"
        raise Refused(Problem(cause, [{"hardware": "auto"}], "", "backend", chosen.name))
    stated_memory = None if hardware.memory_gib == "auto" else int(hardware.memory_gib * GIB)
    stated_count = None if hardware.count == "auto" else hardware.count
    if not on_gpu:
        return chosen, Device(CPU, stated_memory or host_memory_bytes(), declared=stated_memory is not None)
    if names_gpu:
        name = "GPU" if hardware.name == "auto" else hardware.name
        return chosen, Device(name, stated_memory, True, hardware.sm, stated_count)
    if not (gpus := list(survey_gpus().select(config.settings.launch.devices).values())):
        built_for = given.target if given else None
        name, sm = (built_for.name, built_for.sm) if built_for else ("", None)
        return chosen, Device(name or "GPU", stated_memory, True, sm, stated_count)
    parallel = config.settings.parallel
    ranks = (given.parallel if given else parallel.layout).world_size * parallel.replicas
    used = gpus if parallel.is_auto else gpus[:ranks]
    memory = stated_memory or min(gpu.memory for gpu in used)
    declared = bool(stated_memory or stated_count)
    return chosen, Device(used[0].name, memory, declared, used[0].sm, stated_count or len(gpus))


def _automatic_backend(config: Config, findings: Findings, *, names_gpu: bool) -> Backend:
    hardware, on_cpu = config.settings.hardware, default_backend(on_gpu=False)
    # A setting that only one of them reads, such as backend.library, asks for that one.
    changed = {name for name in BackendSettings.__struct_fields__ if config.changed(f"backend.{name}")}
    candidates = auto_backends(on_gpu=True)
    candidates = [each for each in candidates if changed <= set(each.reads)] or candidates
    if names_gpu:
        return installed_for(candidates, hardware.sm)[0]
    if hardware.name == CPU:
        return on_cpu
    return _for_this_gpu(candidates, config.settings.launch.devices, findings) or on_cpu


def _for_this_gpu(candidates: list[Backend], devices: tuple[int, ...], findings: Findings) -> Backend | None:
    """Returns the preferred backend that can run on this machine's GPU. A note says what keeps any from it."""
    here = survey_gpus()
    if not here.gpus:
        if here.has_driver:
            findings.notes.append(f"Running on the CPU, not on a GPU. No GPU can be used: {here.why_none}.")
        return None
    gpu = here.first(devices) or here.gpus[0]  # `check_devices` refuses a GPU that is not here
    lacking = []
    for each in installed_for(candidates, gpu.sm):
        if problems := each.missing(devices):
            lacking += [problem.sentence() for problem in problems]
            continue
        if lacking:
            findings.notes.append(f"Running with backend={each.name}. {' '.join(lacking)}")
        return each
    findings.notes.append(f"Running on the CPU, not on the {gpu.name}. {' '.join(lacking)}")
    return None


def gpu_here(device: Device, launch: Launch) -> int | None:
    """Returns the first GPU that the ranks take on this machine, if they take any."""
    elsewhere = launch.hosts and not any(is_this_machine(host.name) for host in launch.hosts)
    if not device.is_gpu or launch.job or elsewhere:
        return None
    return launch.devices[0] if launch.devices else 0


def check_devices(config: Config, engine: EngineSpec, device: Device, launch: Launch, findings: Findings) -> None:
    """That every rank has a GPU of its own, of the kind that the engine is for."""
    chosen, hardware = backend(engine.backend), config.settings.hardware
    if not device.is_gpu or (chosen.tied_to_gpu and not engine.target):  # its rules refuse that
        return
    ranks, listed = launch.ranks_per_host, launch.devices
    need = f"{pluralize(ranks, 'rank')} on a host {'needs a GPU' if ranks == 1 else 'need a GPU each'}"
    if len(set(listed)) < len(listed) or 0 < len(listed) < ranks:
        findings.add(f"{need}, but {config.cite('launch.devices')} does not list so many different ones. List {ranks}.")
    elif hardware.count != "auto" and ranks > hardware.count:
        cause = f"{need}, but {config.cite('hardware.count')}"
        fixes = [{"hardware.count": ranks}, *_fewer_replicas(engine, hardware.count)]
        findings.add(Problem(cause, fixes, "Use fewer ranks", None, ranks, hardware.count))
    elif engine.target and hardware.sm not in (None, engine.target.sm):
        cause = f"The engine was built for {engine.target}, not {device.target}"
        findings.add(Problem(cause, (), chosen.rebuild_advice(config, engine)))
    elif config.settings.launch.name == "local":
        findings.add_obstacles("run", *islice(_lacking_here(survey_gpus(), config, engine, device, launch, need), 1))


def _fewer_replicas(engine: EngineSpec, gpus: int) -> list[Fix]:
    return [{"parallel.dp": fitting}] if (fitting := gpus // engine.parallel.world_size) else []


def _lacking_here(
    here: GpuSurvey, config: Config, engine: EngineSpec, device: Device, launch: Launch, need: str
) -> Iterator[Problem]:
    """The most basic first."""
    chosen, given, gpus = backend(engine.backend), config.settings.engine, len(here.gpus)
    if not gpus:
        cause = f"runs on a GPU, and this machine has none: {here.why_none}"
        fixes: list[Fix] = []
        if chosen.also_on_cpu:
            fixes.append({"hardware": CPU})
        elif not given:
            fixes.append({"backend": default_backend(on_gpu=False).name} | ({"hardware": CPU} if engine.target else {}))
        yield Problem(cause, fixes, "Run it on a machine with a GPU", "backend", chosen.name)
    shown = f"this machine shows {pluralize(gpus, 'GPU')}"
    if (last := max(launch.devices, default=0)) >= gpus:
        yield config.problem("launch.devices", f"names GPU {last}, but {shown}, numbered from 0.", limit=gpus - 1)
    if launch.ranks_per_host > gpus:
        one = {"parallel.tp": gpus, "parallel.pp": 1} | dict.fromkeys(config.changed("parallel.dp"), 1)
        fixes = _fewer_replicas(engine, gpus) or [one]
        yield Problem(f"{need}, but {shown}", fixes, "Add hosts with launch=hosts", None, launch.ranks_per_host, gpus)
    for index, gpu in list(here.select(launch.devices).items())[: launch.ranks_per_host]:
        if (target := engine.target) and not (target.suits(gpu.target) if chosen.tied_to_gpu else target.sm == gpu.sm):
            advice = (
                chosen.rebuild_advice(config, engine) if given else "Try hardware=auto, with launch.devices of one kind"
            )
            yield Problem(f"The engine is for {target}, but GPU {index} is {gpu.target}", (), advice)
        elif config.settings.hardware.sm not in (None, gpu.sm):
            cause = f"The plan is for {config.cite('hardware.name')}, but GPU {index} is {gpu.target}"
            yield Problem(cause, [{"hardware": "auto"}])
        elif gpu.sm < chosen.oldest_sm <= (device.sm or 0):  # the backend's rules have seen only the first GPU
            cause = f"backend={chosen.name} needs sm{chosen.oldest_sm} or later, and GPU {index} is {gpu.target}"
            yield Problem(cause, (), "Leave it out of launch.devices")
