"""A real vLLM runs architectures that our decoder lacks: they agree with transformers, and their export is verified."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from tests import tiny, tiny_others
from tests.servers import started
from tests.trtllm import assert_tokens_equal
from tests.verify.test_verify import verified
from tests.vllm import vllm_run

pytestmark = pytest.mark.vllm
SETTINGS = ("evaluate.speed=false", "limits.max_seq_len=128", "limits.max_batch_size=4")


def exported_server(export, program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def ready(_):
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=10).ok and {
                "url": f"http://127.0.0.1:{port}"
            }

    command = [export / "serve.sh", "--host", "127.0.0.1", "--port", port]
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return started(command, Path.cwd(), ready, os.environ | loopback | {"VLLM": program})


def test_mamba_agrees_in_float32_and_its_export_is_verified(cli, real_vllm, tmp_path):
    model = tiny_others.nemotron_h(tmp_path / "model")
    tiny.save_tokenizer(model.path, chat_template=tiny.TEMPLATE)
    tiny.edit_json(model.path / "generation_config.json", repetition_penalty=1.5)
    Path("text.txt").write_text(" ".join(tiny.CORPUS[:12]))
    outcome = cli(*vllm_run(model, real_vllm), *SETTINGS, "evaluate.text=text.txt")
    metrics = outcome.result["metrics"]
    assert outcome.result["status"] == "ok"
    assert_tokens_equal(outcome.rows, model)
    assert metrics["max_logprob_error"] < 1e-3
    assert metrics["perplexity_tokens"] > 128
    assert metrics["perplexity"] == pytest.approx(metrics["reference_perplexity"], rel=1e-4)

    run = Path("outputs/latest").resolve()
    export = tmp_path / "export"
    cli("export", run, export)
    with exported_server(export, real_vllm) as server:
        url = server.where["url"]
        for recorded in (run, export):
            outcomes = verified(cli, recorded, url)[0]
            assert {outcomes[name] for name in ("logprobs", "probes", "prompts", "defaults", "end tokens")} == {"ok"}

        scenario = ["evaluate.concurrency=2", "evaluate.input_len=9", "evaluate.output_len=4", "evaluate.repeats=1"]
        assert verified(cli, run, url, *scenario)[2]["result"]["metrics"]["output_tokens_per_s"] > 0
        assert verified(cli, run, url, "generation.repetition_penalty=5", code=3)[1] == {"other defaults"}
        assert "VLLM_MAX_STOP_STRINGS=5" in cli("verify", run, url, "generation.stop=[a1,b1,c1,d1,e1]", code=3).out


def test_linear_attention_with_experts_agrees_in_bfloat16(cli, real_vllm, tmp_path):
    model = tiny_others.qwen3_next(tmp_path / "model")
    model.model.bfloat16().save_pretrained(model.path)
    outcome = cli(*vllm_run(model, real_vllm), *SETTINGS, "dtype=bfloat16")
    assert outcome.result["status"] == "ok"
    assert 0 < outcome.result["metrics"]["kl"] < 0.005
