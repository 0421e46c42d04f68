"""Guesses never change an answer, and are made only while they pay. Time is a number here, not a clock."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.runtime.contiguous.adapter import SlotAdapter
from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.prefixes import PrefixReusePolicy
from pipeline.runtime.lockstep import DistributedExecutor
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.speculation import Speculator
from pipeline.runtime.speculation.drafter import Drafter
from pipeline.runtime.speculation.ngrams import find_ngram_match, to_token_string
from pipeline.runtime.world import World
from pipeline.spec.artifacts import Limits
from pipeline.spec.model import Layout
from pipeline.spec.work import GenerateRequest, Generation
from tests import tiny
from tests.properties import seeded
from tests.runtime.test_constraints import words
from tests.runtime.test_paged import POOLS, answers_of, query_lens
from tests.runtime.test_scheduler import BEAMS, MODEL, REQUESTS, STEP_SIZES, alone, plain, single, told
from tests.runtime.toy import Engine, Model, PagedExecutor, Pool, best_of, engine_spec

VOCAB = 5000


@pytest.mark.parametrize(
    ("tokens", "found"),
    [
        ([1], None),
        ([1, 2, 3], None),
        ([1, 2, 1], (2, 1)),
        ([7, 7], (7, 1)),
        ([1, 2, 3, 9, 2, 4, 1, 2], (3, 2)),  # the longer match, not the later
        ([1, 2, 1, 3, 1], (3, 1)),
        ([0xD800, 200_000, 0xD800], (200_000, 1)),
    ],
)
def test_an_ngram_guess_is_what_followed_the_longest_and_latest_match(tokens, found):
    assert find_ngram_match(to_token_string(tokens)) == found


class Oracle:
    """Knows each answer, and spoils it at the places that it is told to."""

    max_draft_tokens = 5

    def __init__(self, requests, wrong, model=MODEL):
        asked = (each for each in requests if isinstance(each, GenerateRequest))
        self.answers = {(each.token_ids, each.generation): alone(each, model)[-1] for each in asked}
        self._wrong, self._vocab, self.clock = wrong, model.vocab, lambda: 0.0

    def propose(self, budgets, total):
        guesses = {}
        for request, room in budgets.items():
            done = request.num_output_tokens
            answer = self.answers[request.group.prompt, request.group.generation].token_ids
            rest = [*answer[done:], 1, 1, 1][: min(room, total)]
            guesses[request] = [(token + (at in self._wrong)) % self._vocab for at, token in enumerate(rest, done)]
            total -= len(rest)
        return guesses

    def observe_step(self, num_checked, seconds):
        pass


EDITED = single(presence_penalty=st.sampled_from([0.0, 1.5]), temperature=st.sampled_from([0.0, 0.9]))


@seeded(120)
@given(
    requests=st.lists(REQUESTS | EDITED, min_size=1, max_size=4),
    wrong=st.sets(st.integers(0, 9)),
    batch=st.integers(1, 4),
    pool=st.none() | POOLS,
    model=st.just(MODEL) | st.builds(Model, rope_switch=st.integers(12, 16)),
    **STEP_SIZES,
)
def test_right_and_wrong_guesses_leave_every_answer_as_it_was(requests, wrong, batch, pool, model, chunk, num_logits):
    oracle = Oracle(requests, wrong, model)
    engine = Engine(model, batch, BEAMS, chunk, num_logits, PrefixReusePolicy(chunk), oracle, pool=pool, samples=True)
    for request_id, request in enumerate(requests):
        engine.scheduler.submit(request_id, request)
    updates = engine.drain()
    for request_id, request in enumerate(requests):
        assert told([update for whose, update in updates if whose == request_id]) == told(alone(request, model))


def test_right_guesses_save_steps_and_are_counted():
    request = plain([1, 2], 10)
    engine = Engine(MODEL, num_logits=4, speculator=Oracle([request], {6}))
    answer = engine.answer(request)
    assert [len(step.tokens[0]) for step in engine.steps] == [2, 4, 4, 3]
    assert (answer.num_draft_tokens, answer.num_accepted_tokens, len(answer.step_times)) == (8, 3 + 1 + 2, 10)


def test_a_paged_executor_checks_the_guesses_of_several_requests_in_one_step():
    requests = [plain([1, 2], 9), plain([3], 4, temperature=1.0)]
    engine = Engine(MODEL, batch=2, speculator=Oracle(requests, set()), pool=Pool(overlaps_steps=True))
    answers = answers_of(engine, *requests)
    assert [query_lens(step) for step in engine.steps] == [[2, 1], [6, 3], [2]]
    assert [answer.num_accepted_tokens for answer in answers] == [6, 2]


def test_guesses_are_checked_against_the_grammar_as_it_will_be_after_each():
    model, tokenizer = Model(tiny.VOCAB, (tiny.EOS,)), words("bytes")
    schema = json.dumps({"enum": ["a dog sat by the fox", "a cat ran off with it"]})
    request = GenerateRequest((5,), Generation(28, temperature=1.0, json_schema=schema))
    expected = Engine(model, tokenizer=tokenizer).answer(request)
    oracle = Oracle([], {3}, model)
    oracle.answers[request.token_ids, request.generation] = expected
    answer = Engine(model, speculator=oracle, tokenizer=tokenizer, pool=Pool()).answer(request)
    assert (answer.token_ids, answer.finish_reason) == (expected.token_ids, "stop")
    assert answer.num_accepted_tokens >= 3


@pytest.mark.parametrize("shares_cache", [False, True])
@pytest.mark.parametrize("how", [{}, {"temperature": 1.0, "repetition_penalty": 1.5}], ids=["greedy", "sampled"])
def test_a_paged_draft_of_the_same_model_is_always_right(shares_cache, how):
    """The engine's steps take a second on this clock, and the draft's next to nothing."""

    def clock():
        return sum(0.01 if step.draft else 1 for step in engine.steps)

    model, pool = Model(vocab=VOCAB), Pool(block_size=3, overlaps_steps=True)
    engine = Engine(model, pool=pool, reuse=True)
    draft = engine.executor if shares_cache else PagedExecutor(model, engine.spec.limits, Pool(spare_blocks=0))
    cache = engine.cache if shares_cache else None
    drafter = Drafter(DistributedExecutor(World(Layout()), draft), engine.spec, VOCAB, 8, cache, clock)
    engine.scheduler = Scheduler(engine.on_ranks, engine.cache, engine.spec, None, Speculator(4, drafter, clock))
    for prompt in ((1, 2, 3, 4, 5), (1, 2, 3, 4, 6, 7)):
        request = GenerateRequest(prompt, Generation(24, **how))
        answer = engine.answer(request)
        assert answer.token_ids == alone(request, model)[-1].token_ids
        assert answer.num_accepted_tokens == answer.num_draft_tokens > 10


def test_ngrams_speed_up_a_small_batch_on_a_paged_executor():
    """With so strong a bias, every answer repeats itself."""

    def clock():
        return sum(1 + 0.01 * len(step.token_ids) for step in engine.steps)

    requests = [GenerateRequest((first,), Generation(30, logit_bias={"3": 100})) for first in range(4)]
    engine = Engine(MODEL, batch=4, speculator=Speculator(5, clock=clock), pool=Pool())
    assert {answer.token_ids for answer in answers_of(engine, *requests)} == {(3,) * 30}
    assert len(engine.steps) < 12


class Machine:
    """A target whose step takes 1 and `per_token` more for each token, and a draft whose step takes `draft`."""

    chunk, samples, device_memory = 256, False, None

    def __init__(self, rule, mode, agreement=0.0, draft=0.2, per_token=0.02, batch=1, shares_cache=True, reuse=None):
        self.now, self._rule, self._agreement, self._draft, self._per_token = 0.0, rule, agreement, draft, per_token
        limits, clock = Limits(batch, 4000, 4096, 1), lambda: self.now
        engine = engine_spec(limits, VOCAB)
        cache = ContiguousKvCache(limits, self.chunk, reuse)
        executor = SlotAdapter(World(Layout()), self, engine, cache)
        drafter = Drafter(executor, engine, VOCAB, self.chunk, cache if shares_cache else None, clock)
        speculator = None if mode == "off" else Speculator(11, drafter if mode == "draft" else None, clock)
        self._scheduler = Scheduler(executor, cache, engine, None, speculator)
        self.draft_starts = []

    def forward(self, step):
        count = np.size(step.tokens)
        if step.draft:
            self.draft_starts += step.num_cached_tokens
        self.now += (self._draft if step.draft else 1) * (1 + self._per_token * (count - 1))
        positions = np.add.outer(step.num_cached_tokens, np.arange(len(step.tokens[0])))[:, -step.num_logits :] + 1
        logits = np.array([[self._logits(at, step.draft) for at in row] for row in positions])
        return best_of(logits) if step.greedy else logits

    def _logits(self, at, draft):
        errs = draft and np.random.default_rng([at, 1]).random() >= self._agreement
        logits = np.full(VOCAB, -30, np.float32)
        logits[(self._rule(at) + np.arange(4) + 7 * errs) % VOCAB] = [1, 0, 0, 0]
        return logits

    def seconds(self, prompts=1, length=20, new=400, owner="one", **how):
        for request_id in range(prompts):
            request = GenerateRequest(tuple(map(self._rule, range(length))), Generation(new, **how), cache_owner=owner)
            self._scheduler.submit(request_id, request)
        while self._scheduler.busy:
            self._scheduler.step()
        return self.now


def repeating(at):
    return at % 20


def fresh(at):
    return int(np.random.default_rng(at).integers(VOCAB))


def misleading(at):
    """So few tokens that short n-grams match all the time, and mean nothing."""
    return fresh(at) % 9


def gain(rule, mode, machine=None, **work):
    return Machine(rule, "off", **machine or {}).seconds(**work) / Machine(rule, mode, **machine or {}).seconds(**work)


def test_text_that_repeats_needs_no_draft():
    assert gain(repeating, "ngram") > 7
    assert gain(repeating, "draft", {"agreement": 0.8}) > 7


@pytest.mark.parametrize("how", [{}, {"temperature": 1.0}], ids=["greedy", "sampled"])
def test_a_good_draft_comes_near_the_best_fixed_number_of_guesses(how):
    """Sampled, only a draft that draws the target's own random numbers could."""
    best = max((1 - 0.85 ** (k + 1)) / 0.15 / (1 + 0.22 * k) for k in range(12))
    assert gain(fresh, "draft", {"agreement": 0.85}, **how) > 0.88 * best


