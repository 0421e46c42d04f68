"""Which metrics the tables show, and how they are written. summary.csv has them all."""

import math
from collections.abc import Collection, Mapping

from pipeline.config.schema import PER_DEVICE
from pipeline.evaluation.metrics import ENGINE_SIZE, SPREAD, STDERR, TASK
from pipeline.text import shortened

_SETTING_CHARS = 40
# In the order shown: the heading, and the unit under it.
_HEADINGS = {
    "top1_agreement": ("top-1", "agreed"),
    "kl": ("KL", "nats"),
    "perplexity": ("perplexity", "a token"),
    "ttft_ms": ("TTFT p50", "ms"),
    "ttft_p90_ms": ("TTFT p90", "ms"),
    "tpot_ms": ("TPOT p50", "ms"),
    "tpot_p90_ms": ("TPOT p90", "ms"),
    "output_tokens_per_s": ("output", "tokens/s"),
    PER_DEVICE: ("a device", "tokens/s"),
    "peak_memory_mib": ("memory", "MiB"),
    ENGINE_SIZE: ("engine", "MiB"),
}


def heading(metric: str) -> tuple[str, str]:
    if metric.startswith(TASK):
        task, _, score = metric.removeprefix(TASK).rpartition(".")
        return task, score
    return _HEADINGS.get(metric, (metric, ""))


def shown_metrics(measured: Collection[Mapping[str, float]], wanted: Collection[str]) -> list[str]:
    """The usual ones that were measured, with each task's scores, and then whatever else the choice rests on."""
    present = dict.fromkeys(name for metrics in measured for name in metrics)
    tasks = [name for name in present if name.startswith(TASK) and not name.endswith(STDERR)]
    names = [name for name in dict.fromkeys([*tasks, *_HEADINGS, *wanted]) if name in present]
    if all(metrics.get(PER_DEVICE) == metrics.get("output_tokens_per_s") for metrics in measured):
        return [name for name in names if name != PER_DEVICE]
    return names


def setting(value: str) -> str:
    return shortened(value, _SETTING_CHARS)


def label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={setting(value)}" for key, value in values.items())


def figure(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    if not math.isfinite(value):
        return "NaN"
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:#.3g}"


def cell(metrics: Mapping[str, float], name: str, *, spread: bool = False) -> str:
    if name not in metrics:
        return ""
    text = figure(metrics[name])
    if not (spread and name + SPREAD in metrics):
        return text
    return f"{text} ± {metrics[name + SPREAD]:,.{len(text.partition('.')[2])}f}"
