"""Lays out the scatter plots of report.html, with their Pareto fronts, as coordinates for its SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.checks.scores.names import is_score
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.evaluation.metrics import ENGINE_SIZE
from pipeline.report import RunComparison
from pipeline.report.choice import higher_is_better, pareto_front, select_metrics
from pipeline.report.columns import format_figure
from pipeline.report.labels import Box, DotLabel, LabelPlacer
from pipeline.report.names import HOURLY_COST, PRICE, metric_name
from pipeline.report.quality import quality_interval
from pipeline.report.rows import RunRow
from pipeline.text import shorten

Segment = tuple[float, float, float, float]  # x1, y1, x2, y2

# The size of a plot, and the edges of the area inside its axes, in pixels. A phone shows it at nearly this size.
WIDTH = 420
HEIGHT = 300
LEFT = 62
RIGHT = WIDTH - 6
TOP = 6
BOTTOM = HEIGHT - 44
_INSET = 20  # the gap between an edge and the nearest tick

_MAX_INTERVALS = 5  # the most steps between ticks that an axis's values may span
_ROUNDING_SLACK = 1e-9  # keeps a float's rounding error from adding a tick
_LOG_RATIOS = (8, 80)  # values that span such a ratio get a log scale, on which the low ones stay apart
_MAX_LABELS = 60  # more could not be told apart, and placing them would take long
_MAX_LABEL_CHARS = 30
_MAX_AXIS_NAME_CHARS = 26


@dataclass(frozen=True)
class Axis:
    """An axis for one metric, from its first tick at the pixel `start` to its last at the pixel `stop`."""

    metric: str
    ticks: list[float]
    start: float
    stop: float
    higher_is_better: bool
    is_log: bool = False

    @staticmethod
    def spanning(metric: str, values: list[float], start: float, stop: float, *, higher: bool = True) -> "Axis":
        """Returns an axis that holds all the values, with ticks at 1, 2 or 5 times a power of ten."""
        low = min(values)
        high = max(values)
        if low > 0 and _LOG_RATIOS[0] < high / low < _LOG_RATIOS[1] and get_metric(metric).kind != "accuracy":
            return Axis(metric, _log_ticks(low, high), start, stop, higher, is_log=True)
        span = max(high - low, abs(high) / 100) or 1.0

        min_step = span / _MAX_INTERVALS
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)

        last = math.ceil(high / step - _ROUNDING_SLACK)
        first = min(math.floor(low / step + _ROUNDING_SLACK), last - 1)  # there are at least two ticks
        ticks = [multiple * step for multiple in range(first, last + 1)]
        return Axis(metric, ticks, start, stop, higher)

    @property
    def title(self) -> str:
        """Returns the metric's name and unit, and the scale unless that is linear."""
        metric = get_metric(self.metric)
        parts = [shorten(metric_name(self.metric), _MAX_AXIS_NAME_CHARS)]
        if metric.unit and metric.kind != "accuracy":
            parts.append(metric.unit)
        if self.is_log:
            parts.append("log scale")
        return ", ".join(parts)

    def includes(self, value: float) -> bool:
        return self.ticks[0] <= value <= self.ticks[-1]

    def to_pixels(self, value: float) -> float:
        scale = math.log if self.is_log else float
        share = (scale(value) - scale(self.ticks[0])) / (scale(self.ticks[-1]) - scale(self.ticks[0]))
        return round(self.start + share * (self.stop - self.start), 1)


