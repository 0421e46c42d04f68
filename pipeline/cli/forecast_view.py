"""Prints a plan's forecast of speed, and the layout that `parallel=auto` chose by it."""

import shlex
from collections.abc import Sequence

from pipeline.cli.terminal import Terminal
from pipeline.report.columns import format_figure
from pipeline.spec.forecast import Candidate, Forecast, OpenRange, Range
from pipeline.spec.plan import Plan
from pipeline.text import pluralize


def show_speed(terminal: Terminal, plan: Plan) -> None:
    """Prints the forecast's speeds and price, the load that they are for, and whether the engine keeps up.

    Without a forecast, it prints what a GPU's forecast needs, and nothing for a CPU.
    """
    forecast = plan.forecast
    if not forecast:
        if plan.device.is_gpu:
            terminal.field("speed", "no forecast: it needs hardware.bandwidth_gb_s and hardware.float16_tflops")
        return

    figures = [_format_range(forecast.output_tokens_per_s, "output tokens/s")]
    if forecast.ttft_ms:
        figures.append(f"TTFT {_format_range(forecast.ttft_ms, 'ms')}")
    figures.append(f"TPOT {_format_range(forecast.tpot_ms, 'ms')}")
    terminal.field("speed", " · ".join(figures))
    terminal.field("", f"a forecast for {_describe_load(forecast, plan.replicas)}")

    if not forecast.ttft_ms:
        terminal.field("", "TOO SLOW: the queue would grow without end. parallel=auto finds what would keep up", "red")
    elif forecast.ttft_p99_ms and forecast.load.arrival_rate:
        terminal.field("", f"p99 TTFT is {format_figure(forecast.ttft_p99_ms)} ms, if the expected speed holds")
    elif forecast.ttft_ms.high is None:
        advice = "To size for that, set select.max.ttft_p99_ms"
        terminal.field("", f"at the slow end of these ranges it falls behind. {advice}", "yellow")
    if forecast.price_per_million_tokens:
        terminal.field("price", _format_range(forecast.price_per_million_tokens, "for a million output tokens"))


def show_forecast_basis(terminal: Terminal, forecast: Forecast) -> None:
    """Prints what limits prefill and decode, and what the forecast rests on."""
    if forecast.prefill_bound == forecast.decode_bound:
        bounds = f"Bound by {forecast.decode_bound}."
    else:
        bounds = f"Prefill is bound by {forecast.prefill_bound}, and decode by {forecast.decode_bound}."
    terminal.field("forecast", f"{bounds} {forecast.basis}")


def show_sizing(terminal: Terminal, plan: Plan) -> None:
    """Prints the layout that `parallel=auto` chose, and why each runner-up lost. Prints nothing for a given layout."""
    if not plan.sizing:
        return
    chosen = plan.sizing.chosen
    if chosen.lost:
        terminal.field("layout", f"{_describe_candidate(chosen, plan)}, the nearest, though {chosen.lost}", "yellow")
    else:
        terminal.field("layout", f"{_describe_candidate(chosen, plan)}, the fewest that will do", "green")
    for candidate in plan.sizing.runners_up:
        text = f"not {_describe_candidate(candidate, plan)}: {candidate.lost}"
        if candidate.close:
            text += ". That is within the forecast's range, so it is worth measuring"
        terminal.field("", text)


def show_sizing_command(terminal: Terminal, plan: Plan, config_dirs: Sequence[str]) -> None:
    """Prints the command that builds and measures the layout that `parallel=auto` chose, if there is one."""
    if not plan.sizing:
        return
    flags = [f"--config-dir={folder}" for folder in config_dirs]
    terminal.print()
    terminal.heading("To build this layout and measure it")
    terminal.print(f"  {shlex.join([*plan.sizing.command, *flags])}")


def _describe_candidate(candidate: Candidate, plan: Plan) -> str:
    """Returns a layout and its device count, such as "tp 2 × pp 1 × dp 1 on 2 GPUs"."""
    return f"{candidate} on {pluralize(candidate.devices, 'GPU' if plan.device.is_gpu else 'host')}"


def _describe_load(forecast: Forecast, replicas: int) -> str:
    """Returns the requests that the forecast assumes: their rate or number, their lengths, and how many run at once."""
    text = f"{forecast.load}, {forecast.running:,} running at once"
    if replicas > 1:
        text += " in each replica"
    if forecast.capacity_used:
        text += f", at {forecast.capacity_used:.0%} of capacity"
    return text


def _format_range(values: Range | OpenRange, unit: str) -> str:
    """Returns the expected value and its range, such as "4.40 ms (4.40 to 8.80)"."""
    expected = f"{format_figure(values.expected)} {unit}"
    if values.high is None:
        return f"{expected} (from {format_figure(values.low)}, with no upper end)"
    if values.low < values.high:
        return f"{expected} ({format_figure(values.low)} to {format_figure(values.high)})"
    return expected
