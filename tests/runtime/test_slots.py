"""Contiguous KV slots: which one a sequence gets, and what is copied between them."""

from types import SimpleNamespace

import pytest

from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.slots import Slots
from pipeline.runtime.state import RequestState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.artifacts import Limits
from tests.runtime.test_scheduler import MODEL, plain
from tests.runtime.toy import Engine


def prefilled(cache, length, running=()):
    request = RequestState(0, plain([1] * length, 9), 0)
    request.prepare(SimpleNamespace(prompt=[1] * length, width=1, first_unread=length - 1))
    cache.allocate(request, running)
    request.sequences[0].num_cached_tokens = length
    return request


def decode(sequence, *tokens):
    sequence.token_ids += tokens
    sequence.num_cached_tokens += len(tokens)


def test_the_lowest_free_slot_is_taken_and_none_twice():
    slots = Slots(4)
    assert [slots.take(2), slots.take(), slots.take(2), slots.take()] == [2, 0, 3, 1]
    with pytest.raises(ValueError, match="empty"):
        slots.take()
    slots.release(3)
    assert slots.take() == 3


def test_beams_copy_only_the_positions_in_which_they_differ():
    cache = ContiguousKvCache(Limits(1, 16, 32, 2), 8, None)
    request = prefilled(cache, 5)
    (first,) = request.sequences
    second = cache.fork(request, first, None)
    assert cache.begin_step() == (BlockCopy(0, 1, 0, 5),)
    decode(first, 10, 13, 14)
    decode(second, 10, 12, 14)
    cache.fork(request, second, first)
    assert cache.begin_step() == (BlockCopy(1, 0, 6, 8),)


def test_compacting_moves_only_the_sequences_beyond_the_first_slots():
    cache = ContiguousKvCache(Limits(3, 16, 32, 1), 8, None)
    running = []
    for length in (4, 6, 3):
        running.append(prefilled(cache, length, running))
    cache.free(running.pop(0))
    cache.compact(running)
    assert cache.begin_step() == (BlockCopy(2, 0, 0, 3),)
    assert [request.sequences[0].row for request in running] == [1, 0]


def test_the_adapter_splits_a_mixed_step_into_rectangles():
    engine = Engine(MODEL, batch=4)
    for request_id, length in enumerate((2, 3)):
        engine.scheduler.submit(request_id, plain([1] * length, 9))
    engine.cache.prefill_chunk = None
    engine.scheduler.step()
    engine.scheduler.submit(2, plain([4, 5, 6], 9, logprobs=0))
    engine.steps.clear()
    engine.scheduler.step()
    assert [(step.first_slot, step.num_cached_tokens) for step in engine.steps] == [(0, [2, 3]), (2, [0])]
    answers = dict(engine.drain())
    for request_id, prompt in enumerate(([1, 1], [1, 1, 1], [4, 5, 6])):
        assert answers[request_id].token_ids == MODEL.generate(prompt, plain(prompt, 9).generation)


def test_an_executor_that_samples_is_asked_to_unless_logits_are_needed():
    engine = Engine(MODEL, batch=2, samples=True)
    engine.scheduler.submit(0, plain([1], 4, temperature=0.9))
    engine.scheduler.submit(1, plain([2], 2, logprobs=0))
    engine.drain()
    assert [bool(step.sampling) for step in engine.steps] == [True, False, False, True, True]
