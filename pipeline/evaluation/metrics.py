"""Describes the metrics in result.json, and computes those of speed.

Each check declares its own metrics. A value that is not finite is stored as null.
"""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateOutput

SPREAD_SUFFIX = "_spread"  # the standard deviation of a metric between passes, in the metric's own unit
STDERR_SUFFIX = "_stderr"  # the standard error of a metric

LATENCIES = ("ttft", "tpot", "itl", "e2el")
_PERCENTILE_SUFFIXES = {50: "", 90: "_p90", 99: "_p99"}


@dataclass(frozen=True)
class Metric:
    """What one name in a run's `metrics` means: its unit, its better direction, and how a baseline bounds it."""

    name: str
    unit: str = ""
    better: Literal["higher", "lower"] = "higher"
    kind: Literal["accuracy", "latency", "throughput", "other"] = "other"
    # The heading of its column in a comparison. Without one, the metric has a column only where `select` names it.
    heading: str = ""
    # The share by which a figure may be worse than a baseline's. With None, only evaluate.tolerances bounds it.
    tolerance: float | None = None
    logarithmic: bool = False  # whether it is the log of a ratio, so that a tolerance t allows log(1 + t) more

    @property
    def is_timed(self) -> bool:
        """Returns whether the metric is a latency or a throughput, which varies between passes and has a spread."""
        return self.kind in ("latency", "throughput")


# The build stage measures the first of these. The run stage measures the others, on the run's own prompts.
ENGINE_SIZE = Metric("engine_size_mib", "MiB", "lower", heading="engine")
ACCEPTANCE_RATE = Metric("acceptance_rate", heading="accepted")
DRAFT_TOKENS = Metric("guessed_tokens", "tokens")
CACHED_TOKENS = Metric("cached_tokens", "tokens")
PREEMPTIONS = Metric("preemptions", better="lower")
KV_CACHE_TOKENS = Metric("kv_cache_tokens", "tokens")  # of one replica, as an engine that sizes its own cache reports
KV_CACHE_FORECAST = Metric("kv_cache_tokens_forecast", "tokens")
STAGE_METRICS = (
    ENGINE_SIZE,
    ACCEPTANCE_RATE,
    DRAFT_TOKENS,
    CACHED_TOKENS,
    PREEMPTIONS,
    KV_CACHE_TOKENS,
    KV_CACHE_FORECAST,
)


def noise_margin(metric: str, ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    """Returns how far apart two runs' figures may be by chance: two standard deviations of their difference.

    A run that has no spread for the metric counts as having no noise.
    """
    spread = metric + SPREAD_SUFFIX
    return 2 * math.hypot(ours.get(spread, 0.0), theirs.get(spread, 0.0))


class Timings:
    """The latencies and token counts of one pass over some requests.

    The names are vLLM's. NVIDIA's tools call our TPOT "inter token latency".
    """

    def __init__(self) -> None:
        self.seconds = 0.0  # the time from the first request to the last answer, which the sender sets
        self.num_requests = 0
        self.num_cached_tokens = 0
        self._num_input_tokens = 0
        self._num_output_tokens = 0
        self._num_draft_tokens = 0
        self._num_accepted_tokens = 0
        self._num_preemptions = 0
        self._latencies_s = {name: array("d") for name in LATENCIES}

    def add(self, prompt_length: int, answer: GenerateOutput, queued_s: float = 0.0) -> None:
        """Records one finished request. `queued_s` is how long it waited to join the batch."""
        self.num_requests += 1
        self.num_cached_tokens += answer.cached_tokens
        self._num_input_tokens += prompt_length
        self._num_output_tokens += len(answer.token_ids)  # of the answer alone, however many beams were searched
        self._num_draft_tokens += answer.num_draft_tokens
        self._num_accepted_tokens += answer.num_accepted_tokens
        self._num_preemptions += answer.preemptions

        times = answer.step_times
        self._latencies_s["ttft"].append(queued_s + times[0])
        self._latencies_s["e2el"].append(queued_s + times[-1])
        self._latencies_s["itl"].extend(later - earlier for earlier, later in pairwise(times))
        if len(times) > 1:
            self._latencies_s["tpot"].append((times[-1] - times[0]) / (len(times) - 1))

    def counts(self) -> dict[str, float]:
        """Returns the numbers of requests, input tokens and output tokens, as metrics."""
        return {
            "requests": self.num_requests,
            "input_tokens": self._num_input_tokens,
            "output_tokens": self._num_output_tokens,
        }

    def reuse_metrics(self, plan: Plan) -> dict[str, float]:
        """Returns the metrics of prefix caching and speculation if the plan has them, and of any preemptions."""
        metrics: dict[str, float] = {}
        if plan.prefix_reuse:
            metrics[CACHED_TOKENS.name] = self.num_cached_tokens
        if plan.speculation:
            metrics[DRAFT_TOKENS.name] = self._num_draft_tokens
        if self._num_draft_tokens:
            metrics[ACCEPTANCE_RATE.name] = self._num_accepted_tokens / self._num_draft_tokens
        if self._num_preemptions:
            metrics[PREEMPTIONS.name] = self._num_preemptions
        return metrics

    def speed_metrics(self) -> dict[str, float]:
        """Returns `output_tokens_per_s`, `requests_per_s`, and the percentiles of each latency that has samples.

        For TTFT, those are `ttft_ms` (the median), `ttft_p90_ms` and `ttft_p99_ms`.
        """
        metrics = {
            "output_tokens_per_s": self._num_output_tokens / self.seconds,
            "requests_per_s": self.num_requests / self.seconds,
        }
        for name, samples_s in self._latencies_s.items():
            if not samples_s:
                continue
            for percentile, suffix in _PERCENTILE_SUFFIXES.items():
                metrics[f"{name}{suffix}_ms"] = 1000 * float(np.percentile(samples_s, percentile))
        return metrics
