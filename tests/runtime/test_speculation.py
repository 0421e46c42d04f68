"""Guesses never change an answer, and are made only while they pay. Time is a number here, not a clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.runtime.contiguous.adapter import SlotAdapter
from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.prefixes import Reuse
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.speculation import Speculator
from pipeline.runtime.speculation.drafter import Drafter
from pipeline.runtime.speculation.ngrams import continuation, spelt
from pipeline.runtime.world import World
from pipeline.spec.artifacts import Limits
from pipeline.spec.model import Layout
from pipeline.spec.work import GenerateRequest, Generation
from tests.properties import seeded
from tests.runtime.test_scheduler import BEAMS, MODEL, REQUESTS, STEP_SIZES, alone, plain, told
from tests.runtime.toy import Engine, best_of, engine_spec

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
    assert continuation(spelt(tokens)) == found


class Oracle:
    """Knows each answer, and spoils it at the places that it is told to."""

    max_guesses = 5

    def __init__(self, requests, wrong):
        asked = (each for each in requests if isinstance(each, GenerateRequest))
        self._answers = {(each.token_ids, each.generation): alone(each)[-1] for each in asked}
        self._wrong, self.clock = wrong, lambda: 0.0

    def guess(self, rooms, total):
        guesses = {}
        for request, room in rooms.items():
            done = request.num_output_tokens
            answer = self._answers[request.group.prompt, request.group.generation].token_ids
            rest = [*answer[done:], 1, 1, 1][: min(room, total)]
            guesses[request] = [(token + (at in self._wrong)) % MODEL.vocab for at, token in enumerate(rest, done)]
            total -= len(rest)
        return guesses

    def learn(self, num_checked, seconds):
        pass


@seeded(100)
@given(st.lists(REQUESTS, min_size=1, max_size=4), st.sets(st.integers(0, 9)), st.integers(1, 3), *STEP_SIZES.values())
def test_right_and_wrong_guesses_leave_every_answer_as_it_was(requests, wrong, batch, chunk, picked):
    engine = Engine(MODEL, batch, BEAMS, chunk, picked, Reuse(chunk), Oracle(requests, wrong))
    for ticket, request in enumerate(requests):
        engine.scheduler.submit(ticket, request)
    updates = engine.drain()
    for ticket, request in enumerate(requests):
        assert told([update for whose, update in updates if whose == ticket]) == told(alone(request))


def test_right_guesses_save_steps_and_are_counted():
    request = plain([1, 2], 10)
    engine = Engine(MODEL, picked=4, speculator=Oracle([request], {6}))
    answer = engine.answer(request)
    assert [len(step.tokens[0]) for step in engine.steps] == [2, 4, 4, 3]
    assert (answer.guessed, answer.accepted, len(answer.step_times)) == (8, 3 + 1 + 2, 10)


class Machine:
    """A target whose step takes 1 and `per_token` more for each token, and a draft whose step takes `draft`."""

    chunk, samples, device_memory = 256, False, None

    def __init__(self, rule, mode, agreement=0.0, draft=0.2, per_token=0.02, batch=1, shares_cache=True, reuse=None):
        self.now, self._rule, self._agreement, self._draft, self._per_token = 0.0, rule, agreement, draft, per_token
        limits, clock = Limits(batch, 4000, 4096, 1), lambda: self.now
        engine = engine_spec(limits, VOCAB)
        executor, cache = SlotAdapter(World(Layout()), self, engine), ContiguousKvCache(limits, self.chunk, reuse)
        drafter = Drafter(executor, engine, VOCAB, self.chunk, cache if shares_cache else None, clock)
        speculator = None if mode == "off" else Speculator(11, drafter if mode == "draft" else None, clock)
        self._scheduler = Scheduler(executor, cache, engine, None, speculator)
        self.draft_starts = []

    def forward(self, step):
        count = np.size(step.tokens)
        if step.draft:
            self.draft_starts += step.past
        self.now += (self._draft if step.draft else 1) * (1 + self._per_token * (count - 1))
        positions = np.add.outer(step.past, np.arange(len(step.tokens[0])))[:, -step.picked :] + 1
        logits = np.array([[self._logits(at, step.draft) for at in row] for row in positions])
        return best_of(logits) if step.greedy else logits

    def _logits(self, at, draft):
        errs = draft and np.random.default_rng([at, 1]).random() >= self._agreement
        logits = np.full(VOCAB, -30, np.float32)
        logits[(self._rule(at) + np.arange(4) + 7 * errs) % VOCAB] = [1, 0, 0, 0]
        return logits

    def seconds(self, prompts=1, length=20, new=400, owner="one", **how):
        for ticket in range(prompts):
            request = GenerateRequest(tuple(map(self._rule, range(length))), Generation(new, **how), cache_owner=owner)
            self._scheduler.submit(ticket, request)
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
    machine = Machine(fresh, "draft", agreement=0.9, shares_cache=False, reuse=Reuse(256))
    machine.seconds(length=100, owner="one")
    machine.draft_starts.clear()
    machine.seconds(length=100, owner=owner)
    assert (min(machine.draft_starts) == 0) == reads_the_prompt
