"""Holds a run's figures to those of an earlier run."""

import math
from collections.abc import Mapping

from pipeline.evaluation.metrics import SPREAD, STDERR, TASK, higher_is_better, noise
from pipeline.spec.evaluation import Baseline
from pipeline.spec.record import Check

_ACCURACY, _MEMORY, _TIME = 0.01, 0.10, 0.20
# What is held to the baseline unasked, beside the tasks' scores. Tails are too noisy for that.
_USUAL = {
    **dict.fromkeys(("top1_agreement", "kl", "perplexity"), _ACCURACY),
    **dict.fromkeys(("ttft_ms", "tpot_ms", "output_tokens_per_s"), _TIME),
    "peak_memory_mib": _MEMORY,
}


def checks(metrics: Mapping[str, float], baseline: Baseline, directions: Mapping[str, bool]) -> list[Check]:
    """`directions` says for a task's metric whether higher is better. NaN passes none of the checks."""
    found = []
    for metric, value in metrics.items():
        score = metric.startswith(TASK) and not metric.endswith((STDERR, SPREAD))
        usual = _ACCURACY if score else _USUAL.get(metric)
        if metric not in baseline.metrics or (usual is None and metric not in baseline.tolerances):
            continue
        before, stated = baseline.metrics[metric], baseline.tolerances.get(metric, baseline.tolerance)
        share = (usual or 0.0) if stated is None else stated
        # KL is near zero, where a ratio means nothing. It is the logarithm of a ratio of perplexities.
        margin = math.log1p(share) if metric.endswith("kl") else share * abs(before)
        if stated is None:  # bounded, or on a noisy machine nothing could fail
            margin += min(margin, noise(metric, metrics, baseline.metrics))
        if directions.get(metric, higher_is_better(metric)):
            found.append(Check(metric, ">=", before - margin, value >= before - margin, before))
        else:
            found.append(Check(metric, "<=", before + margin, value <= before + margin, before))
    return found
