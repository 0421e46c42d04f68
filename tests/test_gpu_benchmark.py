"""`make bench-gpu`, rehearsed on the CPU."""

import json
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu import builds
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.builds import Build, Builds
from benchmarks.gpu.profiling import Span, own_times
from benchmarks.gpu.report import Report
from tests.conftest import ROOT


def rehearse(*words):
    out = Path("out").absolute()
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", f"--out={out}", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads((out / "results.json").read_text())["cases"]


@pytest.mark.long
def test_every_case_runs_and_a_failure_stops_no_other():
    code, cases = rehearse("--profile", "--pythia=no/such-model", "--skip", "doctor", "pythia_float32")

    assert code == 1
    assert {name: figures["error"] for name, figures in cases.items() if "error" in figures}.keys() == {"first_command"}
    assert cases["llama3_agreement"]["status"] == "ok"
    short = cases["mistral_short"]
    assert short["output_tokens"] == short["requests"] * short["output_len"] == 128 * 8
    assert short["memory"]["peak_mib"] > 0
    assert 0 < cases["llama7b_int8"]["kl_from_float16"] < cases["llama7b_int4"]["kl_from_float16"]
    mixed = cases["against_transformers"]
    fastest = min(mixed[mode]["seconds"] for mode in ("static_cache", "continuous_batching"))
    assert mixed["ratio"] == pytest.approx(mixed["output_tokens_per_s"] * fastest / mixed["output_tokens"])
    assert cases["server"]["openai_client"]["checks"] == 4
    assert all(window["kernels"] for window in cases["mistral_profile"]["windows"].values())


def test_the_table_says_which_targets_are_met(tmp_path):
    report = Report(tmp_path, {})
    speed = {"output_tokens_per_s": 200, "ttft_ms": 9, "tpot_ms": 5}
    with report.case("llama7b_float16") as figures:
        figures |= speed | {"forecast": speed | {"output_tokens_per_s": 160}}
        figures["memory"] = {"peak_mib": 1000, "forecast_mib": 1050}
    with report.case("llama7b_int4") as figures:
        figures |= speed | {"forecast": speed, "memory": {"peak_mib": 1000, "forecast_mib": 990}}
    with report.case("server"):
        raise RuntimeError("no server")

    rows = [line.strip("| ").split(" | ") for line in (tmp_path / "results.md").read_text().splitlines()]
    verdicts = {name: [row[-1] for row in rows if row[0] == name] for name in report.cases}
    assert verdicts == {  # of the speed, its forecast, and the memory forecast
        "llama7b_float16": ["met", "MISSED", "met"],
        "llama7b_int4": ["MISSED", "met", "MISSED"],
        "server": ["FAILED"],
    }


def test_a_build_that_the_disk_may_not_hold_waits_until_it_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(builds.shutil, "disk_usage", lambda _: SimpleNamespace(free=20e9))
    small, large = threading.Event(), threading.Event()
    queue = Builds([Build("small", 1, small.set), Build("large", 10, large.set)], tmp_path)

    assert small.wait(30)
    assert not large.wait(0.1)
    queue.wait_for("large")
    assert large.is_set()
    queue.close()


def test_a_forecast_is_planned_while_the_engine_fills_the_gpu(machine, tmp_path):
    machine("full_h100").with_torch()
    bench = Bench(None, tmp_path, tmp_path, set(), False, False, "", batch=1024, waves=1, gpu_memory=None)
    pool = "limits.kv_cache_tokens=400000"

    plan = bench.plan([*bench.random("mistral7b"), *bench.limits(1024, 2304), pool, "evaluate.concurrency=2048"])

    assert plan.forecast.running == 1024


def test_kernels_that_overlap_are_not_counted_twice():
    times, idle = own_times([Span("product", 0, 6), Span("norm", 1, 7), Span("copy", 9, 10)])

    assert dict(times) == {"product": 6, "norm": 1, "copy": 1}
    assert idle == pytest.approx(0.2)
