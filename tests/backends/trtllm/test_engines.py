"""Engines that were built by hand, and the four failures that their users met."""

import json
import subprocess
from pathlib import Path

import pytest

import pipeline
from tests import tiny
from tests.backends.facts import problem_naming
from tests.problems import find_problem
from tests.trtllm import NEW_TOKENS, WIDE, assert_tokens_equal, short_run

MODEL = {"architecture": "LlamaForCausalLM", "dtype": "bfloat16", "vocab_size": 32000, "hidden_size": 4096}
MODEL |= {"num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 11008}
MODEL |= {"mapping": {"world_size": 4, "tp_size": 2, "pp_size": 2}, "quantization": {"quant_algo": "FP8"}}
BUILD = {"max_batch_size": 2, "max_input_len": 1024, "max_seq_len": 32768, "max_num_tokens": 8192}
BUILD |= {"max_beam_width": 1, "kv_cache_type": "PAGED", "plugin_config": {"context_fmha": True}}
LEGACY = {"name": "baichuan", "precision": "float16", "tensor_parallel": 2, "quant_mode": 2, "num_layers": 40}
LEGACY |= {"num_heads": 40, "hidden_size": 5120, "vocab_size": 64000}
LEGACY |= {"max_batch_size": 1, "max_input_len": 1024, "max_output_len": 512, "max_num_tokens": None}

# What upstream's example script does: each line of a file is a prompt, and their count is the batch size.
RUN_PY = """
import sys, torch
from tensorrt_llm import mpi_rank
from tensorrt_llm.runtime import ModelRunnerCpp
prompts = [torch.tensor(list(line.encode())) for line in open(sys.argv[1])]
runner = ModelRunnerCpp.from_dir("engine", rank=mpi_rank(), max_batch_size=len(prompts))
runner.generate(prompts, end_id=2, num_beams=int(sys.argv[2]))
"""


def folder(config, name="engine"):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    return name


def current(version="0.20.0", **build):
    return folder({"version": version, "pretrained_config": MODEL, "build_config": BUILD | build})


def legacy(**changes):
    return folder({"builder_config": LEGACY | changes, "plugin_config": {"paged_kv_cache": False}})


def fails_by_hand(*launcher, text="Hi", beams=1):
    Path("input.txt").write_bytes(text.encode())
    command = [*launcher, "python3", "-c", RUN_PY, "input.txt", str(beams)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode
    return done.stderr


def mpirun(ranks):
    return "mpirun", "-n", str(ranks), "--allow-run-as-root", "--oversubscribe"


@pytest.mark.long
def test_too_few_ranks(cli, refused, toolchain, llama):
    toolchain.build(llama, "parallel=tp2", flags=["--max_batch_size", "1", "--gather_context_logits"])
    assert "mpiSize == tp * pp" in fails_by_hand()

    files = sorted(Path("engine").iterdir())
    problem = find_problem(refused("run", "engine=engine", llama.override, "parallel=tp1"), key="parallel.tp", value=1)
    assert "parallel.tp=2" in problem.sentence()
    outcome = cli("engine=engine", *short_run(llama))
    assert (outcome.statuses, outcome.result["world_size"]) == (["skipped", "skipped", "done", "done"], 2)
    assert_tokens_equal(outcome.rows, llama)
    assert outcome.result["metrics"]["top1_agreement"] == 1
    assert sorted(Path("engine").iterdir()) == files


@pytest.mark.slow
def test_a_launcher_with_a_rank_count_of_its_own(cli, toolchain, family):
    """Triton's launcher is `mpirun`, with as many ranks as its --world_size says."""
    model = family("chatglm2")
    toolchain.build(model)
    assert "mpiSize == tp * pp" in fails_by_hand(*mpirun(2))

    assert "--world_size 1" in cli("inspect", "engine").out
    cli("export", "engine=engine", model.override, "serve=triton", "serve.export_dir=made")
    assert Path("made/launch.sh").read_text().count("-n 1 ") == 1
    outcome = cli("run", "engine=engine", *short_run(model))
    assert outcome.result["world_size"] == 1
    assert_tokens_equal(outcome.rows, model)


@pytest.mark.long
def test_an_accidental_batch(cli, refusal, toolchain, llama):
    toolchain.build(llama, flags=["--max_batch_size", "2"])
    book = "Call me Al.\r\nSome years ago.\r\nThe end.\r\n".replace("\n", "\\n")
    assert "AssertionError" in fails_by_hand(text=book)

    words = ["run", "engine=engine", f"model.tokenizer={llama.path}", "prompts.file=input.txt"]
    assert "prompts.format=whole" in refusal(*words)
    rows = cli(*words, "prompts.format=lines", f"generation.max_new_tokens={NEW_TOKENS}").rows
    assert_tokens_equal(rows, llama)
    assert cli("replay", "outputs/latest").rows == rows


@pytest.mark.long
def test_more_beams_than_were_built(refused, toolchain, family):
    model = family("baichuan1_13b")
    toolchain.build(model)
    assert "Num beams (2) exceeds" in fails_by_hand(beams=2)

    find_problem(refused("plan", "engine=engine", "generation.num_beams=2"), key="generation.num_beams", limit=1)
    plan = pipeline.plan([model.override, "backend=trtllm", "dtype=fp32", "generation.num_beams=2"])
    assert (plan.stages["convert"].action, "--max_beam_width 2" in plan.commands["builder"]) == ("reuse", True)


def test_what_an_engine_cannot_be_asked(refusal, refused, toolchain, llama, tmp_path):
    toolchain.build(llama, flags=["--max_num_tokens", "32"])
    words = ["engine=engine", llama.override]
    find_problem(refused(*words, f"prompts.text={tiny.CORPUS[2]}"), value=43, limit=32)
    Path("text.txt").write_text(tiny.CORPUS[0])
    assert "--gather_context_logits" in refusal(*words, "prompts.text=Hi", "evaluate.text=text.txt")
    other = tiny.native(tmp_path / "other", "llama", **WIDE, num_hidden_layers=2)
    problem_naming(refused("engine=engine", other.override), "num_layers 2", " 3", key="model.source")
    problem_naming(refused("run", "engine=engine"), "TensorRT-LLM", "tokenizer", "model.source")
    (other.path / "config.json").write_text("{")
    unreadable, no_reference = refused("engine=engine", other.override)
    assert ("config.json" in unreadable.cause, no_reference.key) == (True, "model.source")
    assert "model.tokenizer" in no_reference.advice
    Path("engine/rank0.engine").unlink()
    problem_naming(refused(*words, "prompts.text=Hi"), "rank0.engine", key="engine", fixes=[{"engine": None}])


@pytest.mark.parametrize(
    ("build", "longest"),
    [({}, 8192), ({"max_seq_len": 4096}, 4095), ({"plugin_config": {"context_fmha": False}}, 1024)],
)
def test_the_longest_prompt_is_seldom_max_input_len(cli, build, longest):
    name = current(**build)
    assert json.loads(cli("inspect", name, "--json").out)["limits"]["max_input_len"] == longest
    assert pipeline.plan([f"engine={name}"]).engine.limits.max_input_len == longest


def test_inspect_an_engine_with_no_gpu(cli):
    shown = cli("inspect", current()).out
    for fact in ("from 0.20.0", "tp 2 × pp 2 = 4 ranks", "bfloat16 · FP8", "input 8,192", "mpirun -n 4 ", "missing"):
        assert fact in shown
    saved = Path("as saved.json")
    saved.write_text(Path("engine/config.json").read_text(), "utf-16")
    assert "input 8,192" in cli("inspect", saved).out
    assert "exactly 4 MPI ranks" in cli("plan", "engine=engine").out


def test_the_form_of_2023(cli, refusal, refused):
    shown = cli("inspect", legacy()).out
    for fact in ("2023", "W8A16", "input 1,024 · sequence 1,536", "mpirun -n 2 ", "baichuan_float16_tp2_rank1.engine"):
        assert fact in shown
    assert "cache_indirection" in shown
    said = refusal("plan", "engine=engine", "generation.num_beams=2")
    for fact in ("limits.max_beam_width=1", "cache_indirection", "--max_beam_width 2"):
        assert fact in said
    problem_naming(refused("run", "engine=engine"), "TensorRT-LLM 0.7", key="engine", fixes=[{"engine": None}])


@pytest.mark.parametrize(
    ("release", "advice", "runs"),
    [("1.2.0", "pip install tensorrt_llm==1.2.0", True), ("0.20.0", "supported is 1.2.0", False)],
)
def test_no_release_is_advised_that_could_not_load_the_engine(cli, refusal, release, advice, runs):
    said = refusal("run", f"engine={current(release)}")
    assert advice in said
    assert "1.2.1" not in said
    assert ("run" in json.loads(cli("inspect", "engine", "--json").out)["commands"]) == runs


def test_a_path_that_is_no_engine(refusal, refused, llama):
    problem_naming(refused("inspect", "nowhere"), "exist")
    for path in (llama.path, llama.path / "config.json"):
        assert "model.source" in refusal("inspect", path)
    assert "model.source" in refusal("plan", f"engine={llama.path}")
    problem_naming(refused("plan", f"engine={current()}/config.json"), "folder")


def test_a_checkpoint_and_an_encoder_are_shown_but_not_run(cli, refused):
    assert "trtllm-build --checkpoint_dir checkpoint" in cli("inspect", folder(MODEL, "checkpoint")).out
    problem_naming(refused("plan", "engine=checkpoint"), "checkpoint", "trtllm-build", key="engine")
    assert "batch 1 · input 1,024\n" in cli("inspect", legacy(name="bert", max_output_len=None, num_layers=None)).out
    problem_naming(refused("plan", "engine=engine"), "bert", key="engine")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pretrained_config": MODEL}, "max_input_len"),
        ({"pretrained_config": MODEL, "build_config": BUILD | {"max_batch_size": "8"}}, 'max_batch_size="8"'),
        (MODEL | {"mapping": {"world_size": 1, "tp_size": 2}}, "world_size=1"),
        (MODEL | {"mapping": {"tp_size": 10**9}}, "tp_size=1000000000"),
        ({"builder_config": []}, "builder_config=[]"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "model.source"),
    ],
)
def test_a_config_that_cannot_be_read_names_the_field(refusal, config, message):
    assert message in refusal("inspect", folder(config))
