"""`speculate=` as its user meets it: planned, built, run on real ranks, recorded and replayed."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

import pipeline
from tests import tiny
from tests.models.test_varied_families import longrope
from tests.tiny import PROMPTS

SCHEMA = {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 6, "maxItems": 6}
SAMPLED = ["prompts.text=Hello", "generation.temperature=2", "generation.ignore_eos=true"]  # so no n-gram is right
WAYS = [
    {},
    {"repetition_penalty": 1.3},
    {"temperature": 0.7, "top_k": 20, "seed": 3},
    {"frequency_penalty": 0.4, "temperature": 0.3},
    {"stop": ["e"]},
    {"max_new_tokens": 7},
    {"json_schema": SCHEMA},
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.native(tmp_path_factory.mktemp("small"), "qwen2", seed=1, num_hidden_layers=1)


def answers(*settings):
    """One at a time, as speculation needs."""
    with pipeline.load(list(settings)) as engine:
        asked = [(prompt, {"max_new_tokens": 48} | how) for how in WAYS for prompt in PROMPTS[:2]]
        return [engine.generate([prompt], **how)[0] for prompt, how in asked]


@pytest.fixture(scope="module")
def plain(llama, tmp_path_factory):
    return answers(llama.override, f"output_dir={tmp_path_factory.mktemp('out')}")


@pytest.mark.parametrize("layout", ["tp1", "tp2", "pp2"])
@pytest.mark.parametrize("mode", ["ngram", "self", "draft"])
@pytest.mark.sample("self-tp2")
def test_answers_are_those_without_it(llama, small, plain, mode, layout):
    draft = [f"speculate.model={small.path}"] * (mode == "draft")
    assert answers(llama.override, f"speculate={mode}", f"parallel={layout}", *draft) == plain
    assert plain[0].token_ids == llama.generate(plain[0].prompt_token_ids, 48)
    jsonschema.validate(json.loads(plain[-1].text), SCHEMA)


@pytest.mark.long
@pytest.mark.parametrize(("mode", "layout"), [("self", "tp2"), ("self", "pp2"), ("draft", "tp2")])
def test_tensorrt_speculates_too(machine, cli, llama, mode, layout):
    machine("l4", "l4")
    draft = [f"speculate.model={llama.path}"] * (mode == "draft")
    how = ["backend=tensorrt", "dtype=float32", "limits.max_seq_len=128", f"parallel={layout}", "speculate.dtype=int8"]
    ran = cli("run", llama.override, *SAMPLED, f"speculate={mode}", *how, *draft)
    rows, metrics = ran.rows, ran.result["metrics"]
    assert round(metrics["acceptance_rate"] * metrics["guessed_tokens"]) >= 2
    assert rows == cli("run", llama.override, *SAMPLED, "backend=onnxruntime").rows


@pytest.mark.long
@pytest.mark.parametrize("mode", ["ngram", "self"])
def test_no_step_of_guesses_crosses_longropes_switch_or_the_engines_limit(tmp_path, mode):
    model, rows = longrope(tmp_path), []
    switch = pipeline.plan([model.override]).engine.rope_switch
    for each in ("off", mode):
        with pipeline.load([model.override, f"speculate={each}", f"limits.max_seq_len={switch + 12}"]) as engine:
            prompts = [[5, 6, 7] * (length // 3) for length in range(3, switch, 3)]
            rows.append([engine.generate([ids], max_new_tokens=switch + 12 - len(ids))[0] for ids in prompts])
    assert rows[0] == rows[1]


def test_a_draft_is_built_cached_counted_and_replayed(cli, llama):
    words = [llama.override, *SAMPLED, "speculate=self", "speculate.dtype=int8"]
    without, planned = pipeline.plan(words[:-2]), pipeline.plan(words)
    narrow = pipeline.plan([*words[:-2], "dtype=int8"])
    assert planned.stages["build"].key == without.stages["build"].key
    assert planned.draft.stages["build"].key == narrow.stages["build"].key
    assert planned.ranks[0].memory.weights == without.ranks[0].memory.weights + narrow.ranks[0].memory.weights
    assert planned.ranks[0].memory.kv_cache == without.ranks[0].memory.kv_cache

    ran = cli("run", *words)
    assert "the same model in int8" in ran.out
    assert 0 < ran.result["metrics"]["acceptance_rate"] <= 1
    assert ran.result["metrics"]["guessed_tokens"] > 0
    assert pipeline.plan(words).draft.stages["build"].action == "reuse"
    replayed = cli("replay", "outputs/latest")
    assert replayed.statuses[:2] == ["cached", "cached"]
    assert replayed.result["metrics"]["guessed_tokens"] > 0


@pytest.mark.long
def test_an_engine_that_is_given_gets_its_draft_built_or_given(cli, refusal, own_llama):
    engine = cli("build", own_llama.override).result["stages"]["build"]["path"]
    words = [f"engine={engine}", "prompts.text=Hello", "speculate=self"]
    rows, draft = cli("run", *words).rows, pipeline.plan(words).draft.stages["build"].path
    other = cli("build", own_llama.override, "dtype=int4", "parallel=tp2").result["stages"]["build"]["path"]
    shutil.rmtree(own_llama.path)
    assert "no longer has the engine's weights" in refusal("run", *words)
    assert "must have the engine's model, layout" in refusal("run", *words, f"speculate.engine={other}")
    assert cli("run", *words, f"speculate.engine={draft}").rows == rows


def test_a_vocabulary_that_differs_is_refused(refusal, llama, own_llama, tmp_path):
    draft = [llama.override, "speculate=draft"]
    wider = tiny.native(tmp_path / "wider", "llama", vocab_size=400)
    assert "400 tokens, and the model one of 331" in refusal("plan", *draft, f"speculate.model={wider.path}")
    words = json.loads((file := own_llama.path / "tokenizer.json").read_text())
    vocab = words["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(words))
    assert "is 'b', and the model's is 'a'" in refusal("plan", *draft, f"speculate.model={own_llama.path}")


@pytest.mark.long
def test_a_vocabulary_that_is_only_padded_otherwise_will_do(cli, llama, tmp_path):
    padded = tiny.native(tmp_path / "padded", "llama", vocab_size=333)
    for target, draft in ((llama, padded), (padded, llama)):
        ran = cli("run", target.override, "prompts.text=Hello", "speculate=draft", f"speculate.model={draft.path}")
        assert tuple(ran.rows[0]["token_ids"]) == target.generate(ran.rows[0]["prompt_token_ids"], 64)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("speculate=draft", "needs speculate.model"),
        ("speculate=draft speculate.model=./nowhere", "speculate.model=./nowhere cannot be used"),
        ("speculate=self dtype=int4", "narrower than int4"),
        ("speculate=self speculate.engine=nowhere", "speculate.engine=nowhere is not a folder"),
        ("speculate=ngram backend=trtllm hardware=l4", "Try speculate=off or backend=tensorrt"),
        ("prefix_reuse=true backend=trtllm_torch hardware=l4", "Try prefix_reuse=auto"),
    ],
)
def test_what_cannot_speculate_is_refused(refusal, llama, words, said):
    assert said in refusal("plan", llama.override, *words.split())


def test_the_draft_must_fit_beside_the_engine(refusal):
    words = ["model=llama3_8b", "model.weights=random", "hardware=l4", "limits.max_seq_len=4096"]
    batch = pipeline.plan(words).engine.limits.max_batch_size
    assert pipeline.plan([*words, "speculate=self"]).engine.limits.max_batch_size < batch
    said = refusal("plan", *words, "speculate=self", f"limits.max_batch_size={batch}")
    assert "of the draft" in said
    assert "speculate=ngram" in said


@pytest.mark.parametrize(
    "text", ["speculate: off", "speculate: {name: off}", "defaults:\n  - override /speculate: off\n  - _self_"]
)
def test_yamls_off_is_a_name_here(llama, text):
    Path("quiet.yaml").write_text(f"{text}\n")
    assert pipeline.plan([llama.override, "recipe=quiet.yaml"]).speculation is None
