"""The layouts that the user's devices allow, and what each would miss under the load."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from msgspec import structs

from pipeline.backends import Backend, backend
from pipeline.config import Config
from pipeline.config.schema import ParallelSettings, SelectSettings
from pipeline.errors import Fix, Problem, ProblemCollector
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.forecast import Deployment, count_devices
from pipeline.forecast.gpu import Widths
from pipeline.launch.hosts import read_hosts
from pipeline.models.resolve import Model
from pipeline.planning.bounds import FORECAST_METRICS, Bound, bounds_of, forecast_metrics
from pipeline.planning.demand import Demand
from pipeline.planning.engine import engine_maker
from pipeline.planning.kv_cache import PoolBudget
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.forecast import Forecast, Range
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.system.host import host_cores
from pipeline.text import MIB, format_bytes

USUAL_HOST = 8  # GPUs
MOST_DEVICES = 256
PEAK_MEMORY = "peak_memory_mib"
_MOST_USED = 0.9  # of its capacity; beyond it, a small error in the forecast is a large one in latency
_HOPELESS = 1.1  # of a device's memory, taken by the layers' weights alone
# Distances. A layout that fits is nearer than any that does not, and one that answers than one whose queue has no end.
_TOO_LARGE, _ENDLESS, _MAYBE_ENDLESS = 1e24, 1e12, 1e9
_STAGES = (*range(1, 9), 10, 12, 16)


class Room(NamedTuple):
    """The ranks that may run: one for each GPU, or for each CPU's share of threads."""

    per_host: int | None  # None is as many as are needed
    total: int
    threads: int = 1


