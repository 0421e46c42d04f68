"""`parallel=auto`: finds the layout with the fewest devices that holds the load and is forecast to meet `select`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.overrides import split_override, without_secrets
from pipeline.errors import Fix, Problem, Refused, cite
from pipeline.evaluation.checks import get_metric
from pipeline.forecast.other_backends import alternatives_to
from pipeline.planning.bounds import FORECAST_METRICS, bounds_of
from pipeline.planning.candidates import (
    MAX_RANKS,
    USUAL_GPUS_PER_HOST,
    DeviceBudget,
    candidate_layouts,
    device_budget,
    engine_for_layout,
    with_layout,
)
from pipeline.planning.demand import Demand
from pipeline.planning.hardware import ResolvedHardware
from pipeline.planning.model import ResolvedModel
from pipeline.planning.trials import DISTANCE_TOLERANCE, PEAK_MEMORY, LayoutTrial, ReplicaTrials, forecastable_bounds
from pipeline.spec.forecast import Candidate, Sizing
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.text import pluralize

_MAX_RUNNERS_UP = 3  # the limit for those with fewer devices than the best, and again for the rest
_ARRIVALS_S = 60  # how long requests must keep arriving for a queue to show
_MIN_REQUESTS = 32
_MAX_REQUESTS = 1_000_000


class _SearchResult(NamedTuple):
    """The trials that miss nothing, at most one for each layout, and all the layouts that were tried."""

    passing: list[LayoutTrial]
    layouts: list[ReplicaTrials]


class LayoutSearch:
    """Chooses the `parallel` settings that the user left at `auto`."""

    def __init__(self, config: Config, model: ResolvedModel, hardware: ResolvedHardware, demand: Demand) -> None:
        self._config = config
        self._settings = config.settings
        self._model = model
        self._hardware = hardware
        self._device = hardware.device
        self._demand = demand
        self._budget = device_budget(config, hardware.device)

    def choose(self, findings: Findings) -> Sizing:
        """Returns the best layout, its runners-up and a command that measures it. Raises Refused if none will do.

        Adds notes on the choice to `findings`.
        """
        result = self._search(self._budget)
        if not result.passing:
            raise Refused(self._no_layout_problem(result.layouts))
        best = self._best_of(result.passing)
        if not best.forecast:
            self._check_needs_no_forecast()
        findings.notes += self._notes(best)
        return Sizing(best.as_candidate(), self._runners_up(best, result.layouts), self._command(best))

    def choose_quickly(self, findings: Findings) -> Sizing:
        """Returns a layout with as few devices as `choose` finds, without breaking ties or listing runners-up."""
        passing = self._search(self._budget, only_improvements=True).passing
        if passing and passing[-1].forecast:
            return Sizing(passing[-1].as_candidate(), (), ())
        return self.choose(findings)  # the full search says why, if no layout will do

    def _search(self, budget: DeviceBudget, *, only_improvements: bool = False) -> _SearchResult:
        """Returns the result of trying the layouts from the smallest up, each with its fewest replicas.

        With `only_improvements`, a trial is made only if it has fewer ranks than every trial that has passed. Raises
        Refused if the backend's rules refuse every layout.
        """
        result = _SearchResult([], [])
        refusals = []
        for layout in self._layouts(budget):
            if self._is_search_over(layout, result.passing, only_improvements=only_improvements):
                break
            try:
                trials = self._trials_of(layout, budget)
            except Refused as refusal:
                refusals.append(refusal)
                continue
            result.layouts.append(trials)

            counts = trials.replica_counts
            if only_improvements and result.passing:
                counts = trials.counts_below(result.passing[-1].num_ranks)
                if not counts or trials.trial(counts[-1]).needs_more_replicas:
                    continue
            trial = trials.with_fewest_replicas(counts)
            if not trial.misses:
                result.passing.append(trial)

        if not result.layouts:
            raise refusals[0]  # the smallest layout has only what the user stated
        return result

    def _is_search_over(self, layout: Layout, passing: Sequence[LayoutTrial], *, only_improvements: bool) -> bool:
        """Returns whether this layout, and so every larger one, is not worth trying."""
        if not passing:
            return False
        fewest_ranks = min(trial.num_ranks for trial in passing)
        if only_improvements:
            return layout.world_size >= fewest_ranks
        if layout.world_size * self._settings.parallel.replicas <= fewest_ranks:
            return False
        # One layout beyond those that could win shows what more devices would buy.
        return len(passing) > 1 or layout.world_size > 2 * fewest_ranks

    def _layouts(self, budget: DeviceBudget) -> list[Layout]:
        """Returns the layouts to try, the smallest first. A given engine has only its own."""
        if self._model.given:
            return [self._model.given.spec.parallel]
        return candidate_layouts(self._settings.parallel, self._model.model.spec.num_heads, budget)

    def _trials_of(self, layout: Layout, budget: DeviceBudget) -> ReplicaTrials:
        """Returns the trials of one layout. Raises Refused if the backend's rules refuse the layout."""
        engine = self._model.given_spec
        if not engine:
            config = with_layout(self._config, layout, replicas=1)
            engine = engine_for_layout(config, self._model.model, self._hardware, self._demand.default_limits())
        return ReplicaTrials(engine, self._device, budget, self._demand)

    def _best_of(self, passing: Sequence[LayoutTrial]) -> LayoutTrial:
        """Returns the trial with the fewest ranks. Ties go by the objective, then by latency or else by memory."""

        def cost(trial: LayoutTrial) -> tuple[float, ...]:
            latency_or_memory = trial.metrics.get("e2el_ms", trial.metrics[PEAK_MEMORY])
            return trial.num_ranks, self._objective_cost(trial), latency_or_memory.expected

        return min(passing, key=cost)

    def _objective_cost(self, trial: LayoutTrial) -> float:
        """Returns the forecast of `select.objective`, signed so that lower is better, or 0 if it has no forecast."""
        select = self._settings.select
        better = get_metric(select.objective).better if select.prefer == "auto" else select.prefer
        if select.objective not in trial.metrics:
            return 0
        expected = trial.metrics[select.objective].expected
        return -expected if better.startswith("high") else expected

    def _runners_up(self, best: LayoutTrial, layouts: Sequence[ReplicaTrials]) -> tuple[Candidate, ...]:
        """Returns the nearest trials with fewer ranks, then the best with as many or more, each with why it lost."""
        cheaper = []
        others = []
        for trials in layouts:
            smallest = trials.trial(trials.replica_counts[0])
            if not smallest.metrics:  # the engine does not fit, however many replicas there are
                if smallest.num_ranks <= best.num_ranks:
                    cheaper.append(smallest)
                continue

            fewer = trials.counts_below(best.num_ranks)
            if fewer:
                cheaper.append(trials.trial(fewer[-1]))

            own_best = trials.with_fewest_replicas()
            same_size, remainder = divmod(best.num_ranks, trials.world_size)
            if own_best is not best and not own_best.misses:
                others.append(own_best)
            elif not remainder and same_size in trials.replica_counts and trials.trial(same_size) is not best:
                others.append(trials.trial(same_size))

        cheaper.sort(key=lambda trial: trial.distance)
        others.sort(key=lambda trial: (trial.num_ranks, trial.distance))
        return tuple(self._as_runner_up(trial, best) for trial in cheaper[:_MAX_RUNNERS_UP] + others[:_MAX_RUNNERS_UP])

    def _as_runner_up(self, trial: LayoutTrial, best: LayoutTrial) -> Candidate:
        """Returns the trial's candidate, with why it lost and whether it could win within the forecast's range."""
        is_close = False
        if trial.misses:
            reason = trial.describe_misses()
            is_close = all(miss.is_close for miss in trial.misses)
        elif trial.num_ranks > best.num_ranks:
            unit = "more GPU" if self._device.is_gpu else "more rank"
            reason = f"it also serves, but takes {pluralize(trial.num_ranks - best.num_ranks, unit)}"
        elif not trial.forecast:
            reason = "it also fits, but takes no less memory"
        else:
            is_tied = self._objective_cost(trial) == self._objective_cost(best)
            metric = "e2el_ms" if is_tied else self._settings.select.objective
            own = trial.metrics[metric]
            winning = best.metrics[metric].expected
            reason = f"{metric} is {own.expected:,.1f}, against {winning:,.1f}"
            is_close = own.low <= winning <= own.high
        return replace(trial.as_candidate(), lost=reason, close=is_close)

    def _check_needs_no_forecast(self) -> None:
        """Raises Refused if a bound or an arrival rate needs a forecast of speed. Call it only when there is none."""
        keys = [bound.key for bound in bounds_of(self._settings.select) if bound.metric in FORECAST_METRICS]
        load = self._demand.stated_load
        if load and load.arrival_rate:
            keys.append("evaluate.arrival_rate")
        if not keys:
            return

        cause = f"needs a forecast of speed for {keys[0]}, and the {self._device.name} has none"
        if self._device.is_gpu:
            advice = "Set hardware.bandwidth_gb_s and hardware.float16_tflops"
        else:
            advice = " ".join([*self._demand.forecaster.notes, "State a layout, as in parallel=tp1"])
        raise Refused(Problem(cause, advice=advice, key="parallel", value="auto"))

    def _notes(self, best: LayoutTrial) -> list[str]:
        """Returns notes on the bounds that had no part in the choice, on a missing load, and on too large a host."""
        backend = self._hardware.backend
        used_bounds = forecastable_bounds(self._settings.select, backend)
        notes = [
            f"{bound.key} cannot be forecast, so it had no part in the layout. The run is held to it."
            for bound in bounds_of(self._settings.select)
            if bound not in used_bounds
        ]

        load_advice = self._advice_to_state_a_load(best)
        if load_advice:
            notes.append(f"{load_advice}.")

        if self._device.is_gpu and not self._budget.ranks_per_host and best.num_ranks > USUAL_GPUS_PER_HOST:
            if backend.runner.starts_ranks:
                remedy = f"backend={backend.name} cannot spread them over several"
            else:
                remedy = f"To spread them, add hardware.count={USUAL_GPUS_PER_HOST} with launch=slurm or launch=hosts"
            notes.append(f"The plan puts more than {USUAL_GPUS_PER_HOST} GPUs in one host. {remedy}.")
        return notes

    def _advice_to_state_a_load(self, trial: LayoutTrial) -> str:
        """Returns advice to state a load if a bound asks for throughput and the batch is the default, or else ""."""
        asks_throughput = any(bound.asks_throughput for bound in bounds_of(self._settings.select))
        is_batch_default = not self._demand.stated_load and self._settings.limits.max_batch_size == "auto"
        if not (asks_throughput and is_batch_default and trial.forecast):
            return ""
        return (
            f"With no load stated, a replica runs only {pluralize(trial.forecast.running, 'request')} at once. "
            "More would give that throughput on fewer devices, so set evaluate.concurrency or evaluate.arrival_rate"
        )

    def _no_layout_problem(self, layouts: Sequence[ReplicaTrials]) -> Problem:
        """Returns the problem when no layout passes: which came nearest, what it missed, and what would help."""
        trials = [layout.nearest() for layout in layouts]
        least_distance = min(trial.distance for trial in trials)
        as_near = [trial for trial in trials if trial.distance <= DISTANCE_TOLERANCE * least_distance]
        nearest = min(as_near, key=lambda trial: trial.num_ranks)

        advice, fixes = self._advice_without_layout(nearest)
        if len(nearest.misses) == 1 and nearest.misses[0].fix:
            fixes.append(nearest.misses[0].fix)
        if self._device.is_gpu:  # `make_plan` keeps only the backends that do find a layout
            fixes += [{"backend": name} for name in alternatives_to(self._hardware.backend.name, self._settings)]

        scope = f"within {pluralize(self._budget.total_ranks, 'GPU')}" if self._device.is_gpu else "on the CPU"
        cause = f"finds no layout {scope}. The nearest is {nearest.as_candidate()}, where {nearest.describe_misses()}"
        if all(miss.is_close for miss in nearest.misses):
            cause += ", which is within the forecast's range"
        return Problem(cause, fixes, advice, key="parallel", value="auto")

    def _advice_without_layout(self, nearest: LayoutTrial) -> tuple[str, list[Fix]]:
        """Returns the advice and the fixes for a search that found no layout.

        The only fix is a larger `hardware.count`. To find that, this searches again with no limit on the GPUs.
        """
        about_misses = next((miss.advice for miss in nearest.misses if miss.advice), "")
        about_load = self._advice_to_state_a_load(nearest) or about_misses
        if about_load:
            return about_load, []
        if not self._device.is_gpu:
            return "To size it for GPUs, name one as in hardware=h100, or several as in -m hardware=l40s,h100", []

        passing = []
        if self._budget.total_ranks < MAX_RANKS:
            passing = self._search(DeviceBudget(None, MAX_RANKS)).passing
        if not passing:
            return "Use a larger or faster GPU, or narrower weights", []

        best = self._best_of(passing)
        advice = f"It takes {pluralize(best.num_ranks, 'GPU')}, as {best.as_candidate()}"
        launch = self._settings.launch
        if self._config.stated("hardware.count") and launch.name == "local" and not launch.devices:
            return advice, [{"hardware.count": best.num_ranks}]
        return advice, []

    def _command(self, best: LayoutTrial) -> tuple[str, ...]:
        """Returns the words of a command that measures the chosen layout."""
        pinned = self._pinned_settings(best)
        kept = [word for word in self._config.overrides if split_override(word)[0] not in ("parallel", *pinned)]

        command = ["pipeline", "evaluate"]
        # Only a sweep is held to `select`, and bounds that come from a recipe do not make a command a sweep.
        states_select = any(split_override(word)[0].startswith("select.") for word in kept)
        if bounds_of(self._settings.select) and not states_select:
            command.append("-m")
        return (*command, *without_secrets(kept), *(cite(key, value) for key, value in pinned.items()))

    def _pinned_settings(self, best: LayoutTrial) -> dict[str, int | str]:
        """Returns the settings that give the chosen deployment on any machine, and enough requests to measure it."""
        settings = self._settings
        engine = best.deployment.engine
        pinned: dict[str, int | str] = {}
        if settings.backend.name == "auto" and self._device.is_gpu and not self._model.given:
            pinned["backend"] = engine.backend  # the machine that has the GPUs might choose another
        pinned |= {
            "parallel.tp": engine.parallel.tp,
            "parallel.pp": engine.parallel.pp,
            "parallel.dp": best.deployment.replicas,
            "limits.max_batch_size": engine.limits.max_batch_size,
        }
        load = self._demand.stated_load
        if load and load.arrival_rate and not settings.evaluate.requests:
            num_requests = math.ceil(_ARRIVALS_S * load.arrival_rate)
            pinned["evaluate.requests"] = min(max(_MIN_REQUESTS, num_requests), _MAX_REQUESTS)
        return pinned
