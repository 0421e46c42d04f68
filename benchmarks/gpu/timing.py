"""Timed passes over a loaded engine. All requests are queued at once, and only output tokens are counted."""

import time
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from pipeline.api.engine import Engine
from pipeline.errors import Failed
from pipeline.evaluation.metrics import Timings
from pipeline.launch.ranks import Ranks
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateOutput, GenerateRequest, ScoreRequest

_CHECKED_ANSWERS = 4
_CHECKED_TOKENS = 32
# A token that was chosen from other logits is about four standard deviations below the best.
_MOST_GAP = 1.0

_random = np.random.default_rng(0)


class Load(NamedTuple):
    """A number of requests, and the prompt tokens and output tokens of each."""

    requests: int
    input_len: int
    output_len: int


def ranks_of(engine: Engine) -> Ranks:
    """Returns the engine's private Ranks, to which `pipeline evaluate` submits too.

    `Engine.generate` will not do, since it gives no times, and takes one length for all answers.
    """
    return engine._ranks


def random_request(plan: Plan, input_len: int, output_len: int, **sampling: Any) -> GenerateRequest:
    """Returns a request that shares no prefix with another, and whose answer has exactly this length."""
    generation = replace(plan.generation, max_new_tokens=output_len, ignore_eos=True, **sampling)
    token_ids = _random.integers(plan.engine.model.vocab_size, size=input_len)
    return GenerateRequest(tuple(token_ids.tolist()), generation, reuse_prefix=False)


def random_requests(plan: Plan, load: Load, **sampling: Any) -> list[GenerateRequest]:
    """Returns a new `random_request` for each request of the load."""
    return [random_request(plan, load.input_len, load.output_len, **sampling) for _ in range(load.requests)]


def timed(engine: Engine, requests: Sequence[GenerateRequest]) -> tuple[Timings, list[GenerateOutput]]:
    """Submits all of the requests at once. Returns their Timings, and the answers in order.

    Raises if a request fails, has an answer of the wrong length, or reuses a cached prefix.
    """
    arrived: SimpleQueue[tuple[int, Any, float]] = SimpleQueue()

    def receive(index: int, answer: Any) -> None:
        arrived.put((index, answer, time.perf_counter()))

    started = time.perf_counter()
    for index, request in enumerate(requests):
        ranks_of(engine).submit(request, partial(receive, index))
    results = sorted((arrived.get() for _ in requests), key=lambda result: result[0])

    timings = Timings()
    for request, (_, answer, ended) in zip(requests, results, strict=True):
        if isinstance(answer, Failed):
            raise answer
        if len(answer.token_ids) != request.generation.max_new_tokens or answer.cached_tokens:
            raise RuntimeError(f"An answer has {len(answer.token_ids)} tokens, and reused {answer.cached_tokens}.")
        timings.add(len(request.token_ids), answer, queued_s=max(0.0, ended - started - answer.step_times[-1]))
        timings.seconds = max(timings.seconds, ended - started)
    return timings, [answer for _, answer, _ in results]


def check_greedy(engine: Engine, requests: Sequence[GenerateRequest], answers: Sequence[GenerateOutput]) -> float:
    """Scores the ends of a few answers, each alone. Returns how far their worst token is below the best logit.

    The gap is in standard deviations of the logits. Raises if it is too large to come from rounding.
    """
    gaps = []
    for index in set(np.linspace(0, len(requests) - 1, _CHECKED_ANSWERS, dtype=int).tolist()):
        tokens = list(answers[index].token_ids[-_CHECKED_TOKENS:])
        text = (*requests[index].token_ids, *answers[index].token_ids)
        scoring = ScoreRequest(text, start=len(text) - len(tokens), keep_logits=True, reuse_prefix=False)
        ((_, scored),) = ranks_of(engine).answers([scoring])
        logits = scored.logits
        gaps += list((logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]) / logits.std(axis=1))
    worst = float(np.max(gaps))
    if not worst <= _MOST_GAP:
        raise RuntimeError(f"A greedy token is {worst:.2f} standard deviations below the best when scored alone.")
    return worst
