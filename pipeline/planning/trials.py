"""Tries one layout under the load, with any number of replicas, and says what each trial would miss."""

import copy
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from msgspec.structs import replace

from pipeline.backends import Backend, get_backend
from pipeline.config.schema import SelectSettings
from pipeline.errors import Fix
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.forecast import Deployment, count_devices
from pipeline.forecast.gpu import layer_weight_bytes
from pipeline.planning.bounds import FORECAST_METRICS, Bound, bounds_of, forecast_metrics
from pipeline.planning.candidates import MAX_RANKS, DeviceBudget, replica_counts
from pipeline.planning.demand import Demand
from pipeline.planning.kv_cache import PoolBudget
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.forecast import Candidate, Forecast, Range
from pipeline.spec.hardware import Device
from pipeline.text import MIB, format_bytes

PEAK_MEMORY = "peak_memory_mib"
DISTANCE_TOLERANCE = 1.05  # trials whose distances differ by less than this factor count as equally near
_MAX_CAPACITY_USED = 0.9  # beyond this, a small error in the forecast is a large one in latency
_HOPELESS_WEIGHT_SHARE = 1.1  # layer weights beyond this share of a device's memory surely do not fit
# These multiply a miss's factor. So a layout that fits is nearer than any that does not, and one that answers is
# nearer than any whose queue grows without end.
_TOO_LARGE_PENALTY = 1e24
_ENDLESS_QUEUE_PENALTY = 1e12
_MAYBE_ENDLESS_QUEUE_PENALTY = 1e9


class Miss(NamedTuple):
    """One way in which a deployment fails the load, or a bound of `select`."""

    factor: float  # how far off the deployment is, from 1 up
    description: str
    is_close: bool = False  # the forecast's range reaches what was asked
    fix: Fix | None = None  # overrides that ask for no more than the deployment gives
    replicas_help: bool = True  # whether more replicas would lessen the miss
    advice: str = ""  # what to do instead, if a faster GPU would not help


@dataclass(frozen=True)
class LayoutTrial:
    """What a layout with some number of replicas is forecast to do."""

    deployment: Deployment
    forecast: Forecast | None
    metrics: dict[str, Range]  # by metric name; empty if the engine does not fit
    misses: list[Miss]

    @property
    def num_ranks(self) -> int:
        return self.deployment.engine.parallel.world_size * self.deployment.replicas

    @property
    def distance(self) -> float:
        """Returns the factor of the worst miss, or 1 if there is none."""
        return max((miss.factor for miss in self.misses), default=1)

    @property
    def needs_more_replicas(self) -> bool:
        """Returns whether the trial has a miss that more replicas would lessen."""
        return any(miss.replicas_help for miss in self.misses)

    def describe_misses(self) -> str:
        return "; ".join(miss.description for miss in self.misses)

    def as_candidate(self) -> Candidate:
        """Returns the layout and its devices, as a Plan stores them."""
        layout = self.deployment.engine.parallel
        return Candidate(layout.tp, layout.pp, self.deployment.replicas, count_devices(self.deployment), ep=layout.ep)


def forecastable_bounds(select: SelectSettings, backend: Backend) -> list[Bound]:
    """Returns the bounds that can take part in the choice of a layout."""
    metrics = set(FORECAST_METRICS)
    if not backend.runner.is_paged:  # a paged KV cache grows beyond the memory that is counted for it
        metrics.add(PEAK_MEMORY)
    return [bound for bound in bounds_of(select) if bound.metric in metrics]


