"""The layouts that the user's devices and the backend's rules allow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from pipeline.backends import get_backend
from pipeline.config import Config
from pipeline.config.schema import ParallelSettings
from pipeline.errors import Problem, Refused
from pipeline.launch.hosts import read_hosts
from pipeline.models.resolve import Model
from pipeline.planning.demand import Demand
from pipeline.planning.engine import engine_factory
from pipeline.planning.fit import Alternative, find_fixes
from pipeline.planning.hardware import ResolvedHardware
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.system.host import host_cores

USUAL_GPUS_PER_HOST = 8
MAX_RANKS = 256  # the most ranks to consider when the number of devices is not known
_PP_CHOICES = (*range(1, 9), 10, 12, 16)


class DeviceBudget(NamedTuple):
    """How many ranks may run: one for each GPU, or for each share of a CPU's cores."""

    ranks_per_host: int | None  # None means that there is no limit
    total_ranks: int
    threads: int = 1  # the threads of each rank


def device_budget(config: Config, device: Device) -> DeviceBudget:
    """Returns how many ranks the hosts in the `launch` settings can run.

    The total is MAX_RANKS where the GPUs or the nodes are not counted. Raises Refused for a bad list of hosts.
    """
    launch = config.settings.launch
    cores = host_cores()
    threads = cores if launch.threads == "auto" else launch.threads
    num_gpus = len(launch.devices) or device.count
    per_host = num_gpus if device.is_gpu else max(1, cores // threads)

    if launch.name == "hosts":
        by_host = []
        for slots in read_hosts(config).values():
            known_limits = [limit for limit in (slots, per_host) if limit]
            by_host.append(min(known_limits, default=USUAL_GPUS_PER_HOST))
        return DeviceBudget(max(by_host), sum(by_host), threads)

    num_nodes = 1 if launch.name == "local" else launch.nodes
    if not per_host or num_nodes == "auto":
        return DeviceBudget(per_host, MAX_RANKS, threads)
    return DeviceBudget(per_host, per_host * num_nodes, threads)


def with_layout(config: Config, layout: Layout, replicas: int) -> Config:
    """Returns the config with these `parallel` settings."""
    parallel = ParallelSettings(layout.tp, layout.pp, replicas)
    return replace(config, settings=structs.replace(config.settings, parallel=parallel))


def candidate_layouts(parallel: ParallelSettings, num_heads: int, budget: DeviceBudget) -> list[Layout]:
    """Returns the layouts within the budget that keep the stated `parallel` settings, the smallest first.

    The smallest is returned even if it exceeds the budget, so that `check_devices` can say what is wrong with it.
    """
    if parallel.tp == "auto":
        max_tp = min(budget.ranks_per_host or USUAL_GPUS_PER_HOST, USUAL_GPUS_PER_HOST)
        # Uneven splits of the heads are left out, since the rank with the most heads would set the pace.
        tp_choices = [tp for tp in range(1, max_tp + 1) if num_heads % tp == 0]
    else:
        tp_choices = [parallel.tp]
    pp_choices = _PP_CHOICES if parallel.pp == "auto" else [parallel.pp]

    layouts = [Layout(tp, pp) for tp in tp_choices for pp in pp_choices]
    smallest, *larger = sorted(layouts, key=lambda layout: (layout.world_size, layout.pp))
    return [smallest, *(layout for layout in larger if layout.world_size * parallel.replicas <= budget.total_ranks)]


def engine_for_layout(config: Config, model: Model, hardware: ResolvedHardware, limits: Limits) -> EngineSpec:
    """Returns the engine with the config's layout. Raises Refused if the backend's rules refuse that layout.

    Problems with any other setting are dropped.
    """
    settings = config.settings
    findings = Findings()
    hardware.backend.check_layout(config, model.spec, findings)
    findings.check()

    make_engine = engine_factory(config, model, hardware, settings.dtype, settings.parallel.layout, findings)
    engine = make_engine(limits)
    any_memory = structs.replace(hardware.device, memory=None)  # so that the rules need not work out what fits
    hardware.backend.check_engine(config, engine, any_memory, findings, settings.engine)
    layout_problems = [problem for problem in findings.refusal().details if str(problem.key).startswith("parallel.")]
    if layout_problems:
        raise Refused(*layout_problems)
    return engine


def suggest_more_gpus(
    problem: Problem, config: Config, model: Model, engine: EngineSpec, device: Device, demand: Demand
) -> Problem:
    """Returns the memory `problem`, with a first fix that splits the engine over more GPUs if any such split fits.

    If none fits, the advice may say so. For a CPU, a given engine or uncounted GPUs, the problem is unchanged.
    """
    if not device.is_gpu or config.settings.engine:
        return problem
    budget = device_budget(config, device)
    num_gpus = budget.total_ranks
    if num_gpus == MAX_RANKS:  # the GPUs are neither here nor counted
        return problem

    alternatives = _larger_layouts(config, model, engine, device, budget)
    found = find_fixes(alternatives, lambda other: demand.fits(other, device))
    if found:
        fix, larger = found[0]
        cause = f"{problem.cause}, and {larger.parallel.world_size} of your {num_gpus} would hold it"
        return problem._replace(cause=cause, fixes=[fix, *problem.fixes], advice="")
    if num_gpus == 1 or not problem.advice:
        return problem
    return problem._replace(advice=f"No split over your {num_gpus} GPUs holds it. Use more or larger ones")


def _larger_layouts(
    config: Config, model: Model, engine: EngineSpec, device: Device, budget: DeviceBudget
) -> Iterator[Alternative]:
    """Yields the engine split over ever more ranks, with fewer replicas where the budget has no room for them all."""
    hardware = ResolvedHardware(get_backend(engine.backend), device)
    for layout in candidate_layouts(ParallelSettings("auto", "auto"), model.spec.num_heads, budget):
        if layout.world_size <= engine.parallel.world_size:
            continue
        replicas = min(config.settings.parallel.replicas, budget.total_ranks // layout.world_size)
        try:
            larger_config = with_layout(config, layout, replicas)
            larger = engine_for_layout(larger_config, model, hardware, engine.limits)
        except Refused:
            continue
        settings = {"parallel.tp": layout.tp, "parallel.pp": layout.pp, "parallel.dp": replicas}
        yield Alternative({key: value for key, value in settings.items() if value != config.values[key]}, larger)
