"""A real vLLM runs architectures that our decoder lacks: they agree with transformers, and their export is verified."""

from pathlib import Path

import pytest

from tests import tiny, tiny_others
from tests.backends.vllm.handover import KEY, export, started_export
from tests.trtllm import assert_tokens_equal
from tests.verify.test_verify import verified
from tests.vllm import vllm_run

pytestmark = pytest.mark.vllm
SETTINGS = ("evaluate.speed=false", "limits.max_seq_len=128", "limits.max_batch_size=4")


def test_mamba_agrees_in_float32_and_its_export_is_verified(cli, real_vllm, tmp_path, monkeypatch):
    model = tiny_others.nemotron_h(tmp_path / "model")
    tiny.save_tokenizer(model.path, chat_template=tiny.TEMPLATE)
    tiny.edit_json(model.path / "generation_config.json", repetition_penalty=1.5)
    Path("text.txt").write_text(" ".join(tiny.CORPUS[:12]))
    outcome = cli(*vllm_run(model, real_vllm), *SETTINGS, "evaluate.text=text.txt")
    metrics = outcome.result["metrics"]
    assert outcome.result["status"] == "ok"
    assert_tokens_equal(outcome.rows, model, repetition_penalty=1.5)
    assert metrics["max_logprob_error"] < 1e-3
    assert metrics["perplexity_tokens"] > 128
    assert metrics["perplexity"] == pytest.approx(metrics["reference_perplexity"], rel=1e-4)

    run = Path("outputs/latest").resolve()
    folder, _ = export(cli, run)
    with started_export(folder, real_vllm) as server:

        def verify(recorded, *overrides, code=0):
            monkeypatch.setenv("PIPELINE_API_KEY", KEY)  # each command takes it out of the environment
            return verified(cli, recorded, server.where["url"], *overrides, code=code)

        for recorded in (run, folder):
            outcomes, _, _ = verify(recorded)
            assert {outcomes[name] for name in ("logprobs", "probes", "prompts", "defaults", "end tokens")} == {"ok"}

        scenario = ["evaluate.concurrency=2", "evaluate.input_len=9", "evaluate.output_len=4", "evaluate.repeats=1"]
        _, _, said = verify(run, *scenario)
        assert said["result"]["metrics"]["output_tokens_per_s"] > 0

        _, causes, _ = verify(run, "generation.repetition_penalty=1", code=3)
        assert causes == {"other defaults"}

        _, _, said = verify(run, 'generation.stop=["a1","b1","c1","d1","e1"]', code=3)
        assert "VLLM_MAX_STOP_STRINGS=5" in str(said["verification"]["findings"])


def test_linear_attention_with_experts_agrees_in_bfloat16(cli, real_vllm, tmp_path):
    model = tiny_others.qwen3_next(tmp_path / "model")
    model.model.bfloat16().save_pretrained(model.path)
    outcome = cli(*vllm_run(model, real_vllm), *SETTINGS, "dtype=bfloat16")
    assert outcome.result["status"] == "ok"
    assert 0 < outcome.result["metrics"]["kl"] < 0.005
