"""Sampling, beams, schemas, speculation, prefix reuse and preemption on the torch backend."""

import json
import math

import pytest

import pipeline
from pipeline.stages.runner import _start_ranks as start_ranks
from tests import tiny
from tests.runtime.test_generation import RAGGED
from tests.runtime.test_generation import model as model  # its answers end at different steps

pytestmark = pytest.mark.usefixtures("rank_here")
EXACT = ("dtype=float32", "limits.max_seq_len=640", "limits.max_batch_size=4", "limits.max_beam_width=3")
SAMPLED = [
    {"temperature": 0.8, "seed": 1},
    {"temperature": 1.2, "top_p": 0.9, "top_k": 40, "min_p": 0.02, "seed": 2},
    {"temperature": 0.7, "frequency_penalty": 0.5, "presence_penalty": 0.3, "logit_bias": {"17": 4.0}, "seed": 3},
]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
    "additionalProperties": False,
}
ALLOWED = [{"colour": colour, "sure": sure} for colour in ("red", "green") for sure in (True, False)]


def tokens(engine, prompts=RAGGED, new=16, **settings):
    return [row.token_ids for row in engine.generate(prompts, max_new_tokens=new, **settings)]


@pytest.mark.long
def test_requests_that_come_and_go_give_transformers_tokens(torch_backend, model):
    with pipeline.load([model.override, *torch_backend, *EXACT]) as engine:
        for settings in ({}, {"repetition_penalty": 1.7}, {"num_beams": 3, "length_penalty": 0.9}):
            answers = tokens(engine, **settings)
            assert answers == [model.generate(ids, 16, **settings) for ids in RAGGED]
            assert len(set(map(len, answers))) > 2


@pytest.mark.long
def test_a_seed_gives_onnx_runtimes_text_in_any_batch_and_a_schema_holds(torch_backend, llama, monkeypatch):
    with pipeline.load([llama.override, *torch_backend, *EXACT]) as engine:
        sampled = [tokens(engine, **settings) for settings in SAMPLED]
        assert [tokens(engine, [ids], **SAMPLED[1])[0] for ids in RAGGED] == sampled[1]
        assert tokens(engine) != sampled[0]
        for temperature in (0, 1):
            for row in engine.generate(tiny.PROMPTS, json_schema=SCHEMA, temperature=temperature, max_new_tokens=200):
                assert json.loads(row.text) in ALLOWED
    monkeypatch.setattr("pipeline.stages.runner._start_ranks", start_ranks)
    with pipeline.load([llama.override, "backend=onnxruntime", "hardware=cpu", *EXACT]) as engine:
        assert [tokens(engine, **settings) for settings in SAMPLED] == sampled


@pytest.mark.parametrize("mode", ["ngram", "self", "draft"])
@pytest.mark.long
def test_guesses_change_no_token(torch_backend, rank_here, llama, tmp_path, mode):
    asked = [llama.override, *torch_backend, *EXACT]
    speculate = [f"speculate={mode}"]
    if mode == "draft":
        speculate.append(f"speculate.model={tiny.native(tmp_path / 'draft', 'llama', num_hidden_layers=1).path}")
    # Three tokens are all that the answers can have, so they repeat themselves and n-grams are often right.
    narrow = {"logit_bias": dict.fromkeys(("20", "21", "22"), 100.0)}
    cases = [{}, narrow, narrow | {"temperature": 0.5, "seed": 4}]
    prompts = [RAGGED[2], RAGGED[3]]

    def answers(*overrides):
        with pipeline.load([*asked, *overrides]) as engine:
            alone = [tokens(engine, [ids], 60, ignore_eos=True, **case) for case in cases for ids in prompts]
            return alone, tokens(engine, prompts, 60, ignore_eos=True, **narrow)

    assert answers(*speculate) == answers()
    finished = rank_here[0].finished
    assert 0 < sum(each.num_accepted_tokens for each in finished) < sum(each.num_draft_tokens for each in finished)


@pytest.mark.long
def test_a_reused_prefix_gives_transformers_tokens(torch_backend, rank_here, llama):
    shared = RAGGED[1][:70]
    with pipeline.load([llama.override, *torch_backend, *EXACT]) as engine:
        for prompt in (shared, [*shared, 9, 8, 7], [*shared[:37], 5], shared):
            assert tokens(engine, [prompt]) == [llama.generate(prompt, 16)]
    first, *later = (each.cached_tokens for each in rank_here[0].finished)
    assert first == 0
    assert min(later) >= 32


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.sample("cpu-True")
def test_a_full_pool_preempts_and_gives_the_same_tokens(torch_backend, rank_here, llama, graphs):
    """Four prompts fit in the pool, and their answers do not."""
    prompts = [RAGGED[1][start : start + 20] for start in range(0, 80, 20)]
    limits = ["limits.max_seq_len=96", "limits.max_batch_size=4", "limits.kv_cache_tokens=160"]
    asked = [llama.override, *torch_backend, "dtype=float32", *limits, f"backend.cuda_graphs={graphs}"]
    with pipeline.load(asked) as engine:
        assert engine.plan.kv_cache_tokens == 160
        # Nothing is known of an answer's length until it ends, so all four are admitted.
        together = [tokens(engine, prompts, 50, **settings) for settings in (SAMPLED[2], {})]
        assert sum(each.preemptions for each in rank_here[0].finished) > 0
        assert together[0] == [tokens(engine, [ids], 50, **SAMPLED[2])[0] for ids in prompts]
    assert together[1] == [llama.generate(ids, 50) for ids in prompts]


@pytest.mark.long
def test_a_nan_does_not_reach_the_prefix_that_other_requests_reuse(torch_backend, rank_here, tmp_path):
    spoilt = tiny.native(tmp_path / "spoilt", "llama")
    spoilt.model.get_input_embeddings().weight.data[77] = math.nan
    spoilt.model.save_pretrained(spoilt.path)
    prefix = list(range(100, 140))
    with pipeline.load([spoilt.override, *torch_backend, *EXACT]) as engine:
        (scored,) = engine.score([[*prefix, 77, 5, 6]])
        assert [math.isnan(each) for each in scored.logprobs] == [False] * 40 + [True] * 2
        assert tokens(engine, [[*prefix, 6]]) == [spoilt.generate([*prefix, 6], 16)]
    assert rank_here[0].finished[-1].cached_tokens == len(prefix)
