"""backend=vllm through the command: its answers, its record, and what it leaves behind."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from pipeline.backends.vllm.server import root_cause
from tests import tiny
from tests.problems import find_problem
from tests.trtllm import assert_tokens_equal
from tests.vllm import vllm_run

_QUICK = ("hardware=cpu", "evaluate=none")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_run_is_what_the_plan_says_whatever_vllm_would_default_to(cli, any_vllm, own_llama, monkeypatch):
    tiny.edit_json(own_llama.path / "generation_config.json", repetition_penalty=1.7)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")  # prompts must not be sent there
    outcome = cli(*vllm_run(own_llama, any_vllm), "hardware=cpu", "generation_config=false")

    assert_tokens_equal(outcome.rows, own_llama)
    metrics = outcome.result["metrics"]
    assert metrics["tpot_ms"] > 0
    assert metrics["top1_agreement"] == 1
    assert metrics["kv_cache_tokens"] == pytest.approx(metrics["kv_cache_tokens_forecast"], rel=0.02)


@pytest.mark.vllm
def test_speculation_gives_the_same_tokens_and_is_counted(cli, real_vllm, llama):
    bias = "generation.repetition_penalty=0.3"  # so that the answers repeat themselves
    outcome = cli(*vllm_run(llama, real_vllm), *_QUICK, "speculate=ngram", "speculate.max_guesses=3", bias)
    assert_tokens_equal(outcome.rows, llama, repetition_penalty=0.3)
    assert 0 < outcome.result["metrics"]["acceptance_rate"] <= 1


def test_a_shape_with_random_weights_and_no_tokenizer_is_timed(cli, any_vllm, llama):
    Path("bare").mkdir()
    Path("bare/config.json").write_bytes((llama.path / "config.json").read_bytes())
    scenario = ("evaluate=speed", "evaluate.input_len=20", "evaluate.output_len=5", "evaluate.repeats=1")
    outcome = cli(
        "model=./bare", "model.weights=random", "backend=vllm", f"backend.command={any_vllm}", "hardware=cpu", *scenario
    )
    metrics = outcome.result["metrics"]
    assert metrics["output_tokens"] == 5 * metrics["requests"] > 0


def test_a_server_that_cannot_start_gives_its_own_reason(cli, any_vllm, llama):
    outcome = cli(*vllm_run(llama, any_vllm), *_QUICK, "backend.options.seed=many", code=1)
    assert "invalid" in outcome.err
    assert "'many'" in outcome.err


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "WARNING 01-04 [x.py:1] ImportError: harmless\n"
            "(EngineCore pid=7) ERROR 01-04 [core.py:9] ValueError: no room for the cache\n"
            "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above.",
            "ValueError: no room for the cache",
        ),
        (
            "(APIServer pid=5) ERROR [registry.py:9] subprocess.CalledProcessError: Command returned 1.\n"
            "(APIServer pid=5) ERROR [registry.py:9] RuntimeError: Error raised in subprocess:\n"
            "(APIServer pid=5) ERROR [registry.py:9] ModuleNotFoundError: No module named 'torchvision'",
            "ModuleNotFoundError: No module named 'torchvision'",
        ),
        (
            "(APIServer pid=5) pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "(APIServer pid=5)   Value error, The context is too long. [type=value_error, input_type=ArgsKwargs]",
            "The context is too long.",
        ),
        ("INFO 01-04 [x.py:1] Starting", None),
    ],
)
def test_the_root_cause_is_found_among_the_errors_of_each_process(log, cause):
    assert root_cause(SimpleNamespace(output=log.splitlines)) == cause


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(standin_vllm, vllm_starts, llama, ending):
    words = [sys.executable, "-m", "pipeline", *vllm_run(llama, standin_vllm), *_QUICK]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        wait_until(vllm_starts)
        driver.send_signal(ending)
    (start,) = vllm_starts()
    wait_until(lambda: all(map(has_ended, start["pids"])))

    assert start["arguments"]["host"] == "127.0.0.1"
    assert start["env"]["VLLM_NO_USAGE_STATS"] == "1"
    key = start["env"]["VLLM_API_KEY"]
    assert key not in json.dumps(start["arguments"])
    assert not any(key.encode() in file.read_bytes() for file in Path("outputs").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("generation.temperature=2.5", "generation.temperature"),
        ("generation.temperature=0.001", "generation.temperature"),
        ("generation.num_beams=2 generation.stop=x", "generation.stop"),
        ("generation.num_beams=2 generation.repetition_penalty=1.2", "generation.repetition_penalty"),
        ("speculate=ngram generation.temperature=1 generation.min_p=0.1", "generation.min_p"),
        ("speculate=ngram generation.logit_bias.5=3", "generation.logit_bias"),
        ("speculate=self", "speculate"),
        ("speculate=ngram dtype=int8", "speculate"),
    ],
)
def test_what_vllm_would_refuse_or_ignore_is_refused_in_the_plan(refused, llama, overrides, key):
    problems = refused("plan", llama.override, "backend=vllm", "hardware=h100", *overrides.split())
    assert find_problem(problems, key=key).fixes
