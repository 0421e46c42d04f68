"""The paged KV cache under the scheduler: whatever the pool's size, a request gets the answer that it gets alone."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pipeline.spec.work import GenerateRequest, Generation, PartialOutput, ScoreRequest, StopRules
from pipeline.text import common_prefix_len
from tests.properties import seeded
from tests.runtime.test_prefixes import STEM, alike
from tests.runtime.test_scheduler import BEAMS, MODEL, alone, plain, told
from tests.runtime.toy import Engine, Model, Pool

NEVER = StopRules(token_ids=(99,))  # the scheduler cannot know that this end token never comes
LONGEST = 22  # the longest prompt and answer that are drawn, so that the smallest pools are often full
POOLS = st.builds(
    Pool,
    block_size=st.integers(1, 5),
    spare_blocks=st.sampled_from([0, 0, 1, 3, 50]),
    max_step_tokens=st.sampled_from([40, 3, 5, 9]),
    max_logit_rows=st.sampled_from([20, 3, 6]),
    max_returned_rows=st.sampled_from([20, 3, 4]),
    overlaps_steps=st.booleans(),
    step_cost_tokens=st.sampled_from([None, 1, 3]),
)
ARRIVALS = st.tuples(alike(), st.integers(0, 12), st.none() | st.none() | st.none() | st.integers(0, 9))


@seeded(60)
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
    engine.cache._admission.admit = lambda *_: True  # all that fits now starts, so preemptions are frequent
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
        if request_id in cancelled and all(isinstance(update, PartialOutput) for update in updates):
            assert updates == expected[: len(updates)]
        else:
            assert told(updates) == told(expected)
    assert engine.cache.pool.num_free == engine.executor.num_blocks
    assert not any(engine.cache.pool.ref_counts)
    assert not engine.executor.unread


def within(request, beams):
    if not isinstance(request, GenerateRequest):
        return request
    return replace(request, generation=replace(request.generation, num_beams=min(beams, request.generation.num_beams)))


def answers_of(engine, *requests):
    for request_id, request in enumerate(requests):
        engine.scheduler.submit(request_id, request)
    answers = dict(engine.drain())
    return [answers[request_id] for request_id in range(len(requests))]


def query_lens(step):
    return np.diff(step.query_starts).tolist()


def of_unknown_length(prompt, new_tokens, **how):
    generation = Generation(new_tokens, ignore_eos=True, **how)
    return GenerateRequest(tuple(prompt), generation, stop_rules=NEVER)


def test_prompts_enter_in_chunks_in_the_same_step_as_decoding():
    engine = Engine(MODEL, batch=3, pool=Pool(max_step_tokens=6))
    answers_of(engine, plain([1, 2], 5), plain([2] * 11, 2), plain([3] * 4, 1))
    assert [query_lens(step) for step in engine.steps] == [[2, 4], [1, 5], [1, 2, 3], [1, 1, 1], [1]]
    assert not any(len(step.returned_rows) for step in engine.steps)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("how", [{}, {"temperature": 1.0}, {"repetition_penalty": 2.0}, {"num_beams": 2}], ids=str)
def test_a_full_pool_preempts_the_newest_requests_and_they_resume_with_the_same_tokens(how, overlaps):
    requests = [of_unknown_length([first, 2, 3], 28, **how) for first in range(4)]
    engine = Engine(MODEL, 4, how.get("num_beams", 1), pool=Pool(spare_blocks=2, overlaps_steps=overlaps))
    answers = answers_of(engine, *requests)
    assert [answer.token_ids for answer in answers] == [alone(request)[-1].token_ids for request in requests]
    assert answers[0].preemptions == 0
    assert answers[-1].preemptions > 0
    assert {answer.cached_tokens for answer in answers} == {0}


def test_a_preempted_scoring_gets_each_likelihood_once():
    scoring = ScoreRequest(tuple(range(6)) * 4, keep_logits=True)
    engine = Engine(MODEL, batch=2, pool=Pool(spare_blocks=0, max_returned_rows=1))
    _, scored = answers_of(engine, of_unknown_length([1], 30), scoring)
    assert told([scored]) == told(alone(scoring))
    assert sum(len(step.token_ids) for step in engine.steps) > 30 + 23


def test_answers_of_known_length_fill_the_pool_without_any_recomputation():
    engine = Engine(MODEL, batch=40, pool=Pool(block_size=2, spare_blocks=6 * 16))
    answers = answers_of(engine, *[plain([first % 7] * 16, 16) for first in range(20)])
    assert not any(answer.preemptions for answer in answers)
    assert max(step.seq_lens.sum() for step in engine.steps) > 0.9 * 7 * 32


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_pool_with_room_for_a_full_batch_at_full_length_holds_none_back(beams, overlaps):
    pool = Pool(block_size=4, spare_blocks=5 * 8 * beams, overlaps_steps=overlaps)
    engine = Engine(MODEL, 6, beams, pool=pool)
    answers = answers_of(engine, *[plain([first] * 6, 26, beams) for first in range(6)])
    assert [len(step.seq_lens) for step in engine.steps] == [6] + [6 * beams] * 25
    assert not any(answer.preemptions for answer in answers)


def test_short_answers_teach_admission_to_ignore_a_generous_max_new_tokens():
    requests = [GenerateRequest((first % 7, first // 7), Generation(30)) for first in range(49)]
    engine = Engine(Model(end_ids=(0, 1, 2)), batch=49, pool=Pool(block_size=2, spare_blocks=16))
    answers = answers_of(engine, *requests)
    assert max(len(step.seq_lens) for step in engine.steps[4:]) > 6  # two could run to their limit
    assert sum(answer.preemptions for answer in answers) < 5


def test_a_pool_that_cannot_hold_one_request_is_refused():
    with pytest.raises(ValueError, match="60 tokens, and one request may need 64"):
        Engine(MODEL, beams=2, pool=Pool(spare_blocks=-1))


def test_a_step_is_launched_before_the_last_is_read_and_none_is_wasted_on_a_known_end():
    engine = Engine(MODEL, batch=2, pool=Pool(overlaps_steps=True))
    answers_of(engine, plain([1, 2], 2), plain([3], 4, temperature=0.8, logprobs=1))
    assert [step.token_ids.tolist() for step in engine.steps] == [[1, 2, 3], [-1, -2], [-2], [-1]]


def test_a_request_that_has_ended_drops_the_token_that_was_in_flight():
    engine, request = Engine(MODEL, pool=Pool(overlaps_steps=True)), GenerateRequest((3,), Generation(30))
    answer = engine.answer(request)
    assert (answer.token_ids, answer.finish_reason) == (MODEL.generate([3], request.generation), "stop")
    assert len(engine.steps) == len(answer.token_ids) + 1


def test_steps_overlap_again_once_the_request_that_needed_its_tokens_has_left():
    engine = Engine(MODEL, batch=2, pool=Pool(overlaps_steps=True))
    answers_of(engine, plain([1], 6), of_unknown_length([2], 3, presence_penalty=1.0))
    assert [bool(step.token_ids.min() < 0) for step in engine.steps] == [False] * 4 + [True] * 2


def test_a_tokens_time_is_when_its_step_was_read(monkeypatch):
    engine = Engine(MODEL, pool=Pool(overlaps_steps=True))
    monkeypatch.setattr("time.perf_counter", lambda: len(engine.steps) - engine.executor.unread)
    assert engine.answer(plain([1], 4)).step_times == (1, 2, 3, 4)


def test_beams_share_their_prompts_blocks_and_copy_only_the_last():
    engine = Engine(MODEL, beams=3, pool=Pool(block_size=4))
    engine.answer(plain([1] * 10, 2, num_beams=3))
    _, decode = engine.steps
    assert [len(set(blocks)) for blocks in decode.block_tables.T.tolist()] == [1, 1, 3]
    assert [(copy.start, copy.stop) for copy in decode.copies] == [(0, 2), (0, 2)]


def reusing(max_seq_len=32, batch=1, **pool):
    return Engine(MODEL, batch, reuse=True, pool=Pool(**pool), max_seq_len=max_seq_len)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_chats_next_turn_reuses_all_that_was_computed_to_the_token(overlaps):
    engine = reusing(overlaps_steps=overlaps)
    first = engine.answer(plain(STEM, 6))
    second = engine.answer(plain((*STEM, *first.token_ids, 2, 2), 1))
    assert (first.cached_tokens, second.cached_tokens) == (0, len(STEM) + 5)
    assert engine.steps[-1].token_ids.tolist() == [first.token_ids[-1], 2, 2]


def test_prompts_in_one_step_share_their_whole_blocks():
    engine = reusing(batch=3, block_size=5)
    answers = answers_of(engine, *[plain((*STEM, last), 2) for last in range(3)])
    assert [answer.cached_tokens for answer in answers] == [0, 10, 10]
    assert query_lens(engine.steps[0]) == [13, 3, 3]


@pytest.mark.parametrize(
    ("step_cost_tokens", "cached", "steps"),
    [(4, [0, 12, 12, 12], [[15], [3, 3, 3]]), (5, [0, 8, 8, 8], [[15, 7, 7, 7]])],
)
def test_prompts_wait_one_step_for_part_of_a_block_if_that_saves_time(step_cost_tokens, cached, steps):
    engine = reusing(batch=4, block_size=8, step_cost_tokens=step_cost_tokens)
    requests = [plain((*STEM, own, 1, 1), 1) for own in range(4)]
    answers = answers_of(engine, *requests)
    assert [answer.cached_tokens for answer in answers] == cached
    assert [query_lens(step) for step in engine.steps] == steps
    assert [answer.token_ids for answer in answers] == [alone(request)[-1].token_ids for request in requests]


def test_prompts_in_one_step_all_reuse_the_part_of_a_block_that_an_earlier_step_wrote():
    """The later ones match best with a block that this step writes, but whose start it copies first."""
    engine = reusing(batch=3, block_size=8)
    engine.answer(plain(STEM, 1))
    requests = [plain((*STEM, 6, own, 1), 1) for own in range(3)]
    answers = answers_of(engine, *requests)
    assert [answer.cached_tokens for answer in answers] == [len(STEM)] * 3
    assert [answer.token_ids for answer in answers] == [alone(request)[-1].token_ids for request in requests]


def test_the_prefix_that_was_used_longest_ago_is_evicted_first_and_from_its_end():
    engine = reusing(max_seq_len=12, spare_blocks=7)

    def cached(who):
        return engine.answer(plain((who, *STEM[:11]), 1)).cached_tokens

    assert [cached(who) for who in (1, 2, 3, 1, 4)] == [0, 0, 0, 11, 0]
    assert [cached(who) for who in (2, 1)] == [4, 11]


def test_a_request_that_opts_out_neither_takes_nor_leaves_a_prefix():
    engine = reusing()
    asked = [plain(STEM, 2, reuse_prefix=each) for each in (False, True, False, True)]
    assert [engine.answer(request).cached_tokens for request in asked] == [0, 0, 0, len(STEM) - 1]


@seeded(40)
@given(
    asked=st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.integers(0, 70)), min_size=4, max_size=8),
    block_size=st.sampled_from([16, 5, 64]),
)
def test_a_prompt_reuses_just_what_its_own_owner_sent_before(asked, block_size):
    """Anonymous clients get it in whole blocks of 32, whatever the pool's blocks are."""
    engine, sent = reusing(max_seq_len=80, block_size=block_size), defaultdict(list)
    for owner, length in asked:
        prompt = (*(STEM * 6)[:length], 0, 0)
        shared = max((common_prefix_len(prompt[:-1], earlier) for earlier in sent[owner]), default=0)
        answer = engine.answer(plain(prompt, 1, cache_owner=owner))
        assert answer.cached_tokens == (shared if owner else shared // 32 * 32)
        assert answer.token_ids == (MODEL.logits(prompt).argmax(),)
        sent[owner].append(prompt)


def test_an_owner_is_forgotten_with_its_last_block():
    engine = reusing(spare_blocks=0)
    for owner in range(50):
        engine.answer(plain(STEM, 2, cache_owner=str(owner)))
    assert len(engine.cache._tree._roots) <= 3
