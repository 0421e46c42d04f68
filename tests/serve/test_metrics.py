"""Time per token, queue time and KV cache use, against what a client can count and time for itself."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests import servers
from tests.hosts import wait_for

pytestmark = pytest.mark.long
TPOT = "pipeline_request_time_per_output_token_seconds"
QUEUE = "pipeline_request_queue_time_seconds"
USAGE = "pipeline_kv_cache_usage_perc"
POOL_TOKENS = 65_536
PROMPT = [5, 6, 7, 8] * 500
HELD_S = 0.5


def open_stream(server):
    """Returns a response that has begun, and that goes on until it is closed."""
    body = {"prompt": PROMPT, "max_tokens": POOL_TOKENS - len(PROMPT), "ignore_eos": True, "stream": True}
    response = requests.post(f"{server.root}/v1/completions", json=body, stream=True, timeout=120)
    response.lines = response.iter_lines()  # kept, since dropping the iterator closes the connection
    next(response.lines)
    return response


def timed_answer(server, max_tokens):
    started = time.perf_counter()
    server.post("/v1/completions", prompt=PROMPT[:8], max_tokens=max_tokens, ignore_eos=True).raise_for_status()
    return time.perf_counter() - started


def test_the_timings_are_those_of_finished_sequences_and_a_cancelled_one_frees_the_cache(llama, tmp_path):
    model = servers.chatty(llama, tmp_path)
    words = ["limits.max_batch_size=1", f"limits.kv_cache_tokens={POOL_TOKENS}", "speculate=ngram", "launch.threads=1"]
    with servers.serving(model.override, *words) as server, ThreadPoolExecutor() as pool:
        assert server.metrics()[USAGE] == 0
        with open_stream(server):
            assert len(PROMPT) / POOL_TOKENS <= server.metrics()[USAGE] < 1
            queued = pool.submit(timed_answer, server, 1)
            wait_for(lambda: server.admitted() == 2)
            time.sleep(HELD_S)
        waited_s = queued.result()
        metrics = server.metrics()
        assert (metrics[f"{QUEUE}_count"], metrics[f"{TPOT}_count"], metrics[USAGE]) == (1, 0, 0)
        assert HELD_S / 2 < metrics[f"{QUEUE}_sum"] < waited_s

        open_stream(server).close()
        wait_for(lambda: server.metrics()[USAGE] == 0)  # no later update comes to say so

        num_tokens = 3000
        took_s = timed_answer(server, num_tokens)
        metrics = server.metrics()
        assert metrics[f"{TPOT}_count"] == 1
        assert took_s / 4 < metrics[f"{TPOT}_sum"] * (num_tokens - 1) < took_s


def test_the_cache_use_is_a_share_of_all_the_live_replicas(llama, tmp_path):
    model = servers.chatty(llama, tmp_path)
    words = ["backend=onnxruntime", "parallel.dp=2", "limits.max_batch_size=2", f"limits.max_seq_len={POOL_TOKENS}"]
    with servers.serving(model.override, *words, "launch.threads=1") as server:
        with open_stream(server):
            assert server.metrics()[USAGE] == 1 / 4
            with open_stream(server):
                assert server.metrics()[USAGE] == 2 / 4
        wait_for(lambda: server.metrics()[USAGE] == 0)


def test_a_preempted_sequence_counts_once(llama):
    words = ["limits.max_seq_len=256", "limits.kv_cache_tokens=256", "launch.threads=1"]
    with servers.serving(llama.override, *words) as server:
        prompts = [[5 + index, 9, 11] for index in range(6)]
        # With the end token banned, the scheduler expects short answers and gets long ones.
        server.post("/v1/completions", prompt=prompts, max_tokens=200, min_tokens=199).raise_for_status()
        metrics = server.metrics()
    assert metrics["pipeline_preemptions_total"] > 0
    assert (metrics[f"{QUEUE}_count"], metrics[f"{TPOT}_count"], metrics[USAGE]) == (6, 6, 0)
