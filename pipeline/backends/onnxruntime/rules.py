"""The CPU backend takes any model and layout."""

from importlib.metadata import version

from msgspec.structs import replace

from pipeline.config.compose import Config
from pipeline.config.schema import Settings
from pipeline.planning.backends import Rules
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import Device


def describe(engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
    # Raise "builder" whenever the same inputs would give another graph.
    return replace(engine, versions={"format": "1", "builder": "1", "onnxruntime": version("onnxruntime")})


def check(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    for key in ("backend.library", "backend.cuda_graphs", "backend.options", "launch.devices", "hardware.count"):
        if config.stated(key):
            findings.notes.append(f"{config.cite(key)} has no effect on a CPU.")
    if (dtype := engine.checkpoint.dtype) != "float32":
        findings.notes.append(f"On a CPU, weights are stored as {dtype} and computed in float32.")


RULES = Rules(describe, check)
