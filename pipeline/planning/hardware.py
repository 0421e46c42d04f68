"""The hardware step: chooses the backend, and the device, which is this machine's or one that `hardware` describes."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.backends import Backend, auto_backends, default_backend, get_backend, prefer_installed, rebuild_advice
from pipeline.config import Config
from pipeline.config.schema import BackendSettings, HardwareSettings
from pipeline.errors import Fix, Problem, Refused
from pipeline.evaluation.checks.baseline.baseline_run import find_baseline
from pipeline.forecast.prices import price_notes
from pipeline.launch.hosts import is_this_machine
from pipeline.planning.model import ResolvedModel
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import CPU, Device
from pipeline.spec.launch import Launch
from pipeline.spec.plan import Findings
from pipeline.store.runs import StoredRun
from pipeline.system.gpus import GpuInfo, survey_gpus
from pipeline.system.host import host_memory_bytes
from pipeline.text import GIB, pluralize


@dataclass(frozen=True)
class ResolvedHardware:
    """The result of the hardware step."""

    backend: Backend
    device: Device


def plan_hardware(config: Config, model: ResolvedModel, findings: Findings) -> ResolvedHardware:
    """Returns the backend and the device that it computes on, and adds any problem with a stated layout.

    Raises Refused if the two contradict each other, or if a GPU is only half described.
    """
    hardware = config.settings.hardware
    names_gpu = _names_a_gpu(hardware)
    if names_gpu and (hardware.sm is None or hardware.memory_gib == "auto"):
        raise Refused("A GPU is described by both hardware.sm and hardware.memory_gib. Set both, or try hardware=l4.")

    given = model.given_spec
    name = given.backend if given else model.fallback or config.settings.backend.name
    backend = _choose_backend(config, findings) if name == "auto" else get_backend(name)

    uses_gpu = backend.uses_gpu(hardware.name)
    if uses_gpu and not names_gpu and backend.defaults_to_cpu(config.settings):
        uses_gpu = False
    if (uses_gpu and hardware.name == CPU) or (names_gpu and not uses_gpu):
        device_type = "GPU" if uses_gpu else "CPU"
        cause = f"computes on a {device_type}, which contradicts {config.cite('hardware.name')}"
        raise Refused(Problem(cause, [{"hardware": "auto"}], key="backend", value=backend.name))
    device = _gpu_device(config, given) if uses_gpu else _cpu_device(hardware)
    findings.notes += price_notes(device, hardware)

    # With `parallel=auto`, the search passes over the layouts that the backend refuses.
    if not (given or config.settings.parallel.is_auto):
        backend.check_layout(config, model.model.spec, findings)
    return ResolvedHardware(backend, device)


def _names_a_gpu(hardware: HardwareSettings) -> bool:
    """Returns whether the settings describe a GPU, by a preset's name or by `hardware.sm`."""
    return hardware.name not in ("auto", CPU) or hardware.sm is not None


def _stated_memory_bytes(hardware: HardwareSettings) -> int | None:
    return None if hardware.memory_gib == "auto" else int(hardware.memory_gib * GIB)


def _cpu_device(hardware: HardwareSettings) -> Device:
    """Returns the CPU, with the stated memory or else this machine's."""
    stated_memory = _stated_memory_bytes(hardware)
    return Device(CPU, stated_memory or host_memory_bytes(), declared=stated_memory is not None)


def _gpu_device(config: Config, given: EngineSpec | None) -> Device:
    """Returns the GPU that `hardware` names, or else this machine's, or else the one that the given engine is for.

    Failing all three, returns a GPU of unknown architecture. A stated memory or count overrides what was found.
    """
    hardware = config.settings.hardware
    stated_memory = _stated_memory_bytes(hardware)
    stated_count = None if hardware.count == "auto" else hardware.count
    if _names_a_gpu(hardware):
        name = "GPU" if hardware.name == "auto" else hardware.name
        return Device(name, stated_memory, declared=True, sm=hardware.sm, count=stated_count)

    gpus = list(survey_gpus().select(config.settings.launch.devices).values())
    if not gpus:
        if given and given.target:
            name = given.target.name or "GPU"
            return Device(name, stated_memory, declared=True, sm=given.target.sm, count=stated_count)
        return Device("GPU", stated_memory, declared=True, count=stated_count)

    parallel = config.settings.parallel
    layout = given.parallel if given else parallel.layout
    used = gpus if parallel.is_auto else gpus[: layout.world_size * parallel.replicas]
    return Device(
        used[0].name,
        stated_memory or min(gpu.memory for gpu in used),
        declared=bool(stated_memory or stated_count),
        sm=used[0].sm,
        count=stated_count or len(gpus),
    )