@pytest.mark.parametrize(
    ("rule", "mode", "machine", "work"),
    [
        (misleading, "ngram", {"per_token": 0.3}, {}),
        (repeating, "ngram", {"per_token": 1.2}, {}),
        (fresh, "draft", {"agreement": 0.0}, {}),
        (fresh, "draft", {"agreement": 1.0, "draft": 1.2}, {}),
        (fresh, "draft", {"agreement": 0.9, "shares_cache": False, "per_token": 0.3}, {"length": 2000, "new": 20}),
        (repeating, "draft", {"agreement": 0.9, "batch": 8}, {"prompts": 8, "new": 50}),
    ],
    ids=["wrong n-grams", "dear checks", "wrong draft", "slow draft", "long prompt", "batch"],
)
def test_guessing_that_cannot_pay_costs_little(rule, mode, machine, work):
    assert gain(rule, mode, machine, **work) > 0.96


@pytest.mark.parametrize(("owner", "reads_the_prompt"), [("one", False), ("another", True)])
def test_a_draft_reuses_a_prompt_only_for_its_owner(owner, reads_the_prompt):
    machine = Machine(fresh, "draft", agreement=0.9, shares_cache=False, reuse=PrefixReusePolicy(256))
    machine.seconds(length=100, owner="one")
    machine.draft_starts.clear()
    machine.seconds(length=100, owner=owner)
    assert (min(machine.draft_starts) == 0) == reads_the_prompt
