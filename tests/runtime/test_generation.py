"""Sampling, beams, stopping and batching, through real ranks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import pipeline
from tests import tiny
from tests.problems import only_problem, problems_of
from tests.tiny import PROMPTS, VOCAB

END_TOKENS = list(range(2, VOCAB, 17))  # so many that answers end at different steps
RAGGED = [np.random.default_rng(n).integers(4, VOCAB, n).tolist() for n in (1, 300, 7, 40, 2, 600, 19, 3, 257, 11, 5)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = tiny.native(tmp_path_factory.mktemp("ends"), "llama")
    tiny.edit_json(model.path / "generation_config.json", eos_token_id=END_TOKENS[1:])  # config.json has the first
    model.model.generation_config.eos_token_id = END_TOKENS
    return model


@pytest.fixture(scope="module", params=["numba", pytest.param("onnxruntime", marks=pytest.mark.long)])
def engine(request, model, tmp_path_factory):
    limits = ["limits.max_batch_size=3", "limits.max_beam_width=4", "limits.max_input_len=600"]
    words = [model.override, f"backend={request.param}", "parallel=tp2", *limits]
    with pipeline.load([*words, f"output_dir={tmp_path_factory.mktemp('out')}"]) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.7},
        {"num_beams": 2},
        {"num_beams": 4},
        {"num_beams": 3, "length_penalty": 0.0},
        {"num_beams": 3, "length_penalty": 0.9, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_requests_that_come_and_go_give_transformers_tokens(engine, model, settings):
    rows = engine.generate(RAGGED, max_new_tokens=24, **settings)
    assert [row.token_ids for row in rows] == [model.generate(ids, 24, **settings) for ids in RAGGED]
    assert len({len(row.token_ids) for row in rows}) > 2
    for row in rows:
        assert row.finish_reason == ("stop" if row.token_ids[-1] in END_TOKENS else "length")


def test_kinds_of_request_share_a_batch(engine, model):
    def ask(index):
        beams = 1 + index % 4
        (row,) = engine.generate([RAGGED[index]], max_new_tokens=20, num_beams=beams)
        (scored,) = engine.score([[5, *RAGGED[index]]], logits=True)
        return row.token_ids, scored.logits, beams

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, range(len(RAGGED))))
    for ids, (tokens, logits, beams) in zip(RAGGED, answers, strict=True):
        assert tokens == model.generate(ids, 20, num_beams=beams)
        np.testing.assert_allclose(logits, model.logits([5, *ids])[:-1], atol=2e-3)


def test_sampling_depends_on_the_seed_and_not_on_the_neighbours(engine):
    def sample(prompts, seed):
        settings = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True, "max_new_tokens": 24}
        return [row.token_ids for row in engine.generate(prompts, seed=seed, **settings)]

    together = sample(RAGGED, 1)
    assert together == [sample([ids], 1)[0] for ids in RAGGED]
    assert together == sample(RAGGED[::-1], 1)[::-1]
    assert all(ours != theirs for ours, theirs in zip(together, sample(RAGGED, 2), strict=True))
    assert {len(tokens) for tokens in together} == {24}


def test_a_stop_string_cuts_the_text_even_across_tokens(engine, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.path)
    (whole,) = engine.generate(PROMPTS[0], ignore_eos=True)
    assert whole.text == tokenizer.decode(whole.token_ids, skip_special_tokens=True)
    pieces = [tokenizer.decode([token]) for token in whole.token_ids]
    at = next(i for i in range(3, 60) if "\ufffd" not in pieces[i] + pieces[i + 1] and len(pieces[i]) > 1)
    stop = pieces[at][1:] + pieces[at + 1]

    (cut,) = engine.generate(PROMPTS[0], ignore_eos=True, stop=["never", stop])
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert cut.token_ids == whole.token_ids[: at + 2]


def test_scores_are_transformers_log_probabilities(engine, model):
    (scored,) = engine.score([RAGGED[5]])
    expected = torch.tensor(model.logits(RAGGED[5])).log_softmax(-1)[range(599), RAGGED[5][1:]]
    np.testing.assert_allclose(scored.logprobs, expected, atol=2e-3)
    assert (scored.greedy, scored.logits) == (False, None)
    assert engine.score([[7, *model.generate([7], 5)]])[0].greedy
    assert engine.score([iter(RAGGED[5])])[0].logprobs == pytest.approx(scored.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ([5] * 601, {}, {"value": 601, "limit": 600}),
        ([5] * 600, {"max_new_tokens": 500}, {"value": 600, "limit": 1024 - 500}),
        ([5], {"num_beams": 5}, {"key": "generation.num_beams", "limit": 4}),
    ],
)
def test_work_beyond_the_limits_is_refused_and_disturbs_nothing(engine, model, prompt, settings, expected):
    only_problem(problems_of(engine.generate, [prompt], **settings), **expected)
    assert engine.generate([[9]], max_new_tokens=3)[0].token_ids == model.generate([9], 3)


@pytest.mark.parametrize(
    ("prompt", "settings", "facts"),
    [
        ([VOCAB], {}, "331.*330"),
        ([-1], {}, "-1.*330"),
        ([], {}, "Prompt 1.*empty"),
        ([5], {"temprature": 1}, "generation.temperature"),
    ],
)
def test_malformed_work_is_refused_and_disturbs_nothing(engine, model, prompt, settings, facts):
    with pytest.raises(pipeline.Refused, match=facts):
        engine.generate([prompt], **settings)
    assert engine.generate([[9]], max_new_tokens=3)[0].token_ids == model.generate([9], 3)


@pytest.mark.parametrize("backend", ["numba", "onnxruntime"])
@pytest.mark.sample("numba")
def test_a_sequence_can_fill_the_engine_exactly(llama, backend):
    words = [llama.override, f"backend={backend}", "limits.max_seq_len=32", "generation.max_new_tokens=8"]
    with pipeline.load(words) as engine:
        (row,) = engine.generate([RAGGED[3][:24]])
        assert len(engine.score([RAGGED[3][:32]])[0].logprobs) == 31
    assert row.token_ids == llama.generate(RAGGED[3][:24], 8)
    with pytest.raises(pipeline.Failed, match="has been stopped"):
        engine.generate("Hello")
