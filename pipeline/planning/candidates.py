"""The layouts that the user's devices and the backend's rules allow."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from pipeline.backends import Backend, get_backend
from pipeline.config import Config
from pipeline.config.schema import HardwareSettings, ParallelSettings
from pipeline.errors import Problem, Refused
from pipeline.launch.hosts import read_hosts
from pipeline.models.resolve import Model
from pipeline.models.sizes import model_sizes
from pipeline.planning.demand import Demand
from pipeline.planning.engine import engine_factory
from pipeline.planning.fit import Alternative, find_fixes
from pipeline.planning.hardware import ResolvedHardware
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.hardware import USUAL_GPUS_PER_HOST, Device
from pipeline.spec.model import Layout, ModelSpec
from pipeline.spec.plan import Findings
from pipeline.system.host import host_cores

MAX_RANKS = 256  # the most ranks to consider when the number of devices is not known
_PP_CHOICES = (*range(1, 9), 10, 12, 16)
_MAX_TP = 16  # beyond this, the all-reduces cost more than the smaller products save
_MAX_EP = 64


class DeviceBudget(NamedTuple):
    """How many ranks may run: one for each GPU, or for each share of a CPU's cores."""

    ranks_per_host: int | None  # None means that there is no limit
    total_ranks: int
    threads: int = 1  # the threads of each rank
    has_nvlink: bool = False

    @property
    def host_capacity(self) -> int:
        """Returns the most ranks on a host. GPUs that are not counted are taken to come in the usual hosts."""
        return self.ranks_per_host or USUAL_GPUS_PER_HOST