class ReplicaTrials:
    """The trials of one engine's layout, by the number of replicas. Each is made once, when it is first needed."""

    def __init__(self, engine: EngineSpec, device: Device, budget: DeviceBudget, demand: Demand) -> None:
        self._engine = engine
        self._device = device
        self._budget = budget
        self._demand = demand
        self._bounds = forecastable_bounds(demand.settings.select, get_backend(engine.backend))
        self._max_tpot: Bound | None = None
        self._trials: dict[int, LayoutTrial] = {}
        self._unbounded_trials: dict[int, LayoutTrial] = {}  # without `_max_tpot`, so that `within` can share them
        self._required_bytes_cache: dict[tuple[Limits, int], int] = {}

        self.world_size = engine.parallel.world_size
        sharing_ranks = max(engine.parallel.tp, engine.parallel.ep) * engine.parallel.pp
        self._weight_bytes_per_rank = int(layer_weight_bytes(engine) / sharing_ranks)
        self.replica_counts = replica_counts(engine, demand.settings.parallel, budget)

    def within(self, max_tpot_ms: float | None) -> Self:
        """Returns these trials, with one more miss for those whose tokens take longer than this."""
        bounded = copy.copy(self)
        bounded._max_tpot = Bound("tpot_ms", "max", max_tpot_ms) if max_tpot_ms else None
        bounded._trials = {}
        return bounded

    def trial(self, replicas: int) -> LayoutTrial:
        """Returns the trial with this many replicas."""
        if replicas not in self._unbounded_trials:
            self._unbounded_trials[replicas] = self._make_trial(replicas)
        if replicas not in self._trials:
            self._trials[replicas] = self._held_to_max_tpot(self._unbounded_trials[replicas])
        return self._trials[replicas]

    def _held_to_max_tpot(self, trial: LayoutTrial) -> LayoutTrial:
        """Returns the trial, with a miss if its tokens are too slow."""
        if not (self._max_tpot and trial.forecast):
            return trial
        miss = _bound_miss(self._max_tpot, trial.forecast.tpot_ms, trial.forecast)
        if not miss:
            return trial
        return LayoutTrial(trial.deployment, trial.forecast, trial.metrics, [*trial.misses, miss])

    def counts_below(self, num_ranks: int) -> list[int]:
        """Returns the allowed numbers of replicas that take fewer ranks than this."""
        return [replicas for replicas in self.replica_counts if replicas * self.world_size < num_ranks]

    def with_fewest_replicas(self, counts: Sequence[int] | None = None) -> LayoutTrial:
        """Returns the trial with the fewest replicas that more would not help, or else the one with the most.

        The numbers of replicas to try are `counts`, or all the allowed ones if that is None or empty.
        """
        counts = counts or self.replica_counts

        def is_enough(replicas: int) -> bool:
            return not self.trial(replicas).needs_more_replicas

        stop = 1
        while stop < len(counts) and not is_enough(counts[stop - 1]):  # most answers are small
            stop *= 2
        index = bisect_left(counts, True, lo=stop // 2, hi=min(stop, len(counts)) - 1, key=is_enough)
        return self.trial(counts[index])

    def nearest(self) -> LayoutTrial:
        """Returns the trial with the fewest replicas that comes about as near to passing as any number does."""
        best = self.with_fewest_replicas()

        def is_as_near(replicas: int) -> bool:
            return self.trial(replicas).distance <= DISTANCE_TOLERANCE * best.distance

        fewer = self.counts_below(best.num_ranks)
        return self.trial(self.replica_counts[bisect_left(fewer, True, key=is_as_near)])

    def _required_bytes(self, limits: Limits, ranks_per_device: int) -> int:
        """Returns the memory of the fullest device, or only a lower bound if that is far too much already."""
        memory = self._device.memory
        if memory and self._weight_bytes_per_rank > _HOPELESS_WEIGHT_SHARE * memory:
            return self._weight_bytes_per_rank  # this saves counting each rank's tensors
        key = (limits, ranks_per_device)
        if key not in self._required_bytes_cache:
            device = replace(self._device, ranks=ranks_per_device)
            self._required_bytes_cache[key] = self._demand.required_bytes(replace(self._engine, limits=limits), device)
        return self._required_bytes_cache[key]

    def _make_trial(self, replicas: int) -> LayoutTrial:
        """Returns a new trial: sizes the deployment, forecasts it and lists what it misses."""
        capacity = self._budget.ranks_per_host or MAX_RANKS
        engine = self._engine
        runner = get_backend(engine.backend).runner
        ranks_per_host = runner.ranks_per_host(engine.model, engine.parallel, replicas, capacity) or capacity
        device = replace(self._device, ranks=ranks_per_host)
        ranks_per_device = 1 if device.is_gpu else ranks_per_host
        deployment = self._demand.size_deployment(
            lambda limits: replace(self._engine, limits=limits),
            device,
            replicas,
            self._budget.threads,
            required_bytes=lambda limits: self._required_bytes(limits, ranks_per_device),
        )
        used_bytes = self._required_bytes(deployment.engine.limits, ranks_per_device)

        stated_tokens = self._demand.settings.limits.kv_cache_tokens
        if stated_tokens != "auto" and (pool_budget := PoolBudget.of(deployment.engine, device, used_bytes)):
            deployment = deployment._replace(kv_cache_tokens=pool_budget.pool.in_whole_blocks(stated_tokens))
            used_bytes = pool_budget.required_bytes(stated_tokens)

        if device.memory and used_bytes > device.memory:
            place = "GPU" if device.is_gpu else "host"
            description = f"it needs at least {format_bytes(used_bytes)} on a {place} of {format_bytes(device.memory)}"
            miss = Miss(_TOO_LARGE_PENALTY * used_bytes / device.memory, description, replicas_help=False)
            return LayoutTrial(deployment, forecast=None, metrics={}, misses=[miss])

        forecast = self._demand.forecast(deployment)
        metrics = forecast_metrics(forecast, count_devices(deployment)) if forecast else {}
        peak_mib = used_bytes / MIB / ranks_per_device
        metrics[PEAK_MEMORY] = Range(peak_mib, peak_mib, peak_mib)
        return LayoutTrial(deployment, forecast, metrics, self._find_misses(deployment, forecast, metrics))

    def _find_misses(self, deployment: Deployment, forecast: Forecast | None, metrics: dict[str, Range]) -> list[Miss]:
        """Returns the ways in which a deployment that fits fails the load, and then the bounds.

        A bound whose metric is not in `metrics` gives no miss. If there is a forecast, such a bound means that the
        queue grows without end, and the load's misses are multiplied by _ENDLESS_QUEUE_PENALTY.
        """
        misses = _load_misses(deployment, self._demand, forecast)
        if forecast and any(bound.metric not in metrics for bound in self._bounds):  # no first token can be timed
            misses = [miss._replace(factor=_ENDLESS_QUEUE_PENALTY * miss.factor) for miss in misses]
        for bound in self._bounds:
            miss = _bound_miss(bound, metrics[bound.metric], forecast) if bound.metric in metrics else None
            if miss:
                misses.append(miss)
        return misses


def _load_misses(deployment: Deployment, demand: Demand, forecast: Forecast | None) -> list[Miss]:
    """Returns the misses if the deployment cannot hold the stated concurrency, or keep up with the arrival rate.

    Keeping up means using at most _MAX_CAPACITY_USED of the capacity, and is checked only if there is a forecast.
    """
    load = demand.stated_load
    if not load:
        return []

    misses = []
    max_running = demand.forecaster.max_running(deployment, load)
    per_replica = math.ceil((load.concurrency or 0) / deployment.replicas)
    if max_running < per_replica:
        description = f"a replica has room for {max_running:,} of its {per_replica:,} requests"
        fix = {"evaluate.concurrency": max_running * deployment.replicas}
        misses.append(Miss(per_replica / max_running, description, fix=fix))

    if forecast and load.arrival_rate:
        used = forecast.capacity_used or 0
        if used > _MAX_CAPACITY_USED:
            factor = used / _MAX_CAPACITY_USED
            description = f"the load takes {used:.0%} of its capacity, over the {_MAX_CAPACITY_USED:.0%} allowed"
            is_close = factor <= forecast.tpot_ms.expected / forecast.tpot_ms.low
            misses.append(Miss(factor, description, is_close))
    return misses


def _bound_miss(bound: Bound, metric: Range, forecast: Forecast | None) -> Miss | None:
    """Returns how the metric's expected value misses the bound, or None if it meets it."""
    description = bound.describe_miss({bound.metric: metric.expected})
    if not description:
        return None
    if forecast and math.isinf(metric.expected):
        used = forecast.capacity_used or 1
        description = f"{bound.metric} has no bound, since at {used:.0%} of its capacity the queue may grow without end"
        return Miss(_MAYBE_ENDLESS_QUEUE_PENALTY * used, description, is_close=metric.low <= bound.limit)

    smaller, larger = sorted((metric.expected, bound.limit))
    if bound.side == "max":
        reachable_limit: float = math.ceil(larger)
        replicas_help = bound.metric.endswith(("_ms", PEAK_MEMORY))
    else:
        reachable_limit = math.floor(100 * smaller) / 100
        replicas_help = bound.metric.endswith("_per_s")

    advice = ""
    is_total_throughput = bound.asks_throughput and bound.metric != THROUGHPUT_PER_DEVICE
    if is_total_throughput and forecast and forecast.load.arrival_rate and metric.expected == metric.high:
        advice = "That is all that arrives, so raise evaluate.arrival_rate"

    is_close = metric.low <= bound.limit <= metric.high
    factor = larger / max(smaller, 1e-3)  # the smaller figure may be 0
    fix = {bound.key: reachable_limit}
    return Miss(factor, description, is_close, fix=fix, replicas_help=replicas_help, advice=advice)
