"""Lists the facts at the top of a report: the model, the machine, the date and the cost."""

from collections.abc import Iterable
from datetime import date, datetime

from pipeline.report import RunComparison
from pipeline.report.setup import HOURS_PER_MONTH, RunSetup, format_cost
from pipeline.text import Line, join_first


def comparison_facts(comparison: RunComparison) -> list[Line]:
    """Returns a line for each fact that is known."""
    setups = [row.setup for row in comparison.rows if row.setup]
    facts = [Line("Model", _join_distinct(setup.model for setup in setups))]
    if comparison.is_measured:
        facts.append(Line("Machine", _join_distinct(map(_describe_machine, setups))))
    else:
        facts.append(Line("Forecast for", _join_distinct(setup.gpu or "a CPU" for setup in setups)))
    facts += [
        Line("Load", _join_distinct(comparison.loads)),
        Line("Date", _describe_dates(comparison)),
        Line("Cost", _describe_cost(comparison)),
    ]
    return [fact for fact in facts if fact.text]


def _join_distinct(texts: Iterable[str]) -> str:
    return join_first(list(dict.fromkeys(filter(None, texts))), limit=6)


def _describe_machine(setup: RunSetup) -> str:
    return setup.devices if setup.gpu else setup.cpu


def _describe_dates(comparison: RunComparison) -> str:
    """Returns the day or the days on which the runs began, or today for forecasts."""
    if not comparison.is_measured:
        return date.today().isoformat()
    days = sorted({datetime.fromisoformat(row.started).date() for row in comparison.rows if row.started})
    if len(days) > 1:
        return f"{days[0]} to {days[-1]}"
    return "".join(map(str, days))


def _describe_cost(comparison: RunComparison) -> str:
    """Returns what the winner's devices cost, or "" if there is no winner or nothing has a price."""
    best = comparison.best
    if not (best and best.setup and comparison.has_costs):
        return ""
    if not best.cost_per_hour:
        return f"No price was given for {best.setup.devices}"
    hourly = format_cost(best.cost_per_hour)
    monthly = format_cost(best.cost_per_hour * HOURS_PER_MONTH)
    return f"{hourly} an hour, or {monthly} a month of {HOURS_PER_MONTH} hours, for {best.setup.devices}"
