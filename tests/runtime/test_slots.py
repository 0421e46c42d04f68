"""KV slots, against a cache that really makes the copies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.runtime.contiguous.step import Copy
from pipeline.runtime.sequences import Branch
from pipeline.runtime.slots import Slots
from tests.properties import seeded

REQUESTS, BEAMS = 3, 3


def prefilled(slots, length, lowest=0):
    row = slots.take(lowest)
    row.length = length
    return row


def decoded(slots, rows, *branches):
    rows = slots.branch(rows, [Branch(*branch) for branch in branches])
    for row in rows:
        row.length += 1
    return rows


def test_the_lowest_free_slot_is_taken_and_none_twice():
    slots = Slots(4)
    rows = [slots.take(2), slots.take(), slots.take(2), slots.take()]
    assert [row.slot for row in rows] == [2, 0, 3, 1]
    with pytest.raises(ValueError, match="empty"):
        slots.take()
    slots.release(rows[2:3])
    assert slots.take().slot == 3


def test_beams_copy_only_the_positions_in_which_they_differ():
    slots = Slots(2)
    rows = decoded(slots, [prefilled(slots, 5)], (0, 10), (0, 11))
    assert slots.pending_copies() == (Copy(0, 1, 0, 5),)
    rows = decoded(slots, rows, (1, 12), (0, 13))
    assert slots.pending_copies() == ()  # the beams changed rank, not slot
    rows = decoded(slots, rows, (0, 14), (0, 15))
    assert slots.pending_copies() == (Copy(1, 0, 5, 7),)
    decoded(slots, rows, (1, 16), (1, 17))
    assert slots.pending_copies() == (Copy(0, 1, 7, 8),)


def test_compacting_moves_only_the_rows_beyond_the_block():
    slots = Slots(5)
    rows = [prefilled(slots, 3, lowest=4), prefilled(slots, 6, lowest=1)]
    slots.compact(rows)
    assert slots.pending_copies() == (Copy(4, 0, 0, 3),)
    assert [row.slot for row in rows] == [0, 1]


FORKS = st.lists(st.tuples(st.integers(0, BEAMS - 1), st.integers(0, 1)), max_size=BEAMS)


@seeded(100)
@given(st.lists(st.tuples(st.integers(0, REQUESTS - 1), FORKS, st.booleans()), min_size=10, max_size=30))
def test_every_sequence_keeps_its_own_entries_and_no_slot_is_lost(moves):
    """A position's entry is the whole sequence up to it, so equal tokens after unequal ones still differ."""
    slots, cache = Slots(REQUESTS * BEAMS), [{} for _ in range(REQUESTS * BEAMS)]
    live = {}  # each request's rows, and the tokens that each should hold

    def entries(tokens):
        return {at: tokens[: at + 1] for at in range(len(tokens))}

    def copy():
        for source, target, start, stop in slots.pending_copies():
            cache[target] |= {at: cache[source][at] for at in range(start, stop)}

    for number, (request, forks, compact) in enumerate(moves):
        if not live.get(request):
            prompt = (f"prompt {number}",) * (1 + number % 3)
            live[request] = {(row := prefilled(slots, len(prompt))): prompt}
            cache[row.slot] |= entries(prompt)
        rows, sequences = zip(*live[request].items(), strict=True)
        forks = [(parent % len(rows), token) for parent, token in forks]
        children = [(*sequences[parent], token) for parent, token in forks]
        live[request] = dict(zip(decoded(slots, rows, *forks), children, strict=True))
        copy()
        for row, tokens in live[request].items():
            cache[row.slot][row.length - 1] = (*tokens[:-1], row.decoded[-1])

        held = {row: tokens for beams in live.values() for row, tokens in beams.items()}
        if compact:
            slots.compact(list(held))
            copy()
            assert sorted(row.slot for row in held) == list(range(len(held)))
        for row, tokens in held.items():
            assert {at: cache[row.slot].get(at) for at in range(row.length)} == entries(tokens)
        spare = [slots.take() for _ in range(len(cache) - len(held))]
        assert sorted(row.slot for row in [*held, *spare]) == list(range(len(cache)))
        slots.release(spare)
