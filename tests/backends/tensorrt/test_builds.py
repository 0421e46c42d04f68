"""Real TensorRT-RTX builds, and builds that go wrong."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pytest

import pipeline
from tests import tiny
from tests.problems import find_problem
from tests.tiny import FAMILIES

RTX = ("hardware=l4", "backend.library=rtx")


def built(cli, *words):
    outcome = cli("build", *words)
    folder = Path(outcome.result["stages"]["build"]["path"])
    return folder, json.loads((folder / "manifest.json").read_text())["inputs"]


# Every family, with the dtypes and layouts dealt out among them.
VARIANTS = ["dtype=float16", "dtype=float32", "dtype=bfloat16", "dtype=int8", "dtype=int4"]
LAYOUTS = ["parallel=tp2", "parallel=tp1", "parallel=pp2", "generation.num_beams=3"]


@pytest.mark.parametrize(
    ("name", "dtype", "layout"),
    [
        *((name, VARIANTS[i % 5], LAYOUTS[i % 4]) for i, name in enumerate(FAMILIES)),
        pytest.param("gemma2", "dtype=bfloat16", "parallel=tp2", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "dtype=int8", "parallel=tp1", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "dtype=int4", "parallel=tp1", marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_rtx_builds_an_engine_for_each_rank(cli, family, name, dtype, layout):
    folder, inputs = built(cli, family(name).override, *RTX, dtype, layout)
    engines = sorted(folder.glob("rank*.engine"))
    assert len(engines) == (2 if layout[-2:] == "p2" else 1)
    assert all(engine.read_bytes()[:4] == b"vtrt" for engine in engines)
    assert inputs["versions"]["tensorrt_rtx"] == version("tensorrt-rtx")
    assert inputs["target"]["sm"] == 89
    assert_within_the_forecast(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "words"), [(1, "dtype=int4"), (8, "hardware=t4"), (16, "dtype=int4 dtype.compute=float32")]
)
def test_rtx_builds_unusual_mixtures(cli, tmp_path, experts, words):
    shape = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = tiny.native(tmp_path, "mixtral", num_local_experts=experts, num_experts_per_tok=min(2, experts), **shape)
    where = RTX[1:] if "hardware" in words else RTX
    assert_within_the_forecast(built(cli, model.override, *where, *words.split())[0])


@pytest.mark.parametrize("size", [8, 100, 272])
def test_rtx_builds_heads_that_its_fused_kernel_does_not_take(cli, tmp_path, size):
    model = tiny.native(tmp_path, "llama", head_dim=size, num_hidden_layers=1)
    assert_within_the_forecast(built(cli, model.override, *RTX, "dtype=float16")[0])


def assert_within_the_forecast(folder):
    measured = json.loads((folder / "manifest.json").read_text())["measured"]
    ranks = json.loads(Path("outputs/latest/plan.json").read_text())["ranks"]
    for figures, memory in zip(measured, (rank["memory"] for rank in ranks), strict=True):
        forecast = memory["weights"] + memory["workspace"] - memory["overhead"]
        assert 0 < figures["weights"] + max(figures["scratch"].values()) <= forecast


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.long
def test_an_engine_grows_with_its_weights_as_the_forecast_does(dtype):
    def sizes(width):
        shape = f"hidden_size:{width},intermediate_size:{3 * width},num_attention_heads:{width // 64}"
        model = (
            f"model.shape={{model_type:llama,vocab_size:64,num_hidden_layers:1,max_position_embeddings:256,{shape}}}"
        )
        run = pipeline.run(["model=llama7b", model, "model.weights=random", *RTX, f"dtype={dtype}"], until="build")
        return np.array(
            [Path(run.stages["build"].path, "rank0.engine").stat().st_size, run.plan.ranks[0].memory.weights]
        )

    stored, forecast = sizes(1024) - sizes(256)
    assert stored / forecast == pytest.approx(1, abs=0.08)


@pytest.mark.long
def test_profiles_follow_the_limits_and_a_moved_engine_inspects(cli, refusal, refused, llama):
    limits = ["limits.max_batch_size=3", "generation.num_beams=2", "limits.max_seq_len=200"]
    folder, inputs = built(cli, llama.override, *RTX, *limits)
    assert inputs["options"]["profiles"] == {
        "prefill": {"rows": [1, 1, 1], "tokens": [1, 200, 200], "picked": [1, 1, 64]},
        "decode": {"rows": [1, 6, 6], "tokens": [1, 1, 1], "picked": [1, 1, 1]},
    }
    shutil.move(folder, "moved")
    shown = cli("inspect", "moved").out
    assert "sm89" in shown
    assert "rows 1-6" in shown
    assert re.search(r"rank 0 +weights \d.* prefill scratch \d.* decode scratch \d", shown)
    assert "batch 3" in cli("plan", "engine=moved").out
    find_problem(refused("run", "engine=moved"), key="backend", value="tensorrt", fixes=[])
    advice = refusal("plan", "engine=moved", "hardware=a10").split("`")[1]
    assert built(cli, *shlex.split(advice)[2:])[1]["target"]["sm"] == 86


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("ERROR:no tactic for node 7", "could not build the engine: no tactic for node 7"),
        ("WARNING:Profile kMAX values are not self-consistent", "could not build the engine: Profile kMAX"),
        ("WARNING:Unused Input: key_positions", "could not build the engine: Unused Input"),
        ("die", "signal 9"),
    ],
)
def test_a_failed_build_names_its_first_cause_and_is_never_reused(machine, cli, llama, monkeypatch, trouble, cause):
    machine("l4")
    monkeypatch.setenv("STANDIN_BUILD", trouble)
    error = cli("build", llama.override, code=1).err
    assert cause in error
    assert "driver" not in error
    monkeypatch.delenv("STANDIN_BUILD")
    assert cli("build", llama.override).statuses[:2] == ["cached", "done"]


def test_a_killed_driver_leaves_no_build_running(machine, llama, monkeypatch):
    machine("l4")
    monkeypatch.setenv("STANDIN_BUILD", "hang")
    with subprocess.Popen([sys.executable, "-m", "pipeline", "build", llama.override]) as driver:
        while not machine.events("build"):
            assert driver.poll() is None
            time.sleep(0.1)
        build = psutil.Process(machine.events("build")[0]["pid"])
        driver.send_signal(signal.SIGKILL)
    _, alive = psutil.wait_procs([build], timeout=5)
    assert not alive or build.status() == psutil.STATUS_ZOMBIE


def test_kernel_timings_are_kept_for_the_next_build_unless_damaged(machine, cli, llama):
    machine("l4")
    for batch in (1, 2):
        cli("build", llama.override, f"limits.max_batch_size={batch}")
    (timings,) = Path("outputs/cache/timings").iterdir()
    timings.write_text("half")
    cli("build", llama.override, "limits.max_batch_size=3")
    assert [event["reused"] for event in machine.events("timings")] == [False, True, False]
