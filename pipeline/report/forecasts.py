"""A sweep's points compared before any is built. Every figure in it is a forecast, and it says so."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from msgspec import structs

from pipeline.config import settings_of
from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.planning.bounds import FORECAST_METRICS, bounds_of, forecast_metrics
from pipeline.report import RunComparison
from pipeline.report.choice import prefers_highest
from pipeline.report.columns import format_figure, format_setting
from pipeline.report.rows import RunRow
from pipeline.spec.forecast import Range
from pipeline.spec.plan import Plan

PRICE = "price_per_million_tokens"
FORECAST_COLUMNS = {
    "ttft_ms": ("~TTFT", "ms"),
    "tpot_ms": ("~TPOT", "ms"),
    "output_tokens_per_s": ("~tokens/s", ""),
    PRICE: ("~price", "a million"),
}


def format_layout(plan: Plan) -> str:
    layout = plan.engine.parallel
    ways = {"tp": layout.tp, "pp": layout.pp, "dp": plan.replicas}
    return " ".join(f"{name}{each}" for name, each in ways.items() if each > 1) or "tp1"


_DERIVED: dict[str, Callable[[Plan], object]] = {
    "layout": format_layout,
    "ranks": lambda plan: plan.total_ranks,
    "batch": lambda plan: plan.engine.limits.max_batch_size,
}


def forecast_ranges(plan: Plan | None) -> dict[str, Range]:
    if not (plan and (forecast := plan.forecast)):
        return {}
    price = forecast.price_per_million_tokens
    return forecast_metrics(forecast, plan.total_ranks if plan.device.is_gpu else 1) | ({PRICE: price} if price else {})


def is_too_slow(plan: Plan) -> bool:
    return bool(plan.forecast and not plan.forecast.ttft_ms)


@dataclass(frozen=True, repr=False)
class ForecastComparison(RunComparison):
    plans: Mapping[int, Plan]  # by the row's number, unless it was refused
    noun: ClassVar[str] = "plan"
    real_runs: ClassVar[bool] = False

    @classmethod
    def of(cls, about: RunComparison, plans: Mapping[int, Plan]) -> "ForecastComparison":
        """`about` has rows with no metrics yet. The cheapest is best, unless `select` has another objective."""
        rows = [_forecast_row(row, plans[row.number]) if row.number in plans else row for row in about.rows]
        held = [
            {name: limit for name, limit in (side or {}).items() if name in FORECAST_METRICS}
            for side in (about.select.min, about.select.max)
        ]
        select = structs.replace(about.select, min=held[0], max=held[1])
        if select.objective not in FORECAST_METRICS - {THROUGHPUT_PER_DEVICE}:
            priced = all(PRICE in row.metrics for row in rows if row.metrics)
            select = (
                SelectSettings(PRICE, "lowest", *held)
                if priced
                else SelectSettings(THROUGHPUT_PER_DEVICE, "auto", *held)
            )
        return cls(about.path, about.command, rows, select, plans)

    @property
    def title(self) -> str:
        return f"Forecasts for {len(self.rows):,} plans: nothing was built or measured"

    @cached_property
    def derived(self) -> dict[str, list[str]]:
        plans = [self.plans.get(row.number) for row in self.rows]
        return {name: [str(told(plan)) if plan else "" for plan in plans] for name, told in _DERIVED.items()}

    @cached_property
    def outputs(self) -> None:
        return None

    @cached_property
    def metric_columns(self) -> list[str]:
        names = dict.fromkeys(
            [*FORECAST_COLUMNS, THROUGHPUT_PER_DEVICE, *(bound.metric for bound in bounds_of(self.select))]
        )
        return [name for name in names if any(name in row.metrics for row in self.rows)]

    @property
    def headings(self) -> list[tuple[str, str]]:
        settings = [(section, name) for key in self.setting_columns for section, _, name in [key.partition(".")]]
        named = FORECAST_COLUMNS | {THROUGHPUT_PER_DEVICE: ("~a device", "tokens/s")}
        figures = (named.get(name, (f"~{name}", "")) for name in self.metric_columns)
        return [("#", ""), *settings, ("status", ""), *((name, "") for name in _DERIVED), *figures]

    def cells(self, row: RunRow) -> list[str]:
        ranges, shape = (
            forecast_ranges(self.plans.get(row.number)),
            (each[row.number - 1] for each in self.derived.values()),
        )
        figures = (_with_range(ranges[name]) if name in ranges else "" for name in self.metric_columns)
        settings = (format_setting(row.swept[key]) for key in self.setting_columns)
        return [str(row.number), *settings, self.standing(row), *shape, *figures]

    @property
    def verdict(self) -> list[str]:
        if not (choice := self.choice):
            return []
        objective, within = choice.objective, f" with {', '.join(map(str, choice.bounds))}" * bool(choice.bounds)
        if not (best := choice.best):
            return ["No plan is forecast to qualify", f"None serves the load{within}."]
        extreme, leading = "highest" if prefers_highest(self.select, self.rows) else "lowest", best.metrics[objective]
        lines = [
            f"Best by forecast: {self.label(best)}",
            f"It has the {extreme} {objective}, about {format_figure(leading)}, of those that qualify{within}.",
        ]
        others = [row for row in self.rows if row is not best and row.number not in choice.excluded]
        spans = {row.name: forecast_ranges(self.plans[row.number])[objective] for row in others}
        if close := [name for name, span in spans.items() if span.low <= leading <= span.high]:
            lines.append(f"That is within the range of {', '.join(close)}, so measure before you choose.")
        if unheld := self._unheld():
            lines.append(f"A forecast says nothing of {', '.join(unheld)}.")
        return lines

    def _unheld(self) -> Sequence[str]:
        asked = settings_of(next(iter(self.plans.values()))).select
        return [bound.metric for bound in bounds_of(asked) if bound.metric not in FORECAST_METRICS] or ["accuracy"]

    @property
    def commands(self) -> list[str]:
        return [shlex.join(self.best.command)] if self.best else []

    @property
    def bases(self) -> dict[str, list[RunRow]]:
        found: dict[str, list[RunRow]] = {}
        for row in self.rows:
            if (plan := self.plans.get(row.number)) and plan.forecast:
                found.setdefault(plan.forecast.basis, []).append(row)
        return found


def _forecast_row(row: RunRow, plan: Plan) -> RunRow:
    metrics = {name: each.expected for name, each in forecast_ranges(plan).items()}
    if is_too_slow(plan):
        return replace(row, status="too_slow", error="Requests would arrive faster than they finish", metrics=metrics)
    return replace(row, status="ok", metrics=metrics) if metrics else replace(row, status="no_forecast")


def _with_range(figures: Range) -> str:
    spread = f" ({format_figure(figures.low)} to {format_figure(figures.high)})" * (figures.low < figures.high)
    return format_figure(figures.expected) + spread
