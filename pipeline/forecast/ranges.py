"""A replica's speeds under a load, with the ranges that the formula's error gives them."""

import math
from dataclasses import replace
from typing import NamedTuple

from pipeline.forecast.formula import Replica, Speeds
from pipeline.spec.forecast import Calibration, Load, OpenRange, Range

# The measured figure is within such a factor of the forecast for at least three published figures in four.
USUAL, UNDER_LOAD = 1.35, 2.2
EXTRAPOLATED = 2.0  # a judgement, since nothing was there to fit it to


class Traffic(NamedTuple):
    """A load, shared among replicas that each run at most `places` requests at once."""

    load: Load
    replicas: int
    places: int
    one_burst: bool = False  # the requests start together, and no others follow

    @property
    def share(self) -> int:
        """Returns one replica's requests. At an arrival rate, that is a full batch."""
        return math.ceil(self.load.concurrency / self.replicas) if self.load.concurrency else self.places

    def fullest(self, replica: Replica) -> Speeds:
        if self.one_burst and self.share <= self.places:
            return replica.in_one_burst(self.load, self.share)
        return replica.at(self.load, self.share, self.places)

    def settled(self, replica: Replica) -> Speeds | None:
        """Returns the replica's speeds under the load, or None if it falls behind."""
        if self.load.arrival_rate:
            return replica.at_rate(self.load, self.load.arrival_rate / self.replicas, self.places)
        return self.fullest(replica)

    def capacity(self, fullest: Speeds) -> float:
        """Returns the output tokens a second of all replicas."""
        busy_replicas = min(self.replicas, (self.load.concurrency or math.inf) / fullest.running)
        return fullest.tokens_per_s * busy_replicas


class Ranges(NamedTuple):
    speeds: Speeds  # as expected; those of a full batch if the replica falls behind
    ttft_ms: OpenRange | None
    ttft_p90_ms: float | None
    ttft_p99_ms: float | None
    tpot_ms: Range
    output_tokens_per_s: Range
    capacity_used: float | None


def ranges(replica: Replica, traffic: Traffic, spread: float, limit_places: int) -> Ranges:
    """Returns ranges of a factor of `spread` either way.

    Their fast ends stop at the replica's limit, if it has one. That runs `limit_places` requests at once.
    """
    load = traffic.load
    offered = (load.arrival_rate or math.inf) * load.output_len
    # The user's own runs are a measurement of the backend, and so lift the limit.
    limit = None if replica.calibration.runs else replica.no_faster_than

    fullest = traffic.fullest(replica)
    capacity = traffic.capacity(fullest)
    most_capacity = capacity * spread
    if limit:
        limit_traffic = traffic._replace(places=limit_places)
        most_capacity = min(most_capacity, limit_traffic.capacity(limit_traffic.fullest(limit)))
        capacity = min(capacity, most_capacity)
    falls_behind = bool(load.arrival_rate) and offered >= capacity
    steady = None if falls_behind else traffic.settled(replica)
    speeds = steady or fullest

    ttft_spread = UNDER_LOAD if traffic.share > 1 else spread
    least_ttft_s, least_tpot_s = speeds.ttft_s / ttft_spread, speeds.tpot_s / spread
    if limit:
        fastest = (steady and traffic.settled(limit)) or traffic.fullest(limit)
        least_ttft_s = _clamp(fastest.ttft_s, least_ttft_s, speeds.ttft_s)
        least_tpot_s = _clamp(fastest.tpot_s, least_tpot_s, speeds.tpot_s)

    # A queue magnifies an error in a step's time, so the slow end of each latency goes through the queue too.
    slow = traffic.settled(replica.slowed(spread))
    most_tpot_s = slow.tpot_s if slow else spread * fullest.tpot_s
    tpot_ms = Range(milliseconds(least_tpot_s), milliseconds(speeds.tpot_s), milliseconds(most_tpot_s))

    ttft_ms, p90_ms, p99_ms = None, None, None
    if steady and slow:
        most_ttft_ms = milliseconds(max(steady.ttft_s * ttft_spread, slow.ttft_s))
        ttft_ms = OpenRange(milliseconds(least_ttft_s), milliseconds(steady.ttft_s), most_ttft_ms)
        # Percentiles of the slow replica would multiply two unlikely things, and ask for several times the GPUs.
        p90_ms, p99_ms = (max(most_ttft_ms, milliseconds(tail)) for tail in steady.ttft_tails_s)
    elif steady:
        ttft_ms = OpenRange(milliseconds(least_ttft_s), milliseconds(steady.ttft_s), None)

    throughput = Range(*(min(rounded(each), offered) for each in (capacity / spread, capacity, most_capacity)))
    capacity_used = round(offered / capacity, 3) if load.arrival_rate else None
    return Ranges(speeds, ttft_ms, p90_ms, p99_ms, tpot_ms, throughput, capacity_used)


def uncalibrated(replica: Replica, traffic: Traffic) -> Speeds:
    """Returns the formula's own speeds, which a later plan sets against what the run measured."""
    return traffic.fullest(replace(replica, calibration=Calibration()))


def rounded(figure: float) -> float:
    return float(f"{figure:.3g}")


def milliseconds(seconds: float) -> float:
    return rounded(1000 * seconds)


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
