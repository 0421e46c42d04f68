"""Evaluation on the GPU backends, against their stand-ins."""

import math
from pathlib import Path

import pytest
import transformers
from safetensors.numpy import load_file, save_file

from tests.evaluation.test_perplexity import TEXT, sliding_loss
from tests.evaluation.test_tasks import KINDS, harness_scores, scores, write_tasks
from tests.trtllm import family as family
from tests.trtllm import llama as llama
from tests.trtllm import short_run
from tests.trtllm import toolchain as toolchain


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorrt", "trtllm", "trtllm_torch"])
def test_every_check_at_the_engines_longest_window(cli, request, machine, llama, backend, tmp_path, monkeypatch):
    machine("l4") if backend == "tensorrt" else request.getfixturevalue("toolchain")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    Path("text.txt").write_text(TEXT)
    folder = write_tasks(tmp_path / "tasks", {name: KINDS[name] for name in ("choice", "written")})
    checks = ["evaluate=speed", "evaluate.text=text.txt", f"evaluate.tasks={folder}", "evaluate.task_limit=3"]
    load = ["evaluate.input_len=60", "evaluate.output_len=4", "evaluate.requests=2", "evaluate.repeats=1"]
    metrics = cli(*short_run(llama, backend), "limits.max_seq_len=64", *checks, *load).result["metrics"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama.path)
    loss, tokens = sliding_loss(llama.model, tokenizer(TEXT).input_ids, 64, 63)
    assert metrics["perplexity"] == pytest.approx(math.exp(loss / tokens), rel=1e-4)
    assert scores(metrics) == pytest.approx(harness_scores(llama.model, tokenizer, folder, 64, limit=3), rel=1e-4)
    assert (metrics["input_tokens"], metrics["output_tokens"]) == (120, 8)


@pytest.mark.long
def test_activations_that_overflow_float16_fail(cli, machine, own_llama):
    """Every weight is within float16's range, and the values that go into the KV cache are not."""
    tensors = load_file(own_llama.path / "model.safetensors")
    for name, factor in (("v", 5e4), ("o", 1e-3)):
        key = f"model.layers.1.self_attn.{name}_proj.weight"
        tensors[key] = tensors[key] * factor
    save_file(tensors, own_llama.path / "model.safetensors", {"format": "pt"})
    machine("l4")
    asked = [own_llama.override, "backend=tensorrt", "evaluate=accuracy", "generation.max_new_tokens=1"]
    cli(*asked, "dtype=float32")
    result = cli(*asked, "dtype=float16", code=3).result
    assert (result["metrics"]["kl"], [check["passed"] for check in result["checks"]]) == (None, [False, False])
