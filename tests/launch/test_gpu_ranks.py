"""How a rank on a GPU starts and exits."""

import os
import re
from pathlib import Path

import pytest

import pipeline
from pipeline.launch.supervisor import startup_timeout_s
from pipeline.stages.observer import Observer

ON_A_GPU = ("backend=torch", "hardware=h100", "hardware.count=4")
# Python's exit handlers and C's, among which are CUDA's, each leave a line in the rank's log.
NOTING = """
import atexit, ctypes, sys
if "pipeline.worker" in sys.orig_argv:
    atexit.register(print, "exit: Python")
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"exit: C")), None)
"""


class Activities(Observer):
    def __init__(self):
        self.heard = []

    def doing(self, activity):
        self.heard.append(activity)


def test_a_short_stall_timeout_leaves_a_gpu_time_to_compile(llama):
    short = (llama.override, "launch.stall_timeout_s=5")
    assert startup_timeout_s(pipeline.plan([*short, *ON_A_GPU])) > 600
    assert startup_timeout_s(pipeline.plan(short)) < 30


def test_each_replica_has_its_own_gpus(llama):
    plan = pipeline.plan([llama.override, *ON_A_GPU, "parallel=tp2", "parallel.dp=2"])
    assert [plan.of_replica(number).launch.devices for number in range(2)] == [(0, 1), (2, 3)]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.sample("1")
def test_the_start_is_told_and_the_exit_skips_the_teardown(llama, machine, tmp_path, monkeypatch, ranks):
    machine(*["l4"] * ranks)
    (tmp_path / "sitecustomize.py").write_text(NOTING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    told, settings = Activities(), [llama.override, "backend=tensorrt", "dtype=float32", f"parallel.tp={ranks}"]
    with pipeline.load(settings, observer=told) as engine:
        assert engine.generate([[1, 9]], max_new_tokens=2)[0].token_ids == llama.generate([1, 9], 2)
    assert [activity.split()[0] for activity in told.heard[-3:]] == ["starting", "loading", "warming"]
    logs = [log.read_text() for log in Path("outputs/runs").glob("*/logs/rank*.log")]
    assert [re.findall(r"exit: (\w+)", log) for log in logs] == [["Python"]] * ranks
