"""The results, as JSON and as Markdown. Both files are rewritten after each case, so a killed run keeps them."""

import json
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

# By case: the figure, and the least that meets the target on an H100.
TARGETS = {
    "llama7b_float16": ("output_tokens_per_s", 180),
    "llama7b_fp8": ("output_tokens_per_s", 270),
    "llama7b_int8": ("output_tokens_per_s", 270),
    "llama7b_int4": ("output_tokens_per_s", 330),
    "mistral_short": ("output_tokens_per_s", 16_500),
    "mistral_long": ("output_tokens_per_s", 7_700),
    "against_transformers": ("ratio", 2),
    "mistral_sampling": ("ratio", 0.95),
    "llama3_sampling": ("ratio", 0.95),
    "server": ("ratio", 0.9),
}
MEMORY_RATIOS = (1, 1.1)  # the range that forecast memory over peak memory should be in
SPEED_ERROR = 0.15  # the largest relative error that a forecast of throughput should have


class Report:
    """The figures of each case, kept in `folder` as results.json and results.md. Creating one empties log.txt."""

    def __init__(self, folder: Path, machine: Figures) -> None:
        self.cases: dict[str, Figures] = {}
        self._folder, self._machine = folder, machine
        self._started = time.monotonic()
        self._lock = threading.Lock()
        (folder / "log.txt").write_text("")

    @property
    def seconds(self) -> float:
        """Returns the seconds since the report was created."""
        return round(time.monotonic() - self._started, 1)

    @property
    def failures(self) -> list[str]:
        """Returns the names of the cases that raised an error. A missed target is not a failure."""
        return [name for name, figures in self.cases.items() if "error" in figures]

    def say(self, text: str) -> None:
        """Prints a line of progress, and logs it."""
        print(f"{self.seconds:6.1f} s  {text}", flush=True)
        self.log(text)

    def log(self, text: str) -> None:
        """Appends the text to log.txt, with the time."""
        with self._lock, (self._folder / "log.txt").open("a") as file:
            file.write(f"--- {self.seconds} s: {text}\n")

    @contextmanager
    def case(self, name: str) -> Iterator[Figures]:
        """Yields the dict for a case to fill with its figures and a `summary`. Then saves and prints the result.

        An error in the block is recorded as the figure `error`, and is not raised.
        """
        figures: Figures = {}
        began = self.seconds
        try:
            yield figures
        except Exception as error:
            figures["error"] = f"{type(error).__name__}: {error}"
            self.log(traceback.format_exc())
        figures |= {"began_s": began, "ended_s": self.seconds}
        with self._lock:
            self.cases[name] = figures
            results = {"machine": self._machine, "seconds": self.seconds, "cases": self.cases}
            (self._folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
            (self._folder / "results.md").write_text(self.markdown())
        self.say(f"{name}: {_verdict(name, figures)}. {figures.get('summary', '')} {figures.get('error', '')[-1500:]}")

    def markdown(self) -> str:
        """Returns results.md: the machine, the cases' verdicts, forecasts beside measurements, and any profiles."""
        sections = [", ".join(f"{name} {value}" for name, value in self._machine.items())]
        rows, speeds, memories, profiles = [], [], [], []
        for name, figures in self.cases.items():
            target = f"{TARGETS[name][1]:,}" if name in TARGETS else ""
            error = figures.get("error", "").partition("\n")[0][:160].replace("|", "/")
            rows.append([name, f"{figures.get('summary', '')} {error}".strip(), target, _verdict(name, figures)])
            if figures.get("forecast"):
                speeds.append(_speed_row(name, figures))
            if figures.get("memory"):
                memories.append(_memory_row(name, figures["memory"]))
            profiles += [_profile(f"{name}, {title}", each) for title, each in figures.get("windows", {}).items()]
        sections.append(_table(["Case", "Result", "Target on an H100", "Verdict"], rows))
        if speeds:
            headings = ["Case", "Tokens/s", "Forecast", "Error", "TTFT, ms", "Forecast", "TPOT, ms", "Forecast"]
            sections.append(_table([*headings, "Verdict"], speeds))
        if memories:
            sections.append(_table(["Case", "Peak, MiB", "Forecast", "Forecast over peak", "Verdict"], memories))
        return "\n\n".join([*sections, *profiles]) + "\n"


def _met(condition: bool) -> str:
    """Returns "met" or "MISSED"."""
    return "met" if condition else "MISSED"


def _verdict(name: str, figures: Figures) -> str:
    """Returns "FAILED" after an error, "ok" for a case with no target, and otherwise "met" or "MISSED"."""
    if "error" in figures:
        return "FAILED"
    if name not in TARGETS:
        return "ok"
    figure, least = TARGETS[name]
    return _met(figures[figure] >= least)


def _speed_row(name: str, figures: Figures) -> list[str]:
    """Returns the cells that set a case's throughput and latencies beside their forecasts."""
    forecast = figures["forecast"]
    measured, expected = figures["output_tokens_per_s"], forecast["output_tokens_per_s"]
    error = expected / measured - 1
    row = [name, f"{measured:,.0f}", f"{expected:,.0f}", f"{error:+.0%}"]
    for latency in ("ttft_ms", "tpot_ms"):
        row += [f"{figures[latency]:,.2f}", f"{forecast[latency]:,.2f}"]
    return [*row, _met(abs(error) <= SPEED_ERROR)]


def _memory_row(name: str, memory: Figures) -> list[str]:
    """Returns the cells that set a case's peak memory beside its forecast."""
    peak, forecast = memory["peak_mib"], memory["forecast_mib"]
    least, most = MEMORY_RATIOS
    return [name, f"{peak:,.0f}", f"{forecast:,.0f}", f"{forecast / peak:.3f}", _met(least <= forecast / peak <= most)]


def _profile(title: str, window: Figures) -> str:
    """Returns one profiled window as Markdown: the time of a step, and a table of its kernels."""
    text = f"**{title}:** {window['step_ms']:.2f} ms a step, and {window['profiled_step_ms']:.2f} under the profiler"
    if "idle_share" in window:
        text += f", of which the GPU is idle for {window['idle_share']:.1%}"
    rows = [
        [f"`{each['name'][:70]}`", f"{each['calls']:.1f}", f"{each['ms']:.3f}", f"{each['share']:.1%}"]
        for each in window["kernels"]
    ]
    return f"{text}.\n\n" + _table(["Kernel", "Calls a step", "ms a step", "Share"], rows)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    """Returns a Markdown table."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
