"""What the speed forecast needs to know of this backend's steps. docs/forecast.md says where each constant is from."""

from pipeline.backends.torch import formats
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.step_profile import Coverage, GpuKernels, HostWork, StepProfile

_KERNELS = GpuKernels(bandwidth_share=0.93, peak_share=0.68, passes=22, layer_s=30e-6, overlap=0.8, attention_rate=0.33)
_FOUR_BIT_WEIGHT_RATE = 0.66
_HOST_STEP_S = 1e-3
_MEASURED = Coverage(gpus=("h100",), precisions=("float16", "bfloat16", "fp8", "int8", "int4"))


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns a profile with a paged cache, mixed steps, and the host's work hidden behind the GPU's."""
    kernels = _KERNELS
    if engine.precision != engine.checkpoint.dtype and not formats.quantizes_activations(engine):
        kernels = kernels._replace(dequantizes_weights=True)
    if engine.precision in ("int4", "mxfp4"):
        kernels = kernels._replace(weight_rate=_FOUR_BIT_WEIGHT_RATE)
    host = HostWork(step_s=_HOST_STEP_S, overlapped=engine.parallel.pp == 1)
    return StepProfile(mixes_prompts=True, host=host, kernels=kernels, measured=_MEASURED)
