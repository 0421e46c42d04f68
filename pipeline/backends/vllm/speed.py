"""What the speed forecast needs to know of vLLM. It has not been timed on a GPU, so its ranges are the wide ones."""

from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.step_profile import TENSORRT_LLM, Coverage, StepProfile

# The first GPUs that multiply in each type.
_NATIVE_MIN_SM = {"fp8": 89, "fp4": 100, "mxfp4": 100, "nvfp4": 100}

# vLLM schedules as TensorRT-LLM does and shares many of its kernels, so it borrows the constants fitted to that.
_PROFILE = TENSORRT_LLM._replace(evicts_beyond_window=True, measured=Coverage())


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns how vLLM spends a step."""
    return _PROFILE


def activation_dtype(engine: EngineSpec) -> str:
    """Returns "fp8" where the GPU multiplies by the quantized weights as they are, and else the compute dtype.

    Products in FP4 are counted at FP8's rate. On an older GPU, Marlin's kernels multiply in 16 bits.
    """
    min_sm = _NATIVE_MIN_SM.get(engine.precision)
    if min_sm and engine.target and engine.target.sm >= min_sm:
        return "fp8"
    return engine.checkpoint.dtype
