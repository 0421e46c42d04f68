"""Every check on backend=vllm, through the stand-in, against transformers."""

from pathlib import Path

import pytest
import transformers

from pipeline.evaluation import reference
from pipeline.models.hub import open_folder
from tests import tiny, tiny_others
from tests.evaluation.test_tasks import WINDOW, harness_scores, scores, write_tasks
from tests.trtllm import assert_tokens_equal
from tests.vllm import vllm_run


@pytest.mark.long
def test_an_architecture_that_we_lack_scores_as_in_transformers(cli, standin_vllm, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    model = tiny_others.nemotron_h(tmp_path / "model")
    Path("text.txt").write_text(" ".join(tiny.CORPUS[:4]))
    tasks = write_tasks(tmp_path / "tasks")
    scoring = ["evaluate.text=text.txt", f"evaluate.tasks={tasks}", "evaluate.task_limit=2"]
    scoring.append("evaluate.speed=false")
    full_windows = [f"evaluate.window={WINDOW}", f"limits.max_seq_len={WINDOW}"]
    outcome = cli(*vllm_run(model, standin_vllm), *scoring, *full_windows)

    metrics = outcome.result["metrics"]
    assert outcome.result["status"] == "ok"
    assert_tokens_equal(outcome.rows, model)
    assert [check["metric"] for check in outcome.result["checks"]] == ["top1_agreement", "kl", "max_logprob_error"]
    assert metrics["max_logprob_error"] < 1e-3
    assert "top 20 logprobs, so KL is a lower bound" in outcome.out
    assert metrics["perplexity_tokens"] > WINDOW
    assert metrics["perplexity"] == pytest.approx(metrics["reference_perplexity"], rel=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.path)
    assert scores(metrics) == pytest.approx(harness_scores(model.model, tokenizer, tasks, WINDOW, limit=2), rel=1e-4)


@pytest.mark.long
def test_a_multimodal_model_with_linear_attention_agrees_in_bfloat16(cli, standin_vllm, tmp_path):
    model = tiny_others.qwen3_5(tmp_path / "model")
    words = [word for word in vllm_run(model, standin_vllm) if not word.startswith(("dtype", "backend="))]
    outcome = cli(*words, "evaluate.speed=false")
    assert "vllm · bfloat16" in outcome.out
    assert outcome.result["status"] == "ok"
    assert [check["metric"] for check in outcome.result["checks"]] == ["top1_agreement", "kl"]


@pytest.mark.long
def test_a_server_with_another_rope_fails_agreement(cli, standin_vllm, tmp_path, monkeypatch):
    served = tiny_others.starcoder2(tmp_path / "served")
    published = tiny_others.starcoder2(tmp_path / "published", rope_theta=2e4)
    monkeypatch.setattr(reference, "open_source", lambda *_: (open_folder(str(published.path)), None))
    outcome = cli(*vllm_run(served, standin_vllm), "evaluate.speed=false", code=3)
    assert outcome.result["status"] == "below_threshold"
    assert "kl" in [check["metric"] for check in outcome.result["checks"] if not check["passed"]]


@pytest.mark.slow
def test_a_run_is_gated_by_another_backends_and_is_replayed(cli, standin_vllm, llama):
    Path("text.txt").write_text(tiny.CORPUS[0])
    asked = [*vllm_run(llama, standin_vllm), "evaluate.text=text.txt", "evaluate.speed=false"]
    cli(*[word for word in asked if not word.startswith("backend")], "backend=onnxruntime")
    gated = cli(*asked, f"evaluate.baseline={Path('outputs/latest').resolve()}")
    compared = {check["metric"] for check in gated.result["checks"] if check.get("baseline") is not None}
    assert compared >= {"top1_agreement", "kl", "perplexity"}

    rows = gated.rows
    replayed = cli("replay", "outputs/latest")
    assert (replayed.result["status"], replayed.rows) == ("ok", rows)
