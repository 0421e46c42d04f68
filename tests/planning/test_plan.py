"""Limits, layouts and memory: resolved where they are `auto`, refused where they cannot be met."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import transformers

import pipeline
from pipeline.errors import cite
from tests import tiny
from tests.conftest import command
from tests.problems import find_problem, only_problem


def words(n):
    """A prompt of n tokens with its BOS."""
    return "§" * ((n - 1) // 2) + "#" * ((n - 1) % 2)


def first_fix(problem):
    """Returns the overrides of the problem's first fix, as they are typed."""
    return [cite(key, value) for key, value in problem.fixes[0].items()]


@pytest.fixture
def long_llama(own_llama):
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=10_000)
    return own_llama


def test_plan_shows_everything_and_leaves_nothing(cli, llama):
    shown = cli("plan", llama.override, "parallel=tp2").out
    for part in ("tp 2 × pp 1 = 2 ranks", "KV cache", "-n 2", "batch 8", "the cache has no engine", "from the samples"):
        assert part in shown
    plan = json.loads(cli("--json", "plan", llama.override, "parallel=tp2").out)
    assert (plan["world_size"], plan["engine"]["limits"]["max_seq_len"]) == (2, 1024)
    assert list(Path().iterdir()) == []


def test_planning_imports_no_heavy_library(llama):
    script = "import sys, pipeline; pipeline.plan(sys.argv[1:]); print(*sys.modules)"
    loaded = set(command(llama.override, "parallel=tp2", executable=(sys.executable, "-c", script)).out.split())
    assert "tokenizers" in loaded
    assert not loaded & {"torch", "transformers", "onnx", "onnxruntime", "numba", "llvmlite", "mpi4py", "ml_dtypes"}


@pytest.mark.parametrize(("tokens", "seq_len"), [(5, 2048), (1984, 2048), (1985, 4096), (5000, 8192), (9000, 10_000)])
def test_the_sequence_length_doubles_until_the_prompts_fit(long_llama, tokens, seq_len):
    plan = pipeline.plan([long_llama.override, f"prompts.text={words(tokens)}", "generation.num_beams=3"])
    limits = plan.engine.limits
    assert plan.workload.longest == tokens
    assert (limits.max_seq_len, limits.max_input_len, limits.max_beam_width) == (seq_len, seq_len - 1, 3)


def test_with_a_slot_for_each_sequence_the_batch_size_is_the_largest_that_fits(long_llama):
    def planned(*overrides):
        limits = ["limits.max_seq_len=max", "limits.max_beam_width=8"]
        return pipeline.plan([long_llama.override, "backend=onnxruntime", *limits, *overrides])

    for batch in (8, 4, 2, 1):
        needed = planned(f"limits.max_batch_size={batch}").ranks[0].memory.total
        assert planned(f"hardware.memory_gib={needed / 2**30 + 0.001}").engine.limits.max_batch_size == batch


def test_a_kv_cache_that_does_not_fit_is_refused_with_limits_that_do(refused, llama):
    asked = [llama.override, "backend=onnxruntime", "hardware.memory_gib=1", "limits.max_batch_size=4096"]
    problem = only_problem(refused("build", *asked), limit=2**30)
    # 3 layers × 2 KV heads × 16 channels × 2 tensors × 4 bytes × 1,024 tokens × 4,096
    assert "3.0 GiB of KV cache" in problem.cause
    assert pipeline.plan(asked + first_fix(problem)).engine.limits.max_batch_size > 8


def test_a_prompt_beyond_a_promised_limit_is_named(refused, llama):
    Path("p.txt").write_text("\n".join(words(n) for n in (5, 16, 17, 3, 9)))
    asked = [llama.override, "prompts.file=p.txt", "limits.max_input_len=16"]
    problem = only_problem(refused("build", *asked), subject="Prompt 3 of 5", value=17, limit=16)
    assert pipeline.plan(asked + first_fix(problem)).workload.longest == 17


