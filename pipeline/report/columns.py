"""Which metrics the tables show, and how they are written. summary.csv has them all."""

import math
from collections.abc import Collection, Mapping

from pipeline.evaluation.checks import declared_metrics, get_metric
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.evaluation.metrics import SPREAD
from pipeline.text import shorten

_SETTING_CHARS = 40


def metric_heading(name: str) -> tuple[str, str]:
    """And the unit under it."""
    metric = get_metric(name)
    return (metric.heading, metric.unit) if metric.heading else (name, "")


def shown_metrics(measured: Collection[Mapping[str, float]], wanted: Collection[str]) -> list[str]:
    """The usual ones that were measured, with each task's scores, and then whatever else the choice rests on."""
    present = dict.fromkeys(name for metrics in measured for name in metrics)
    declared = [metric.name for metric in declared_metrics()]
    usual = [
        name for name in (*(name for name in present if name not in declared), *declared) if get_metric(name).heading
    ]
    names = [name for name in dict.fromkeys([*usual, *wanted]) if name in present]
    if all(metrics.get(THROUGHPUT_PER_DEVICE) == metrics.get("output_tokens_per_s") for metrics in measured):
        return [name for name in names if name != THROUGHPUT_PER_DEVICE]
    return names


def format_setting(value: str) -> str:
    return shorten(value, _SETTING_CHARS)


def format_overrides(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={format_setting(value)}" for key, value in values.items())


def format_figure(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if math.isnan(value):
        return "NaN"
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:#.3g}"


def format_metric(metrics: Mapping[str, float], name: str, *, spread: bool = False) -> str:
    if name not in metrics:
        return ""
    text = format_figure(metrics[name])
    if not (spread and name + SPREAD in metrics):
        return text
    return f"{text} ± {metrics[name + SPREAD]:,.{len(text.partition('.')[2])}f}"
