"""Compares a sweep's points before any is built. Every figure is a forecast, and the report says so."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from msgspec import structs

from pipeline.config import settings_of
from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.planning.bounds import FORECAST_METRICS, Bound, bounds_of, forecast_metrics
from pipeline.report import RunComparison
from pipeline.report.choice import RunChoice, choose_best
from pipeline.report.columns import format_figure, format_setting, setting_heading
from pipeline.report.names import PRICE, describe_setting, metric_name, run_names, with_unit
from pipeline.report.rows import RunRow
from pipeline.report.setup import format_cost, setup_of
from pipeline.spec.forecast import Range
from pipeline.spec.plan import Plan
from pipeline.text import join_first

# The two lines of each metric's heading. A tilde marks a forecast.
FORECAST_COLUMNS = {
    "ttft_ms": ("~TTFT", "ms"),
    "tpot_ms": ("~TPOT", "ms"),
    "output_tokens_per_s": ("~tokens/s", ""),
    PRICE: ("~price", "a million"),
}
_ALL_HEADINGS = FORECAST_COLUMNS | {THROUGHPUT_PER_DEVICE: ("~a GPU", "tokens/s")}
_SAME_STRAIN = 0.1  # a forecast cannot tell apart shares of capacity that are closer than this


def format_layout(plan: Plan) -> str:
    """Returns the plan's parallel degrees that are above 1, such as "tp2 dp4", or "tp1" if none is."""
    layout = plan.engine.parallel
    degrees = {"tp": layout.tp, "pp": layout.pp, "dp": plan.replicas, "ep": layout.ep}
    return " ".join(f"{name}{degree}" for name, degree in degrees.items() if degree > 1) or "tp1"


def forecast_ranges(plan: Plan | None) -> dict[str, Range]:
    """Returns the range of each metric in the plan's forecast, by name. It is empty if there is no forecast."""
    if not plan or not plan.forecast:
        return {}
    num_devices = plan.total_ranks if plan.device.is_gpu else 1
    ranges = dict(forecast_metrics(plan.forecast, num_devices))
    if plan.forecast.price_per_million_tokens:
        ranges[PRICE] = plan.forecast.price_per_million_tokens
    return ranges


def is_too_slow(plan: Plan) -> bool:
    """Returns whether requests are forecast to arrive faster than they finish."""
    return bool(plan.forecast and not plan.forecast.ttft_ms)


