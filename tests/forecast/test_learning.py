"""The probe of this machine, and calibration by the records of real runs."""

import json
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

import pipeline
from pipeline.backends import get_backend
from pipeline.forecast import cpu
from pipeline.store.memo import user_cache_dir
from pipeline.system.processes import SubprocessCall
from tests.conftest import ProbeHere, command

LOAD = ["evaluate=speed", "evaluate.input_len=8", "evaluate.output_len=8", "evaluate.concurrency=1"]
QUICK = [*LOAD, "evaluate.repeats=1", "evaluate.requests=2", "generation.max_new_tokens=1"]


@pytest.fixture(autouse=True)
def new_home(workplace, tmp_path, monkeypatch):
    """No probe is remembered. The compiled kernels are the other tests', since compiling them takes seconds."""
    kernels = user_cache_dir() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    user_cache_dir().mkdir(parents=True)
    (user_cache_dir() / "kernels").symlink_to(kernels)


@pytest.fixture
def probes(monkeypatch):
    """What each probe was asked."""
    asked = []
    monkeypatch.setattr(cpu, "SubprocessCall", lambda *words: asked.append(words[1][0]) or ProbeHere(*words))
    return asked


def test_each_kernel_is_probed_once_and_only_where_speed_matters(cli, llama, probes):
    cli("convert", llama.override)
    cli("plan", llama.override, "limits.max_seq_len=99999", code=2)
    assert not probes
    for dtype in ("float32", "float16", "bfloat16", "int8", "int4", "int4"):
        assert "probe of this machine" in pipeline.plan([llama.override, f"dtype={dtype}"]).forecast.basis
    pipeline.plan([llama.override, "backend=onnxruntime", "dtype=float16"])  # it has no product for 16 bits
    probed_bits = [[each and each.bits for each in asked] for asked in probes]
    assert probed_bits == [[None, 32], [16], [12], [8], [4], [None, 32]]


def test_a_prompt_stalls_decoding_less_where_it_shares_their_step(llama):
    def tpot_ms(backend):
        load = ["evaluate.input_len=8", "evaluate.output_len=8", "evaluate.concurrency=8", "evaluate.requests=80"]
        return pipeline.plan([llama.override, f"backend={backend}", *load]).forecast.tpot_ms.expected

    assert tpot_ms("numba") < 0.75 * tpot_ms("onnxruntime")  # the stand-in gives both probes the same times


def test_a_probe_that_other_work_disturbed_is_owned_up_to_and_made_again_later(llama, probes, monkeypatch):
    monkeypatch.setattr(ProbeHere, "busy", True)
    assert all("other work ran" in pipeline.plan([llama.override]).forecast.basis for _ in range(2))
    assert len(probes) == 1
    later = time.time() + 3600
    monkeypatch.setattr(ProbeHere, "busy", False)
    monkeypatch.setattr(time, "time", lambda: later)
    assert "other work ran" not in pipeline.plan([llama.override]).forecast.basis


def test_a_probe_that_fails_costs_only_the_forecast(llama, monkeypatch):
    monkeypatch.setattr(cpu, "SubprocessCall", SubprocessCall)
    monkeypatch.setattr(get_backend("numba").runner, "cpu_probe", "pipeline.absent:probe")
    plan = pipeline.plan([llama.override])
    assert (plan.forecast, "no forecast of speed. The probe" in plan.notes[-1]) == (None, True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "dtype", "num_results"),
    [("numba", "int4", 3), ("numba", "float16", 2), ("numba", "bfloat16", 2), ("onnxruntime", "int4", 3)],
)
def test_the_real_probe_runs_apart_from_planning(llama, backend, dtype, num_results):
    imports_any = "bool({'onnxruntime', 'llvmlite', 'numba'} & sys.modules.keys())"
    script = f"import sys, pipeline; print(pipeline.plan(sys.argv[1:]).forecast.basis, {imports_any})"
    said = command(
        llama.override, f"backend={backend}", f"dtype={dtype}", executable=(sys.executable, "-c", script)
    ).out
    assert said.startswith("It rests on a probe of this machine")
    assert said.endswith("False\n")
    assert len(list(Path().glob("../home/*/probes/*"))) == num_results


def test_a_run_calibrates_later_plans_for_its_device_and_backend(cli, llama):
    asked = [llama.override, *QUICK]
    before, result = pipeline.plan(asked).forecast, cli(*asked).result
    assert (before.calibration, result["forecast"]["tpot_ms"]["expected"]) == (None, before.tpot_ms.expected)
    after = pipeline.plan(asked).forecast
    assert "calibrated by 1 earlier run " in after.basis
    for name in ("tpot_ms", "ttft_ms"):
        assert getattr(after, name).expected == pytest.approx(result["metrics"][name], rel=0.02)
    assert after.uncalibrated == before.uncalibrated  # so the next run is not set against this one's correction
    assert pipeline.plan([*asked, "dtype=int8"]).forecast.calibration == replace(
        after.calibration, prefill=after.calibration.decode, same_engine=False
    )
    for other in (["hardware=l4"], ["output_dir=elsewhere"], ["model=llama7b", "dtype=int4", "limits=latency"]):
        assert pipeline.plan([*asked, *other]).forecast.calibration is None

    for unfair in ("speculate=ngram", "evaluate.prefix_reuse=true"):
        assert pipeline.plan([*asked, unfair]).forecast.uncalibrated is None

    # One outlier among three moves nothing. Nor does a run that failed, shared its cores or is damaged.
    def record(name, slower, **changed):
        (folder := Path("outputs/runs", name)).mkdir()
        metrics = {key: slower * result["metrics"][key] for key in ("tpot_ms", "ttft_ms")}
        (folder / "result.json").write_text(json.dumps(result | {"metrics": metrics} | changed))
        return folder

    record("same", 1)
    record("outlier", 50)
    record("absurdly_slow", 1e300)
    record("absurdly_fast", 1e-300)
    record("failed", 50, status="failed")
    record("newer", 50, format_version=99)
    record("speculated", 50, forecast=result["forecast"] | {"uncalibrated": None})
    (record("crowded", 50) / "side_by_side").touch()
    (record("nested", 50) / "result.json").write_text('{"other":' + "[" * 200_000)
    (record("damaged", 50) / "result.json").write_bytes(b"\xff{")
    assert pipeline.plan(asked).forecast.calibration == replace(after.calibration, runs=3)
