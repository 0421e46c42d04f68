"""`parallel=auto`: the layout with the fewest devices that holds the load and is forecast to meet `select`."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.backends import Backend
from pipeline.config import Config
from pipeline.config.overrides import split_override, without_secrets
from pipeline.errors import Fix, Problem, ProblemCollector, Refused, cite
from pipeline.evaluation.checks import get_metric
from pipeline.forecast import count_devices
from pipeline.forecast.other_backends import alternatives_to
from pipeline.models.resolve import Model
from pipeline.planning.bounds import FORECAST_METRICS, bounds_of
from pipeline.planning.candidates import (
    MOST_DEVICES,
    PEAK_MEMORY,
    USUAL_HOST,
    Room,
    Trial,
    engine_at,
    held_bounds,
    layouts,
    room_of,
    trials,
    with_layout,
)
from pipeline.planning.demand import Demand
from pipeline.planning.engine import resolve_limits
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.forecast import Candidate, Sizing
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.text import pluralize

_SHOWN = 3  # runners-up that have fewer devices, and as many that do not
_SETTLED_S = 60  # of arrivals, for a queue to show itself
_AS_NEAR = 1.05

Ladder = tuple[Callable[[int], Trial], range]  # a layout's trial for a number of replicas, and those that it may have


@dataclass(frozen=True)
class Search:
    config: Config  # as the user gave it, with `auto`
    backend: Backend
    model: Model
    device: Device
    demand: Demand
    given: EngineSpec | None

    def choose(self, findings: Findings) -> Sizing:
        room = room_of(self.config, self.device)
        best, ladders = self._best(room)
        if not best:
            raise Refused(self._nothing(ladders, room))
        findings.notes += self._unheld(best)
        if advice := self._wants_load(best):
            findings.notes.append(f"{advice}.")
        if self.device.is_gpu and not room.per_host and best.ranks > USUAL_HOST:
            spread = f"To spread them, add hardware.count={USUAL_HOST} with launch=slurm or launch=hosts"
            if self.backend.starts_ranks:
                spread = f"backend={self.backend.name} cannot spread them over several"
            findings.notes.append(f"The plan puts more than {USUAL_HOST} GPUs in one host. {spread}.")
        return Sizing(_candidate(best), tuple(self._runners_up(best, ladders)), self._command(best))

    def choose_quickly(self, findings: Findings) -> Sizing:
        """Returns a layout with as few devices as `choose` finds, without breaking ties or weighing runners-up."""
        best: Trial | None = None
        room = room_of(self.config, self.device)
        for layout in self._layouts(room):
            most_ranks = best.ranks - 1 if best else math.inf
            if layout.world_size > most_ranks:
                break
            if not (ladder := self._ladder(layout, room, ProblemCollector())):
                continue
            trial, replicas = ladder
            if best:
                replicas = range(replicas.start, min(replicas.stop, int(most_ranks) // layout.world_size + 1))
                if not replicas or any(miss.by_replicas for miss in trial(replicas[-1]).misses):
                    continue
            if not (found := _fewest_replicas((trial, replicas))).misses:
                best = found
        if not (best and best.forecast):
            return self.choose(findings)  # which says why, if there is none
        return Sizing(_candidate(best), (), ())

    def _layouts(self, room: Room) -> list[Layout]:
        if self.given:
            return [self.given.parallel]
        return layouts(self.config.settings.parallel, self.model.spec.num_heads, room)

    def _ladder(self, layout: Layout, room: Room, refusals: ProblemCollector) -> Ladder | None:
        """Returns None if the backend refuses the layout, and adds its reasons to `refusals`."""
        demand, dp = self.demand, self.config.settings.parallel.dp
        limits = resolve_limits(demand.fixed, demand.settings.generation, demand.seq_len, lambda _: 0)
        config = with_layout(self.config, layout, 1)
        engine = self.given or engine_at(config, self.backend, self.model, self.device, limits, refusals)
        if not engine:
            return None
        most = max(1, min(room.total, MOST_DEVICES) // layout.world_size)
        replicas = range(1, most + 1) if dp == "auto" else range(dp, dp + 1)
        return trials(engine, self.device, room, demand), replicas

    def _best(self, room: Room) -> tuple[Trial | None, list[Ladder]]:
        parallel = self.config.settings.parallel
        passed: list[Trial] = []
        ladders: list[Ladder] = []
        refusals: list[ProblemCollector] = []
        for layout in self._layouts(room):
            least = min((trial.ranks for trial in passed), default=math.inf)
            # One layout beyond those that could win shows what more devices would buy.
            if layout.world_size * parallel.replicas > least and (len(passed) > 1 or layout.world_size > 2 * least):
                break
            refusals.append(ProblemCollector())
            if ladder := self._ladder(layout, room, refusals[-1]):
                ladders.append(ladder)
                if not (found := _fewest_replicas(ladder)).misses:
                    passed.append(found)
        if not ladders:
            raise refusals[0].refusal()  # of the smallest layout, which has only what the user pinned
        return min(passed, key=lambda trial: (trial.ranks, *self._merit(trial)), default=None), ladders

    def _merit(self, trial: Trial) -> tuple[float, ...]:
        """Lower is better: the objective if it is forecast, and then the time of a whole request."""
        select, metrics = self.config.settings.select, trial.metrics
        better = get_metric(select.objective).better if select.prefer == "auto" else select.prefer
        objective = metrics[select.objective].expected if select.objective in metrics else 0
        whole = metrics.get("e2el_ms", metrics[PEAK_MEMORY]).expected
        return -objective if better.startswith("high") else objective, whole

    def _runners_up(self, best: Trial, ladders: Sequence[Ladder]) -> Iterator[Candidate]:
        cheaper, others = [], []
        for trial, replicas in ladders:
            ranks = (first := trial(replicas[0])).deployment.engine.parallel.world_size
            if not first.metrics:  # it does not fit, however many there are
                cheaper += [first] * (first.ranks <= best.ranks)
                continue
            if fewer := [each for each in replicas if each * ranks < best.ranks]:
                cheaper.append(trial(fewer[-1]))
            if (found := _fewest_replicas((trial, replicas))) is not best and not found.misses:
                others.append(found)
            elif (equal := best.ranks / ranks) in replicas and trial(int(equal)) is not best:
                others.append(trial(int(equal)))
        for each in sorted(cheaper, key=lambda each: each.distance)[:_SHOWN]:
            yield self._lost(each, best)
        for each in sorted(others, key=lambda each: (each.ranks, each.distance))[:_SHOWN]:
            yield self._lost(each, best)

    def _lost(self, trial: Trial, best: Trial) -> Candidate:
        if trial.misses:
            why, close = "; ".join(miss.what for miss in trial.misses), all(miss.close for miss in trial.misses)
        elif trial.ranks > best.ranks:
            more = pluralize(trial.ranks - best.ranks, "more GPU" if self.device.is_gpu else "more rank")
            why, close = f"it also serves, but takes {more}", False
        elif not trial.forecast:
            why, close = "it also fits, but takes no less memory", False
        else:
            objective = self.config.settings.select.objective
            metric = objective if self._merit(trial)[0] != self._merit(best)[0] else "e2el_ms"
            ours, theirs = trial.metrics[metric], best.metrics[metric].expected
            why, close = f"{metric} is {ours.expected:,.1f}, against {theirs:,.1f}", ours.low <= theirs <= ours.high
        return replace(_candidate(trial), lost=why, close=close)

    def _unheld(self, best: Trial) -> Iterator[str]:
        """A bound that could have been forecast is not passed over for want of rates."""
        bounds, load = bounds_of(self.config.settings.select), self.demand.stated
        speeds = [bound.key for bound in bounds if bound.metric in FORECAST_METRICS]
        if not best.forecast and (asked := speeds + ["evaluate.arrival_rate"] * bool(load and load.arrival_rate)):
            cause = f"needs a forecast of speed for {asked[0]}, and the {self.device.name} has none"
            rates = "Set hardware.bandwidth_gb_s and hardware.float16_tflops" * self.device.is_gpu
            advice = rates or " ".join([*self.demand.forecaster.notes, "State a layout, as in parallel=tp1"])
            raise Refused(Problem(cause, (), advice, "parallel", "auto"))
        held = held_bounds(self.config.settings.select, self.backend)
        for bound in bounds:
            if bound not in held:
                yield f"{bound.key} cannot be forecast, so it had no part in the layout. The run is held to it."

    def _wants_load(self, trial: Trial) -> str:
        """Throughput grows with the batch, which only a stated load raises."""
        settings = self.config.settings
        asked = any(bound.asks_throughput for bound in bounds_of(settings.select))
        if not (asked and trial.forecast) or self.demand.stated or settings.limits.max_batch_size != "auto":
            return ""
        return (
            f"With no load stated, a replica runs only {pluralize(trial.forecast.running, 'request')} at once. More would "
            "give that throughput on fewer devices, so set evaluate.concurrency or evaluate.arrival_rate"
        )

    def _nothing(self, ladders: Sequence[Ladder], room: Room) -> Problem:
        closest = [_nearest(ladder) for ladder in ladders]
        least = min(trial.distance for trial in closest)
        nearest = min((each for each in closest if each.distance <= _AS_NEAR * least), key=lambda each: each.ranks)
        fixes: list[Fix] = []
        advice = "Use a larger or faster GPU, or narrower weights"
        if of_load := self._wants_load(nearest) or next((miss.advice for miss in nearest.misses if miss.advice), ""):
            advice = of_load
        elif not self.device.is_gpu:
            advice = "To size it for GPUs, name one as in hardware=h100, or several as in -m hardware=l40s,h100"
        elif room.total < MOST_DEVICES and (more := self._best(Room(None, MOST_DEVICES))[0]):
            advice = f"It takes {pluralize(more.ranks, 'GPU')}, as {_candidate(more)}"
            launch = self.config.settings.launch
            if self.config.stated("hardware.count") and launch.name == "local" and not launch.devices:
                fixes.append({"hardware.count": more.ranks})
        if len(nearest.misses) == 1 and (eased := nearest.misses[0].fix):
            fixes.append(eased)
        if self.device.is_gpu:  # the planner keeps those that do find a layout
            fixes += [{"backend": name} for name in alternatives_to(self.backend.name, self.config.settings)]
        within = f"within {pluralize(room.total, 'GPU')}" if self.device.is_gpu else "on the CPU"
        misses = "; ".join(miss.what for miss in nearest.misses)
        close = ", which is within the forecast's range" * all(miss.close for miss in nearest.misses)
        cause = f"finds no layout {within}. The nearest is {_candidate(nearest)}, where {misses}{close}"
        return Problem(cause, fixes, advice, "parallel", "auto")

    def _command(self, best: Trial) -> tuple[str, ...]:
        chosen, load, settings = _candidate(best), self.demand.stated, self.config.settings
        pinned: dict[str, int | str] = {}
        if settings.backend.name == "auto" and self.device.is_gpu and not self.given:
            pinned["backend"] = self.backend.name  # the machine that has the GPUs may choose another
        pinned |= {"parallel.tp": chosen.tp, "parallel.pp": chosen.pp, "parallel.dp": chosen.dp}
        pinned["limits.max_batch_size"] = best.deployment.engine.limits.max_batch_size
        if load and load.arrival_rate and not settings.evaluate.requests:
            pinned["evaluate.requests"] = min(max(32, math.ceil(_SETTLED_S * load.arrival_rate)), 1_000_000)
        kept = [word for word in self.config.overrides if split_override(word)[0] not in ("parallel", *pinned)]
        # Only a sweep is held to `select`, and bounds that a recipe states do not make one.
        as_sweep = bounds_of(settings.select) and not any(
            split_override(word)[0].startswith("select.") for word in kept
        )
        return (
            "pipeline",
            "evaluate",
            *["-m"] * bool(as_sweep),
            *without_secrets(kept),
            *map(cite, pinned, pinned.values()),
        )


def _fewest_replicas(ladder: Ladder) -> Trial:
    """With which it misses nothing that replicas can mend, or else the most."""
    trial, replicas = ladder

    def is_enough(each: int) -> bool:
        return not any(miss.by_replicas for miss in trial(each).misses)

    reach = 1
    while reach < len(replicas) and not is_enough(replicas[reach - 1]):  # most answers are small
        reach *= 2
    return trial(replicas[bisect_left(replicas, True, reach // 2, min(reach, len(replicas)) - 1, key=is_enough)])


def _nearest(ladder: Ladder) -> Trial:
    """With no more replicas than bring it about as near as any number does."""
    trial, replicas = ladder
    least = _AS_NEAR * (last := _fewest_replicas(ladder)).distance
    most = replicas.index(last.deployment.replicas)
    return trial(replicas[bisect_left(replicas, True, 0, most, key=lambda each: trial(each).distance <= least)])


def _candidate(trial: Trial) -> Candidate:
    layout = trial.deployment.engine.parallel
    return Candidate(layout.tp, layout.pp, trial.deployment.replicas, count_devices(trial.deployment))
