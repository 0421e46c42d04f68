"""Where a step's time goes: the scheduler and the executor in one worker process, under torch.profiler."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.profiler import DeviceType, ProfilerActivity, profile

import pipeline
from benchmarks.gpu.timing import Load, random_requests
from benchmarks.gpu.worker import Measure, work
from pipeline.runtime.engine_core import Runtime
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.worker.rank import load_engine as load_runtime

_TOP_KERNELS = 14
_MOST_STEPS = 8  # the most steps in one profiled window


class Span(NamedTuple):
    """One run of a kernel. The times are in microseconds."""

    name: str
    start: float
    end: float


def _steps(runtime: Runtime, count: int, on_gpu: bool) -> float:
    """Runs this many steps, and returns the mean milliseconds of a step."""
    if on_gpu:
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        runtime.step()
    if on_gpu:
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started) / count


def own_times(spans: Sequence[Span]) -> tuple[list[tuple[str, float]], float]:
    """Returns each kernel's name and time, and the share of the whole in which none ran.

    A kernel may start early and wait for the one before it, so its time counts only from that one's end.
    """
    first = busy_until = min(span.start for span in spans)
    times = []
    for span in sorted(spans, key=lambda span: span.end):
        times.append((span.name, span.end - max(span.start, busy_until)))
        busy_until = span.end
    return times, 1 - sum(spent for _, spent in times) / (busy_until - first)


def _window(runtime: Runtime, count: int, on_gpu: bool) -> dict[str, Any]:
    """Runs `count` steps, and as many again under the profiler. On a CPU, operators stand for kernels.

    Returns `step_ms`, `profiled_step_ms`, the `kernels` that take the most time, and on a GPU `idle_share`.
    """
    window: dict[str, Any] = {"step_ms": _steps(runtime, count, on_gpu)}
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        window["profiled_step_ms"] = _steps(runtime, count, on_gpu)
    if on_gpu:
        kernels = [each for each in profiler.events() if each.device_type == DeviceType.CUDA]
        spans = [Span(each.name, each.time_range.start, each.time_range.end) for each in kernels]
        times, window["idle_share"] = own_times(spans)
    else:
        times = [(each.name, each.self_cpu_time_total) for each in profiler.events()]
    microseconds, calls = Counter(), Counter()
    for name, spent in times:
        microseconds[name] += spent
        calls[name] += 1
    window["kernels"] = [
        {"name": name, "calls": calls[name] / count, "ms": spent / 1000 / count, "share": spent / microseconds.total()}
        for name, spent in microseconds.most_common(_TOP_KERNELS)
    ]
    return window


def _windows(runtime: Runtime, plan: Plan, load: Load) -> Iterator[tuple[str, dict[str, Any]]]:
    """Runs a load, and yields a title and a profile for its prefill, if it has several requests, and its decoding."""
    on_gpu = plan.device.is_gpu
    count = min(_MOST_STEPS, max(1, load.output_len // 4))
    requests = random_requests(plan, load)
    requests[-1] = replace(requests[-1], stream=True)  # its first token shows that every prompt has been read
    for ticket, request in enumerate(requests):
        runtime.submit(ticket, request)
    title = f"{load.requests:,} at once, {load.input_len:,} in"
    if load.requests > 1:
        yield f"{title}, reading prompts", _window(runtime, max(1, count // 2), on_gpu)
    last = len(requests) - 1
    while runtime.busy and last not in dict(runtime.step()):
        pass
    yield f"{title}, decoding", _window(runtime, count, on_gpu)
    for ticket in range(len(requests)):
        runtime.cancel(ticket)
    while runtime.busy:
        runtime.step()


@contextmanager
def _warmed_up(overrides: list[str], loads: list[list[int]]) -> Iterator[Measure]:
    """Loads a rank in this process, and yields a function that returns the loads' profiles by title."""
    plan = pipeline.plan(overrides)
    runtime = load_runtime(plan, 0, World(plan.engine.parallel))
    runtime.warm_up()
    yield lambda: {title: each for load in loads for title, each in _windows(runtime, plan, Load(*load))}


if __name__ == "__main__":
    work(_warmed_up)
