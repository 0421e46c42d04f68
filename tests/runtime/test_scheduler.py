"""Continuous batching over a toy model: whatever else is in the batch, a request gets its own answer."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.spec.work import GenerateOutput, GenerateRequest, Generation, PartialOutput, ScoreRequest
from tests.properties import seeded
from tests.runtime.toy import Engine, Model, Pool

MODEL = Model()
BEAMS = 3
STEP_SIZES = {"chunk": st.integers(1, 6), "num_logits": st.integers(1, 4)}


def tokens(fewest):
    return st.lists(st.integers(0, MODEL.vocab - 1), min_size=fewest, max_size=12).map(tuple)


def generations(**more):
    return st.builds(Generation, max_new_tokens=st.sampled_from([6, 1, 3, 10]), ignore_eos=st.booleans(), **more)


def single(**more):
    return st.builds(
        GenerateRequest,
        tokens(1),
        generations(repetition_penalty=st.sampled_from([1.0, 1.5]), **more),
        stream=st.booleans(),
    ) | st.builds(
        GenerateRequest,
        tokens(1),
        generations(**more),
        stream=st.booleans(),
        logprobs=st.integers(0, 2),
        score_prompt=st.booleans(),
    )


@st.composite
def scorings(draw):
    ids = draw(tokens(2))
    start = draw(st.integers(1, len(ids) - 1))
    return ScoreRequest(ids, start, draw(st.booleans()), draw(st.none() | st.integers(start, len(ids) - 1)))


WITH_BEAMS = st.builds(GenerateRequest, tokens(1), generations(num_beams=st.integers(2, BEAMS)))
REQUESTS = WITH_BEAMS | single(temperature=st.sampled_from([0.0, 0.9]), seed=st.integers(0, 3)) | scorings()


def plain(prompt, new_tokens, num_beams=1, temperature=0.0, **more):
    generation = Generation(new_tokens, num_beams, temperature=temperature, ignore_eos=True)
    return GenerateRequest(tuple(prompt), generation, **more)


def told(updates):
    """What one request's client hears, without the times."""
    *partials, answer = updates
    if isinstance(answer, GenerateOutput):
        return partials, answer.token_ids, answer.finish_reason, answer.likelihoods
    return partials, answer.logprobs, answer.greedy, None if answer.logits is None else answer.logits.tolist()


def alone(request, model=MODEL):
    engine = Engine(model, beams=BEAMS)
    engine.scheduler.submit(0, request)
    return [update for _, update in engine.drain()]


@seeded(60)
@given(request=single(), **STEP_SIZES)
def test_a_greedy_request_gets_transformers_tokens_and_the_models_likelihoods(request, chunk, num_logits):
    engine = Engine(MODEL, chunk=chunk, num_logits=num_logits)
    engine.scheduler.submit(0, request)
    *partials, answer = (update for _, update in engine.drain())
    assert answer.token_ids == MODEL.generate(request.token_ids, request.generation)
    assert len(answer.step_times) == len(answer.token_ids)

    whole = request.token_ids + answer.token_ids
    first = len(whole) if request.logprobs is None else 1 if request.score_prompt else len(request.token_ids)
    for at, likelihood in zip(range(first, len(whole)), answer.likelihoods, strict=True):
        logprobs = MODEL.logprobs(whole[:at])
        assert likelihood.logprob == pytest.approx(logprobs[whole[at]], abs=1e-5)
        assert [token for token, _ in likelihood.top] == np.argsort(logprobs)[::-1][: request.logprobs].tolist()

    assert [partial.token_ids for partial in partials] == [(token,) for token in answer.token_ids[:-1]] * request.stream
    if partials:
        assert sum((partial.likelihoods for partial in partials), ()) == answer.likelihoods[:-1]


@seeded(80)
@given(request=scorings(), **STEP_SIZES)
def test_a_text_is_scored_alike_in_chunks_of_any_size_or_token_by_token(request, chunk, num_logits):
    answer, ids = Engine(MODEL, chunk=chunk, num_logits=num_logits).answer(request), request.token_ids
    places = range(request.start, len(ids))
    assert answer.logprobs == pytest.approx([MODEL.logprobs(ids[:at])[ids[at]] for at in places], abs=1e-5)
    assert answer.greedy == all(MODEL.logits(ids[:at]).argmax() == ids[at] for at in places)
    if request.keep_logits:
        assert np.array_equal(answer.logits, [MODEL.logits(ids[:at]) for at in places])


ARRIVALS = st.tuples(REQUESTS, st.integers(0, 12), st.none() | st.none() | st.integers(0, 6))


