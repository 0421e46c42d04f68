"""Which GPUs are found, with how much memory, and which extra suits their driver."""

import ast
import json
import re
import subprocess
import sys
import tomllib

import pytest

import pipeline
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import host_memory_bytes
from tests.conftest import ROOT
from tests.machines import STANDINS

GIB = 2**30
CU12 = {"cuda_bindings": "12.9.8", "tensorrt_cu12": "11.4.0.106"}
DRIVERS = {580: 13000, 570: 12080, 535: 12020, 525: 12000, 470: 11040}


@pytest.mark.parametrize(
    ("cards", "mask", "seen"),
    [
        (["l4", "a100"], None, [("L4", 22.5), ("A100", 80)]),
        (["mig"], None, [("A100 MIG 2g.20gb", 20)]),
        (["mig"], "0", [("A100 MIG 2g.20gb", 20)]),
        (["mig"], "MIG-2c7-0", [("A100 MIG 1g.10gb", 10)]),
        (["mig"], "MIG-2c7-0,MIG-0c7-0", [("A100 MIG 1g.10gb", 10)]),
        (["a100", "mig"], None, [("A100 MIG 2g.20gb", 20)]),
        (["mig", "a100"], "1", [("A100", 80)]),
        (["mig_unused", "a100"], "1", [("A100", 80)]),
        (["gb10"], None, [("GB10", host_memory_bytes() / GIB)]),
    ],
)
def test_a_gpu_has_the_memory_that_cuda_can_use(machine, monkeypatch, cards, mask, seen):
    machine(*cards)
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert [(gpu.name.removeprefix("NVIDIA "), gpu.memory / GIB) for gpu in survey_gpus().gpus] == seen


def test_a_plan_is_for_the_slice(machine, llama):
    machine("mig")
    plan = pipeline.plan([llama.override])
    assert (plan.engine.backend, plan.device.sm, plan.device.memory, plan.device.count) == ("tensorrt", 80, 20 * GIB, 1)
    machine("mig_unused")
    assert "MIG" in pipeline.plan([llama.override]).notes[0]


@pytest.mark.parametrize(
    ("preset", "sm", "mib"),
    [("t4", 75, 14_930), ("a10g", 86, 22_587), ("a100_80gb", 80, 81_038), ("b200", 100, 182_631)],
)
def test_a_preset_holds_no_more_than_cuda_reports(llama, preset, sm, mib):
    device = pipeline.plan([llama.override, f"hardware={preset}"]).device
    assert (device.sm, mib - 11 < device.memory / 2**20 <= mib) == (sm, True)


@pytest.mark.parametrize(
    ("driver", "installed", "said"),
    [
        (580, {}, None),
        (580, {"also": CU12}, None),
        (535, {"also": CU12}, None),
        (570, {}, r"570\.1.*CUDA 12\.8.*CUDA 13\.0.*'\.\[tensorrt-cu12\]'"),
        (570, {"tensorrt": None}, r"'\.\[rtx-cu12\]'"),
        (525, {"also": CU12}, r"CUDA 12\.2.*525\.1.* 535"),
        (470, {}, r"470\.1.* 535"),
    ],
)
def test_the_extra_that_fits_the_driver_is_named(machine, cli, refusal, llama, driver, installed, said):
    machine("l4", driver=f"{driver}.1", cuda=DRIVERS[driver], **installed)
    lacking = json.loads(cli("doctor", "--json").out)["lacking"]["tensorrt"]
    if not said:
        assert (lacking, pipeline.plan([llama.override]).engine.backend) == ([], "tensorrt")
        return
    asked = (llama.override, "backend=tensorrt")
    for text in (lacking[0], cli("plan", llama.override).out, refusal("plan", *asked)):
        assert re.search(said, text)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert "cuda-bindings>=12.9,<13" in extras[re.search(r"'\.\[(.*)\]'", lacking[0])[1]]


def test_the_stand_in_has_only_what_nvml_has():
    tree = ast.parse((STANDINS / "pynvml.py").read_text())
    names = {getattr(node, "name", None) or getattr(node, "id", "") for node in ast.walk(tree)}
    names = sorted(name for name in names if name.lower().startswith("nvml"))
    assert "nvmlDeviceGetMigMode" in names
    subprocess.run([sys.executable, "-c", f"from pynvml import {', '.join(names)}"], check=True)
