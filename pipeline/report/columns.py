"""Chooses the metrics that a comparison's table shows, and formats its cells. summary.csv has every metric."""

import math
from collections.abc import Collection, Mapping

from pipeline.evaluation.checks import declared_metrics, get_metric
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.evaluation.metrics import SPREAD_SUFFIX
from pipeline.text import shorten

_MAX_SETTING_CHARS = 40


def shown_metrics(metrics_by_run: Collection[Mapping[str, float]], selected: Collection[str]) -> list[str]:
    """Returns the measured metrics that get a column: task scores, the others with a heading, then `selected`.

    The throughput per device is left out, even if selected, where it equals the total in every run.
    """
    measured = dict.fromkeys(name for metrics in metrics_by_run for name in metrics)
    declared = [metric.name for metric in declared_metrics()]
    undeclared = [name for name in measured if name not in declared]
    with_heading = [name for name in [*undeclared, *declared] if get_metric(name).heading]
    names = [name for name in dict.fromkeys([*with_heading, *selected]) if name in measured]

    # With one device for each run, the throughput per device would only repeat the total.
    if all(metrics.get(THROUGHPUT_PER_DEVICE) == metrics.get("output_tokens_per_s") for metrics in metrics_by_run):
        return [name for name in names if name != THROUGHPUT_PER_DEVICE]
    return names


def metric_heading(name: str) -> tuple[str, str]:
    """Returns the heading of a metric's column and its unit, or the metric's name and "" if it has no heading."""
    metric = get_metric(name)
    if metric.heading:
        return metric.heading, metric.unit
    return name, ""


def setting_heading(key: str) -> tuple[str, str]:
    """Returns the two lines that head a setting's column: its section, and the rest of its key."""
    section, _, name = key.partition(".")
    return section, name


def format_setting(value: str) -> str:
    """Returns a setting's value on one line that is short enough for a cell."""
    return shorten(value, _MAX_SETTING_CHARS)


def format_overrides(values: Mapping[str, str]) -> str:
    """Returns settings as `key=value` words, with long values shortened."""
    return " ".join(f"{key}={format_setting(value)}" for key, value in values.items())


def format_figure(value: float) -> str:
    """Returns a number with three significant digits: two below 0.001, and all its whole digits from 100 up."""
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if math.isnan(value):
        return "NaN"
    if abs(value) >= 99.95:  # it rounds to three digits before the point
        return f"{value:,.0f}"
    if 0 < abs(value) < 0.001:
        return f"{value:.1e}"
    return f"{value:#.3g}"


def format_metric(metrics: Mapping[str, float], name: str, *, spread: bool = False) -> str:
    """Returns a metric's value, with ± its spread if asked for and measured. It is empty if the metric is missing."""
    if name not in metrics:
        return ""
    text = format_figure(metrics[name])
    if not spread or name + SPREAD_SUFFIX not in metrics:
        return text
    num_decimals = len(text.partition(".")[2])
    return f"{text} ± {metrics[name + SPREAD_SUFFIX]:,.{num_decimals}f}"