def _log_ticks(low: float, high: float) -> list[float]:
    """Returns the numbers 1, 2 and 5 times a power of ten, as few as span `low` to `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    steps = [factor * 10.0**power for power in powers for factor in (1, 2, 5)]
    first = max(step for step in steps if step <= low)
    last = min(step for step in steps if step >= high)
    return [step for step in steps if first <= step <= last]


@dataclass(frozen=True)
class Dot:
    """One run in a plot."""

    row: RunRow
    x: float
    y: float
    kind: str  # "best", "tie", "qualifies" or "excluded"
    on_front: bool
    tooltip: str
    intervals: list[Segment]  # a score's confidence interval
    label: DotLabel | None = None  # None if there is no room


@dataclass(frozen=True)
class Plot:
    """A scatter plot of runs by two metrics."""

    title: str
    x: Axis
    y: Axis
    dots: list[Dot]
    bound_lines: list[Segment]  # a line for each bound that falls on an axis

    @property
    def front_points(self) -> str:
        """Returns the Pareto front as the `points` attribute of an SVG polyline, or "" if it is a single point."""
        pixels = sorted({(dot.x, dot.y) for dot in self.dots if dot.on_front})
        return " ".join(f"{x},{y}" for x, y in pixels) if len(pixels) > 1 else ""


def make_plots(comparison: RunComparison) -> list[Plot]:
    """Returns up to two plots, as far as there are figures for them.

    They show quality against the objective, and throughput against latency. Forecasts have cost against latency.
    """
    rows = [_with_hourly_cost(row) for row in comparison.rows]
    selected = select_metrics(comparison.select)

    def first_measured(names: Iterable[str]) -> str | None:
        return next((name for name in names if any(_is_finite(row, name) for row in rows)), None)

    selected_latencies = [name for name in selected if get_metric(name).kind == "latency"]
    latency = first_measured([*selected_latencies, "tpot_ms", "ttft_ms"])
    throughput = first_measured([THROUGHPUT_PER_DEVICE, "output_tokens_per_s"])
    if THROUGHPUT_PER_DEVICE not in comparison.metric_columns:  # every run has one device
        throughput = first_measured(["output_tokens_per_s"])

    if comparison.is_measured:
        objective = comparison.select.objective
        candidates = [throughput or "", ENGINE_SIZE.name]
        if objective != THROUGHPUT_PER_DEVICE and get_metric(objective).kind != "accuracy":
            candidates.insert(0, objective)
        pairs = [(first_measured(candidates), comparison.quality_metric), (latency, throughput)]
    else:  # an hour's cost compares plans only if they do the same work in that hour
        speeds = {row.metrics.get("output_tokens_per_s") for row in rows if row.failed_no_check}
        cost = first_measured([HOURLY_COST if len(speeds) == 1 else PRICE])
        pairs = [(latency, cost), (latency, throughput)]
        if comparison.select.objective == PRICE:
            pairs[1] = ("tpot_ms" if str(latency).startswith("ttft") else "ttft_ms", cost)

    plots = [_make_plot(comparison, rows, x_metric, y_metric) for x_metric, y_metric in pairs if x_metric and y_metric]
    return [plot for plot in plots if plot]


def _with_hourly_cost(row: RunRow) -> RunRow:
    """Returns the row with its cost an hour among its metrics, if it has a price."""
    if not row.cost_per_hour:
        return row
    directions = row.higher_is_better | {HOURLY_COST: False, PRICE: False}
    return replace(row, metrics=row.metrics | {HOURLY_COST: row.cost_per_hour}, higher_is_better=directions)


def _make_plot(comparison: RunComparison, rows: Sequence[RunRow], x_metric: str, y_metric: str) -> Plot | None:
    """Returns the plot of the runs that have finite values of both metrics, or None if no run has."""
    rows = [row for row in rows if _is_finite(row, x_metric) and _is_finite(row, y_metric)]
    if not rows:
        return None

    x_axis = _make_axis(rows, x_metric, LEFT + _INSET, RIGHT - _INSET)
    y_axis = _make_axis(rows, y_metric, BOTTOM - _INSET, TOP + _INSET)
    front = {row.number for row in pareto_front([row for row in rows if row.failed_no_check], x_metric, y_metric)}
    dots = [_make_dot(comparison, row, x_axis, y_axis, on_front=row.number in front) for row in rows]

    y_name = metric_name(y_metric)
    if is_score(y_metric) and all(y_metric in row.right_or_wrong_scores for row in rows):
        y_name = "right answers"
    title = f"{y_name[0].upper()}{y_name[1:]} against {metric_name(x_metric)}"
    return Plot(title, x_axis, y_axis, _with_labels(comparison, dots), _bound_lines(comparison, x_axis, y_axis))


def _is_finite(row: RunRow, metric: str) -> bool:
    return math.isfinite(row.metrics.get(metric, math.nan))


def _make_axis(rows: Sequence[RunRow], metric: str, start: float, stop: float) -> Axis:
    """Returns an axis that holds the rows' values and their intervals."""
    values = [row.metrics[metric] for row in rows]
    for row in rows:
        values += quality_interval(row, metric) or ()
    return Axis.spanning(metric, values, start, stop, higher=higher_is_better(metric, rows))


def _make_dot(comparison: RunComparison, row: RunRow, x_axis: Axis, y_axis: Axis, *, on_front: bool) -> Dot:
    """Returns a row's dot, without a label."""
    x = x_axis.to_pixels(row.metrics[x_axis.metric])
    y = y_axis.to_pixels(row.metrics[y_axis.metric])
    intervals: list[Segment] = []
    x_interval = quality_interval(row, x_axis.metric)
    if x_interval:
        intervals.append((x_axis.to_pixels(x_interval[0]), y, x_axis.to_pixels(x_interval[1]), y))
    y_interval = quality_interval(row, y_axis.metric)
    if y_interval:
        intervals.append((x, y_axis.to_pixels(y_interval[0]), x, y_axis.to_pixels(y_interval[1])))

    kind = comparison.standing(comparison.rows[row.number - 1])
    if kind not in ("best", "tie", "excluded"):
        kind = "qualifies" if row.failed_no_check else "excluded"
    figures = ", ".join(f"{name} {format_figure(row.metrics[name])}" for name in (x_axis.metric, y_axis.metric))
    return Dot(row, x, y, kind, on_front, f"{comparison.label(row)}: {figures}", intervals)


def _with_labels(comparison: RunComparison, dots: Sequence[Dot]) -> list[Dot]:
    """Returns the dots, each with its run's name if there is room, or else its number. The winner's is placed first."""
    placer = LabelPlacer(Box(LEFT, TOP, RIGHT, BOTTOM), [(dot.x, dot.y) for dot in dots])
    by_importance = sorted(dots, key=lambda dot: (dot.kind != "best", dot.kind == "excluded", not dot.on_front))
    labels = {}
    for dot in by_importance[:_MAX_LABELS]:
        name = comparison.names[dot.row.number]
        texts = [name, dot.row.name] if len(name) <= _MAX_LABEL_CHARS else [dot.row.name]
        labels[dot.row.number] = placer.place((dot.x, dot.y), texts)
    return [replace(dot, label=labels.get(dot.row.number)) for dot in dots]


def _bound_lines(comparison: RunComparison, x_axis: Axis, y_axis: Axis) -> list[Segment]:
    """Returns a line across the plot for each bound that falls on one of its axes."""
    lines: list[Segment] = []
    for bound in comparison.choice.bounds if comparison.choice else ():
        if bound.metric == x_axis.metric and x_axis.includes(bound.limit):
            x = x_axis.to_pixels(bound.limit)
            lines.append((x, TOP, x, BOTTOM))
        if bound.metric == y_axis.metric and y_axis.includes(bound.limit):
            y = y_axis.to_pixels(bound.limit)
            lines.append((LEFT, y, RIGHT, y))
    return lines