def test_every_problem_at_once(refused, llama):
    Path("chat.yaml").write_text("limits: {max_beam_width: 1}\ngeneration: {max_new_tokens: 128}")
    problems = refused(llama.override, "recipe=chat.yaml", "generation.num_beams=2", f"prompts.text={words(5056)}")
    assert len(problems) == 2
    beams = find_problem(problems, key="generation.num_beams", value=2, limit=1, fixes=[{"limits.max_beam_width": 2}])
    assert "chat.yaml" in beams.cause  # where the limit was set
    find_problem(problems, value=5056, limit=1024 - 128, fixes=[{"prompts.overflow": "keep_end"}])


@pytest.mark.parametrize(
    ("overrides", "key", "limit"),
    [
        (["parallel.tp=7"], "parallel.tp", 6),
        (["parallel.pp=4"], "parallel.pp", 3),
        (["limits.max_seq_len=2000"], "limits.max_seq_len", 1024),
        (["limits.max_input_len=32768"], "limits.max_input_len", 1024),
        (["limits.max_input_len=300", "limits.max_seq_len=200"], "limits.max_input_len", 200),
        (["limits.max_seq_len=70", f"prompts.text={words(11)}"], None, 70 - 64),
        (["generation.max_new_tokens=1024"], "generation.max_new_tokens", 1023),
        (["limits.max_beam_width=4", "generation.num_beams=5"], "generation.num_beams", 4),
        (["generation.num_beams=2", "generation.temperature=1"], "generation.num_beams", None),
        (["prompts.chat=true"], "prompts.chat", None),
    ],
)
def test_each_refusal_offers_an_override_that_mends_it(refused, llama, overrides, key, limit):
    problem = only_problem(refused(llama.override, *overrides), key=key, limit=limit)
    pipeline.plan([llama.override, *overrides, *first_fix(problem)])


@pytest.mark.parametrize(("pp", "layers"), [(2, [3, 2]), (3, [2, 2, 1])])
def test_layers_are_dealt_out_unevenly(tmp_path, pp, layers):
    model = tiny.native(tmp_path, "llama", num_hidden_layers=5)
    assert [len(rank.shard.layers) for rank in pipeline.plan([model.override, f"parallel.pp={pp}"]).ranks] == layers


def test_a_setting_with_no_effect_is_pointed_out(cli, llama):
    assert "generation.top_p=0.9 has no effect with greedy" in cli("plan", llama.override, "generation.top_p=0.9").out
    assert "no effect" not in cli("plan", llama.override, "generation.top_p=0.9", "generation.temperature=1").out
    Path("gate.yaml").write_text("select.max.kl: 0")
    assert "select settings have no effect" in cli("plan", llama.override, "recipe=gate.yaml").out
    assert "select settings have no effect" in cli("convert", llama.override, "recipe=gate.yaml").result["notes"][0]
    assert "no effect" not in cli("plan", "-m", llama.override, "recipe=gate.yaml").out


def test_a_config_that_names_no_end_token_takes_the_tokenizers(own_llama):
    config = json.loads((own_llama.path / "config.json").read_text())
    del config["eos_token_id"]
    (own_llama.path / "config.json").write_text(json.dumps(config))
    (own_llama.path / "generation_config.json").unlink()
    assert pipeline.plan([own_llama.override]).engine.end_token_ids == (tiny.EOS,)


def test_the_sample_prompts_do_not_stop_a_build(cli, refused, llama):
    find_problem(refused("run", llama.override, "limits.max_input_len=4"), subject="Sample prompt 1 of 3", limit=4)
    assert cli("build", llama.override, "limits.max_input_len=4").statuses == ["done", "done", "skipped", "skipped"]