@seeded(100)
@given(
    arrivals=st.lists(ARRIVALS, min_size=4, max_size=8),
    batch=st.sampled_from([3, 2, 4, 1]),
    model=st.just(MODEL) | st.builds(Model, rope_switch=st.integers(12, 16)),
    samples=st.booleans(),
    **STEP_SIZES,
)
def test_requests_that_come_and_go_get_the_answers_they_get_alone(arrivals, batch, model, samples, chunk, num_logits):
    """Each arrives before a given step, and some are cancelled a few steps later."""
    engine, heard, cancelled = Engine(model, batch, BEAMS, chunk, num_logits, samples=samples), defaultdict(list), set()

    def hear(updates):
        for request_id, update in updates:
            assert request_id not in cancelled
            heard[request_id].append(update)

    for now in range(20):
        for request_id, (request, arrival, patience) in enumerate(arrivals):
            if now == arrival:
                engine.scheduler.submit(request_id, request)
            if patience is not None and now == arrival + patience:
                engine.scheduler.cancel(request_id)
                cancelled.add(request_id)
        hear(engine.scheduler.step())
    hear(engine.drain())

    for request_id, (request, *_) in enumerate(arrivals):
        expected, updates = alone(request, model), heard[request_id]
        if request_id in cancelled and all(isinstance(update, PartialOutput) for update in updates):
            assert updates == expected[: len(updates)]
        else:
            assert told(updates) == told(expected)

    for request_id in range(batch):  # no slot has leaked, since a full batch of the widest beams still fits
        engine.scheduler.submit(request_id, plain([1], 2 + batch, BEAMS))
    engine.steps.clear()
    assert len(engine.drain()) == batch
    assert max(len(step.tokens) for step in engine.steps) == batch * BEAMS


@pytest.mark.parametrize("pool", [None, Pool(overlaps_steps=True)], ids=["contiguous", "paged"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_sequence_that_passes_longropes_switch_is_recomputed(pool, beams):
    model, request = Model(rope_switch=9), plain([1, 2, 3], 12, beams)
    answer = Engine(model, beams=beams, chunk=4, pool=pool).answer(request)
    assert answer.token_ids == model.generate(request.token_ids, request.generation)
    assert answer.token_ids != MODEL.generate(request.token_ids, request.generation)
    assert answer.preemptions == 0


def test_requests_wait_in_order_and_join_as_soon_as_there_is_room():
    engine = Engine(MODEL, batch=2)
    for request_id, new_tokens in enumerate([7, 2, 3, 2]):
        engine.scheduler.submit(request_id, plain([request_id], new_tokens))
    finished = [[request_id for request_id, _ in engine.scheduler.step()] for _ in range(6)]
    assert finished == [[1], [], [2], [3], [], [0]]  # a request's first step gives it two tokens
    assert not engine.scheduler.busy


def test_a_long_prompt_enters_in_chunks_while_the_others_go_on_decoding():
    engine = Engine(MODEL, batch=2, chunk=4)
    engine.scheduler.submit(0, plain([1], 20, stream=True))
    engine.scheduler.step()
    engine.scheduler.submit(1, plain([2] * 11, 5))
    for past, length in ((0, 4), (4, 4), (8, 3)):
        engine.steps.clear()
        assert [request_id for request_id, _ in engine.scheduler.step()] == [0]
        prefill, _ = engine.steps
        assert (prefill.num_cached_tokens, prefill.tokens) == ([past], [[2] * length])


@pytest.mark.parametrize("steps", [0, 1, 3], ids=["queued", "prefilling", "decoding"])
def test_a_cancelled_request_costs_no_further_step(steps):
    engine = Engine(MODEL, beams=2, chunk=2)
    engine.scheduler.submit(0, plain([1, 2, 3], 20, num_beams=2))
    for _ in range(steps):
        engine.scheduler.step()
    engine.scheduler.cancel(1)  # one that it never had, or has already answered
    assert engine.scheduler.busy
    engine.scheduler.cancel(0)
    assert not engine.scheduler.busy


def test_logits_leave_the_device_only_while_some_request_needs_them():
    engine = Engine(MODEL, batch=2)
    engine.scheduler.submit(0, plain([1], 4))
    engine.scheduler.submit(1, plain([2], 2, logprobs=0))
    engine.drain()
    assert [step.greedy for step in engine.steps] == [True, False, False, True, True]


def test_waiting_requests_start_by_priority_and_then_by_arrival():
    engine = Engine(MODEL)
    for request_id, priority in enumerate([1, 0, -1, 0]):
        engine.scheduler.submit(request_id, plain([1, 2], 2, priority=priority))
    assert [request_id for request_id, _ in engine.drain()] == [2, 1, 3, 0]
