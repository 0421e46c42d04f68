"""What a name in result.json's `metrics` means. Each check declares its own. One that is not finite is null in JSON."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateOutput

SPREAD_SUFFIX = "_spread"  # after a metric's name: the standard deviation between passes, in the metric's own unit
STDERR_SUFFIX = "_stderr"


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str = ""
    better: Literal["higher", "lower"] = "higher"
    kind: Literal["accuracy", "latency", "throughput", "other"] = "other"
    heading: str = ""  # of its column in a comparison. Without one, it has a column only where `select` names it
    tolerance: float | None = None  # the share by which it may be worse than a baseline's. None holds it only if asked
    logarithmic: bool = False  # it is the logarithm of a ratio, and so near zero

    @property
    def is_timed(self) -> bool:
        """It varies from one pass to the next, and has a spread."""
        return self.kind in ("latency", "throughput")


ENGINE_SIZE = Metric("engine_size_mib", "MiB", "lower", heading="engine")  # measured by the build
# Measured by the run, on its own prompts.
ACCEPTANCE_RATE = Metric("acceptance_rate", heading="accepted")
DRAFT_TOKENS, CACHED_TOKENS = Metric("guessed_tokens", "tokens"), Metric("cached_tokens", "tokens")
PREEMPTIONS = Metric("preemptions", better="lower")
STAGE_METRICS = (ENGINE_SIZE, ACCEPTANCE_RATE, DRAFT_TOKENS, CACHED_TOKENS, PREEMPTIONS)


def noise_margin(metric: str, ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    """How far apart two runs' figures may be by chance: two standard deviations of their difference."""
    return 2 * math.hypot(ours.get(metric + SPREAD_SUFFIX, 0.0), theirs.get(metric + SPREAD_SUFFIX, 0.0))


class Timings:
    """One pass over some requests, in vLLM's terms. NVIDIA's tools call our TPOT "inter token latency"."""

    def __init__(self) -> None:
        self.seconds = 0.0  # from the first request to the last answer
        self.requests = 0
        self._samples = {name: array("d") for name in ("ttft", "tpot", "itl", "e2el")}
        self._input_tokens = self._output_tokens = 0
        self.cached = self._guessed = self._accepted = self._preemptions = 0

    def add(self, prompt_length: int, answer: GenerateOutput, queued_s: float = 0.0) -> None:
        """`queued_s` is how long the request waited to join the batch."""
        times = answer.step_times
        self.requests += 1
        self._input_tokens += prompt_length
        self._output_tokens += len(answer.token_ids)  # what came out, however many beams were searched
        self.cached += answer.cached_tokens
        self._guessed += answer.num_draft_tokens
        self._accepted += answer.num_accepted_tokens
        self._preemptions += answer.preemptions
        self._samples["ttft"].append(queued_s + times[0])
        self._samples["e2el"].append(queued_s + times[-1])
        self._samples["itl"].extend(later - earlier for earlier, later in pairwise(times))
        if len(times) > 1:
            self._samples["tpot"].append((times[-1] - times[0]) / (len(times) - 1))

    def counts(self) -> dict[str, float]:
        return {"requests": self.requests, "input_tokens": self._input_tokens, "output_tokens": self._output_tokens}

    def reuse_metrics(self, plan: Plan) -> dict[str, float]:
        saved: dict[str, float] = {CACHED_TOKENS.name: self.cached} if plan.prefix_reuse else {}
        if plan.speculation:
            saved[DRAFT_TOKENS.name] = self._guessed
        if self._guessed:
            saved[ACCEPTANCE_RATE.name] = self._accepted / self._guessed
        if self._preemptions:
            saved[PREEMPTIONS.name] = self._preemptions
        return saved

    def speed_metrics(self) -> dict[str, float]:
        figures = {
            "output_tokens_per_s": self._output_tokens / self.seconds,
            "requests_per_s": self.requests / self.seconds,
        }
        for name, samples in self._samples.items():
            if samples:
                for label, percentile in (("", 50), ("_p90", 90), ("_p99", 99)):
                    figures[f"{name}{label}_ms"] = 1000 * float(np.percentile(samples, percentile))
        return figures
