"""A replica's speeds under a load, with the ranges that the formula's error gives them."""

import math
from dataclasses import replace
from typing import NamedTuple

from pipeline.forecast.formula import ReplicaSpeeds, SpeedModel
from pipeline.spec.forecast import Calibration, Load, OpenRange, Range

# For at least three published figures in four, the measurement is within such a factor of the forecast.
USUAL_SPREAD = 1.35
LOADED_TTFT_SPREAD = 2.2  # the factor for the time to the first token, where requests share a replica
EXTRAPOLATED_SPREAD = 2.0  # a judgement, since there was nothing to fit it to
GUESSED_SPREAD = 4.0  # sizes that were guessed from a config have been this far from the true ones


class Traffic(NamedTuple):
    """A load, shared among replicas that each run at most `max_running` requests at once."""

    load: Load
    replicas: int
    max_running: int
    one_burst: bool = False  # the requests start together, and no others follow

    @property
    def requests_per_replica(self) -> int:
        """Returns one replica's share of the concurrency. At an arrival rate, that is a full batch."""
        if self.load.concurrency:
            return math.ceil(self.load.concurrency / self.replicas)
        return self.max_running

    def peak_speeds(self, model: SpeedModel) -> ReplicaSpeeds:
        """Returns the speeds of a replica that has `requests_per_replica` requests."""
        if self.one_burst and self.requests_per_replica <= self.max_running:
            return model.in_one_burst(self.load, self.requests_per_replica)
        return model.at_concurrency(self.load, self.requests_per_replica, self.max_running)

    def steady_speeds(self, model: SpeedModel) -> ReplicaSpeeds | None:
        """Returns a replica's speeds under the load, or None if the replica falls behind."""
        if self.load.arrival_rate:
            return model.at_arrival_rate(self.load, self.load.arrival_rate / self.replicas, self.max_running)
        return self.peak_speeds(model)

    def capacity(self, peak: ReplicaSpeeds) -> float:
        """Returns the output tokens a second of all replicas, given one replica's peak speeds."""
        busy_replicas = min(self.replicas, (self.load.concurrency or math.inf) / peak.running)
        return peak.tokens_per_s * busy_replicas


class SpeedRanges(NamedTuple):
    """The figures of a Forecast that follow from the formula and its error."""

    speeds: ReplicaSpeeds  # the expected speeds, or those of a full batch if the replica falls behind
    ttft_ms: OpenRange | None
    ttft_p90_ms: float | None
    ttft_p99_ms: float | None
    tpot_ms: Range
    output_tokens_per_s: Range
    capacity_used: float | None


def speed_ranges(model: SpeedModel, traffic: Traffic, spread: float, limit_max_running: int) -> SpeedRanges:
    """Returns the expected speeds, with ranges of a factor of `spread` either way.

    Where requests share a replica, the time to the first token has at least LOADED_TTFT_SPREAD. Until a run calibrates
    the formula, the fast end of each range stops at `model.no_faster_than`, which runs `limit_max_running` requests at
    once.
    """
    load = traffic.load
    offered = (load.arrival_rate or math.inf) * load.output_len
    # The user's own runs are a measurement of the backend, and so lift the limit.
    limit = None if model.calibration.runs else model.no_faster_than

    peak = traffic.peak_speeds(model)
    capacity = traffic.capacity(peak)
    high_capacity = capacity * spread
    if limit:
        limit_traffic = traffic._replace(max_running=limit_max_running)
        high_capacity = min(high_capacity, limit_traffic.capacity(limit_traffic.peak_speeds(limit)))
        capacity = min(capacity, high_capacity)

    falls_behind = bool(load.arrival_rate) and offered >= capacity
    steady = None if falls_behind else traffic.steady_speeds(model)
    speeds = steady or peak

    ttft_spread = max(LOADED_TTFT_SPREAD, spread) if traffic.requests_per_replica > 1 else spread
    low_ttft_s = speeds.ttft_s / ttft_spread
    low_tpot_s = speeds.tpot_s / spread
    if limit:
        fastest = traffic.steady_speeds(limit) if steady else None
        fastest = fastest or traffic.peak_speeds(limit)
        low_ttft_s = _clamp(fastest.ttft_s, low_ttft_s, speeds.ttft_s)
        low_tpot_s = _clamp(fastest.tpot_s, low_tpot_s, speeds.tpot_s)

    # A queue magnifies an error in a step's time, so the slow end of each latency goes through the queue too.
    slow = traffic.steady_speeds(model.slowed_by(spread))
    high_tpot_s = slow.tpot_s if slow else spread * peak.tpot_s
    ttft_ms, p90_ms, p99_ms = _ttft_figures(steady, slow, low_ttft_s, ttft_spread)

    throughputs = (capacity / spread, capacity, high_capacity)
    return SpeedRanges(
        speeds=speeds,
        ttft_ms=ttft_ms,
        ttft_p90_ms=p90_ms,
        ttft_p99_ms=p99_ms,
        tpot_ms=Range(rounded_ms(low_tpot_s), rounded_ms(speeds.tpot_s), rounded_ms(high_tpot_s)),
        output_tokens_per_s=Range(*(min(three_digits(tokens), offered) for tokens in throughputs)),
        capacity_used=round(offered / capacity, 3) if load.arrival_rate else None,
    )


def _ttft_figures(
    steady: ReplicaSpeeds | None, slow: ReplicaSpeeds | None, low_s: float, spread: float
) -> tuple[OpenRange | None, float | None, float | None]:
    """Returns the range of the time to the first token, its p90 and its p99, in milliseconds.

    `steady` and `slow` are the speeds as expected and at the slow end, or None if that replica falls behind. Without
    `slow` there is no high end and no percentile, and without `steady` all three are None.
    """
    if not steady:
        return None, None, None
    if not slow:
        return OpenRange(rounded_ms(low_s), rounded_ms(steady.ttft_s), None), None, None

    high_ms = rounded_ms(max(steady.ttft_s * spread, slow.ttft_s))
    # Percentiles of the slow replica would multiply two unlikely things, and ask for several times the GPUs.
    p90_ms, p99_ms = (max(high_ms, rounded_ms(tail_s)) for tail_s in steady.ttft_tails_s)
    return OpenRange(rounded_ms(low_s), rounded_ms(steady.ttft_s), high_ms), p90_ms, p99_ms


def uncalibrated_speeds(model: SpeedModel, traffic: Traffic) -> ReplicaSpeeds:
    """Returns the formula's own speeds, which a later plan compares with what the run measured."""
    return traffic.peak_speeds(replace(model, calibration=Calibration()))


def three_digits(figure: float) -> float:
    """Returns a figure rounded to three significant digits."""
    return float(f"{figure:.3g}")


def rounded_ms(seconds: float) -> float:
    """Returns a time in milliseconds, to three significant digits."""
    return three_digits(1000 * seconds)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
