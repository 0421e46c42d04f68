"""A request that starts like an earlier one computes only the rest, and gets the same answer."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import pipeline
from pipeline.runtime.contiguous.prefixes import PrefixReusePolicy
from pipeline.spec.work import PartialOutput, ScoreRequest
from tests import tiny
from tests.models.test_varied_families import longrope
from tests.properties import seeded
from tests.runtime.test_scheduler import BEAMS, MODEL, REQUESTS, STEP_SIZES, alone, plain, told
from tests.runtime.toy import MAX_SEQ_LEN, Engine
from tests.tiny import VOCAB

STEM = (3, 1, 4, 1, 5, 2, 6, 5, 3, 5, 1, 2)
CPU_BACKENDS = ["numba", "onnxruntime"]


def reusing(batch=1, chunk=MAX_SEQ_LEN, tile=None, **more):
    return Engine(MODEL, batch, chunk=chunk, reuse=PrefixReusePolicy(chunk, tile), **more)


@st.composite
def alike(draw):
    request, shared = draw(REQUESTS), draw(st.integers(0, len(STEM)))
    ids = (*STEM[:shared], *request.token_ids[shared:])[: len(request.token_ids)]
    return replace(request, token_ids=ids, reuse_prefix=draw(st.sampled_from([True, True, True, False])))


ARRIVALS = st.tuples(alike(), st.integers(0, 30), st.none() | st.none() | st.integers(0, 6))
TILES = st.sampled_from([None, None, 2, 4])


@seeded(120)
@given(st.lists(ARRIVALS, min_size=5, max_size=10), st.integers(1, 4), TILES, *STEP_SIZES.values())
def test_whatever_came_before_a_request_gets_the_answer_that_it_gets_alone(arrivals, batch, tile, chunk, num_logits):
    engine, heard = reusing(batch, chunk, tile, beams=BEAMS, num_logits=num_logits), defaultdict(list)
    for now in range(40):
        for request_id, (request, arrival, patience) in enumerate(arrivals):
            if now == arrival:
                engine.scheduler.submit(request_id, request)
            if patience is not None and now == arrival + patience:
                engine.scheduler.cancel(request_id)
        for request_id, update in engine.scheduler.step() + (engine.drain() if now == 39 else []):
            heard[request_id].append(update)
    for request_id, (request, _, patience) in enumerate(arrivals):
        if patience is None or not all(isinstance(update, PartialOutput) for update in heard[request_id]):
            assert told(heard[request_id]) == told(alone(request))


def test_a_chats_next_turn_computes_only_what_is_new():
    engine = reusing()
    first = engine.answer(plain(STEM, 5))
    engine.steps.clear()
    second = engine.answer(plain((*STEM, *first.token_ids, 2, 2), 1))
    assert (first.cached_tokens, second.cached_tokens) == (0, len(STEM) + 4)
    assert [(step.tokens, step.copies) for step in engine.steps] == [([[first.token_ids[-1], 2, 2]], ())]


def test_conversations_that_take_turns_are_all_remembered_and_the_stalest_goes_first():
    engine = reusing(batch=4)

    def cached(who):
        return engine.answer(plain((who, *STEM), 3)).cached_tokens

    assert [cached(who) for who in (1, 2, 3)] == [0, 0, 0]
    assert [cached(who) for who in (1, 2, 3)] == [len(STEM)] * 3
    assert [cached(who) for who in (4, 5, 3, 1)] == [0, 0, len(STEM), 0]


def test_a_prompt_is_shared_with_requests_that_are_still_running():
    engine = reusing(batch=3)
    for request_id in range(3):
        engine.scheduler.submit(request_id, plain((*STEM, request_id), 9))
    assert [answer.cached_tokens for _, answer in sorted(engine.drain())] == [0, len(STEM), len(STEM)]


def test_choices_that_are_scored_share_their_question():
    engine = reusing()
    engine.answer(ScoreRequest((*STEM, 1, 2), start=len(STEM)))
    engine.steps.clear()
    engine.answer(ScoreRequest((*STEM, 3, 4), start=len(STEM)))
    assert [step.tokens for step in engine.steps] == [[[STEM[-1], 3]]]


def test_a_request_that_opts_out_neither_takes_nor_leaves_a_prefix():
    engine = reusing()
    asked = [plain(STEM, 2, reuse_prefix=each) for each in (False, True, False)]
    assert [engine.answer(request).cached_tokens for request in asked] == [0, 0, 0]


@pytest.mark.parametrize("tile", [None, 4, 256])
def test_an_anonymous_prompt_takes_only_whole_blocks_whatever_the_engines_tiles(tile):
    for prompt_len in range(2, 300):
        for shared in range(prompt_len):
            taken = PrefixReusePolicy(256, tile).num_reused_tokens(shared, prompt_len, unit=32)
            assert 0 <= taken <= shared
            assert taken % 32 == 0


def ids_of(length, seed=0):
    return np.random.default_rng(seed).integers(4, VOCAB, length).tolist()


@pytest.mark.parametrize("layout", ["tp1", "tp2", "pp2"])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba-tp1")
def test_real_ranks_reuse_and_give_transformers_tokens(llama, backend, layout):
    words = [llama.override, f"backend={backend}", f"parallel={layout}", "limits.max_batch_size=3"]
    with pipeline.load(words) as engine:
        chats, cached = [ids_of(300), ids_of(20, 1)], []
        for turn in range(6):
            chat = chats[turn % 2]
            ((_, answer),) = engine._ranks.answers([plain(chat, 8)])
            assert answer.token_ids == llama.generate(chat, 8, eos_token_id=None)
            chat += [*answer.token_ids, *ids_of(5, turn)]
            cached.append(answer.cached_tokens)
    assert cached == [0, 0, 307, 27, 320, 40]


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "name", "group_size", "cached"),
    [
        ("numba", "llama", 32, [45, 256, 262, 256, 257, 40, 269]),
        ("numba", "mixtral", 64, [45, 256, 262, 256, 257, 40, 269]),
        ("onnxruntime", "llama", 32, [40, 256, 256, 256, 256, 36, 268]),
        ("onnxruntime", "llama", 64, [40, 256, 256, 256, 256, 36, 268]),
        ("onnxruntime", "mixtral", 64, [0, 256, 256, 256, 256, 0, 256]),
    ],
)
def test_a_quantized_engine_gives_the_very_same_logits(family, backend, name, group_size, cached):
    """Around a chunk's end too, where a token may be computed alone."""
    text, seen = ids_of(300), []
    words = [family(name).override, "dtype=int4", f"dtype.group_size={group_size}", "limits.max_batch_size=1"]
    with pipeline.load([*words, f"backend={backend}"]) as engine:
        for lengths in ((40, 60), (256, 257), (257, 290), (257, 257), (258, 258), (41, 41), (300, 270)):
            answers = []
            for reuse in (False, True):
                ((_, first),) = engine._ranks.answers([plain(text[: lengths[0]], 6, reuse_prefix=reuse)])
                ids = [*text[: lengths[0]], *first.token_ids, *text][: lengths[1]]
                answers += [each for _, each in engine._ranks.answers([plain(ids, 6, reuse_prefix=reuse, logprobs=3)])]
            assert answers[0].likelihoods == answers[1].likelihoods
            seen.append(answers[1].cached_tokens)
    assert seen == cached


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "head_size", "reuses"),
    [("numba", 48, True), ("onnxruntime", 16, True), ("onnxruntime", 64, True), ("onnxruntime", 48, False)],
)
def test_no_length_of_prompt_makes_a_quantized_engine_round_otherwise(tmp_path, backend, head_size, reuses):
    model, text, cached = tiny.native(tmp_path, "llama", head_dim=head_size), ids_of(200), 0
    words = [model.override, f"backend={backend}", "dtype=int4", "dtype.group_size=64", "limits.max_batch_size=1"]
    with pipeline.load(words) as engine:
        for length in range(23, 200):
            asked = [plain(text[:22], 1), *(plain(text[:length], 2, reuse_prefix=r, logprobs=3) for r in (True, False))]
            _, reused, computed = (answer for each in asked for _, answer in engine._ranks.answers([each]))
            assert reused.likelihoods == computed.likelihoods, length
            cached += reused.cached_tokens > 0
    assert cached > 160 if reuses else not cached