def test_an_output_folder_that_cannot_be_made(refused, llama):
    Path("taken").write_text("")
    problem = find_problem(refused(llama.override, "output_dir=taken/runs"), key="output_dir")
    assert f"{Path('taken').resolve()} " in problem.cause


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("overflow", ["keep_start", "keep_end"])
def test_overflow_cuts_the_content_and_nothing_around_it(cli, own_llama, overflow, chat):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE if chat else None)
    text = "First. " + "你好 and the lazy dog " * 200 + "Last."
    settings = ["limits.max_input_len=50", f"prompts.overflow={overflow}", "generation.max_new_tokens=2"]
    outcome = cli("run", own_llama.override, f"prompts.text={text}", *settings)
    (row,) = outcome.rows

    tokenizer = transformers.AutoTokenizer.from_pretrained(own_llama.path)
    before, after = ("<s><user>", "</s><assistant>") if chat else ("<s>", "")
    kept = re.fullmatch(f"{before}(.*){after}", tokenizer.decode(row["prompt_token_ids"]))[1].strip("\ufffd")
    assert text.startswith(kept) if overflow == "keep_start" else text.endswith(kept)
    assert 46 <= len(row["prompt_token_ids"]) <= 50
    whole = tokenizer.encode(before + text + after, add_special_tokens=False)
    assert row["dropped_tokens"] == len(whole) - len(row["prompt_token_ids"])
    assert f"cut {row['dropped_tokens']:,} tokens from 1 prompt" in outcome.result["notes"][0]


@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        ("llama7b", 6.74),
        ("llama3_8b", 8.03),
        ("mistral7b", 7.25),
        ("qwen2_7b", 7.62),
        ("qwen3_8b", 8.19),
        ("baichuan13b", 13.3),
        ("chatglm2", 6.24),
    ],
)
def test_presets_plan_with_no_access_and_have_their_published_size(cli, refusal, preset, billions):
    shown = cli("plan", f"model={preset}", "parallel=tp2").out
    assert f"{billions}B parameters" in shown
    assert "lengths unchecked" in shown
    assert "HF_HUB_OFFLINE" in refusal("convert", f"model={preset}")


def test_obstacles_are_listed_in_the_order_of_the_stages(machine):
    machine()
    stages = [obstacle.stage for obstacle in pipeline.plan(["model=llama7b", "hardware=h100"]).obstacles]
    assert list(dict.fromkeys(stages)) == ["convert", "build", "run"]


@pytest.mark.parametrize(("backend", "batch"), [("numba", 8), ("onnxruntime", 4)])  # a paged cache shrinks instead
def test_a_model_too_large_for_the_machine_is_refused_with_a_dtype_that_fits(refused, monkeypatch, backend, batch):
    roomy = shutil.disk_usage(".")._replace(free=2**40)  # this machine's disk need not hold the model
    monkeypatch.setattr(shutil, "disk_usage", lambda _: roomy)
    asked = ["model=llama7b", "parallel=tp2", "model.weights=random", "hardware.memory_gib=24", f"backend={backend}"]
    problem = only_problem(refused(*asked, "dtype=float32"), limit=24 * 2**30, fixes=[{"dtype": "int8"}])
    assert pipeline.plan(asked + first_fix(problem)).engine.limits.max_batch_size == batch


def test_random_weights_need_only_a_shape_and_say_what_they_are(cli, refused):
    Path("conf/model").mkdir(parents=True)
    shape = tiny.SHAPE | {"model_type": "llama"}
    Path("conf/model/mine.yaml").write_text(json.dumps({"source": "nobody/nothing", "shape": shape}))
    outcome = cli("model=mine", "model.weights=random", "parallel=tp2", "generation.max_new_tokens=5")
    assert "RANDOM WEIGHTS" in outcome.out
    assert "Speed (random weights)" in outcome.out
    assert outcome.result["model"]["weights"] == "random"
    assert outcome.result["metrics"]["output_tokens"] == 15
    assert "kl" not in outcome.result["metrics"]
    find_problem(refused("model=mine", "model.weights=random", "evaluate=accuracy"), key="evaluate.parity")


def test_a_batch_that_the_prompts_do_not_fill_is_pointed_out(llama):
    assert "do not fill limits.max_batch_size=8" in pipeline.plan([llama.override, "limits.max_batch_size=8"]).notes[0]
    assert not pipeline.plan([llama.override, "limits.max_batch_size=8", "evaluate.concurrency=8"]).notes
