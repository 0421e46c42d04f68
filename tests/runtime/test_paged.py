"""The paged KV cache under the scheduler: whatever the pool's size, a request gets the answer that it gets alone."""

from collections import defaultdict

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pipeline.spec.work import GenerateRequest, Partial
from tests.properties import seeded
from tests.runtime.test_prefixes import alike
from tests.runtime.test_scheduler import BEAMS, alone, told
from tests.runtime.toy import Engine, Model, Pool

LONGEST = 22  # the longest prompt and answer that are drawn, so that the smallest pools are often full
POOLS = st.builds(
    Pool,
    block_size=st.integers(1, 5),
    spare_blocks=st.sampled_from([0, 0, 1, 3, 50]),
    max_step_tokens=st.sampled_from([40, 3, 5, 9]),
    max_logit_rows=st.sampled_from([20, 3, 6]),
    max_returned_rows=st.sampled_from([20, 3, 4]),
    overlaps_steps=st.booleans(),
)
ARRIVALS = st.tuples(alike(), st.integers(0, 12), st.none() | st.none() | st.none() | st.integers(0, 9))


@seeded(150)
@given(
    arrivals=st.lists(ARRIVALS, min_size=6, max_size=12),
    pool=POOLS,
    batch=st.sampled_from([12, 3, 1]),
    beams=st.sampled_from([1, BEAMS]),
    reuse=st.booleans(),
    rope_switch=st.none() | st.integers(3, 14),
)
def test_any_mix_of_requests_gets_the_answers_that_each_gets_alone(arrivals, pool, batch, beams, reuse, rope_switch):
    """Each arrives before a given step, and some are cancelled a few steps later."""
    model = Model(rope_switch=rope_switch)
    engine = Engine(model, batch, beams, reuse=reuse, pool=pool, max_seq_len=LONGEST)
    requests = [within(request, beams) for request, *_ in arrivals]
    heard, cancelled = defaultdict(list), set()
    for now in range(22):
        for request_id, (_, arrival, patience) in enumerate(arrivals):
            if now == arrival:
                engine.scheduler.submit(request_id, requests[request_id])
            if patience is not None and now == arrival + patience:
                engine.scheduler.cancel(request_id)
                cancelled.add(request_id)
        for request_id, update in engine.scheduler.step() + (engine.drain() if now == 21 else []):
            assert request_id not in cancelled
            heard[request_id].append(update)

    for request_id, request in enumerate(requests):
        expected, updates = alone(request, model), heard[request_id]
        if request_id in cancelled and all(isinstance(update, Partial) for update in updates):
            assert updates == expected[: len(updates)]
        else:
            assert told(updates) == told(expected)
    assert engine.cache.pool.num_free == engine.executor.num_blocks
    assert not any(engine.cache.pool.ref_counts)
    assert not engine.executor.unread


def within(request, beams):
    if isinstance(request, GenerateRequest) and request.generation.num_beams > beams:
        return replace(request, generation=replace(request.generation, num_beams=beams))
    return request
