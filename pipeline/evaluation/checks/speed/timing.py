"""Sends requests and times them. A scenario is timed as its clients would see it: waiting to join the batch counts."""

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
    """Sends the requests as a run does, keeping the batch full, and returns the timings of that pass."""
    timings = Timings()
    started = time.perf_counter()
    for index, answer in ranks.answers(requests):
        timings.add(len(requests[index].token_ids), answer)
    timings.seconds = time.perf_counter() - started
    return timings


def summarize_passes(timings: Iterable[Timings]) -> dict[str, float]:
    """Returns the first pass's counts, `speed_passes`, and each speed metric's median over the passes.

    With several passes, NAME_spread is a metric's standard deviation. The result is empty if no pass had a request.
    """
    passes = [each for each in timings if each.num_requests]
    if not passes:
        return {}

    summary = passes[0].counts() | {"speed_passes": len(passes)}
    metrics_by_pass = [each.speed_metrics() for each in passes]
    for name in metrics_by_pass[0]:
        values = [metrics[name] for metrics in metrics_by_pass if name in metrics]
        summary[name] = float(np.median(values))
        if len(values) > 1:
            summary[name + SPREAD_SUFFIX] = float(np.std(values, ddof=1))
    return summary


def time_scenario(
    plan: Plan, scenario: Scenario, ranks: Ranks, report_progress: Callable[[int, int], None]
) -> list[Timings]:
    """Runs the scenario, and returns the timings of each planned pass. The warm-up requests go first, untimed."""
    requests = _random_requests(plan, scenario)
    for _ in ranks.answers(islice(requests, scenario.warmup)):
        pass

    passes = [Timings() for _ in range(plan.evaluation.passes)]
    total_requests = len(passes) * scenario.requests
    for pass_index, timings in enumerate(passes):
        started = time.perf_counter()
        for answer, latency_s in _send_one_pass(scenario, requests, ranks):
            queued_s = max(0.0, latency_s - answer.step_times[-1])
            timings.add(scenario.input_len, answer, queued_s)
            timings.seconds = time.perf_counter() - started
            report_progress(pass_index * scenario.requests + timings.num_requests, total_requests)
    return passes


def arrival_times_s(scenario: Scenario) -> list[float]:
    """Returns when each request is due, from the start of a pass. Without an arrival rate, all are due at once.

    The arrivals are a Poisson process that is the same in every pass, and is scaled to exactly the rate.
    """
    if scenario.arrival_rate is None or scenario.requests == 1:
        return [0.0] * scenario.requests
    gaps = np.random.default_rng(0).exponential(size=scenario.requests - 1)
    gaps_s = gaps / gaps.mean() / scenario.arrival_rate
    return [0.0, *np.cumsum(gaps_s).tolist()]


def _random_requests(plan: Plan, scenario: Scenario) -> Iterator[GenerateRequest]:
    """Yields requests of the scenario's lengths without end. Their prompts are random, so no prefix cache helps."""
    generation = replace(
        plan.generation, max_new_tokens=scenario.output_len, ignore_eos=True, stop=(), json_schema=None
    )
    rng = np.random.default_rng(0)
    while True:
        token_ids = rng.integers(plan.engine.model.vocab_size, size=scenario.input_len)
        yield GenerateRequest(tuple(token_ids.tolist()), generation, reuse_prefix=plan.evaluation.prefix_reuse)


def _send_one_pass(
    scenario: Scenario, requests: Iterator[GenerateRequest], ranks: Ranks
) -> Iterator[tuple[GenerateOutput, float]]:
    """Sends requests at the scenario's pace, and yields each answer with its request's latency in seconds.

    Raises Failed if a request fails.
    """
    finished: SimpleQueue[tuple[GenerateOutput | Failed, float]] = SimpleQueue()

    def on_update(sent_at: float, update: object) -> None:
        if isinstance(update, GenerateOutput | Failed):
            finished.put((update, time.perf_counter() - sent_at))

    due_s = arrival_times_s(scenario)
    max_in_flight = scenario.concurrency or scenario.requests
    num_sent = 0
    num_received = 0
    started = time.perf_counter()
    while num_received < scenario.requests:
        wait_s = None  # no request may be sent until an answer comes
        if num_sent < scenario.requests and num_sent - num_received < max_in_flight:
            wait_s = started + due_s[num_sent] - time.perf_counter()
            if wait_s <= 0:
                ranks.submit(next(requests), partial(on_update, time.perf_counter()))
                num_sent += 1
                continue

        try:
            answer, latency_s = finished.get(timeout=wait_s)
        except Empty:  # the next request is due
            continue
        if isinstance(answer, Failed):
            raise answer
        num_received += 1
        yield answer, latency_s
