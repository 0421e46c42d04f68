"""Both backends under requests that come and go, and when TensorRT-LLM fails beneath them."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests

import pipeline
from tests import tiny
from tests.hosts import alive, wait_for
from tests.servers import serving
from tests.tiny import PROMPTS
from tests.trtllm import NEW_TOKENS, short_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toolchain")]


@pytest.mark.parametrize("backend", ["trtllm", "trtllm_torch"])
def test_a_server_streams_mixes_settings_and_outlives_a_lost_client(llama, backend):
    plan = pipeline.plan(short_run(llama, backend))
    decode = tiny.Tokenizer.from_file(str(llama.path / "tokenizer.json")).decode

    def streamed(prompt, count):
        reply = server.post("/v1/completions", prompt=prompt.content, max_tokens=count, temperature=0, stream=True)
        events = [json.loads(line[6:]) for line in reply.content.splitlines() if line.startswith(b"data: {")]
        return [event["choices"][0]["text"] for event in events]

    counts = [NEW_TOKENS, 5, NEW_TOKENS, 1]
    with serving(*short_run(llama, backend), "limits.max_batch_size=2") as server, ThreadPoolExecutor(4) as pool:
        asked = {"prompt": PROMPTS[0], "max_tokens": 100, "ignore_eos": True, "stream": True}
        with requests.post(f"{server.root}/v1/completions", json=asked, stream=True, timeout=120) as lost:
            assert next(lost.iter_lines()).startswith(b"data: {")
        assert server.post("/v1/completions", prompt="Hi", temperature=1, top_k=2000).status_code == 400
        searching = server.post("/v1/completions", prompt="Hi", num_beams=2, length_penalty=-1)
        assert (searching.status_code, "is negative" in searching.text) == (400, True)
        replies = list(pool.map(streamed, plan.prompts, counts))
    for prompt, count, pieces in zip(plan.prompts, counts, replies, strict=True):
        assert "".join(pieces) == decode(llama.generate(prompt.token_ids, count))
    assert len(replies[0]) > 2


def test_a_rank_that_dies_is_named_and_none_is_left(llama):
    with pipeline.load([*short_run(llama), "parallel=tp2"]) as engine:
        logs = sorted(Path("outputs/latest/logs").glob("rank*.log"))
        ranks = [psutil.Process(int(log.read_text().partition("pid ")[2].split(":")[0])) for log in logs]
        ranks[1].kill()
        with pytest.raises(pipeline.Failed, match="Rank 1"):
            engine.generate(PROMPTS)
    wait_for(lambda: not any(map(alive, ranks)))