def _choose_backend(config: Config, findings: Findings) -> Backend:
    """Returns the backend for `backend=auto`: one for the named or local GPU if possible, or else the CPU's default."""
    hardware = config.settings.hardware
    # A setting that only some backends read, such as backend.library, asks for one of those.
    changed = {name for name in BackendSettings.__struct_fields__ if config.changed(f"backend.{name}")}
    gpu_backends = auto_backends(on_gpu=True)
    candidates = [backend for backend in gpu_backends if changed <= set(backend.setting_names)] or gpu_backends

    if _names_a_gpu(hardware):
        return prefer_installed(candidates, hardware.sm)[0]
    if hardware.name != CPU:
        backend = _backend_for_local_gpu(candidates, config.settings.launch.devices, findings)
        if backend:
            return backend
    return _backend_for_cpu(config, findings)


def _backend_for_cpu(config: Config, findings: Findings) -> Backend:
    """Returns the CPU's preferred backend, or with a note the baseline's, or one that this processor can run.

    Backends round differently, so a gate could otherwise fail merely because a release has changed the default.
    """
    candidates = auto_backends(on_gpu=False)
    usable = prefer_installed(candidates, None)
    default = usable[0]
    baseline_name = _backend_of_baseline(config)
    for backend in usable[1:]:
        if backend.name == baseline_name:
            advice = f"To compare the default with the baseline, add backend={default.name}."
            findings.notes.append(f"Running with backend={backend.name}, as the baseline did. {advice}")
            return backend

    for problem in candidates[0].missing():
        findings.notes.append(f"Running with backend={default.name}, since {problem.format_cause()}.")
    return default


def _backend_of_baseline(config: Config) -> str | None:
    """Returns the name of the backend that evaluate.baseline ran on, or None if there is no readable baseline."""
    folder = find_baseline(config.settings)
    if not folder:
        return None
    try:
        return StoredRun(folder).read_plan().engine.backend
    except Refused:  # the baseline's own check reports that
        return None


def _backend_for_local_gpu(candidates: list[Backend], devices: tuple[int, ...], findings: Findings) -> Backend | None:
    """Returns the first candidate that can run on this machine's GPU, or None if none can or there is no GPU.

    Adds a note on what the candidates before it lack, or on why a driver shows no GPU.
    """
    survey = survey_gpus()
    if not survey.gpus:
        if survey.has_driver:
            findings.notes.append(f"Running on the CPU, not on a GPU. No GPU can be used: {survey.why_none}.")
        return None

    gpu = survey.first(devices) or survey.gpus[0]  # `check_devices` refuses a GPU that is not here
    lacking: list[str] = []
    for backend in prefer_installed(candidates, gpu.sm):
        problems = backend.missing(devices)
        if not problems:
            if lacking:
                findings.notes.append(f"Running with backend={backend.name}. {' '.join(lacking)}")
            return backend
        lacking += [problem.sentence() for problem in problems]
    findings.notes.append(f"Running on the CPU, not on the {gpu.name}. {' '.join(lacking)}")
    return None


def first_local_gpu(device: Device, launch: Launch) -> int | None:
    """Returns the index of the first GPU that the ranks take on this machine, or None if they take none here."""
    is_all_remote = launch.hosts and not any(is_this_machine(host.name) for host in launch.hosts)
    if not device.is_gpu or launch.job or is_all_remote:
        return None
    return launch.devices[0] if launch.devices else 0


def check_devices(config: Config, engine: EngineSpec, device: Device, launch: Launch, findings: Findings) -> None:
    """Adds a problem or an obstacle unless every rank has a GPU of its own, of the kind that the engine is for.

    Does nothing for a CPU. This machine's own GPUs are checked only with `launch=local`.
    """
    if not device.is_gpu:
        return
    backend = get_backend(engine.backend)
    if backend.gpu.engine_is_tied and not engine.target:
        return  # the backend's own rules refuse that

    hardware = config.settings.hardware
    num_ranks = launch.ranks_per_host
    has_duplicates = len(set(launch.devices)) < len(launch.devices)
    lists_too_few = 0 < len(launch.devices) < num_ranks
    if has_duplicates or lists_too_few:
        shortfall = f"{config.cite('launch.devices')} does not list so many different ones"
        findings.add(Problem(f"{_ranks_need_gpus(num_ranks)}, but {shortfall}", advice=f"List {num_ranks}"))
    elif hardware.count != "auto" and num_ranks > hardware.count:
        cause = f"{_ranks_need_gpus(num_ranks)}, but {config.cite('hardware.count')}"
        fixes = [{"hardware.count": num_ranks}, *_fewer_replicas_fixes(engine, hardware.count)]
        advice = "Use fewer ranks"
        if backend.runner.spans_hosts and config.settings.launch.name == "local":
            advice = "Use fewer ranks, or several hosts with launch=slurm or launch=hosts"
        findings.add(Problem(cause, fixes, advice, value=num_ranks, limit=hardware.count))
    elif engine.target and hardware.sm not in (None, engine.target.sm):
        cause = f"The engine was built for {engine.target}, not {device.target}"
        findings.add(Problem(cause, advice=rebuild_advice(config, engine, config.settings.engine)))
    elif config.settings.launch.name == "local" and not backend.lacks_gpu_to_plan(config, engine, device):
        most_basic = next(_local_gpu_problems(config, engine, device, launch), None)
        if most_basic:
            findings.add_obstacles("run", most_basic)


