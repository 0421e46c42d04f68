"""The rules of `backend=vllm`: the models, weights and options that it loads correctly."""

from pipeline.config import Config
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings


def check_plan(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """Adds the problems, obstacles and notes for the model, its weights and the options."""