def room_of(config: Config, device: Device) -> Room:
    launch, cores = config.settings.launch, host_cores()
    threads = cores if launch.threads == "auto" else launch.threads
    each = len(launch.devices) or device.count if device.is_gpu else max(1, cores // threads)
    if launch.name == "hosts":
        hosts = [min(filter(None, (stated, each)), default=USUAL_HOST) for stated in read_hosts(config).values()]
        return Room(max(hosts), sum(hosts), threads)
    nodes = 1 if launch.name == "local" else None if launch.nodes == "auto" else launch.nodes
    return Room(each, each * nodes if each and nodes else MOST_DEVICES, threads)


def with_layout(config: Config, layout: Layout, replicas: int) -> Config:
    parallel = ParallelSettings(layout.tp, layout.pp, replicas)
    return replace(config, settings=structs.replace(config.settings, parallel=parallel))


def layouts(parallel: ParallelSettings, heads: int, room: Room) -> list[Layout]:
    """The smallest first. Uneven heads are left out, since the rank with the most would set the pace."""
    widths = [tp for tp in range(1, min(room.per_host or USUAL_HOST, USUAL_HOST) + 1) if heads % tp == 0]
    found = [
        Layout(tp, pp)
        for tp in (widths if parallel.tp == "auto" else [parallel.tp])
        for pp in (_STAGES if parallel.pp == "auto" else [parallel.pp])
    ]
    found.sort(key=lambda layout: (layout.world_size, layout.pp))
    # The least is always there, so that the rules for devices can say what is wrong with it.
    return found[:1] + [layout for layout in found[1:] if layout.world_size * parallel.replicas <= room.total]


def engine_at(
    config: Config, chosen: Backend, model: Model, device: Device, limits: Limits, refusals: ProblemCollector
) -> EngineSpec | None:
    """None if the backend's rules refuse the config's layout. Their reasons are added to `refusals`."""
    chosen.check_layout(config, model.spec, findings := Findings())
    if not (problems := findings.refusal().details):
        engine = engine_maker(config, chosen, model, device, findings)(limits)
        chosen.check(config, engine, structs.replace(device, memory=None), findings)  # it need not work out what fits
        problems = tuple(each for each in findings.refusal().details if str(each.key).startswith("parallel."))
    refusals.add(*problems)
    return None if problems else engine


def with_more_gpus(
    shortage: Problem, config: Config, model: Model, engine: EngineSpec, device: Device, demand: Demand
) -> Problem:
    """Advice for an engine that does not fit, by the GPUs that are here or that the user has counted."""
    if not device.is_gpu or config.settings.engine or (room := room_of(config, device)).total == MOST_DEVICES:
        return shortage
    replicas, chosen = config.settings.parallel.replicas, backend(engine.backend)
    for layout in layouts(ParallelSettings("auto", "auto"), model.spec.num_heads, room):
        fewer = min(replicas, room.total // layout.world_size)
        other = engine_at(with_layout(config, layout, fewer), chosen, model, device, engine.limits, ProblemCollector())
        if layout.world_size > engine.parallel.world_size and other and demand.fullness(other, device) <= 1:
            ways = {"parallel.tp": layout.tp, "parallel.pp": layout.pp, "parallel.dp": fewer}
            fix = {key: value for key, value in ways.items() if value != config.values[key]}
            cause = f"{shortage.cause}, and {layout.world_size} of your {room.total} would hold it"
            return shortage._replace(cause=cause, fixes=[fix, *shortage.fixes], advice="")
    if room.total == 1 or not shortage.advice:
        return shortage
    return shortage._replace(advice=f"No split over your {room.total} GPUs holds it. Use more or larger ones")


class Miss(NamedTuple):
    factor: float  # how far off it is, from 1 up
    what: str
    close: bool = False  # the forecast's range reaches what was asked
    fix: Fix | None = None  # asks for no more than it gives
    by_replicas: bool = True  # more of them lessen it
    advice: str = ""  # where a faster GPU would not help


@dataclass(frozen=True)
class Trial:
    deployment: Deployment
    forecast: Forecast | None
    metrics: dict[str, Range]
    misses: list[Miss]

    @property
    def ranks(self) -> int:
        return self.deployment.engine.parallel.world_size * self.deployment.replicas

    @property
    def distance(self) -> float:
        return max((miss.factor for miss in self.misses), default=1)


def held_bounds(select: SelectSettings, chosen: Backend) -> list[Bound]:
    """Those that take part in the choice. A paged KV cache grows beyond the memory that is counted for it."""
    known = FORECAST_METRICS if chosen.paged else FORECAST_METRICS | {PEAK_MEMORY}
    return [bound for bound in bounds_of(select) if bound.metric in known]


def trials(engine: EngineSpec, device: Device, room: Room, demand: Demand) -> Callable[[int], Trial]:
    """Of this engine's layout, by the number of replicas."""
    bounds = held_bounds(demand.settings.select, backend(engine.backend))
    least = int(Widths.of(engine).layers(engine.model) / engine.parallel.world_size)

    @cache
    def needed(limits: Limits, ranks_here: int) -> int:
        if device.memory and least > _HOPELESS * device.memory:  # which saves counting each rank's tensors
            return least
        return demand.needed(structs.replace(engine, limits=limits), structs.replace(device, ranks=ranks_here))

    @cache
    def trial(replicas: int) -> Trial:
        ranks_here = min(engine.parallel.world_size * replicas, room.per_host or MOST_DEVICES)
        here, there = structs.replace(device, ranks=ranks_here), device.memory or math.inf

        def taken(limits: Limits) -> int:
            return needed(limits, 1 if device.is_gpu else ranks_here)

        def deployed(limits: Limits) -> Deployment:
            limited = structs.replace(engine, limits=limits)
            return demand.deployment(limited, here, replicas, room.threads, taken(limits))

        deployment = deployed(limits := demand.limits(deployed, lambda limits: taken(limits) / there))
        used, stated = taken(limits), demand.settings.limits.kv_cache_tokens
        if stated != "auto" and (budget := PoolBudget.of(deployment.engine, here, used)):
            deployment = deployment._replace(kv_cache_tokens=budget.pool.in_whole_blocks(stated))
            used = budget.needed_with(stated)
        if used > there:
            what = f"it needs at least {format_bytes(used)} on a {'GPU' if device.is_gpu else 'host'} of {format_bytes(there)}"
            return Trial(deployment, None, {}, [Miss(_TOO_LARGE * used / there, what, by_replicas=False)])
        forecast = demand.forecast(deployment)
        metrics = forecast_metrics(forecast, count_devices(deployment)) if forecast else {}
        metrics[PEAK_MEMORY] = Range(*[used / MIB / (1 if device.is_gpu else ranks_here)] * 3)
        misses = list(_overloaded(deployment, demand, forecast))
        if forecast and any(bound.metric not in metrics for bound in bounds):  # there is no first token to time
            misses = [miss._replace(factor=_ENDLESS * miss.factor) for miss in misses]
        misses += [miss for each in bounds if each.metric in metrics and (miss := _missed(each, metrics, forecast))]
        return Trial(deployment, forecast, metrics, misses)

    return trial


def _overloaded(deployment: Deployment, demand: Demand, forecast: Forecast | None) -> Iterator[Miss]:
    if not (load := demand.stated):
        return
    places, share = (
        demand.forecaster.max_running(deployment, load),
        math.ceil((load.concurrency or 0) / deployment.replicas),
    )
    if places < share:
        fix = {"evaluate.concurrency": places * deployment.replicas}
        yield Miss(share / places, f"a replica has room for {places:,} of its {share:,} requests", fix=fix)
    if forecast and load.arrival_rate and (used := forecast.capacity_used or 0) > _MOST_USED:
        close = used / _MOST_USED <= forecast.tpot_ms.expected / forecast.tpot_ms.low
        what = f"the load takes {used:.0%} of its capacity, over the {_MOST_USED:.0%} allowed"
        yield Miss(used / _MOST_USED, what, close)


def _missed(bound: Bound, metrics: dict[str, Range], forecast: Forecast | None) -> Miss | None:
    figures = metrics[bound.metric]
    if not (what := bound.describe_miss({bound.metric: figures.expected})):
        return None
    if forecast and math.isinf(figures.expected):
        used = forecast.capacity_used or 1
        what = f"{bound.metric} has no bound, since at {used:.0%} of its capacity the queue may grow without end"
        return Miss(_MAYBE_ENDLESS * used, what, close=figures.low <= bound.limit)
    low, high = sorted((figures.expected, bound.limit))
    eased = math.ceil(high) if bound.side == "max" else math.floor(100 * low) / 100
    by_replicas = bound.metric.endswith(("_ms", PEAK_MEMORY) if bound.side == "max" else "_per_s")
    miss = Miss(
        high / max(low, 1e-3), what, figures.low <= bound.limit <= figures.high, {bound.key: eased}, by_replicas
    )
    is_total = bound.asks_throughput and bound.metric != THROUGHPUT_PER_DEVICE
    if is_total and forecast and forecast.load.arrival_rate and figures.expected == figures.high:
        return miss._replace(advice="That is all that arrives, so raise evaluate.arrival_rate")
    return miss