def _ranks_need_gpus(num_ranks: int) -> str:
    """Returns the start of a message about a host that has too few GPUs."""
    if num_ranks == 1:
        return "1 rank on a host needs a GPU"
    return f"{pluralize(num_ranks, 'rank')} on a host need a GPU each"


def _fewer_replicas_fixes(engine: EngineSpec, num_gpus: int) -> list[Fix]:
    """Returns the fix that runs as many replicas as these GPUs hold, or no fix if they hold none."""
    replicas = num_gpus // engine.parallel.world_size
    return [{"parallel.dp": replicas}] if replicas else []


def _local_gpu_problems(config: Config, engine: EngineSpec, device: Device, launch: Launch) -> Iterator[Problem]:
    """Yields the reasons why this machine's GPUs cannot run the ranks, the most basic first."""
    survey = survey_gpus()
    num_gpus = len(survey.gpus)
    if not num_gpus:
        cause = f"runs on a GPU, and this machine has none: {survey.why_none}"
        advice = "Run it on a machine with a GPU"
        yield Problem(cause, _cpu_fixes(config, engine), advice, key="backend", value=engine.backend)

    visible = f"this machine shows {pluralize(num_gpus, 'GPU')}"
    last_index = max(launch.devices, default=0)
    if last_index >= num_gpus:
        cause = f"names GPU {last_index}, but {visible}, numbered from 0."
        yield config.problem("launch.devices", cause, limit=num_gpus - 1)

    num_ranks = launch.ranks_per_host
    if num_ranks > num_gpus:
        one_replica = {"parallel.tp": num_gpus, "parallel.pp": 1}
        if config.changed("parallel.dp"):
            one_replica["parallel.dp"] = 1
        fixes = _fewer_replicas_fixes(engine, num_gpus) or [one_replica]
        cause = f"{_ranks_need_gpus(num_ranks)}, but {visible}"
        yield Problem(cause, fixes, "Add hosts with launch=hosts", value=num_ranks, limit=num_gpus)

    for index, gpu in list(survey.select(launch.devices).items())[:num_ranks]:
        problem = _wrong_gpu_problem(config, engine, device, index, gpu)
        if problem:
            yield problem


def _cpu_fixes(config: Config, engine: EngineSpec) -> list[Fix]:
    """Returns the fix that runs on the CPU, or no fix if the engine was given and needs a GPU."""
    if "cpu" in get_backend(engine.backend).device_types:
        return [{"hardware": CPU}]
    if config.settings.engine:
        return []
    fix = {"backend": default_backend(on_gpu=False).name}
    if engine.target:
        fix["hardware"] = CPU
    return [fix]


def _wrong_gpu_problem(config: Config, engine: EngineSpec, device: Device, index: int, gpu: GpuInfo) -> Problem | None:
    """Returns why one of this machine's GPUs is not the kind that the engine or the plan is for, or None if it is."""
    support = get_backend(engine.backend).gpu
    actual = f"GPU {index} is {gpu.target}"

    target = engine.target
    if target and (target.sm != gpu.sm or (support.engine_is_tied and not target.suits(gpu.target))):
        advice = "Try hardware=auto, with launch.devices of one kind"
        if config.settings.engine:
            advice = rebuild_advice(config, engine, config.settings.engine)
        return Problem(f"The engine is for {target}, but {actual}", advice=advice)
    if config.settings.hardware.sm not in (None, gpu.sm):
        return Problem(f"The plan is for {config.cite('hardware.name')}, but {actual}", [{"hardware": "auto"}])
    if gpu.sm < support.min_sm <= (device.sm or 0):  # the backend's own rules have seen only the first GPU
        cause = f"backend={engine.backend} needs sm{support.min_sm} or later, and {actual}"
        return Problem(cause, advice="Leave it out of launch.devices")
    return None
