"""Speculation and preemption on the CPU backends' real ranks: neither changes a token."""

import pytest

import pipeline
from pipeline.spec.work import GenerateRequest, Generation
from tests import tiny
from tests.runtime.test_generation import RAGGED
from tests.runtime.test_paged import NEVER

pytestmark = pytest.mark.long

# The answers can have only three tokens, so they repeat themselves and n-grams are often right.
NARROW = {"logit_bias": dict.fromkeys(("20", "21", "22"), 100.0)}


def answers_of(engine, requests):
    """Returns the answers to requests that are sent together, in the requests' order."""
    answers = dict(engine._ranks.answers(requests))
    return [answers[index] for index in range(len(requests))]


def tokens_of(answers):
    return [answer.token_ids for answer in answers]


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        ("ngram", "backend=numba dtype=int4"),
        ("self", "backend=numba dtype=int8"),
        ("self", "backend=numba parallel=tp2pp2"),
        ("draft", "backend=numba parallel=pp2"),
        ("self", "backend=onnxruntime parallel=pp2"),
        ("draft", "backend=onnxruntime parallel=tp2"),
    ],
)
def test_speculation_changes_no_token_alone_or_in_a_batch(llama, tmp_path, mode, words):
    speculate = [f"speculate={mode}"]
    if mode == "draft":
        draft = tiny.native(tmp_path / "draft", "llama", num_hidden_layers=1)
        speculate.append(f"speculate.model={draft.path}")
    requests = [
        GenerateRequest(tuple(prompt), Generation(60, ignore_eos=True, **settings))
        for settings in ({}, NARROW, NARROW | {"temperature": 0.5, "seed": 4})
        for prompt in (RAGGED[2], RAGGED[1])
    ]
    with pipeline.load([llama.override, *words.split()]) as engine:
        expected = tokens_of(answers_of(engine, requests))
    with pipeline.load([llama.override, *words.split(), *speculate]) as engine:
        alone = [answers_of(engine, [request])[0] for request in requests]
        together = answers_of(engine, requests)
    assert tokens_of(alone) == tokens_of(together) == expected
    assert sum(answer.num_accepted_tokens for answer in alone) > 0


@pytest.mark.parametrize(("layout", "num_beams"), [("tp1", 1), ("tp2pp2", 2)])
def test_a_full_pool_preempts_and_gives_transformers_tokens(llama, layout, num_beams):
    """The four prompts fit in the pool, and their answers do not."""
    prompts = [RAGGED[1][start : start + 20] for start in range(0, 80, 20)]
    generation = Generation(70, num_beams=num_beams, ignore_eos=True)
    requests = [GenerateRequest(tuple(prompt), generation, stop_rules=NEVER) for prompt in prompts]
    limits = ["limits.max_seq_len=96", "limits.max_batch_size=4", f"limits.max_beam_width={num_beams}"]
    pool = f"limits.kv_cache_tokens={160 * num_beams}"
    with pipeline.load([llama.override, "backend=numba", f"parallel={layout}", *limits, pool]) as engine:
        answers = answers_of(engine, requests)
    assert tokens_of(answers) == [llama.generate(ids, 70, num_beams=num_beams, eos_token_id=None) for ids in prompts]
    assert sum(answer.preemptions for answer in answers) > 0
