"""`parallel=auto`: finds the layout with the fewest devices that holds the load and is forecast to meet `select`."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.backends import backends_that_load
from pipeline.config import Config
from pipeline.errors import Fix, Problem, Refused
from pipeline.forecast.other_backends import alternatives_to
from pipeline.planning.bounds import FORECAST_METRICS, bounds_of
from pipeline.planning.candidates import (
    DeviceBudget,
    candidate_layouts,
    device_budget,
    engine_for_layout,
    largest_budget,
    min_ranks,
    with_expert_parallelism,
    with_layout,
)
from pipeline.planning.demand import Demand
from pipeline.planning.hardware import ResolvedHardware
from pipeline.planning.model import ResolvedModel
from pipeline.planning.runners_up import best_of, runners_up
from pipeline.planning.sizing_command import measuring_command
from pipeline.planning.trials import DISTANCE_TOLERANCE, LayoutTrial, ReplicaTrials, forecastable_bounds
from pipeline.spec.forecast import Sizing
from pipeline.spec.hardware import USUAL_GPUS_PER_HOST
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.text import pluralize

_USE_SLURM: Fix = {"launch": "slurm"}
DEFAULT_MAX_TPOT_MS = 100  # a reader who gets fewer than ten tokens a second is kept waiting


class _SearchResult(NamedTuple):
    """The trials that miss nothing, at most one for each layout, and all the layouts that were tried."""

    passing: list[LayoutTrial]
    layouts: list[ReplicaTrials]
    max_tpot_ms: float | None  # our own bound that the trials were held to


class LayoutSearch:
    """Chooses the `parallel` settings that the user left at `auto`."""

    def __init__(self, config: Config, model: ResolvedModel, hardware: ResolvedHardware, demand: Demand) -> None:
        self._config = config
        self._settings = config.settings
        self._model = model
        self._hardware = hardware
        self._backend = hardware.backend
        self._device = hardware.device
        self._demand = demand
        self._budget = device_budget(config, hardware.device, hardware.backend)
        self._trials_by_layout: dict[tuple[Layout, DeviceBudget], ReplicaTrials] = {}

    def choose(self, findings: Findings) -> Sizing:
        """Returns the best layout, its runners-up and a command that measures it. Raises Refused if none will do.

        Adds notes on the choice to `findings`.
        """
        select = self._settings.select
        result = self._search_within_latency(self._budget)
        if result.passing:
            best = best_of(result.passing, select)
            findings.notes += self._latency_notes(best, result.max_tpot_ms)
        elif self._model.model.spec.has_guessed_sizes:
            best = _nearest_of(result.layouts)
            findings.notes.append("No layout is forecast to do, but the model's sizes are a guess.")
        else:
            raise Refused(self._no_layout_problem(result.layouts))

        if best.metrics and not best.forecast:
            self._check_needs_no_forecast()
        findings.notes += self._notes(best)
        hosts = self._settings_for_more_hosts(best)
        command = measuring_command(self._config, best.deployment, self._demand.stated_load, hosts)
        chosen = replace(best.as_candidate(), lost=best.describe_misses())
        return Sizing(chosen, runners_up(best, result.layouts, select), command)

    def choose_quickly(self, findings: Findings) -> Sizing:
        """Returns a layout with as few devices as `choose` finds, without breaking ties or listing runners-up."""
        passing = self._search_within_latency(self._budget, only_improvements=True).passing
        if passing and passing[-1].forecast:
            return Sizing(passing[-1].as_candidate(), (), ())
        return self.choose(findings)  # the full search says why, if no layout will do

    def _search_within_latency(self, budget: DeviceBudget, *, only_improvements: bool = False) -> _SearchResult:
        """Returns the result of `_search`. Unless `select` bounds a latency, DEFAULT_MAX_TPOT_MS bounds a token.

        That bound is our own, so it refuses nothing: it is doubled until some layout meets it.
        """
        result = self._search(budget, None, only_improvements=only_improvements)
        bounds_latency = any(bound.is_on_latency for bound in bounds_of(self._settings.select))
        if bounds_latency or not (result.passing and result.passing[-1].forecast):
            return result

        max_tpot_ms = DEFAULT_MAX_TPOT_MS
        while True:  # it ends, since the trials that passed have some finite time
            result = self._search(budget, max_tpot_ms, only_improvements=only_improvements)
            if result.passing:
                return result
            max_tpot_ms *= 2

    def _search(self, budget: DeviceBudget, max_tpot_ms: float | None, *, only_improvements: bool) -> _SearchResult:
        """Returns the result of trying the layouts from the smallest up, each with its fewest replicas.

        With `only_improvements`, a trial is made only if it has fewer ranks than every trial that has passed. Raises
        Refused if the backend's rules refuse every layout.
        """
        result = _SearchResult([], [], max_tpot_ms)
        refusals = []
        for layout in self._layouts(budget):
            if self._is_search_over(layout, result.passing, only_improvements=only_improvements):
                break
            try:
                trials = self._trials_of(layout, budget).within(max_tpot_ms)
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
        num_ranks = min_ranks(layout, self._settings.parallel)
        if only_improvements:
            return num_ranks >= fewest_ranks
        if num_ranks <= fewest_ranks:
            return False
        # One layout beyond those that could win shows what more devices would buy.
        return len(passing) > 1 or layout.world_size > 2 * fewest_ranks

    def _layouts(self, budget: DeviceBudget) -> list[Layout]:
        """Returns the layouts to try, the smallest first. A given engine has only its own."""
        if self._model.given:
            return [self._model.given.spec.parallel]
        model = self._model.model.spec
        layouts = candidate_layouts(self._settings.parallel, model.num_heads, budget)
        if self._backend.runner.supports_ep:
            return with_expert_parallelism(layouts, self._config, model, budget)
        return layouts

    def _trials_of(self, layout: Layout, budget: DeviceBudget) -> ReplicaTrials:
        """Returns the trials of one layout. Raises Refused if the backend's rules refuse the layout."""
        if (layout, budget) in self._trials_by_layout:
            return self._trials_by_layout[layout, budget]
        engine = self._model.given_spec
        if not engine:
            config = with_layout(self._config, layout, replicas=max(1, layout.ep // layout.tp))
            engine = engine_for_layout(config, self._model.model, self._hardware, self._demand.default_limits())
        trials = ReplicaTrials(engine, self._device, budget, self._demand)
        self._trials_by_layout[layout, budget] = trials
        return trials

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
        """Returns notes on the bounds that had no part in the choice, on a missing load, and on more hosts."""
        used_bounds = forecastable_bounds(self._settings.select, self._backend)
        notes = [
            f"{bound.key} cannot be forecast, so it had no part in the layout. The run is held to it."
            for bound in bounds_of(self._settings.select)
            if bound not in used_bounds
        ]

        load_advice = self._advice_to_state_a_load(best)
        if load_advice:
            notes.append(f"{load_advice}.")

        hosts = self._settings_for_more_hosts(best)
        if hosts:
            notes.append(
                f"The forecast takes these {best.num_ranks} GPUs to be on hosts of {USUAL_GPUS_PER_HOST}. To start "
                f"them so, add hardware.count={USUAL_GPUS_PER_HOST} with launch=slurm or launch=hosts."
            )
        return notes

    def _latency_notes(self, best: LayoutTrial, max_tpot_ms: float | None) -> list[str]:
        """Returns a note on our own bound on the time of a token, and on what it costs, if there was such a bound."""
        if not max_tpot_ms:
            return []
        note = f"With no bound on latency stated, the layout keeps a token under {max_tpot_ms:,} ms"
        if max_tpot_ms > DEFAULT_MAX_TPOT_MS:
            note += f", since none reaches the usual {DEFAULT_MAX_TPOT_MS}"

        cheapest = best_of(self._search(self._budget, None, only_improvements=False).passing, self._settings.select)
        if cheapest.num_ranks < best.num_ranks:
            tpot_ms = cheapest.metrics["tpot_ms"].expected
            note += f". At {tpot_ms:,g} ms, {pluralize(cheapest.num_ranks, 'rank')} would do"
        return [f"{note}. To choose your own bound, set select.max.tpot_ms."]

    def _settings_for_more_hosts(self, trial: LayoutTrial) -> Fix:
        """Returns the settings that spread the trial over hosts, if its GPUs are uncounted and too many for one."""
        if not self._device.is_gpu or self._budget.ranks_per_host or trial.num_ranks <= USUAL_GPUS_PER_HOST:
            return {}
        if self._settings.launch.name == "local":
            return {"hardware.count": USUAL_GPUS_PER_HOST, **_USE_SLURM}
        return {"hardware.count": USUAL_GPUS_PER_HOST}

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
        nearest = _nearest_of(layouts)
        advice, fixes = self._advice_without_layout(nearest)
        if len(nearest.misses) == 1 and nearest.misses[0].fix:
            fixes.append(nearest.misses[0].fix)
        if self._device.is_gpu:  # `make_plan` keeps only the backends that do find a layout
            others: list[Fix] = [{"backend": name} for name in alternatives_to(self._backend.name, self._settings)]
            fixes += [fix for fix in others if fix not in fixes]

        scope = f"within {pluralize(self._budget.total_ranks, 'GPU')}" if self._device.is_gpu else "on the CPU"
        cause = f"finds no layout {scope}. The nearest is {nearest.as_candidate()}, where {nearest.describe_misses()}"
        if all(miss.is_close for miss in nearest.misses):
            cause += ", which is within the forecast's range"
        return Problem(cause, fixes, advice, key="parallel", value="auto")

    def _advice_without_layout(self, nearest: LayoutTrial) -> tuple[str, list[Fix]]:
        """Returns the advice and the fixes for a search that found no layout.

        The fixes give more GPUs. To find how many it takes, this searches again with all that the backend can use.
        """
        about_misses = next((miss.advice for miss in nearest.misses if miss.advice), "")
        about_load = self._advice_to_state_a_load(nearest) or about_misses
        if about_load:
            return about_load, []
        if not self._device.is_gpu:
            return "To size it for GPUs, name one as in hardware=h100, or several as in -m hardware=l40s,h100", []

        largest = largest_budget(self._budget, self._settings.hardware, self._backend)
        passing = []
        if self._budget.total_ranks < largest.total_ranks:
            passing = self._search_within_latency(largest).passing
        if passing:
            best = best_of(passing, self._settings.select)
            advice = f"It takes {pluralize(best.num_ranks, 'GPU')}, as {best.as_candidate()}"
            return advice, self._more_gpus_fixes(best.num_ranks, largest)

        advice = "Use a larger or faster GPU, or narrower weights"
        if self._backend.runner.spans_hosts:
            return advice, []
        return f"backend={self._backend.name} runs on one host. {advice}", self._spanning_backend_fixes()

    def _more_gpus_fixes(self, num_gpus: int, largest: DeviceBudget) -> list[Fix]:
        """Returns the fix that gives a local plan so many GPUs: a larger host if there are such, or else a cluster."""
        launch = self._settings.launch
        if self._settings.hardware.count == "auto" or launch.name != "local" or launch.devices:
            return []
        if num_gpus <= largest.host_capacity:
            return [{"hardware.count": num_gpus}]
        if self._budget.ranks_per_host == largest.host_capacity:
            return [_USE_SLURM]
        return [{"hardware.count": largest.host_capacity, **_USE_SLURM}]

    def _spanning_backend_fixes(self) -> list[Fix]:
        """Returns a fix for each backend that loads the model as it was published, and can use several hosts."""
        more_hosts = _USE_SLURM if self._device.count and self._settings.launch.name == "local" else {}
        backends = backends_that_load(self._model.model)
        return [{"backend": backend.name, **more_hosts} for backend in backends if backend.runner.spans_hosts]


def _nearest_of(layouts: Sequence[ReplicaTrials]) -> LayoutTrial:
    """Returns the trial with the fewest ranks among those that come about as near to passing as any does."""
    trials = [layout.nearest() for layout in layouts]
    least_distance = min(trial.distance for trial in trials)
    as_near = [trial for trial in trials if trial.distance <= DISTANCE_TOLERANCE * least_distance]
    return min(as_near, key=lambda trial: trial.num_ranks)
