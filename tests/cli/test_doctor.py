"""`pipeline doctor --deep`, on the CPU and on the stand-ins."""

import json
import os
import re
from pathlib import Path

import pytest

from pipeline.api import trials
from tests.conftest import command
from tests.problems import only_problem
from tests.trtllm import toolchain as toolchain

# Each spoils what the stand-in GPU hands back, in the ranks only.
SPOILED = """
import os, sys
if "pipeline.worker" in sys.orig_argv:
    import numpy as np
    from tensorrt import device

    real = device.cudart.cudaMemcpyAsync

    def cudaMemcpyAsync(target, source, nbytes, kind, stream):
        status = real(target, source, nbytes, kind, stream)
        if kind == device.Kind.cudaMemcpyDeviceToHost:
            data = device.view(target, nbytes, "host")
            def spoil():
                {}
            device.enqueue(stream, spoil)
        return status

    device.cudart.cudaMemcpyAsync = cudaMemcpyAsync
"""


@pytest.fixture
def deep(cli, monkeypatch):
    def call(*layouts, code=0):
        monkeypatch.setattr(trials, "LAYOUTS", {name: trials.LAYOUTS[name] for name in ("tp1", *layouts)})
        outcome = cli("doctor", "--deep", "--json", code=code)
        facts = json.loads(outcome.out)
        found = {
            f"{each['backend']} {each['layout']}": f"{each['status']} {each['detail']}" for each in facts["trials"]
        }
        report = Path(facts["report"]).read_text()
        assert all(each["detail"] in report for each in facts["trials"])
        return found, report

    return call


def add_to_path(monkeypatch, files):
    Path("packages").mkdir()
    for name, text in files.items():
        Path("packages", name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(Path("packages").resolve()), prepend=os.pathsep)


@pytest.mark.long
def test_every_layout_runs_on_the_cpu_without_torch_or_the_users_presets(monkeypatch):
    add_to_path(monkeypatch, {"torch.py": "raise SystemExit('torch was imported')"})
    Path("packages/torch.dist-info").mkdir()
    Path("packages/torch.dist-info/METADATA").write_text("Name: torch\nVersion: 2.6.0\n")
    Path("conf/dtype").mkdir(parents=True)
    Path("conf/dtype/float16.yaml").write_text("compute: nonsense")
    shown = command("doctor", "--deep", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).out
    (report,) = Path("outputs/doctor").glob("*/*")
    assert shown.endswith(f"Report: {report}\n")
    rows = [line.split(maxsplit=3) for line in report.read_text().partition("default CPU backend\n")[2].splitlines()]
    on_cpu = [[backend, layout, "passed"] for backend in ("numba", "onnxruntime") for layout in trials.LAYOUTS]
    assert [row[:3] for row in rows[:8]] == on_cpu
    assert {row[2] for row in rows[8:]} == {"skipped"}
    reasons = {row[0]: row[3] for row in rows[8:]}
    assert "2.6.0" in reasons.pop("torch")
    assert "backend.command=vllm" in reasons.pop("vllm")
    assert {reason[:22] for reason in reasons.values()} == {"It runs only on a GPU."}


@pytest.mark.long
def test_the_torch_backend_is_proved_on_the_cpu(deep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found, _ = deep()
    assert found["torch tp1"].startswith("passed logits differ by")


@pytest.mark.long
def test_a_gpu_is_proved_and_what_it_cannot_run_is_skipped(machine, deep):
    machine("l4").with_torch(cuda=None)
    found, report = deep("pp2")
    assert found["tensorrt tp1"].startswith("passed logits differ by")
    assert re.match(r"skipped .*2 ranks.* 1 GPU", found["tensorrt pp2"])
    assert re.match(r"skipped .*TensorRT-LLM 1\.2\.0", found["trtllm all"])
    assert ("NVIDIA L4 (sm89)" in report, "580.65.06" in report, "GPU-0f3" in report) == (True, True, False)


@pytest.mark.parametrize(
    ("gpus", "usable"), [(("v100", "l4"), [1]), (("l4", "v100"), [0]), (("l4", "l4"), [0, 1]), (("v100", "v100"), [])]
)
def test_each_gpu_is_judged_by_itself(cli, machine, gpus, usable):
    machine(*gpus).with_torch()
    facts = json.loads(cli("doctor", "--json").out)
    for name in ("tensorrt", "torch"):
        assert facts["usable_gpus"][name] == usable
        assert len(facts["lacking"][name]) == (0 if usable else 1)
    assert (f"ready with launch.devices={usable}" in cli("doctor").out) == (len(usable) == 1)


@pytest.mark.long
def test_the_trials_run_on_the_gpus_that_the_backend_can_use(machine, deep):
    machine("v100", "l4").with_torch(cuda=None)
    found, _ = deep("pp2")
    assert found["tensorrt tp1"].startswith("passed")
    assert found["tensorrt pp2"].startswith("skipped")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("if nbytes > 4096: data.view(np.float32)[:] *= 1.05", "5.0e-02 (limit 2e-02) · 24 of 24 tokens"),
        pytest.param("if nbytes > 4096: data.view(np.float32)[0] = np.nan", "by nan", marks=pytest.mark.slow),
        ("if nbytes == 16: data[:8] = data[8:]", "e-04 (limit 2e-02)"),  # one row gets the other's token
    ],
)
@pytest.mark.long
def test_an_engine_that_computes_something_else_is_wrong(machine, deep, monkeypatch, fault, said):
    machine("l4").with_torch(cuda=None)
    add_to_path(monkeypatch, {"sitecustomize.py": SPOILED.format(fault)})
    found, _ = deep(code=3)
    assert (found["tensorrt tp1"].split()[0], said in found["tensorrt tp1"]) == ("wrong", True), found


def test_a_failure_is_reported_without_the_secrets_that_it_quotes(machine, deep, monkeypatch):
    machine("l4").with_torch(cuda=None)
    monkeypatch.setenv("NGC_API_KEY", "s3cret-value")
    fault = "raise RuntimeError(os.environ['NGC_API_KEY'] + ' at http://me:pa55word@localhost')"
    add_to_path(monkeypatch, {"sitecustomize.py": SPOILED.format(fault)})
    found, report = deep(code=1)
    assert found["tensorrt tp1"].startswith("failed")
    assert ("*** at http://***@localhost" in report, "s3cret" in report, "pa55" in report) == (True, False, False)
    assert list(Path("outputs/doctor").glob("*/work/outputs/runs/*/logs/*"))


@pytest.mark.slow
def test_every_backend_and_layout_passes_on_the_stand_ins(toolchain, machine, deep):
    toolchain.allow_spawning()
    machine.with_torch(cuda=None)  # PyTorch has no stand-in GPU
    found, report = deep("tp2", "pp2", "tp2pp2")
    assert re.match(r"skipped .*PyTorch .*without CUDA", found.pop("torch all"))
    assert re.match(r"skipped .*backend.command", found.pop("vllm all"))
    assert [said.split()[0] for said in found.values()] == ["passed"] * 20, report


def test_only_doctor_goes_deep(refused):
    assert "doctor" in only_problem(refused("plan", "--deep"), subject="--deep").cause