@dataclass(frozen=True, repr=False)
class ForecastComparison(RunComparison):
    """A comparison whose rows are plans, and whose metrics are their forecasts."""

    plans: Mapping[int, Plan]  # each row's plan, by its number. A refused point has none
    noun: ClassVar[str] = "plan"
    is_measured: ClassVar[bool] = False

    @classmethod
    def of(cls, points: RunComparison, plans: Mapping[int, Plan]) -> "ForecastComparison":
        """Returns the comparison `points`, whose rows have no metrics yet, with the plans' forecasts filled in."""
        rows = [_with_forecast(row, plans.get(row.number)) for row in points.rows]
        return cls(points.path, points.command, rows, _select_for_forecasts(points.select, rows), plans)

    @property
    def title(self) -> str:
        return f"Forecasts for {len(self.rows):,} plans: nothing was built or measured"

    @cached_property
    def choice(self) -> RunChoice | None:
        """Returns the ranking of the plans. A tie goes to the fastest of those that have about the most headroom."""
        choice = choose_best(self.rows, self.select, is_measured=False)
        if not (choice and choice.best):
            return choice
        tied = [choice.best, *choice.ties]
        strains = {row.number: self._strain(row, choice.bounds) for row in tied}
        with_headroom = [row for row in tied if strains[row.number] <= min(strains.values()) + _SAME_STRAIN]
        best = min(with_headroom, key=lambda row: row.metrics["tpot_ms"])
        return replace(choice, best=best, ties=[row for row in tied if row is not best])

    def _strain(self, row: RunRow, bounds: Sequence[Bound]) -> float:
        """Returns the largest share that a plan uses of its capacity or of a latency bound."""
        forecast = self.plans[row.number].forecast
        shares = [row.metrics[bound.metric] / bound.limit for bound in bounds if bound.is_on_latency]
        if forecast and forecast.capacity_used:
            shares.append(forecast.capacity_used)
        return max(shares, default=0)

    @cached_property
    def headline(self) -> str:
        """Returns the decision, such as "By forecast, the cheapest is 2 H100s, at 6 an hour"."""
        choice = self.choice
        if not (choice and choice.best and choice.best.setup):
            return f"By forecast, none of the {len(self.rows):,} plans meets the requirements"

        best = choice.best
        text = f"By forecast, {self._describe_merit(choice, best)} is {choice.best.setup.devices}"
        if best.cost_per_hour:
            text += f", at {format_cost(best.cost_per_hour)} an hour"
        settings = [describe_setting(key, best.swept[key]) for key in self.setting_columns if key != "hardware"]
        return f"{text}, with {', '.join(settings)}" if settings else text

    def _describe_merit(self, choice: RunChoice, best: RunRow) -> str:
        """Returns what the best plan is best at, such as "the cheapest"."""
        qualifying = [row for row in self.rows if row.number not in choice.excluded]
        if len(qualifying) == 1:
            return "the only plan that qualifies"
        costs = [row.cost_per_hour or math.inf for row in qualifying]
        if choice.objective != PRICE:
            merit = f"the {choice.extreme} in {metric_name(choice.objective)}"
        elif best.cost_per_hour == min(costs):
            merit = "the cheapest"
        else:
            merit = "the cheapest per token"
        return f"{merit} that qualifies" if choice.excluded else merit

    @cached_property
    def names(self) -> dict[int, str]:
        """Returns each row's name by its number. One that starts with a GPU gets their count, as in "2× h100"."""
        names = run_names(self.rows, is_sweep=True)
        for row in self.rows:
            if row.setup and row.setup.gpu and self.setting_columns[:1] == ["hardware"]:
                names[row.number] = f"{row.setup.num_devices}× {names[row.number]}"
        return names

    @property
    def loads(self) -> list[str]:
        """Returns the load that each forecast is for, in words."""
        return [str(plan.forecast.load) for plan in self.plans.values() if plan.forecast]

    @cached_property
    def outputs(self) -> None:
        return None

    @property
    def rows_by_forecast_basis(self) -> dict[str, list[RunRow]]:
        """Returns the rows, grouped by what their forecast rests on."""
        rows_by_basis: dict[str, list[RunRow]] = {}
        for row in self.rows:
            plan = self.plans.get(row.number)
            if plan and plan.forecast:
                rows_by_basis.setdefault(plan.forecast.basis, []).append(row)
        return rows_by_basis

    @cached_property
    def extra_columns(self) -> dict[str, list[str]]:
        """Returns each plan's layout, number of GPUs and batch size."""
        plans = [self.plans.get(row.number) for row in self.rows]
        return {
            "layout": [format_layout(plan) if plan else "" for plan in plans],
            "GPUs": [str(plan.total_ranks) if plan and plan.device.is_gpu else "" for plan in plans],
            "batch": [str(plan.engine.limits.max_batch_size) if plan else "" for plan in plans],
        }

    @cached_property
    def metric_columns(self) -> list[str]:
        """Returns the usual forecast metrics and those that `select` bounds, as far as any row has them."""
        bounded = [bound.metric for bound in bounds_of(self.select)]
        names = dict.fromkeys([*_ALL_HEADINGS, *bounded])
        return [name for name in names if any(name in row.metrics for row in self.rows)]

    @property
    def headings(self) -> list[tuple[str, str]]:
        """Returns the two lines of each column's heading."""
        headings = [("#", ""), *map(setting_heading, self.setting_columns), ("status", "")]
        headings += [(name, "") for name in self.extra_columns]
        headings += self._cost_headings()
        headings += [_ALL_HEADINGS.get(name, (f"~{name}", "")) for name in self.metric_columns]
        return headings

    def cells(self, row: RunRow) -> list[str]:
        """Returns a row's text for each column of the table, with the range beside each forecast."""
        ranges = forecast_ranges(self.plans.get(row.number))
        cells = [str(row.number)]
        cells += [format_setting(row.swept[key]) for key in self.setting_columns]
        cells.append(self.standing(row))
        cells += [values[row.number - 1] for values in self.extra_columns.values()]
        cells += self._cost_cells(row)
        cells += [_format_range(ranges[name]) if name in ranges else "" for name in self.metric_columns]
        return cells

    @property
    def verdict(self) -> list[str]:
        """Returns a line that names the best plan, and the sentences that back and qualify it."""
        choice = self.choice
        if not choice:
            return []
        if not choice.best:
            return ["No plan is forecast to qualify", f"None serves the load{choice.bounds_clause}."]

        best_value = with_unit(format_figure(choice.best.metrics[choice.objective]), choice.objective)
        sentences = [
            f"Best by forecast: {self.label(choice.best)}",
            f"It has the {choice.extreme} {metric_name(choice.objective)}, about {best_value}, "
            f"of those that qualify{choice.bounds_clause}.",
        ]
        if choice.ties:
            tied = join_first([self.names[row.number] for row in choice.ties])
            sentences.append(f"It ties with {tied}, and has at least as much headroom.")
        sentences += self._bounds_at_risk(choice, choice.best)
        unpriced = self._unpriced_devices()
        if self.has_costs and unpriced:
            sentences.append(f"No price was given for {', '.join(unpriced)}, so cost did not decide.")
        contenders = self._contenders(choice, choice.best)
        if contenders:
            sentences.append(f"Its range overlaps that of {', '.join(contenders)}, so measure before you choose.")
        sentences.append(f"A forecast says nothing of {', '.join(self._bounded_without_forecast()) or 'accuracy'}.")
        return sentences

    def _contenders(self, choice: RunChoice, best: RunRow) -> list[str]:
        """Returns the names of the other qualifying plans whose range for the objective overlaps the best one's."""
        best_range = forecast_ranges(self.plans[best.number])[choice.objective]
        names = []
        for row in self.rows:
            if row is best or row in choice.ties or row.number in choice.excluded:
                continue
            objective_range = forecast_ranges(self.plans[row.number])[choice.objective]
            if objective_range.low <= best_range.high and best_range.low <= objective_range.high:
                names.append(row.name)
        return names

    def _bounds_at_risk(self, choice: RunChoice, best: RunRow) -> list[str]:
        """Returns a sentence on the latency bounds that the best plan misses at the slow end of its range, if any."""
        ranges = forecast_ranges(self.plans[best.number])
        latency_bounds = [bound for bound in choice.bounds if bound.is_on_latency]
        at_risk = [metric_name(bound.metric) for bound in latency_bounds if ranges[bound.metric].high > bound.limit]
        if not at_risk:
            return []
        return [f"At the slow end of its range, it would miss the bound on {' and '.join(at_risk)}."]

    def _unpriced_devices(self) -> list[str]:
        """Returns the names of the devices that have a forecast but no price."""
        unpriced = [row for row in self.rows if row.metrics and not row.cost_per_hour]
        return list(dict.fromkeys(self.plans[row.number].device.name for row in unpriced))

    def _bounded_without_forecast(self) -> list[str]:
        """Returns the metrics on which the user set a bound, and that are not forecast."""
        any_plan = next(iter(self.plans.values()))
        bounds = bounds_of(settings_of(any_plan).select)
        return [bound.metric for bound in bounds if bound.metric not in FORECAST_METRICS]

    @property
    def commands(self) -> list[str]:
        """Returns the one command that builds and measures the best plan, or [] if no plan is best."""
        return [shlex.join(self.best.command)] if self.best else []


