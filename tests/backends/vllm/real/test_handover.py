"""A published model goes through run, evaluate, export, the exported command and `verify`, on a real vLLM."""

import re
from pathlib import Path

import pytest
import requests

from tests.backends.vllm.handover import AUTHORIZED, KEY, config_of, export, files_with, started_export

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def test_smollm2_is_deployed_as_it_was_evaluated(cli, real_vllm, monkeypatch):
    engine = ("backend=vllm", "hardware=cpu", f"backend.command={real_vllm}", "dtype=fp32", "limits.max_seq_len=128")
    settings = ("prompts.system=Answer in one sentence.", "generation.repetition_penalty=1.2", "generation.stop=.")
    work = (f"prompts.text={QUESTION}", "generation.max_new_tokens=16", "evaluate.speed=false")
    run = cli(f"model.source={MODEL}", *engine, "limits.max_batch_size=4", *settings, *work)
    assert run.result["status"] == "ok"
    assert run.result["metrics"]["top1_agreement"] == 1
    (row,) = run.rows

    monkeypatch.setenv("PIPELINE_API_KEY", KEY)
    folder, _ = export(cli, "outputs/latest")
    config = config_of(folder)
    assert config["model"] == MODEL
    assert re.fullmatch("[0-9a-f]{40}", config["revision"])
    for private in (KEY, real_vllm, str(Path.cwd())):
        assert files_with(private, folder) == []

    with started_export(folder, real_vllm) as server:
        messages = [{"role": "user", "content": QUESTION}]
        answer = server.post("/v1/chat/completions", AUTHORIZED, model=MODEL, messages=messages, max_tokens=16).json()
        assert answer["choices"][0]["message"]["content"] == row["text"]
        assert "Paris" in row["text"]

        assert open_routes(server) == ["GET /health"]
        assert server.post("/invocations", AUTHORIZED, prompt="Hi", max_tokens=1).json()["choices"]

        monkeypatch.setenv("PIPELINE_API_KEY", KEY)
        cli("verify", folder, server.where["url"])
    assert files_with(KEY, Path.cwd()) == []


def open_routes(server):
    """Returns the routes, of all that the server logged at its start, that do not ask a client for the key."""
    log = (server.folder / "out.txt").read_text() + server.said
    routes = re.findall(r"Route: (\S+), (?:Methods: ([A-Z, ]+)|Endpoint)", log)
    assert {"/invocations", "/tokenize", "/v1/completions"} <= dict(routes).keys()
    calls = [
        (method, path) for path, methods in [*routes, ("/metrics", "GET")] for method in (methods or "GET").split(", ")
    ]
    statuses = {
        call: requests.request(call[0], server.root + call[1], json={}, timeout=60).status_code for call in calls
    }
    return [" ".join(call) for call, status in statuses.items() if status != 401]
