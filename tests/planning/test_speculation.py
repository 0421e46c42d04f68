"""`speculate=` as its user meets it: planned, built, run on real ranks, recorded and replayed."""

import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
from omegaconf import OmegaConf

import pipeline
from pipeline.api.sweep_plan import plan_sweep
from pipeline.models.sizes import model_sizes
from tests import tiny
from tests.backends.trtllm.test_engines import BUILD, MODEL
from tests.config.test_config import write
from tests.models.test_varied_families import longrope
from tests.problems import find_problem, only_problem
from tests.tiny import PROMPTS

NGRAM = {"speculate": "ngram"}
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
@pytest.mark.sample("self-tp1")
def test_answers_are_those_without_it(llama, small, plain, mode, layout):
    draft = [f"speculate.model={small.path}"] * (mode == "draft")
    assert answers(llama.override, f"speculate={mode}", f"parallel={layout}", *draft) == plain
    assert plain[0].token_ids == llama.generate(plain[0].prompt_token_ids, 48)
    jsonschema.validate(json.loads(plain[-1].text), SCHEMA)


@pytest.mark.long
@pytest.mark.parametrize(("mode", "layout"), [("ngram", "tp1"), ("self", "tp2"), ("draft", "pp2")])
def test_onnxruntime_answers_as_without_it_too(llama, small, plain, mode, layout):
    words = [llama.override, "backend=onnxruntime", f"parallel={layout}"]
    draft = [f"speculate.model={small.path}"] if mode == "draft" else []
    assert answers(*words, f"speculate={mode}", *draft) == plain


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


@pytest.mark.long
def test_a_draft_is_built_cached_counted_and_replayed(cli, llama):
    words = [llama.override, *SAMPLED, "speculate=self", "speculate.dtype=int8"]
    without, planned = pipeline.plan(words[:-2]), pipeline.plan(words)
    narrow = pipeline.plan([*words[:-2], "dtype=int8"])
    assert planned.stages["build"].key == without.stages["build"].key
    assert planned.draft.stages["build"].key == narrow.stages["build"].key
    assert planned.ranks[0].memory.weights == without.ranks[0].memory.weights + narrow.ranks[0].memory.weights
    assert planned.ranks[0].memory.kv_cache == without.ranks[0].memory.kv_cache
    assert planned.ranks[0].memory.workspace < 1.2 * without.ranks[0].memory.workspace  # most is the process itself

    ran = cli("run", *words)
    assert "the same model in int8" in ran.out
    assert 0 < ran.result["metrics"]["acceptance_rate"] <= 1
    assert ran.result["metrics"]["guessed_tokens"] > 0
    assert pipeline.plan(words).draft.stages["build"].action == "reuse"
    replayed = cli("replay", "outputs/latest")
    assert replayed.statuses[:2] == ["cached", "cached"]
    assert replayed.result["metrics"]["guessed_tokens"] > 0


@pytest.mark.long
def test_an_engine_that_is_given_gets_its_draft_built_or_given(cli, refused, own_llama):
    engine = cli("build", own_llama.override).result["stages"]["build"]["path"]
    words = [f"engine={engine}", "prompts.text=Hello", "speculate=self"]
    rows, draft = cli("run", *words).rows, pipeline.plan(words).draft.stages["build"].path
    other = cli("build", own_llama.override, "dtype=int4", "parallel=tp2").result["stages"]["build"]["path"]
    shutil.rmtree(own_llama.path)
    assert str(own_llama.path) in only_problem(refused("run", *words), fixes=[NGRAM]).cause
    with_other = [*words, f"speculate.engine={other}"]
    problem = only_problem(refused("run", *with_other), key="speculate.engine", value=other)
    assert ("layout" in problem.cause, "speculate.model" in problem.advice) == (True, False)
    problem = only_problem(refused("run", *with_other, "speculate=draft"), key="speculate.engine", value=other)
    assert ("one rank" in problem.cause, "speculate.model" in problem.advice) == (True, True)
    given = cli("run", *words, f"speculate.engine={draft}", "speculate.dtype=int8")
    assert given.rows == rows
    assert given.out.count("speculate.dtype=int8 has no effect") == 1


@pytest.mark.long
def test_a_given_engines_draft_has_its_library(machine, cli, refused, llama):
    machine("l4")
    words = [llama.override, "dtype.compute=float32", "limits.max_seq_len=128"]
    engine = cli("build", *words, "backend.library=rtx").result["stages"]["build"]["path"]
    for how in (["speculate=self"], ["speculate=draft", f"speculate.model={llama.path}"]):
        assert pipeline.plan([f"engine={engine}", *how]).draft.engine.options["library"] == "rtx"
    problems = refused("plan", *words, "speculate=draft", f"speculate.engine={engine}")
    assert "backend.library" in only_problem(problems, key="speculate.engine").cause


