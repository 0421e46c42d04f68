"""Lays out the scatter plots of report.html, with their Pareto fronts, as coordinates for its SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.planning.bounds import bounds_of
from pipeline.report import RunComparison
from pipeline.report.choice import higher_is_better, pareto_front, select_metrics
from pipeline.report.columns import format_figure, metric_heading
from pipeline.report.rows import RunRow

Pixel = tuple[float, float]  # x, y
Segment = tuple[float, float, float, float]  # x1, y1, x2, y2

# The size of a plot, and the edges of the area inside its axes, in pixels.
WIDTH = 480
HEIGHT = 300
LEFT = 58
RIGHT = WIDTH - 18
TOP = 14
BOTTOM = HEIGHT - 44
_INSET = 10  # the gap between an edge and the nearest tick

_MAX_INTERVALS = 5  # the most steps between ticks that an axis's values may span
_ROUNDING_SLACK = 1e-9  # keeps a float's rounding error from adding a tick

_LABEL_WIDTH = 14
_LABEL_HEIGHT = 11
# Where a dot's number may go, in order of preference: above, right, left and below, then the same further out.
_LABEL_OFFSETS = [(scale * dx, scale * dy) for scale in (1, 1.9) for dx, dy in ((0, -13), (15, 0), (-15, 0), (0, 13))]


@dataclass(frozen=True)
class Axis:
    """A linear axis for one metric, from its first tick at the pixel `start` to its last at the pixel `stop`."""

    metric: str
    ticks: list[float]
    start: float
    stop: float
    higher_is_better: bool

    @staticmethod
    def spanning(metric: str, values: list[float], start: float, stop: float, *, higher: bool = True) -> "Axis":
        """Returns an axis that holds all the values, with ticks at 1, 2 or 5 times a power of ten."""
        low = min(values)
        high = max(values)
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
        """Returns the metric's heading and unit, and which direction is better."""
        heading, unit = metric_heading(self.metric)
        name = f"{heading}, {unit}" if unit else heading
        direction = "higher" if self.higher_is_better else "lower"
        return f"{name} ({direction} is better)"

    def includes(self, value: float) -> bool:
        return self.ticks[0] <= value <= self.ticks[-1]

    def to_pixels(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.stop - self.start), 1)


@dataclass(frozen=True)
class Dot:
    """One run in a plot."""

    row: RunRow
    x: float
    y: float
    label_at: Pixel
    on_front: bool
    tooltip: str


@dataclass(frozen=True)
class Plot:
    """A scatter plot of runs by two metrics."""

    title: str
    x: Axis
    y: Axis
    dots: list[Dot]
    bound_lines: list[Segment]  # a line for each bound in `select` that falls on an axis

    @property
    def front_points(self) -> str:
        """Returns the Pareto front as the `points` attribute of an SVG polyline."""
        pixels = sorted((dot.x, dot.y) for dot in self.dots if dot.on_front)
        return " ".join(f"{x},{y}" for x, y in pixels)


def make_plots(comparison: RunComparison) -> list[Plot]:
    """Returns the plots of throughput against latency and of accuracy against speed, as far as those were measured.

    A metric that `select` names is preferred to the usual metric of its kind.
    """
    columns = comparison.metric_columns
    selected = select_metrics(comparison.select)

    def first_shown(names: Iterable[str]) -> str | None:
        return next((name for name in names if name in columns), None)

    selected_latencies = [name for name in selected if get_metric(name).kind == "latency"]
    latency = first_shown([*selected_latencies, "tpot_ms", "ttft_ms"])
    throughput = first_shown([THROUGHPUT_PER_DEVICE, "output_tokens_per_s"])
    accuracy = first_shown(name for name in [*selected, *columns] if get_metric(name).kind == "accuracy")

    plots = []
    if latency and throughput:
        plots.append(_make_plot(comparison, "Throughput against latency", latency, throughput))
    if throughput and accuracy:
        plots.append(_make_plot(comparison, "Accuracy against speed", throughput, accuracy))
    return [plot for plot in plots if plot]


def _make_plot(comparison: RunComparison, title: str, x_metric: str, y_metric: str) -> Plot | None:
    """Returns the plot of the runs that have finite values of both metrics, or None if no run has."""
    rows = [row for row in comparison.rows if _is_finite(row, x_metric) and _is_finite(row, y_metric)]
    if not rows:
        return None

    x_axis = _make_axis(rows, x_metric, LEFT + _INSET, RIGHT)
    y_axis = _make_axis(rows, y_metric, BOTTOM - _INSET, TOP + _INSET)
    front = pareto_front([row for row in rows if row.failed_no_check], x_metric, y_metric)
    centers = [(x_axis.to_pixels(row.metrics[x_metric]), y_axis.to_pixels(row.metrics[y_metric])) for row in rows]

    dots = []
    occupied = list(centers)
    for row, center in zip(rows, centers, strict=True):
        label_at = _place_label(center, occupied)
        occupied.append(label_at)
        figures = ", ".join(f"{name} {format_figure(row.metrics[name])}" for name in (x_metric, y_metric))
        dots.append(Dot(row, *center, label_at, on_front=row in front, tooltip=f"{comparison.label(row)}: {figures}"))
    return Plot(title, x_axis, y_axis, dots, _bound_lines(comparison, x_axis, y_axis))


def _is_finite(row: RunRow, metric: str) -> bool:
    return math.isfinite(row.metrics.get(metric, math.nan))


def _make_axis(rows: Sequence[RunRow], metric: str, start: float, stop: float) -> Axis:
    values = [row.metrics[metric] for row in rows]
    return Axis.spanning(metric, values, start, stop, higher=higher_is_better(metric, rows))


def _bound_lines(comparison: RunComparison, x_axis: Axis, y_axis: Axis) -> list[Segment]:
    """Returns a line across the plot for each bound in `select` that falls on one of its axes."""
    lines: list[Segment] = []
    for bound in bounds_of(comparison.select):
        if bound.metric == x_axis.metric and x_axis.includes(bound.limit):
            x = x_axis.to_pixels(bound.limit)
            lines.append((x, TOP, x, BOTTOM))
        if bound.metric == y_axis.metric and y_axis.includes(bound.limit):
            y = y_axis.to_pixels(bound.limit)
            lines.append((LEFT, y, RIGHT, y))
    return lines


def _place_label(dot: Pixel, occupied: Sequence[Pixel]) -> Pixel:
    """Returns the first place beside the dot where a label overlaps nothing, or the place above it if all do."""
    dot_x, dot_y = dot
    candidates = [(round(dot_x + dx, 1), round(dot_y + dy, 1)) for dx, dy in _LABEL_OFFSETS]
    for x, y in candidates:
        if all(abs(x - other_x) >= _LABEL_WIDTH or abs(y - other_y) >= _LABEL_HEIGHT for other_x, other_y in occupied):
            return x, y
    return candidates[0]
