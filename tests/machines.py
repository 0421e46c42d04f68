"""Machines with GPUs, for this process and the ones that it starts, from the stand-ins in standins/gpu."""

import json
import os
import sys
from pathlib import Path

import pytest

STANDINS = Path(__file__).parent / "standins" / "gpu"
GPUS = {
    "l4": {"name": "NVIDIA L4", "sm": 89, "gib": 22.5},
    "l40s": {"name": "NVIDIA L40S", "sm": 89, "gib": 45},
    "rtx3090": {"name": "NVIDIA GeForce RTX 3090", "sm": 86, "gib": 24},
    "t4": {"name": "Tesla T4", "sm": 75, "gib": 15},
    "v100": {"name": "Tesla V100", "sm": 70, "gib": 16},
    "a100": {"name": "NVIDIA A100", "sm": 80, "gib": 80},
    "h100": {"name": "NVIDIA H100", "sm": 90, "gib": 79.6},
    "busy_h100": {"name": "NVIDIA H100", "sm": 90, "gib": 79.6, "used_gib": 50},
    "full_h100": {"name": "NVIDIA H100", "sm": 90, "gib": 79.6, "used_gib": 70},
    "b200": {"name": "NVIDIA B200", "sm": 100, "gib": 179},
    "gb10": {"name": "NVIDIA GB10", "sm": 121, "gib": 119, "unified": True},
    "mig": {"name": "NVIDIA A100", "sm": 80, "gib": 80, "slices": [20, None, 10]},
    "mig_unused": {"name": "NVIDIA A100", "sm": 80, "gib": 80, "slices": []},
}


class Machine:
    def __init__(self, folder, monkeypatch):
        self._packages, self._trace, self._monkeypatch = folder / "packages", folder / "trace.jsonl", monkeypatch
        self._packages.mkdir(parents=True)
        for path in (STANDINS, self._packages):
            monkeypatch.syspath_prepend(path)
            monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
        monkeypatch.setenv("STANDIN_TRACE", str(self._trace))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def __call__(self, *gpus, tensorrt="11.4.0.106", nccl="2.28.3", driver="580.65.06", cuda=13000, also=(), **quirks):
        """`also` has the versions of other distributions, which hide the installed ones."""
        described = {"gpus": [GPUS[name] for name in gpus], "driver": driver, "cuda": cuda, **quirks}
        self._monkeypatch.setenv("STANDIN_MACHINE", json.dumps(described))
        self._trace.write_text("")
        for name, version in {"tensorrt": tensorrt, "nvidia_nccl_cu13": nccl, **dict(also)}.items():
            self._describe(name, version)
        return self

    def with_torch(self, version="2.11.0", cuda="13.0"):
        """Only its metadata, which is all that planning reads. `import torch` still finds the real one."""
        self._describe("torch", version)
        (self._packages / "torch").mkdir(exist_ok=True)
        (self._packages / "torch" / "version.py").write_text(f"cuda: Optional[str] = {cuda!r}\n")
        return self

    def _describe(self, name, version):
        (info := self._packages / f"{name}.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if version is None:
            (info / "METADATA").unlink()
            info.rmdir()

    def events(self, name=None):
        events = map(json.loads, self._trace.read_text().splitlines())
        return [event for event in events if name in (None, event["event"])]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine("l4", "l4") makes this one a machine with two L4s and TensorRT."""
    sys.modules.pop("pynvml", None)
    yield Machine(tmp_path / "machine", monkeypatch)
    sys.modules.pop("pynvml", None)
