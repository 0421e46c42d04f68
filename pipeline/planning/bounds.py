"""The bounds of `select`, and the forecast metrics that can be compared with them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.spec.forecast import Forecast, Range

FORECAST_METRICS = frozenset(
    {
        *("ttft_ms", "ttft_p90_ms", "ttft_p99_ms"),
        *("tpot_ms", "tpot_p90_ms", "tpot_p99_ms", "itl_ms"),
        *("e2el_ms", "e2el_p90_ms", "e2el_p99_ms"),
        *("output_tokens_per_s", THROUGHPUT_PER_DEVICE, "requests_per_s"),
    }
)


@dataclass(frozen=True)
class Bound:
    """One entry of `select.min` or `select.max`."""

    metric: str
    side: str  # "min" or "max"
    limit: float

    def __str__(self) -> str:
        relation = "≥" if self.side == "min" else "≤"
        return f"{self.metric} {relation} {self.limit:g}"

    @property
    def key(self) -> str:
        """Returns the setting that states this bound, such as `select.max.ttft_ms`."""
        return f"select.{self.side}.{self.metric}"

    @property
    def asks_throughput(self) -> bool:
        """Returns whether this is a lower bound on tokens or requests per second."""
        return self.side == "min" and "_per_s" in self.metric

    @property
    def is_on_latency(self) -> bool:
        """Returns whether this is an upper bound on a latency that can be forecast."""
        return self.side == "max" and self.metric in FORECAST_METRICS and self.metric.endswith("_ms")

    def describe_miss(self, metrics: Mapping[str, float]) -> str | None:
        """Returns how the metrics miss this bound, or None if they meet it. An absent or NaN metric is a miss."""
        value = metrics.get(self.metric)
        if value is None:
            return f"{self.metric} was not measured"
        is_met = value >= self.limit if self.side == "min" else value <= self.limit
        if is_met:
            return None
        relation = "at least" if self.side == "min" else "at most"
        return f"{self.metric} is {value:.6g}, not {relation} {self.limit:g}"


def bounds_of(select: SelectSettings) -> list[Bound]:
    """Returns the bounds in `select.min`, and then those in `select.max`."""
    sides = {"min": select.min or {}, "max": select.max or {}}
    return [Bound(metric, side, limit) for side, limits in sides.items() for metric, limit in limits.items()]


def forecast_metrics(forecast: Forecast, devices: int) -> dict[str, Range]:
    """Returns the forecast's ranges, keyed by the names in FORECAST_METRICS.

    The `ttft` and `e2el` keys are absent if the queue has no end. `devices` divides the throughput per device.
    """
    tpot = forecast.tpot_ms
    tpot_tail = _percentile_range(tpot.expected, tpot.high)
    metrics = {"tpot_ms": tpot, "itl_ms": tpot, "tpot_p90_ms": tpot_tail, "tpot_p99_ms": tpot_tail}
    metrics |= _request_latencies(forecast)

    total = forecast.output_tokens_per_s
    divisors = {"output_tokens_per_s": 1, THROUGHPUT_PER_DEVICE: devices, "requests_per_s": forecast.load.output_len}
    for name, divisor in divisors.items():
        metrics[name] = Range(total.low / divisor, total.expected / divisor, total.high / divisor)
    return metrics


def _request_latencies(forecast: Forecast) -> dict[str, Range]:
    """Returns the `ttft` and `e2el` metrics with their p90 and p99, or an empty dict if the queue has no end.

    A percentile is at least the high end of the median, and so is infinite where the queue may grow without end.
    """
    median = forecast.ttft_ms
    if not median:
        return {}
    tpot = forecast.tpot_ms
    decode_steps = forecast.load.output_len - 1
    ttft = Range(median.low, median.expected, median.high or math.inf)
    e2el = Range(
        ttft.low + decode_steps * tpot.low,
        ttft.expected + decode_steps * tpot.expected,
        ttft.high + decode_steps * tpot.high,
    )

    metrics = {"ttft_ms": ttft, "e2el_ms": e2el}
    for percentile, forecast_ttft_ms in (("p90", forecast.ttft_p90_ms), ("p99", forecast.ttft_p99_ms)):
        slow_ttft_ms = forecast_ttft_ms or ttft.high
        metrics[f"ttft_{percentile}_ms"] = _percentile_range(ttft.expected, slow_ttft_ms)
        metrics[f"e2el_{percentile}_ms"] = _percentile_range(e2el.expected, slow_ttft_ms + decode_steps * tpot.high)
    return metrics


def _percentile_range(median: float, expected: float) -> Range:
    """Returns the range of a high percentile: down to the median, and up from its expected value by the same factor."""
    return Range(median, expected, expected**2 / median)
