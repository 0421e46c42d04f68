"""Scatter plots with a Pareto front, worked out as coordinates for the page's SVG."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.planning.bounds import bounds_of
from pipeline.report import RunComparison
from pipeline.report.choice import higher_is_better, pareto_front, select_metrics
from pipeline.report.columns import format_figure, metric_heading
from pipeline.report.rows import RunRow

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 18, 14, HEIGHT - 44
# Where a dot's number may go, in order of preference.
_LABEL_PLACES = [(reach * dx, reach * dy) for reach in (1, 1.9) for dx, dy in ((0, -13), (15, 0), (-15, 0), (0, 13))]


@dataclass(frozen=True)
class Axis:
    metric: str
    ticks: list[float]
    start: float  # in pixels
    stop: float
    higher_is_better: bool

    @staticmethod
    def over(metric: str, values: list[float], start: float, stop: float, *, higher: bool = True) -> "Axis":
        low, high = min(values), max(values)
        span = max(high - low, abs(high) / 100) or 1.0
        magnitude = 10.0 ** math.floor(math.log10(span / 5))
        step = next(n * magnitude for n in (1, 2, 5, 10) if n * magnitude >= span / 5)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return Axis(metric, [n * step for n in range(min(first, last - 1), last + 1)], start, stop, higher)

    @property
    def title(self) -> str:
        name = ", ".join(filter(None, metric_heading(self.metric)))
        return f"{name} ({'higher' if self.higher_is_better else 'lower'} is better)"

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.stop - self.start), 1)


@dataclass(frozen=True)
class Dot:
    row: RunRow
    x: float
    y: float
    label_at: tuple[float, float]
    on_front: bool
    tooltip: str


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    dots: list[Dot]
    bounds: list[tuple[float, float, float, float]]  # lines, from one point to another

    @property
    def front(self) -> str:
        return " ".join(f"{x},{y}" for x, y in sorted((dot.x, dot.y) for dot in self.dots if dot.on_front))


def make_plots(comparison: RunComparison) -> list[Plot]:
    """A metric that the choice rests on is preferred to the usual one of its kind."""
    shown, wanted = comparison.metric_columns, select_metrics(comparison.select)

    def first(names: Iterable[str]) -> str | None:
        return next((name for name in names if name in shown), None)

    throughput = first([THROUGHPUT_PER_DEVICE, "output_tokens_per_s"])
    latency = first([*(name for name in wanted if get_metric(name).kind == "latency"), "tpot_ms", "ttft_ms"])
    accuracy = first(name for name in [*wanted, *shown] if get_metric(name).kind == "accuracy")
    pairs = {"Throughput against latency": (latency, throughput), "Accuracy against speed": (throughput, accuracy)}
    return [plot for title, (x, y) in pairs.items() if x and y and (plot := _plot(comparison, title, x, y))]


def _plot(comparison: RunComparison, title: str, across: str, up: str) -> Plot | None:
    rows = [row for row in comparison.rows if all(math.isfinite(row.metrics.get(m, math.nan)) for m in (across, up))]
    if not rows:
        return None
    x = Axis.over(
        across, [row.metrics[across] for row in rows], LEFT + 10, RIGHT, higher=higher_is_better(across, rows)
    )
    y = Axis.over(up, [row.metrics[up] for row in rows], BOTTOM - 10, TOP + 10, higher=higher_is_better(up, rows))
    front = pareto_front([row for row in rows if row.failed_no_check], across, up)
    places = [(x.at(row.metrics[across]), y.at(row.metrics[up])) for row in rows]
    dots, taken = [], list(places)
    for row, place in zip(rows, places, strict=True):
        taken.append(label_at := _free_place(place, taken))
        tooltip = f"{comparison.label(row)}: {across} {format_figure(row.metrics[across])}, {up} {format_figure(row.metrics[up])}"
        dots.append(Dot(row, *place, label_at, row in front, tooltip))
    lines: list[tuple[float, float, float, float]] = []
    for bound in bounds_of(comparison.select):
        if bound.metric == across and x.ticks[0] <= bound.limit <= x.ticks[-1]:
            lines.append((x.at(bound.limit), TOP, x.at(bound.limit), BOTTOM))
        if bound.metric == up and y.ticks[0] <= bound.limit <= y.ticks[-1]:
            lines.append((LEFT, y.at(bound.limit), RIGHT, y.at(bound.limit)))
    return Plot(title, x, y, dots, lines)


def _free_place(dot: tuple[float, float], taken: list[tuple[float, float]]) -> tuple[float, float]:
    places = [(round(dot[0] + dx, 1), round(dot[1] + dy, 1)) for dx, dy in _LABEL_PLACES]
    free = (p for p in places if all(abs(p[0] - x) >= 14 or abs(p[1] - y) >= 11 for x, y in taken))
    return next(free, places[0])
