"""The machine that a Plan is for: this one, or one that `hardware` describes."""

from pipeline.config.compose import Config
from pipeline.errors import Refused
from pipeline.planning.backends import rules_of
from pipeline.planning.rebuild import rebuild_advice
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import CPU, Device
from pipeline.spec.launch import Launch
from pipeline.system.gpus import Survey, survey
from pipeline.system.host import host_memory
from pipeline.text import GIB, count


def resolve_hardware(config: Config, given: EngineSpec | None, findings: Findings) -> tuple[str, Device]:
    """The backend, and the device that it computes on."""
    hardware = config.settings.hardware
    names_gpu = hardware.name not in ("auto", CPU) or hardware.sm is not None
    if names_gpu and (hardware.sm is None or hardware.memory_gib == "auto"):
        raise Refused("A GPU is described by both hardware.sm and hardware.memory_gib. Set both, or try hardware=l4.")
    backend = given.backend if given else config.settings.backend.name
    if backend == "auto":
        backend = "tensorrt" if names_gpu or (hardware.name == "auto" and _gpu_usable(findings)) else "onnxruntime"
    on_cpu = backend == "onnxruntime"
    if names_gpu if on_cpu else hardware.name == CPU:
        raise Refused(
            f"backend={backend} computes on a {'CPU' if on_cpu else 'GPU'}, which contradicts "
            f"{config.cite('hardware.name')}. Try hardware=auto."
        )

    stated_memory = None if hardware.memory_gib == "auto" else int(hardware.memory_gib * GIB)
    stated_count = None if hardware.count == "auto" else hardware.count
    if on_cpu:
        return backend, Device(CPU, stated_memory or host_memory(), declared=stated_memory is not None)
    if names_gpu:
        name = "GPU" if hardware.name == "auto" else hardware.name
        return backend, Device(name, stated_memory, True, hardware.sm, stated_count)
    if not (gpus := list(survey().chosen(config.settings.launch.devices).values())):
        built_for = given.target if given else None
        name, sm = (built_for.name, built_for.sm) if built_for else ("", None)
        return backend, Device(name or "GPU", stated_memory, True, sm, stated_count)
    used = gpus[: (given.parallel if given else config.settings.parallel).world_size]
    memory = stated_memory or min(gpu.memory for gpu in used)
    declared = bool(stated_memory or stated_count)
    return backend, Device(used[0].name, memory, declared, used[0].sm, stated_count or len(gpus))


def _gpu_usable(findings: Findings) -> bool:
    here = survey()
    if not here.has_driver:
        return False
    if lacking := rules_of("tensorrt").missing() if here.gpus else [f"No GPU can be used: {here.why_none}."]:
        passed_over = f"the {here.gpus[0].name}" if here.gpus else "a GPU"
        findings.notes.append(f"Running on the CPU, not on {passed_over}. {' '.join(lacking)}")
    return not lacking


def check_devices(config: Config, engine: EngineSpec, device: Device, launch: Launch, findings: Findings) -> None:
    """That every rank has a GPU of its own, of the kind that the engine is for."""
    if not device.is_gpu or (engine.backend == "tensorrt" and not engine.target):  # its rules refuse that
        return
    ranks, listed = launch.ranks_per_host, launch.devices
    need = f"{count(ranks, 'rank')} on a host {'needs a GPU' if ranks == 1 else 'need a GPU each'}"
    if len(set(listed)) < len(listed) or 0 < len(listed) < ranks:
        findings.add(f"{need}, but {config.cite('launch.devices')} does not list so many different ones. List {ranks}.")
    elif config.settings.hardware.count != "auto" and ranks > config.settings.hardware.count:
        findings.add(f"{need}, but {config.cite('hardware.count')}. Try hardware.count={ranks} or fewer ranks.")
    elif engine.target and config.settings.hardware.sm not in (None, engine.target.sm):
        findings.add(f"The engine was built for {engine.target}, not {device.target}. {rebuild_advice(config, engine)}")
    elif config.settings.launch.name == "local":
        findings.obstruct("run", *_lacking_here(survey(), config, engine, launch, need))


def _lacking_here(here: Survey, config: Config, engine: EngineSpec, launch: Launch, need: str) -> list[str]:
    if not here.gpus:
        return [
            f"backend={engine.backend} runs on a GPU, and this machine has none: {here.why_none}. "
            f"Run it on one that has{'' if config.settings.engine else ', or try backend=onnxruntime'}."
        ]
    shown = f"this machine shows {count(len(here.gpus), 'GPU')}"
    if max(launch.devices, default=0) >= len(here.gpus):
        return [f"{config.cite('launch.devices')} names GPU {max(launch.devices)}, but {shown}, numbered from 0."]
    if launch.ranks_per_host > len(here.gpus):
        return [f"{need}, but {shown}. Try parallel=tp1 parallel.tp={len(here.gpus)}, or launch=hosts."]
    used = list(here.chosen(launch.devices).items())[: launch.ranks_per_host]
    target = engine.target
    fix = (
        rebuild_advice(config, engine)
        if config.settings.engine
        else "Try hardware=auto, with launch.devices of one kind."
    )
    return [
        f"The engine is for {target}, but GPU {index} is {gpu.target}. {fix}"
        for index, gpu in used
        if target and not (target.suits(gpu.target) if engine.backend == "tensorrt" else target.sm == gpu.sm)
    ][:1]
