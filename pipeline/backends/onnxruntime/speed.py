"""What the speed forecast needs to know of an ONNX Runtime engine's steps, beside the probe's times."""

from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.step_profile import NUMPY_SAMPLING, StepProfile


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns a profile in which numpy samples the whole batch between two steps."""
    return StepProfile(host=NUMPY_SAMPLING)