def _with_forecast(row: RunRow, plan: Plan | None) -> RunRow:
    """Returns the row with the plan's expected figures as its metrics, or unchanged if it has no plan.

    Its status becomes "ok", "too_slow" or "no_forecast".
    """
    if plan is None:
        return row
    row = replace(row, setup=setup_of(plan))
    metrics = {name: metric_range.expected for name, metric_range in forecast_ranges(plan).items()}
    if is_too_slow(plan):
        return replace(row, status="too_slow", error="Requests would arrive faster than they finish", metrics=metrics)
    if not metrics:
        return replace(row, status="no_forecast")
    return replace(row, status="ok", metrics=metrics)


def _select_for_forecasts(select: SelectSettings, rows: Sequence[RunRow]) -> SelectSettings:
    """Returns `select` with only the bounds and the objective that can be forecast.

    The default objective, or one that is not forecast, is replaced by the lowest price if every forecast has a price,
    and otherwise by the throughput per device.
    """
    minimums = {name: limit for name, limit in (select.min or {}).items() if name in FORECAST_METRICS}
    maximums = {name: limit for name, limit in (select.max or {}).items() if name in FORECAST_METRICS}
    if select.objective in FORECAST_METRICS and select.objective != THROUGHPUT_PER_DEVICE:
        return structs.replace(select, min=minimums, max=maximums)

    all_have_a_price = all(PRICE in row.metrics for row in rows if row.metrics)
    if all_have_a_price:
        return SelectSettings(objective=PRICE, prefer="lowest", min=minimums, max=maximums)
    return SelectSettings(objective=THROUGHPUT_PER_DEVICE, prefer="auto", min=minimums, max=maximums)


def _format_range(figures: Range) -> str:
    """Returns the expected figure, followed by the low and the high if those differ."""
    expected = format_figure(figures.expected)
    if figures.low < figures.high:
        return f"{expected} ({format_figure(figures.low)} to {format_figure(figures.high)})"
    return expected