@pytest.mark.long
def test_a_given_engine_need_not_be_told_its_variant_again(cli, tmp_path):
    model = tiny.chatglm(tmp_path / "glm", 3, rope_ratio=4)
    tiny.edit_json(model.path / "config.json", _name_or_path="")
    engine = cli("build", f"model={model.path}", "model.variant=chatglm3").result["stages"]["build"]["path"]
    assert pipeline.plan([f"engine={engine}", "speculate=self"]).draft.engine.model.variant == "chatglm3"


def test_a_draft_takes_its_own_model_settings_from_a_preset(refused, llama, own_llama):
    tiny.edit_json(own_llama.path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    words = [llama.override, "speculate=draft"]
    problem = only_problem(refused("plan", *words, f"speculate.model={own_llama.path}"), key="speculate.model")
    assert "conf/model/NAME.yaml" in problem.advice
    write("mine/model/small.yaml", f"source: {own_llama.path}\ntokenizer: {llama.path}")
    planned = pipeline.plan([*words, "speculate.model=small"], config_dirs=["mine"])
    assert planned.draft.source.name == str(own_llama.path)


def test_a_sweep_counts_the_drafts_that_it_will_build(cli, llama):
    words = ["speculate=off,self", "speculate.dtype=int4,int8", "select.min.guessed_tokens=1"]
    shown = cli("plan", "-m", llama.override, *words).out
    assert "1 conversion · 3 builds" in shown
    rows = re.findall(r"MiB +(needed|shared) +(needed|shared)", shown)
    is_shared = [tuple(cell == "shared" for cell in row) for row in rows]
    assert is_shared == [(False, False), (True, True), (True, False), (True, False)]


@pytest.mark.long
def test_a_record_needs_no_preset_for_its_draft(cli, llama):
    write("mine/model/small.yaml", f"source: {llama.path}")
    cli("build", llama.override, "speculate=draft", "speculate.model=small", "--config-dir=mine")
    assert cli("replay", "outputs/latest").statuses[:2] == ["cached", "cached"]


def test_the_disk_must_hold_the_engine_and_its_draft_together(refusal, llama, monkeypatch):
    room = 8 * model_sizes(pipeline.plan([llama.override]).engine.model).total_weights + 1000  # two copies in float32
    usage = shutil.disk_usage(".")._replace(free=room)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    pipeline.plan([llama.override])
    said = refusal("plan", llama.override, "speculate=self")
    assert re.findall(r"for the (\w+)", said) == ["checkpoint", "engine", "draft"]


@pytest.mark.long
def test_a_run_that_guessed_nothing_has_no_acceptance_rate(cli, llama):
    ran = cli("run", llama.override, "speculate=ngram", "generation.max_new_tokens=1")
    assert ran.result["metrics"]["guessed_tokens"] == 0
    assert "acceptance_rate" not in ran.result["metrics"]
    assert "none were made" in ran.out


def test_a_vocabulary_that_differs_is_refused(refused, llama, own_llama, tmp_path):
    draft = [llama.override, "speculate=draft"]
    wider = tiny.native(tmp_path / "wider", "llama", vocab_size=400)
    expected = {"key": "speculate.model", "fixes": [NGRAM]}
    problem = only_problem(refused("plan", *draft, f"speculate.model={wider.path}"), **expected)
    assert re.findall(r"\d+", problem.cause) == ["400", "331"]
    words = json.loads((file := own_llama.path / "tokenizer.json").read_text())
    vocab = words["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(words))
    problem = only_problem(refused("plan", *draft, f"speculate.model={own_llama.path}"), **expected)
    assert re.findall(r"'(\w)'", problem.cause) == ["b", "a"]


@pytest.mark.long
def test_a_vocabulary_that_is_only_padded_otherwise_will_do(cli, llama, tmp_path):
    padded = tiny.native(tmp_path / "padded", "llama", vocab_size=333)
    for target, draft in ((llama, padded), (padded, llama)):
        ran = cli("run", target.override, "prompts.text=Hello", "speculate=draft", f"speculate.model={draft.path}")
        assert tuple(ran.rows[0]["token_ids"]) == target.generate(ran.rows[0]["prompt_token_ids"], 64)


@pytest.mark.parametrize(
    ("words", "key", "fixes"),
    [
        ("speculate=draft", None, [{"speculate": "self"}]),
        ("speculate=draft dtype=int4", None, [NGRAM]),
        ("speculate=draft speculate.model=./nowhere", "speculate.model", [NGRAM]),
        ("speculate=self dtype=int8 speculate.dtype=int8", None, [{"speculate.dtype": "int4"}, NGRAM]),
        ("speculate=self dtype=int4", None, [NGRAM]),
        ("speculate=self speculate.engine=nowhere", "speculate.engine", []),
        ("speculate=ngram backend=trtllm hardware=l4", "speculate", [{"speculate": "off"}, {"backend": "tensorrt"}]),
        (
            "prefix_reuse=true backend=trtllm_torch hardware=l4",
            "prefix_reuse",
            [{"prefix_reuse": "auto"}, {"backend": "tensorrt"}],
        ),
    ],
)
def test_what_cannot_speculate_is_refused(refused, llama, words, key, fixes):
    find_problem(refused("plan", llama.override, *words.split()), key=key, fixes=fixes)


@pytest.mark.parametrize(
    ("key", "value", "suggested"),
    [("speculate.model", "smolm2", "speculate.model=smollm2"), ("speculate.engine", ".", "speculate.model")],
)
def test_a_drafts_problems_name_the_drafts_settings(refused, llama, key, value, suggested):
    problem = only_problem(refused("plan", llama.override, "speculate=draft", f"{key}={value}"), key=key, value=value)
    assert suggested in problem.sentence()
    assert "model.source" not in problem.sentence()


def test_another_tools_engine_is_no_draft(refused, llama):
    write("foreign/config.json", json.dumps({"version": "1.2.1", "pretrained_config": MODEL, "build_config": BUILD}))
    problems = refused("plan", llama.override, "speculate=draft", "speculate.engine=foreign")
    assert "backend" in only_problem(problems, key="speculate.engine", value="foreign").cause


@pytest.mark.parametrize(
    "words",
    [
        "backend=onnxruntime dtype=int8",
        "backend=onnxruntime dtype=int4 generation.num_beams=2",
        "backend=onnxruntime dtype=fp8",
        "dtype=fp8 hardware=l4",
    ],
)
def test_an_engine_whose_tokens_it_would_change_speculates_only_when_told_to(refused, llama, words):
    asked = [llama.override, "speculate=ngram", *words.split()]
    fixes = [{"speculate.exact": False}, {"speculate": "off"}]
    only_problem(refused("plan", *asked), key="speculate", value="ngram", fixes=fixes)
    plan = pipeline.plan([*asked, "speculate.exact=false"])
    assert plan.speculation
    assert any("may differ" in note for note in plan.notes)


@pytest.mark.long
def test_a_run_that_gave_up_exactness_guesses_and_its_record_keeps_that_choice(cli, llama):
    words = ["prompts.text=one two one two one two", "generation.max_new_tokens=100", "generation.ignore_eos=true"]
    inexact = ["backend=onnxruntime", "dtype=int8", "speculate=ngram", "speculate.exact=false"]
    ran = cli("run", llama.override, *words, *inexact)
    assert ran.result["metrics"]["guessed_tokens"] > 0
    assert "may differ" in " ".join(cli("replay", "outputs/latest").out.split())


def test_the_draft_must_fit_beside_the_engine(refused):
    words = ["model=llama3_8b", "model.weights=random", "hardware=l4", "limits.max_seq_len=4096"]
    batch = pipeline.plan(words).engine.limits.max_batch_size
    assert pipeline.plan([*words, "speculate=self"]).engine.limits.max_batch_size < batch
    problem = only_problem(refused("plan", *words, "speculate=self", f"limits.max_batch_size={batch}"))
    assert problem.limit < problem.value < pipeline.plan(words).device.memory  # it would fit alone
    assert problem.fixes[-1] == NGRAM


@pytest.mark.parametrize(
    "text",
    [
        "speculate: off",
        "speculate: {name: off}",
        "defaults:\n  - override /speculate: off\n  - _self_",
        "vars: {how: off}\nspeculate: ${vars.how}",
    ],
)
def test_yamls_off_is_a_name_here(llama, text):
    Path("quiet.yaml").write_text(f"{text}\n")
    assert pipeline.plan([llama.override, "recipe=quiet.yaml"]).speculation is None


def test_yamls_off_is_a_name_from_python_and_in_a_search_space(llama):
    assert pipeline.plan(OmegaConf.create(f"model: {llama.path}\nspeculate: off")).speculation is None
    Path("space.yaml").write_text("hydra: {sweeper: {params: {speculate: [off, ngram]}}}")
    points = plan_sweep([llama.override, "recipe=space.yaml"]).points
    assert [bool(point.plan.speculation) for point in points] == [False, True]
