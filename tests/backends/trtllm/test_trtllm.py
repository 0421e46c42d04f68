"""backend=trtllm, from convert to evaluate, under Open MPI against the stand-in."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pipeline
from tests import tiny
from tests.backends.facts import problem_naming
from tests.problems import only_problem, problems_of
from tests.tiny import PROMPTS
from tests.trtllm import NEW_TOKENS, STANDIN, VARIED, WIDE, assert_tokens_equal, short_run, straddling

pytestmark = pytest.mark.usefixtures("toolchain")


def built(outcome):
    return json.loads(Path(outcome.result["stages"]["build"]["path"], "config.json").read_text())


@pytest.mark.long
def test_all_four_stages_at_tp2_pp2(cli, tmp_path):
    model = tiny.native(tmp_path / "model", "llama", **WIDE, num_hidden_layers=4)
    outcome = cli(*short_run(model), "parallel=tp2pp2", "limits.max_batch_size=3", "limits.max_input_len=40")
    assert (outcome.statuses, outcome.result["world_size"]) == (["done"] * 4, 4)
    assert outcome.result["launch_command"][0].endswith("mpiexec.openmpi")
    assert_tokens_equal(outcome.rows, model)
    metrics = outcome.result["metrics"]
    assert (metrics["top1_agreement"], metrics["output_tokens"]) == (1, sum(len(r["token_ids"]) for r in outcome.rows))
    assert metrics["max_logit_error"] < 1e-3
    assert metrics["ttft_ms"] < metrics["e2el_ms"]
    expected = {"max_batch_size": 3, "max_input_len": 40, "max_seq_len": 1024, "max_num_tokens": 1024 + 3}
    assert (expected | {"gather_context_logits": True}).items() <= built(outcome)["build_config"].items()
    assert sorted(path.name for path in Path().iterdir()) == ["outputs", "prompts.json"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*tiny.FAMILIES, *VARIED])
def test_every_family_gives_the_tokens_of_transformers(cli, family, name):
    outcome = cli("run", *short_run(family(name)), "parallel=tp2")
    assert_tokens_equal(outcome.rows, family(name))
    assert "not required" not in Path(outcome.result["stages"]["build"]["path"], "build.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "attention_factor": 1.4},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_scaling_reaches_the_builder(cli, tmp_path, scaling):
    stretched = scaling | {"factor": 16.0, "original_max_position_embeddings": 64}
    model = tiny.native(tmp_path / "model", "llama", **WIDE, rope_scaling=stretched)
    assert_tokens_equal(cli("run", *short_run(model)).rows, model)


@pytest.mark.parametrize("backend", ["trtllm", "trtllm_torch"])
@pytest.mark.long
def test_each_generation_setting_and_scoring(own_llama, backend):
    def tokens(prompt=PROMPTS[1], **settings):
        return engine.generate([prompt], **settings)[0].token_ids

    ids = tuple(pipeline.plan(short_run(own_llama, backend)).prompts[1].token_ids)
    free = own_llama.generate(ids, NEW_TOKENS)
    ends = [tiny.EOS, free[8]]
    tiny.edit_json(own_llama.path / "generation_config.json", eos_token_id=ends)

    with pipeline.load([*short_run(own_llama, backend), "limits.max_batch_size=2"]) as engine:
        done = engine.generate(PROMPTS)
        assert [row.token_ids for row in done] == [
            own_llama.generate(row.prompt_token_ids, NEW_TOKENS, eos_token_id=ends) for row in done
        ]
        assert (done[1].finish_reason, done[1].token_ids[-1]) == ("stop", free[8])
        assert tokens(ignore_eos=True) == free
        penalised = own_llama.generate(ids, NEW_TOKENS, eos_token_id=ends, repetition_penalty=0.3)
        assert tokens(repetition_penalty=0.3) == penalised != done[1].token_ids

        stop = next(letter for letter in done[1].text[2:] if letter.isascii())
        (stopped,) = engine.generate([PROMPTS[1]], stop=[stop])
        assert (stopped.text, stopped.finish_reason) == (done[1].text.partition(stop)[0], "stop")

        drawn = [tokens(temperature=1.5, seed=seed, ignore_eos=True) for seed in (1, 1, 2)]
        assert drawn[0] == drawn[1] != drawn[2] != free
        for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-4}):
            assert tokens(**{"temperature": 1.5} | narrow, ignore_eos=True) == free
        only_problem(problems_of(tokens, temperature=1.0, top_k=2000), key="generation.top_k", value=2000, limit=1024)

        # As OpenAI defines them: over the answer alone, and before the temperature.
        how, expected = {"frequency_penalty": 2.0, "presence_penalty": 1.5, "logit_bias": {ids[1]: 12.0}}, []
        for _ in range(NEW_TOKENS):
            scores = np.array(own_llama.logits([*ids, *expected])[-1])
            counts = np.bincount(np.array(expected, int), minlength=len(scores))
            scores[ids[1]] += 12
            expected.append(int(np.argmax(scores - 2 * counts - 1.5 * (counts > 0))))
        assert 1 < expected.count(ids[1]) < NEW_TOKENS
        assert list(tokens(**how, ignore_eos=True)) == expected != list(free)
        assert list(tokens(**how, temperature=20.0, min_p=1.0, ignore_eos=True)) == expected
        (problem,) = problems_of(tokens, json_schema={"type": "object"})
        assert f"backend={backend}" in problem.sentence()
        assert "backend" in problem.fixes[0]

        for scored in engine.score([ids, ids], logits=True):
            np.testing.assert_allclose(scored.logits, own_llama.logits(ids)[:-1], atol=1e-3)


@pytest.mark.long
def test_beams_rebuild_the_engine_and_end_as_in_transformers(cli, own_llama):
    cli("build", *short_run(own_llama))
    end = own_llama.generate(pipeline.plan(short_run(own_llama)).prompts[0].token_ids, NEW_TOKENS, num_beams=3)[4]
    for file in ("config.json", "generation_config.json"):
        tiny.edit_json(own_llama.path / file, eos_token_id=end)
    outcome = cli("run", *short_run(own_llama), "generation.num_beams=3", "generation.length_penalty=0.5")
    assert outcome.statuses[:3] == ["cached", "done", "done"]
    assert_tokens_equal(outcome.rows, own_llama, num_beams=3, length_penalty=0.5, eos_token_id=end)
    assert {row["finish_reason"] for row in outcome.rows} == {"stop", "length"}


@pytest.mark.slow
def test_the_builder_quantizes_and_sampled_text_is_checked_through_the_cache(cli, llama):
    outcome = cli(*short_run(llama), "dtype=int8", "generation.temperature=0.7", "evaluate.parity=true")
    assert built(outcome)["pretrained_config"]["quantization"]["quant_algo"] == "W8A16"
    metrics = outcome.result["metrics"]
    assert metrics["max_logit_error"] > 0.01
    assert metrics["decode_kl"] == pytest.approx(metrics["prefill_kl"], rel=1e-2)


def test_int4_shares_the_float_checkpoint_and_options_reach_the_builder(cli, llama):
    cli("build", llama.override, "backend=trtllm", "dtype=fp16")
    options = "backend.options={gemm_plugin:auto,use_fused_mlp:false,tokens_per_block:64,fast_build:true}"
    outcome = cli("build", llama.override, "backend=trtllm", "dtype=int4", options)
    assert outcome.statuses[:2] == ["cached", "done"]
    assert built(outcome)["pretrained_config"]["quantization"]["quant_algo"] == "W4A16"
    plugins = built(outcome)["build_config"]["plugin_config"]
    assert (plugins["gemm_plugin"], plugins["use_fused_mlp"], plugins["tokens_per_block"]) == ("auto", False, 64)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("lower", "max_seq_len came out as 512, not 1,024"),
        ("lose_rank", "rank1.engine"),
        ("older", "the release is 1.2.0, not 1.2.1"),
        ("crash", "status 1: RuntimeError: CUDA out of memory"),
    ],
)
def test_a_build_that_falls_short_fails_and_is_not_kept(cli, llama, monkeypatch, fault, message):
    words = ("build", llama.override, "backend=trtllm", "parallel=tp2")
    monkeypatch.setenv("STANDIN_TRTLLM_FAULT", fault)
    said = cli(*words, code=1).err
    assert message in said
    assert "--max_batch_size 8" in Path(said.partition("Log: ")[2].split("\n")[0]).read_text()
    assert pipeline.plan(words[1:]).stages["build"].action == "build"


def test_a_flag_that_the_builder_does_not_know_fails_in_its_words(cli, llama):
    said = cli("build", llama.override, "backend=trtllm", "backend.options={gem_plugin:auto}", code=1).err
    assert "unrecognized arguments: --gem_plugin auto" in said


def test_an_engine_for_several_hosts_knows_how_many_ranks_share_one(cli, llama):
    outcome = cli("build", llama.override, "backend=trtllm", "parallel=tp2", "launch=hosts", "launch.hosts=[a:1,b:1]")
    assert built(outcome)["pretrained_config"]["mapping"]["gpus_per_node"] == 1


def test_the_stand_in_shares_no_code_with_the_package():
    sources = [path.read_text() for path in STANDIN.rglob("*.py")]
    assert sources
    assert not any(re.search(r"(from|import) (pipeline|tests)\b", source) for source in sources)


def test_another_release_rebuilds_and_keeps_the_checkpoint(cli, refused, toolchain, llama):
    engine = cli("build", llama.override, "backend=trtllm").result["stages"]["build"]["path"]
    toolchain.install("1.2.0")
    stages = pipeline.plan([llama.override, "backend=trtllm"]).stages
    assert (stages["convert"].action, stages["build"].action) == ("reuse", "build")
    problem_naming(refused("run", f"engine={engine}"), "TensorRT-LLM 1.2.1", "1.2.0", "tensorrt_llm==1.2.1")


def test_a_builder_from_another_environment_is_recorded_as_what_it_is(refused, toolchain, llama):
    (info := toolchain.bin.parent / "lib/python3.12/site-packages/tensorrt_llm-1.2.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tensorrt_llm\nVersion: 1.2.0\n")
    words = [llama.override, "backend=trtllm"]
    assert pipeline.run(words, until="convert").plan.engine.versions["tensorrt_llm"] == "1.2.0"
    problem_naming(refused("run", *words), str(toolchain.bin), "TensorRT-LLM 1.2.0", "1.2.1")


def test_an_engine_whose_builder_was_unknown_is_judged_by_its_config(cli, refused, toolchain, llama, monkeypatch):
    with monkeypatch.context() as unknown:
        unknown.setattr("pipeline.backends.trtllm.builder_release", lambda: None)
        unknown.setenv("STANDIN_TRTLLM_FAULT", "older")
        engine = cli("build", llama.override, "backend=trtllm").result["stages"]["build"]["path"]
    problem_naming(refused("run", f"engine={engine}"), "TensorRT-LLM 1.2.0", "1.2.1", "tensorrt_llm==1.2.0")


@pytest.mark.long
def test_samples_share_a_batch_whatever_their_seeds(llama):
    """As a server's do: it draws a seed for each request."""
    with pipeline.load(short_run(llama)) as engine, ThreadPoolExecutor(3) as clients:

        def sample(seed):
            return engine.generate(["a"], temperature=1.5, seed=seed, ignore_eos=True, max_new_tokens=60)[0].token_ids

        together = list(clients.map(sample, range(3)))
        assert "stand-in: a batch of 3" in Path("outputs/latest/logs/rank0.log").read_text()
        assert len(set(together)) == 3
        assert sample(1) == together[1]


@pytest.mark.long
def test_a_stop_string_does_not_match_across_the_end_of_the_prompt(cli, llama):
    prompt, stop = straddling(llama)
    words = [llama.override, "backend=trtllm", "dtype=fp32", f"prompts.text={prompt}", "generation.max_new_tokens=4"]
    (row,) = cli("run", *words, f"generation.stop={json.dumps([stop])}").rows
    assert (tuple(row["token_ids"]), row["finish_reason"]) == (llama.generate(row["prompt_token_ids"], 4), "length")


@pytest.mark.parametrize("backend", ["trtllm", "trtllm_torch"])
@pytest.mark.long
def test_an_answer_that_was_cut_off_is_not_said_to_have_stopped(cli, llama, monkeypatch, backend):
    monkeypatch.setenv("STANDIN_TRTLLM_ROOM", "12")
    words = [llama.override, f"backend={backend}", "dtype=fp32", "prompts.text=W"]
    (row,) = cli("run", *words, "generation.num_beams=2", code=1).rows  # the probes that follow find no room
    assert row["finish_reason"] == "length"
    assert tuple(row["token_ids"]) == llama.generate(row["prompt_token_ids"], 4, num_beams=2)
    assert "10 of 64 tokens" in cli("run", *words, code=1).err
