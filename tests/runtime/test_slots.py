"""Contiguous KV slots: whichever slot a sequence gets and whatever is copied, it keeps its own keys and values."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.slots import SlotPool
from pipeline.runtime.outputs import OutputProcessor
from pipeline.runtime.sequences import Continuation
from pipeline.runtime.state import RequestState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.artifacts import Limits
from tests.properties import seeded
from tests.runtime.test_scheduler import BEAMS, MODEL, plain
from tests.runtime.toy import Engine

BATCH = 3
# A request's next beams, each as a parent and a token. A request with none finishes.
CONTINUATIONS = st.lists(st.tuples(st.integers(0, BEAMS - 1), st.integers(0, 2)), max_size=BEAMS)


def started(cache, prompt, running=()):
    request = RequestState(0, plain(prompt, 9), 0)
    request.set_group(SimpleNamespace(prompt=prompt, max_num_seqs=BEAMS, first_logits_position=len(prompt) - 1))
    cache.allocate(request, running)
    return request


def run_step(cache, slots, running):
    """Makes the pending copies, and writes each uncached position's entry: the whole sequence up to that position."""
    for source, target, start, stop in cache.begin_step():
        slots[target] |= {position: slots[source][position] for position in range(start, stop)}
    for request in running:
        for sequence in request.sequences:
            for position in range(sequence.num_cached_tokens, len(sequence.token_ids)):
                slots[sequence.table_row][position] = sequence.token_ids[: position + 1]
            sequence.num_cached_tokens = len(sequence.token_ids)


@seeded(100)
@given(st.lists(st.tuples(st.integers(0, BATCH - 1), CONTINUATIONS, st.booleans()), min_size=10, max_size=30))
def test_every_sequence_keeps_its_own_entries_and_no_slot_is_lost(moves):
    limits = Limits(BATCH, 16, 64, BEAMS)
    cache = ContiguousKvCache(limits, 8, None)
    processor = OutputProcessor(cache, cache.free)
    slots = [{} for _ in range(limits.slots)]
    running = {}

    for number, (place, continuations, compacts) in enumerate(moves):
        if place not in running:
            running[place] = started(cache, [number] * (1 + number % 3), running.values())
        elif continuations:
            num_beams = len(running[place].sequences)
            next_beams = [Continuation(parent % num_beams, token) for parent, token in continuations]
            processor._extend_beams(running[place], next_beams)
        else:
            cache.free(running.pop(place))
        run_step(cache, slots, running.values())

        sequences = [sequence for request in running.values() for sequence in request.sequences]
        if compacts:
            num_misplaced = sum(sequence.table_row >= len(sequences) for sequence in sequences)
            cache.compact(running.values())
            assert len(cache.pending_copies) == num_misplaced
            run_step(cache, slots, running.values())
            assert sorted(sequence.table_row for sequence in sequences) == list(range(len(sequences)))
        for sequence in sequences:
            for position in range(len(sequence.token_ids)):
                assert slots[sequence.table_row][position] == sequence.token_ids[: position + 1]
        used = [sequence.table_row for sequence in sequences]
        assert sorted([*used, *cache._slots._free]) == list(range(limits.slots))


def test_the_lowest_free_slot_from_the_minimum_on_is_taken():
    slots = SlotPool(4)
    assert [slots.allocate(2), slots.allocate(), slots.allocate(2), slots.allocate()] == [2, 0, 3, 1]
    slots.release(3)
    assert slots.allocate() == 3


def test_beams_copy_only_the_positions_in_which_they_differ():
    cache = ContiguousKvCache(Limits(1, 16, 32, BEAMS), 8, None)
    request = started(cache, [1] * 5)
    (first,) = request.sequences
    first.num_cached_tokens = 5
    second = cache.fork(request, first, None)
    for sequence, tokens in ((first, [10, 13, 14]), (second, [10, 12, 14])):
        sequence.token_ids += tokens
        sequence.num_cached_tokens += len(tokens)
    cache.fork(request, second, first)
    assert cache.begin_step() == (BlockCopy(0, 1, 0, 5), BlockCopy(1, 0, 6, 8))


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
