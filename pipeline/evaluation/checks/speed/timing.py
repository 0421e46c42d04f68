"""Timed passes. A made-up load is timed as its clients would see it: waiting for a place in the batch counts."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue

import numpy as np
from msgspec.structs import replace

from pipeline.errors import Failed
from pipeline.evaluation.metrics import SPREAD_SUFFIX, Timings
from pipeline.launch.ranks import Ranks
from pipeline.spec.evaluation import Scenario
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateOutput, GenerateRequest


def time_requests(ranks: Ranks, requests: Sequence[GenerateRequest]) -> Timings:
    """A pass like the run's own, with the batch kept full."""
    timings, started = Timings(), time.perf_counter()
    for index, answer in ranks.answers(requests):
        timings.add(len(requests[index].token_ids), answer)
    timings.seconds = time.perf_counter() - started
    return timings


def summarize_passes(timings: Iterable[Timings]) -> dict[str, float]:
    """The counts of one pass, and of each figure its median and standard deviation over the passes."""
    passes = [each for each in timings if each.requests]
    if not passes:
        return {}
    metrics, figures = passes[0].counts() | {"speed_passes": len(passes)}, [each.speed_metrics() for each in passes]
    for name in figures[0]:
        values = [each[name] for each in figures if name in each]
        metrics[name] = float(np.median(values))
        if len(values) > 1:
            metrics[name + SPREAD_SUFFIX] = float(np.std(values, ddof=1))
    return metrics


def time_scenario(plan: Plan, scenario: Scenario, ranks: Ranks, progress: Callable[[int, int], None]) -> list[Timings]:
    requests, count = _requests(plan, scenario), scenario.requests
    for _ in ranks.answers(islice(requests, scenario.warmup)):
        pass
    passes = [Timings() for _ in range(plan.evaluation.passes)]
    for number, timings in enumerate(passes):
        started = time.perf_counter()
        for answer, latency in _offer(scenario, requests, ranks):
            timings.add(scenario.input_len, answer, queued_s=max(0.0, latency - answer.step_times[-1]))
            timings.seconds = time.perf_counter() - started
            progress(number * count + timings.requests, len(passes) * count)
    return passes


def _requests(plan: Plan, scenario: Scenario) -> Iterator[GenerateRequest]:
    """No two are alike, so an engine that keeps the prefixes it has seen gains nothing from the warm-up."""
    endless = replace(plan.generation, ignore_eos=True, stop=(), json_schema=None)
    generation = replace(endless, max_new_tokens=scenario.output_len)
    rng = np.random.default_rng(0)
    while True:
        token_ids = rng.integers(plan.engine.model.vocab_size, size=scenario.input_len)
        yield GenerateRequest(tuple(token_ids.tolist()), generation, reuse_prefix=plan.evaluation.prefix_reuse)


def arrival_times_s(scenario: Scenario) -> list[float]:
    """When each request is due, in seconds. Poisson, the same in every pass, and scaled to exactly the rate."""
    if scenario.arrival_rate is None or scenario.requests == 1:
        return [0.0] * scenario.requests
    gaps = np.random.default_rng(0).exponential(size=scenario.requests - 1)
    return [0.0, *np.cumsum(gaps / gaps.mean() / scenario.arrival_rate).tolist()]


def _offer(
    scenario: Scenario, requests: Iterator[GenerateRequest], ranks: Ranks
) -> Iterator[tuple[GenerateOutput, float]]:
    """One pass: each answer as it comes, with the seconds from sending its request."""
    finished: SimpleQueue[tuple[GenerateOutput | Failed, float]] = SimpleQueue()

    def receive(sent_at: float, answer: object) -> None:
        if isinstance(answer, GenerateOutput | Failed):
            finished.put((answer, time.perf_counter() - sent_at))

    due, most_in_flight = arrival_times_s(scenario), scenario.concurrency or scenario.requests
    started, sent, received = time.perf_counter(), 0, 0
    while received < len(due):
        may_send = sent < len(due) and sent - received < most_in_flight
        wait = started + due[sent] - time.perf_counter() if may_send else None
        if wait is not None and wait <= 0:
            ranks.submit(next(requests), partial(receive, time.perf_counter()))
            sent += 1
            continue
        try:
            answer, latency = finished.get(timeout=wait)
        except Empty:
            continue
        if isinstance(answer, Failed):
            raise answer
        received += 1
        yield answer, latency
