"""Ranks the trials of `parallel=auto`: finds the best, and the runners-up with why each lost."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks import get_metric
from pipeline.planning.trials import PEAK_MEMORY, LayoutTrial, ReplicaTrials
from pipeline.spec.forecast import Candidate
from pipeline.text import pluralize

_MAX_RUNNERS_UP = 3  # the limit for those with fewer devices than the best, and again for the rest


def best_of(passing: Sequence[LayoutTrial], select: SelectSettings) -> LayoutTrial:
    """Returns the trial with the fewest ranks. Ties go by the objective, then by latency or else by memory."""

    def cost(trial: LayoutTrial) -> tuple[float, ...]:
        return trial.num_ranks, _objective_cost(trial, select), _latency_or_memory(trial)

    return min(passing, key=cost)


def _latency_or_memory(trial: LayoutTrial) -> float:
    """Returns the expected time of a request, or else the peak memory, or infinity if the engine does not fit."""
    metric = trial.metrics.get("e2el_ms") or trial.metrics.get(PEAK_MEMORY)
    return metric.expected if metric else math.inf


def _objective_cost(trial: LayoutTrial, select: SelectSettings) -> float:
    """Returns the forecast of `select.objective`, signed so that lower is better, or 0 if it has no forecast."""
    better = get_metric(select.objective).better if select.prefer == "auto" else select.prefer
    if select.objective not in trial.metrics:
        return 0
    expected = trial.metrics[select.objective].expected
    return -expected if better.startswith("high") else expected


def runners_up(best: LayoutTrial, layouts: Sequence[ReplicaTrials], select: SelectSettings) -> tuple[Candidate, ...]:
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

    cheaper.sort(key=lambda trial: (trial.distance, trial.deployment.engine.parallel.ep))
    others.sort(key=lambda trial: (trial.num_ranks, trial.distance, _latency_or_memory(trial)))
    return tuple(_as_runner_up(trial, best, select) for trial in cheaper[:_MAX_RUNNERS_UP] + others[:_MAX_RUNNERS_UP])


def _as_runner_up(trial: LayoutTrial, best: LayoutTrial, select: SelectSettings) -> Candidate:
    """Returns the trial's candidate, with why it lost and whether it could win within the forecast's range."""
    is_close = False
    if trial.misses:
        reason = trial.describe_misses()
        is_close = all(miss.is_close for miss in trial.misses)
    elif trial.num_ranks > best.num_ranks:
        unit = "more GPU" if best.deployment.device.is_gpu else "more rank"
        reason = f"it also serves, but takes {pluralize(trial.num_ranks - best.num_ranks, unit)}"
    elif not trial.forecast:
        reason = "it also fits, but takes no less memory"
    else:
        is_tied = _objective_cost(trial, select) == _objective_cost(best, select)
        metric = "e2el_ms" if is_tied else select.objective
        own = trial.metrics[metric]
        winning = best.metrics[metric].expected
        reason = f"{metric} is {own.expected:,.1f}, against {winning:,.1f}"
        is_close = own.low <= winning <= own.high
    return replace(trial.as_candidate(), lost=reason, close=is_close)
