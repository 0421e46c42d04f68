"""The bounds of `select`, and the metrics that a forecast can hold to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.spec.forecast import Forecast, Range

_LATENCIES = ("ttft", "tpot", "itl", "e2el")
FORECAST_METRICS = frozenset(
    {f"{name}{tail}_ms" for name in _LATENCIES for tail in ("", "_p90", "_p99") if not (name == "itl" and tail)}
    | {"output_tokens_per_s", THROUGHPUT_PER_DEVICE, "requests_per_s"}
)


@dataclass(frozen=True)
class Bound:
    metric: str
    side: str  # "min" or "max"
    limit: float

    def __str__(self) -> str:
        return f"{self.metric} {'≥' if self.side == 'min' else '≤'} {self.limit:g}"

    @property
    def key(self) -> str:
        return f"select.{self.side}.{self.metric}"

    @property
    def asks_throughput(self) -> bool:
        return self.side == "min" and "_per_s" in self.metric

    def describe_miss(self, metrics: Mapping[str, float]) -> str | None:
        if (value := metrics.get(self.metric)) is None:
            return f"{self.metric} was not measured"
        met = value >= self.limit if self.side == "min" else value <= self.limit  # NaN meets neither
        return (
            None
            if met
            else f"{self.metric} is {value:.6g}, not at {'least' if self.side == 'min' else 'most'} {self.limit:g}"
        )


def bounds_of(select: SelectSettings) -> list[Bound]:
    sides = {"min": select.min or {}, "max": select.max or {}}
    return [Bound(metric, side, limit) for side, limits in sides.items() for metric, limit in limits.items()]


def forecast_metrics(forecast: Forecast, devices: int) -> dict[str, Range]:
    """Returns the forecast by the names that a run measures it under.

    A percentile is at least the high end of the median, and so is infinite where the queue may have no end.
    """
    answer, later = forecast.load.output_len, forecast.tpot_ms
    found = {"tpot_ms": later, "itl_ms": later}
    found |= dict.fromkeys(("tpot_p90_ms", "tpot_p99_ms"), _tail(later.expected, later.high))
    if median := forecast.ttft_ms:
        first = Range(median.low, median.expected, median.high or math.inf)
        whole = Range(*(getattr(first, end) + (answer - 1) * getattr(later, end) for end in Range.__struct_fields__))
        found |= {"ttft_ms": first, "e2el_ms": whole}
        for name, tail in (("p90", forecast.ttft_p90_ms), ("p99", forecast.ttft_p99_ms)):
            ttft = tail or first.high
            found[f"ttft_{name}_ms"] = _tail(first.expected, ttft)
            found[f"e2el_{name}_ms"] = _tail(whole.expected, ttft + (answer - 1) * later.high)
    speed = forecast.output_tokens_per_s
    for name, among in (("output_tokens_per_s", 1), (THROUGHPUT_PER_DEVICE, devices), ("requests_per_s", answer)):
        found[name] = Range(speed.low / among, speed.expected / among, speed.high / among)
    return {name: each for name, each in found.items() if name in FORECAST_METRICS}


def _tail(median: float, slowest: float) -> Range:
    """Returns a percentile's range, whose expected figure is the one that a bound is held to."""
    return Range(median, slowest, slowest**2 / median)
