"""Prints a Markdown table of the time of each command, Python function and HTTP route: `make bench-interfaces`."""

import argparse
import compileall
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import pipeline
from benchmarks.interfaces.cases import CASES, Case
from benchmarks.interfaces.fixtures import Fixtures
from pipeline.api.sweep_plan import plan_sweep

GROWTH = 100
ENOUGH_SECONDS = 0.2  # a quicker call is repeated, since the kernel counts CPU time in hundredths of a second
MAX_REPEATS = 30
HEADINGS = ("Interface", "Small input", "Small, ms", "100 times, ms", "Ratio", "Over Python: small; large")

Clock = Callable[[], float]


def cpu_seconds() -> float:
    """Returns the CPU time of this process and of all its descendants, whether running or ended."""
    this_process = psutil.Process()
    seconds = 0.0
    for process in (this_process, *this_process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def time_case(case: Case, size: int, fixtures: Fixtures, clock: Clock) -> dict[str, float]:
    """Returns the seconds of each of the case's calls. A quick call gets its mean over new inputs, after the first."""
    seconds = {}
    repeats = []
    for name, call in case.prepare(fixtures, size).items():
        started = clock()
        call()
        seconds[name] = clock() - started
        if seconds[name] >= ENOUGH_SECONDS:
            continue

        num_repeats = int(ENOUGH_SECONDS / max(seconds[name], ENOUGH_SECONDS / MAX_REPEATS))
        while len(repeats) < num_repeats:
            repeats.append(case.prepare(fixtures, size))
        started = clock()
        for calls in repeats[:num_repeats]:
            calls[name]()
        seconds[name] = (clock() - started) / num_repeats
    return seconds


def table_rows(case: Case, fixtures: Fixtures, clock: Clock) -> Iterator[list[str]]:
    """Times a case, and yields the cells of a row for each of its interfaces."""
    small = time_case(case, case.size, fixtures, clock)
    if not case.size:
        for name, seconds in small.items():
            yield [format_name(name), "", format_ms(seconds), "", "", ""]
        return

    large = time_case(case, GROWTH * case.size, fixtures, clock)
    python_name = next(filter(is_python_function, small), None)
    for name in small:
        over_python = ""
        if python_name and name != python_name:
            over_python = f"{small[name] / small[python_name]:.1f}; {large[name] / large[python_name]:.1f}"
        times = [format_ms(small[name]), format_ms(large[name]), f"{large[name] / small[name]:.1f}"]
        yield [format_name(name), f"{case.size} {case.unit}", *times, over_python]


def is_python_function(name: str) -> bool:
    """Returns whether an interface's name is a function's, and not a command line or a route."""
    return name.partition(",")[0].isidentifier()


def format_name(name: str) -> str:
    """Returns an interface's name as code, with brackets after a Python function's. A remark follows a comma."""
    code, comma, remark = name.partition(",")
    if is_python_function(name):
        code += "()"
    return f"`{code}`{comma}{remark}"


def format_ms(seconds: float) -> str:
    """Returns the time in milliseconds, with a decimal only below 10."""
    decimals = 1 if seconds < 0.01 else 0
    return f"{1000 * seconds:,.{decimals}f}"


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    cases = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default=",".join(cases), help=f"some of {', '.join(cases)}, joined by commas")
    parser.add_argument("--cpu", action="store_true", help="CPU time of all processes, for a machine that is busy")
    arguments = parser.parse_args()
    names = arguments.rows.split(",")
    for name in names:
        if name not in cases:
            parser.error(f"there is no row {name}; choose from {', '.join(cases)}")
    clock = cpu_seconds if arguments.cpu else time.perf_counter

    # An installed package has its bytecode, even where Python may write none.
    compileall.compile_dir(Path(pipeline.__file__).parent, quiet=1)
    with TemporaryDirectory() as folder, ExitStack() as running:
        running.callback(os.chdir, Path.cwd())
        os.chdir(folder)  # so that `outputs` is made there
        fixtures = Fixtures(Path(folder), running)
        fixtures.run_of_model(1)  # compiles the kernels, builds the engine, and imports what the Python calls need
        plan_sweep(fixtures.grid(1))  # the same for the backend of the sweeps

        print_row(HEADINGS)
        print("|---|---|--:|--:|--:|--:|")
        for name in names:
            for cells in table_rows(cases[name], fixtures, clock):
                print_row(cells)


if __name__ == "__main__":
    main()