@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_keys_from_one_side_of_longropes_switch_are_not_used_on_the_other(tmp_path, backend):
    model = longrope(tmp_path)
    with pipeline.load([model.override, f"backend={backend}", "limits.max_batch_size=4"]) as engine:
        switch = engine.plan.engine.rope_switch
        text = ids_of(switch + 9)
        for length, cached in ((switch - 5, 0), (switch + 5, 0), (switch - 3, switch - 5), (switch + 9, switch + 5)):
            ((_, answer),) = engine._ranks.answers([plain(text[:length], 1, logprobs=0)])
            logits = model.logits(text[:length])[-1]
            assert answer.likelihoods[0].logprob == pytest.approx(
                -np.log(np.exp(logits - logits.max()).sum()), abs=1e-3
            )
            assert answer.cached_tokens == cached


@pytest.fixture
def shared(llama, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("".join(f"The quick brown fox jumps {end}\n" for end in "abc"))
    return [llama.override, f"prompts.file={file}", "generation.max_new_tokens=4"]


@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_run_reports_what_it_reused_and_can_be_told_not_to(cli, shared, backend):
    on = cli("run", *shared, f"backend={backend}")
    rows, cached = on.rows, on.result["metrics"]["cached_tokens"]
    assert cached >= 2 * (len(rows[0]["prompt_token_ids"]) - 12) > 0
    assert f"{cached} prompt tokens reused" in on.out
    off = cli("run", *shared, f"backend={backend}", "prefix_reuse=false")
    assert off.rows == rows
    assert "cached_tokens" not in off.result["metrics"]


@pytest.mark.parametrize(
    ("more", "passes", "reuses"),
    [([], 3, False), (["evaluate.repeats=1"], 1, False), (["evaluate.prefix_reuse=true"], 3, True)],
)
@pytest.mark.long
def test_timed_passes_reuse_nothing_unless_asked(cli, shared, monkeypatch, more, passes, reuses):
    from pipeline.evaluation.checks.speed import timing

    timed, summary = [], timing.summarize_passes
    monkeypatch.setattr(timing, "summarize_passes", lambda each: timed.extend(each) or summary(each))
    cli(*shared, "evaluate.parity=false", *more)
    assert [each.num_cached_tokens > 0 for each in timed] == [reuses] * passes


def test_timings_that_ask_for_reuse_are_told_when_there_is_none(shared):
    planned = pipeline.plan([*shared, "prefix_reuse=false", "evaluate.prefix_reuse=true"])
    assert any("evaluate.prefix_reuse=true" in note and " prefix_reuse=false" in note for note in planned.notes)
    assert "evaluate.prefix_reuse" not in planned.evaluation.conditions["speed"]
