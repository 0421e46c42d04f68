"""A plan's forecast of speed, and the choice that `parallel=auto` made from it."""

import shlex
from collections.abc import Iterator, Sequence

from pipeline.cli.terminal import Terminal
from pipeline.report.columns import format_figure
from pipeline.spec.forecast import Candidate, Forecast, OpenRange, Range
from pipeline.spec.plan import Plan
from pipeline.text import pluralize


def show_forecast(terminal: Terminal, plan: Plan) -> None:
    if plan.forecast:
        terminal.field("forecast", "\n".join(_forecast(plan.forecast, plan)))
    elif plan.device.is_gpu:
        terminal.field("forecast", "none of speed. It needs hardware.bandwidth_gb_s and hardware.float16_tflops")
    if not (sizing := plan.sizing):
        return

    def named(candidate: Candidate) -> str:
        return f"{candidate} on {pluralize(candidate.devices, 'GPU' if plan.device.is_gpu else 'host')}"

    terminal.field("layout", f"{named(sizing.chosen)}, the fewest that will do", "green")
    for each in sizing.runners_up:
        close = ". That is within the forecast's range, so it is worth measuring" * each.close
        terminal.field("", f"not {named(each)}: {each.lost}{close}")


def show_check(terminal: Terminal, plan: Plan, config_dirs: Sequence[str]) -> None:
    if plan.sizing:
        terminal.lines()
        terminal.heading("To build this layout and measure it")
        terminal.lines(f"  {shlex.join([*plan.sizing.command, *(f'--config-dir={each}' for each in config_dirs)])}")


def _forecast(forecast: Forecast, plan: Plan) -> Iterator[str]:
    def told(figures: Range | OpenRange, what: str) -> str:
        if figures.high is None:
            return f"{format_figure(figures.expected)} {what} (from {format_figure(figures.low)}, with no upper end)"
        spread = f" ({format_figure(figures.low)} to {format_figure(figures.high)})" * (figures.low < figures.high)
        return f"{format_figure(figures.expected)} {what}{spread}"

    load = forecast.load
    pace = (
        f"{load.arrival_rate:g} requests a second" if load.arrival_rate else pluralize(load.concurrency or 1, "request")
    )
    lengths, each = f"{load.input_len:,} in and {load.output_len:,} out", " in each replica" * (plan.replicas > 1)
    yield f"not measured: {pace}, {lengths}, {forecast.running:,} running at once{each}"
    if forecast.ttft_ms:
        yield f"{told(forecast.ttft_ms, 'ms to the first token')}, bound by {forecast.prefill_bound}"
    else:
        yield "TOO SLOW: the queue would grow without end. parallel=auto finds what would keep up"
    yield f"{told(forecast.tpot_ms, 'ms for each later token')}, bound by {forecast.decode_bound}"
    used = f", at {forecast.capacity_used:.0%} of its capacity" if forecast.capacity_used else ""
    yield told(forecast.output_tokens_per_s, "output tokens/s") + used
    if forecast.ttft_p99_ms and load.arrival_rate:
        yield f"{format_figure(forecast.ttft_p99_ms)} ms for p99 of the first token, if the expected speed holds"
    elif forecast.ttft_ms and forecast.ttft_ms.high is None:
        yield "at the slow end of these ranges it falls behind. To size for that, set select.max.ttft_p99_ms"
    if price := forecast.price_per_million_tokens:
        yield told(price, "for a million output tokens")
    yield forecast.basis
