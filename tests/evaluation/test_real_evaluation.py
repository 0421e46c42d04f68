"""Evaluation on published weights."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from tests.evaluation.test_evaluation import tamper
from tests.evaluation.test_perplexity import TEXT, sliding_loss
from tests.evaluation.test_tasks import KINDS, harness_scores, scores, write_tasks

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_perplexity_and_tasks_equal_transformers_and_the_harnesses_own_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    Path("text.txt").write_text(TEXT)
    folder = write_tasks(tmp_path / "tasks", {name: KINDS[name] for name in ("choice", "rolling", "written")})
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    loss, tokens = sliding_loss(model, tokenizer(TEXT).input_ids, 128, 127)
    expected = harness_scores(model, tokenizer, folder, 128, limit=3)

    asked = ["evaluate=none", "evaluate.text=text.txt", f"evaluate.tasks={folder}", "evaluate.task_limit=3"]
    asked.append("evaluate.task_chat=false")
    for layout in ("tp1", "tp2"):
        run = pipeline.run([*asked, "evaluate.window=128", "generation.max_new_tokens=1", f"parallel={layout}"])
        assert run.metrics["perplexity"] == pytest.approx(math.exp(loss / tokens), rel=1e-4)
        assert scores(run.metrics) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("wrong", "failed"),
    [(".15.mlp.proj.weight", {"kl", "rounded_kl"}), ("mlp.proj.weight", {"top1_agreement", "kl", "rounded_kl"})],
)
def test_int4_passes_its_thresholds_and_fails_them_with_wrong_shards(cli, wrong, failed):
    def swap(ours, theirs):
        ours.update({name: theirs[name] for name in ours if name.endswith(wrong)})

    asked = ["dtype=int4", "evaluate=accuracy", "generation.max_new_tokens=24"]
    cli("parallel=tp2", *asked)
    tamper(f"model={MODEL}", swap, *asked)
    shutil.rmtree("outputs/cache/engines")  # so that it is built again
    outcome = cli("parallel=tp2", *asked, code=3)
    assert {check["metric"] for check in outcome.result["checks"] if not check["passed"]} == failed


def test_plain_rounding_to_int4_is_built_rightly_and_too_poor_to_pass(cli):
    outcome = cli("dtype=int4", "dtype.method=round", "evaluate=accuracy", "generation.max_new_tokens=24", code=3)
    assert [check["metric"] for check in outcome.result["checks"] if not check["passed"]] == ["kl"]
