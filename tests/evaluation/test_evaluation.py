"""The whole command, its record, and checks that can really fail."""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file, save_file

import pipeline
from pipeline.evaluation.checks.agreement import logits
from pipeline.store.cache import read_manifest, write_manifest
from tests import tiny
from tests.conftest import command


def test_all_four_stages_and_their_record(cli, llama):
    asked = [llama.override, "parallel=tp2", "generation.max_new_tokens=10"]
    first = command(*asked)
    result, metrics = first.result, first.result["metrics"]
    assert (result["format_version"], result["status"], result["world_size"]) == (1, "ok", 2)
    assert first.statuses == ["done"] * 4
    assert result["command"] == ["pipeline", *asked]
    assert result["launch_command"][1:3] == ["-n", "2"]
    assert (metrics["top1_agreement"], metrics["output_tokens"]) == (1, sum(len(r["token_ids"]) for r in first.rows))
    assert 0 < metrics["decode_max_logit_error"] <= metrics["max_logit_error"] < 1e-3
    assert min(metrics[name] for name in ("ttft_ms", "tpot_ms", "output_tokens_per_s")) > 0
    forecast = json.loads(Path("outputs/latest/plan.json").read_text())["ranks"][0]["memory"]
    assert 20 < metrics["peak_memory_mib"] < sum(forecast.values()) / 2**20
    assert [row["index"] for row in first.rows] == [0, 1, 2]
    for row in first.rows:
        assert tuple(row["token_ids"]) == llama.generate(row["prompt_token_ids"], 10)
    for part in ("Plan", "Answers", "Agreement with transformers", "Speed", "Record: outputs/runs/"):
        assert part in first.out
    assert "\x1b" not in first.out
    assert first.err == ""
    files = {str(path.relative_to("outputs/latest")) for path in Path("outputs/latest").glob("**/*.*")}
    assert files >= {"config.yaml", "result.json", "generations.jsonl", "logs/driver.log", "logs/rank1.log"}
    assert "generations.partial.jsonl" not in files
    assert yaml.safe_load(Path("outputs/latest/config.yaml").read_text())["limits"]["max_seq_len"] == 1024

    again = cli(f"recipe={Path('outputs/latest/config.yaml').resolve()}")
    assert again.statuses == ["cached", "cached", "done", "done"]
    assert again.result["metrics"]["kl"] == metrics["kl"]
    assert not Path("outputs/latest/logs/reference.log").exists()  # its outputs were cached

    assert "FAILED" in cli(*asked, "evaluate.max_logit_error=0", code=3).out


def tamper(model, change, *overrides):
    """Changes rank 1's shard and reseals it, as a converter with a bug would have written it."""
    run = pipeline.run([model, "parallel=tp2", *overrides], until="convert")
    folder = Path(run.stages["convert"].path)
    tensors = {name: array.copy() for name, array in load_file(folder / "rank1.safetensors").items()}
    change(tensors, load_file(folder / "rank0.safetensors"))
    save_file(tensors, folder / "rank1.safetensors")
    manifest = read_manifest(folder)
    write_manifest(folder, manifest.kind, manifest.inputs, manifest.source)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    return tmp_path_factory.mktemp("references")


@pytest.mark.parametrize("dtype", ["dtype=float32", "dtype=float16", "dtype=bfloat16", "dtype=int8"])
@pytest.mark.sample("float32")
def test_a_wrong_shard_fails_where_the_right_one_passes(cli, llama, dtype, references):
    Path("outputs/cache").mkdir(parents=True)
    Path("outputs/cache/references").symlink_to(references)
    asked = [llama.override, "parallel=tp2", dtype, "generation.max_new_tokens=1"]
    cli(*asked)
    name = "transformer.layers.1.attention.qkv.weight"
    tamper(llama.override, lambda ours, theirs: ours.update({name: theirs[name]}), dtype)
    shutil.rmtree("outputs/cache/engines")  # so that it is built again
    outcome = cli(*asked, code=3)
    assert outcome.result["status"] == "below_threshold"
    assert not any(check["passed"] for check in outcome.result["checks"])


@pytest.mark.long
def test_in_int4_a_wrong_shard_is_told_from_the_loss_of_rounding(cli, llama):
    """A random model's logits are too flat to keep their order in int4. test_real_evaluation.py has a real one."""
    lenient = ["evaluate.min_top1_agreement=0", "evaluate.max_kl=100"]
    asked = [llama.override, "parallel=tp2", "dtype=int4", "generation.max_new_tokens=1", *lenient]
    metrics = cli(*asked).result["metrics"]
    assert metrics["rounded_kl"] < metrics["kl"] / 20
    name = "transformer.layers.1.mlp.proj.weight"
    tamper(llama.override, lambda ours, theirs: ours.update({name: theirs[name]}))
    shutil.rmtree("outputs/cache/engines")
    outcome = cli(*asked, code=3)
    assert [check["metric"] for check in outcome.result["checks"] if not check["passed"]] == ["rounded_kl"]
    assert "rounded_kl" not in cli(*asked, "evaluate.max_rounded_kl=null").result["metrics"]
    assert "has no effect unless the build" in cli("plan", llama.override, "evaluate.max_rounded_kl=1").out


