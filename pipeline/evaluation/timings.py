"""Latency and throughput, in vLLM's terms. NVIDIA's tools call our TPOT "inter token latency"."""

from array import array
from itertools import pairwise

import numpy as np

from pipeline.spec.work import Generated


class Timings:
    """One pass over some requests."""

    def __init__(self) -> None:
        self.seconds = 0.0  # from the first request to the last answer
        self.requests = 0
        self._samples = {name: array("d") for name in ("ttft", "tpot", "itl", "e2el")}
        self._input_tokens = self._output_tokens = 0

    def add(self, prompt_length: int, answer: Generated, queued: float = 0.0) -> None:
        """`queued` is how long the request waited to join the batch."""
        times = answer.step_times
        self.requests += 1
        self._input_tokens += prompt_length
        self._output_tokens += len(answer.token_ids)  # what came out, however many beams were searched
        self._samples["ttft"].append(queued + times[0])
        self._samples["e2el"].append(queued + times[-1])
        self._samples["itl"].extend(later - earlier for earlier, later in pairwise(times))
        if len(times) > 1:
            self._samples["tpot"].append((times[-1] - times[0]) / (len(times) - 1))

    def counts(self) -> dict[str, float]:
        return {"requests": self.requests, "input_tokens": self._input_tokens, "output_tokens": self._output_tokens}

    def figures(self) -> dict[str, float]:
        figures = {
            "output_tokens_per_s": self._output_tokens / self.seconds,
            "requests_per_s": self.requests / self.seconds,
        }
        for name, samples in self._samples.items():
            if samples:
                for label, percentile in (("", 50), ("_p90", 90), ("_p99", 99)):
                    figures[f"{name}{label}_ms"] = 1000 * float(np.percentile(samples, percentile))
        return figures