def device_budget(config: Config, device: Device, backend: Backend) -> DeviceBudget:
    """Returns how many ranks the hosts in the `launch` settings can run.

    The total is MAX_RANKS where the GPUs or the nodes are not counted. Raises Refused for a bad list of hosts.
    """
    launch = config.settings.launch
    cores = host_cores()
    threads = cores if launch.threads == "auto" else launch.threads
    num_gpus = len(launch.devices) or device.count
    per_host = num_gpus if device.is_gpu else max(1, cores // threads)
    has_nvlink = device.is_gpu and config.settings.hardware.link == "nvlink"

    if not backend.runner.spans_hosts:
        return DeviceBudget(per_host or USUAL_GPUS_PER_HOST, per_host or USUAL_GPUS_PER_HOST, threads, has_nvlink)
    if launch.name == "hosts":
        by_host = []
        for slots in read_hosts(config).values():
            known_limits = [limit for limit in (slots, per_host) if limit]
            by_host.append(min(known_limits, default=USUAL_GPUS_PER_HOST))
        return DeviceBudget(max(by_host), sum(by_host), threads, has_nvlink)

    num_nodes = 1 if launch.name == "local" else launch.nodes
    if not per_host or num_nodes == "auto":
        return DeviceBudget(per_host, MAX_RANKS, threads, has_nvlink)
    return DeviceBudget(per_host, per_host * num_nodes, threads, has_nvlink)


def largest_budget(budget: DeviceBudget, hardware: HardwareSettings, backend: Backend) -> DeviceBudget:
    """Returns the most GPUs that the backend could use, on the largest hosts that are built with this GPU."""
    per_host = budget.host_capacity
    if not hardware.nvlink_gpus:  # a rack's hosts come in one size
        per_host = max(per_host, USUAL_GPUS_PER_HOST)
    return budget._replace(ranks_per_host=per_host, total_ranks=MAX_RANKS if backend.runner.spans_hosts else per_host)


def with_layout(config: Config, layout: Layout, replicas: int) -> Config:
    """Returns the config with these `parallel` settings. A stated `parallel.ep` stays, for its rules to check."""
    parallel = ParallelSettings(layout.tp, layout.pp, replicas, ep=config.settings.parallel.ep or layout.ep > 1)
    return replace(config, settings=structs.replace(config.settings, parallel=parallel))


def candidate_layouts(parallel: ParallelSettings, num_heads: int, budget: DeviceBudget) -> list[Layout]:
    """Returns the layouts within the budget that keep the stated `parallel` settings, the smallest first.

    The smallest is returned even if it exceeds the budget, so that `check_devices` can say what is wrong with it.
    """
    tp_choices = _tp_choices(num_heads, budget) if parallel.tp == "auto" else [parallel.tp]
    pp_choices = _PP_CHOICES if parallel.pp == "auto" else [parallel.pp]

    layouts = [Layout(tp, pp) for tp in tp_choices for pp in pp_choices]
    smallest, *larger = sorted(layouts, key=lambda layout: (layout.world_size, layout.pp))
    return [smallest, *(layout for layout in larger if _suits_hosts(layout, parallel, budget))]


def _tp_choices(num_heads: int, budget: DeviceBudget) -> list[int]:
    """Returns the degrees of tensor parallelism to try. A group that leaves its host takes whole hosts."""
    capacity = budget.host_capacity
    choices = list(range(1, min(capacity, USUAL_GPUS_PER_HOST) + 1))
    if budget.has_nvlink:  # hosts of PCIe cards seldom have a network that could carry the all-reduces
        choices += range(2 * capacity, _MAX_TP + 1, capacity)
    # Uneven splits of the heads are left out, since the rank with the most heads would set the pace.
    return [tp for tp in choices if num_heads % tp == 0]


def min_ranks(layout: Layout, parallel: ParallelSettings) -> int:
    """Returns the fewest ranks that the layout runs on. Expert parallelism fixes the number of replicas."""
    if layout.ep > 1:
        return layout.ep * layout.pp
    return layout.world_size * parallel.replicas


def _suits_hosts(layout: Layout, parallel: ParallelSettings, budget: DeviceBudget) -> bool:
    """Returns whether the layout is within the budget, and strands no GPUs of the hosts that it takes."""
    if min_ranks(layout, parallel) > budget.total_ranks:
        return False
    joined_ranks = max(layout.tp, layout.ep) * layout.pp
    capacity = budget.host_capacity
    if joined_ranks > capacity:
        return joined_ranks % capacity == 0 or budget.total_ranks < MAX_RANKS  # given hosts are used as they are
    if budget.has_nvlink and parallel.tp == parallel.pp == "auto":
        # Such GPUs come by the board. Five or seven of its eight save nothing, and are left with little KV cache.
        return joined_ranks.bit_count() == 1 or capacity % joined_ranks == 0
    return True


def with_expert_parallelism(
    layouts: list[Layout], config: Config, model: ModelSpec, budget: DeviceBudget
) -> list[Layout]:
    """Returns the layouts and their variants with expert parallelism, or only those that `parallel.ep` asks for.

    The smallest come first. If no variant is what was asked, returns the first layout, for the rules to refuse.
    """
    parallel = config.settings.parallel
    mixture = model_sizes(model).largest_mixture
    if not mixture or (config.stated("parallel.ep") and not parallel.has_ep):
        return layouts

    variants = []
    for layout in layouts:
        if layout.pp > 1 and parallel.pp == "auto" and not parallel.has_ep:
            continue  # more replicas divide the experts as more stages would
        for ep in _ep_choices(layout.tp, parallel, mixture.num_experts):
            variants.append(structs.replace(layout, ep=ep))

    candidates = [variant for variant in variants if _suits_hosts(variant, parallel, budget)]
    if not parallel.has_ep:
        candidates = layouts + candidates
    return sorted(candidates, key=lambda layout: (min_ranks(layout, parallel), layout.pp)) or layouts[:1]


def _ep_choices(tp: int, parallel: ParallelSettings, num_experts: int) -> list[int]:
    """Returns the numbers of ranks, each tp × dp, that the experts may be divided over. Ours divide them evenly."""
    if parallel.has_ep and not isinstance(parallel.ep, bool):
        matches = parallel.ep % tp == 0 and parallel.dp in ("auto", parallel.ep // tp)
        return [parallel.ep] if matches else []
    choices = range(tp, _MAX_EP + 1, tp) if parallel.dp == "auto" else [tp * parallel.dp]
    return [ep for ep in choices if ep > 1 and num_experts % ep == 0]


def replica_counts(engine: EngineSpec, parallel: ParallelSettings, budget: DeviceBudget) -> list[int]:
    """Returns the numbers of replicas to try, in order: those that the backend can start on as few hosts as hold them.

    The list is never empty, so that the plan's own checks can say why a stated number cannot start.
    """
    layout = engine.parallel
    if parallel.dp != "auto":
        return [parallel.dp]
    if layout.ep > 1 or parallel.has_ep:
        return [max(1, layout.ep // layout.tp)]

    runner = get_backend(engine.backend).runner
    capacity = budget.host_capacity

    def can_start(replicas: int) -> bool:
        num_ranks = replicas * layout.world_size
        per_host = runner.ranks_per_host(engine.model, layout, replicas, capacity)
        return bool(per_host and math.ceil(num_ranks / per_host) == math.ceil(num_ranks / capacity))

    max_replicas = min(budget.total_ranks, MAX_RANKS) // layout.world_size
    return [replicas for replicas in range(1, max_replicas + 1) if can_start(replicas)] or [1]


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
    findings.add(*findings.doubts)
    layout_problems = [problem for problem in findings.refusal().details if str(problem.key).startswith("parallel.")]
    if layout_problems:
        raise Refused(*layout_problems)
    return engine


def suggest_more_gpus(
    problem: Problem, config: Config, model: Model, engine: EngineSpec, device: Device, demand: Demand
) -> Problem:
    """Returns the memory `problem`, with a first fix that splits the engine over more GPUs if any such split fits.

    If none fits, or the GPUs are not counted, only the advice may change. For a CPU or a given engine, nothing does.
    """
    if not device.is_gpu or config.settings.engine:
        return problem
    budget = device_budget(config, device, get_backend(engine.backend))
    num_gpus = budget.total_ranks
    launch = config.settings.launch
    is_counted = device.count or launch.devices or launch.name == "hosts"
    if num_gpus == MAX_RANKS or not is_counted:  # the GPUs are neither here nor counted
        if not problem.advice:
            return problem
        return problem._replace(advice="Let parallel=auto find how many GPUs hold it, or use a larger GPU")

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
        if not isinstance(config.settings.parallel.ep, bool) and config.settings.parallel.has_ep:
            settings["parallel.ep"] = layout.tp * replicas
        yield Alternative({key: value for key, value in settings.items() if value != config.values[key]}, larger)