@pytest.mark.parametrize("decoding", ["generation.temperature=1", "generation.num_beams=2"])
def test_nan_passes_no_threshold(cli, llama, decoding):
    tamper(llama.override, lambda ours, _: ours["transformer.layers.0.mlp.proj.weight"].fill(np.nan))
    lenient = ["evaluate.max_kl=1e9", "evaluate.max_logit_error=1e9", "evaluate.min_top1_agreement=0.01"]
    outcome = cli(llama.override, "parallel=tp2", "generation.max_new_tokens=3", decoding, *lenient, code=3)
    assert [check["passed"] for check in outcome.result["checks"]] == [False] * 3


def test_nan_fails_a_run_that_has_no_reference(cli, llama):
    tamper(llama.override, lambda ours, _: ours["transformer.layers.0.mlp.proj.weight"].fill(np.nan))
    Path("text.txt").write_text(tiny.CORPUS[0])
    outcome = cli(
        llama.override, "parallel=tp2", "generation.max_new_tokens=1", "evaluate=none", "evaluate.text=text.txt", code=3
    )
    assert outcome.result["metrics"]["perplexity"] is None
    assert "NaN or infinite" in outcome.out


def test_the_figures_are_the_usual_ones_and_a_fault_in_decoding_alone_shows(tmp_path):
    reference = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    decoded = reference.clone()
    decoded[4:] = decoded[4:].roll(1, dims=1)
    for name, rows in (("reference", reference), ("prefill0", reference), ("decode0", decoded)):
        np.save(tmp_path / f"{name}.npy", rows.numpy())
    metrics = logits.compare_logits(tmp_path, [tmp_path / "reference.npy"])
    kl = torch.nn.functional.kl_div(decoded.log_softmax(1), reference.softmax(1), reduction="batchmean")
    assert (metrics["prefill_top1_agreement"], metrics["prefill_kl"]) == (1, 0)
    assert (metrics["top1_agreement"], metrics["kl"]) == pytest.approx((4 / 6, kl.item()), rel=1e-5)
    assert metrics["max_logit_error"] == (decoded - reference).abs().max()


def test_throughput_counts_the_tokens_that_came(cli, own_llama):
    ids = pipeline.plan([own_llama.override, "prompts.text=Hello"]).prompts[0].token_ids
    tiny.edit_json(own_llama.path / "generation_config.json", eos_token_id=own_llama.generate(ids, 3)[2])
    outcome = cli(own_llama.override, "prompts.text=Hello", "generation.max_new_tokens=32", "evaluate=speed")
    metrics = outcome.result["metrics"]
    assert (metrics["output_tokens"], outcome.rows[0]["finish_reason"]) == (3, "stop")
    assert metrics["output_tokens_per_s"] == pytest.approx(3 * metrics["requests_per_s"])

    one = cli(own_llama.override, "generation.max_new_tokens=1", "evaluate=speed")
    assert "tpot_ms" not in one.result["metrics"]


def test_without_torch_the_check_is_skipped_or_refused_but_never_passed(cli, refusal, llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    outcome = cli(llama.override, "generation.max_new_tokens=2")
    assert "pip install torch" in outcome.out
    assert (outcome.result["checks"], list(outcome.result["skipped_checks"])) == ([], ["parity"])
    assert outcome.result["status"] == "unchecked"
    assert "top1_agreement" not in outcome.result["metrics"]
    assert "pip install torch" in refusal(llama.override, "evaluate=accuracy")
    assert "pip install torch" in refusal(llama.override, "evaluate.max_kl=0.1")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["numba", "onnxruntime"])
@pytest.mark.long
def test_half_precision_equals_transformers_on_the_rounded_weights(family, backend, dtype):
    model = family("gpt2")
    rounded = tiny.Tiny(model.path, copy.deepcopy(model.model).to(getattr(torch, dtype)).float())
    ids = list(range(5, 45))
    with pipeline.load([model.override, f"backend={backend}", f"dtype={dtype}", "parallel=tp2"]) as engine:
        np.testing.assert_allclose(engine.score([ids], logits=True)[0].logits, rounded.logits(ids)[:-1], atol=1e-3)
    assert "computed in float32" in engine.plan.notes[0]


def test_text_stays_text_on_the_terminal_and_secrets_stay_out_of_the_record(llama, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_secret")
    text = "[bold]x[/red] :smile: \x1b]0;title\x07 ${x}"
    outcome = command("run", llama.override, f"prompts.text={text}", "generation.max_new_tokens=2", "parallel=tp2")
    assert "[bold]x[/red] :smile: \\x1b]0;title\\x07 ${x}" in outcome.out
    assert outcome.rows[0]["prompt"] == text
    assert not [
        path for path in Path("outputs").rglob("*") if path.is_file() and b"not_a_real_secret" in path.read_bytes()
    ]
