"""What the speed forecast needs to know of this backend's steps. docs/internals/forecast.md has its measured error."""

from pipeline.backends.torch import formats
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.step_profile import Coverage, GpuKernels, HostWork, StepProfile

# Each constant was set on an H100, from the measurement that its comment names.
_KERNELS = GpuKernels(
    bandwidth_share=0.93,  # the times of a layer's products at one row, and of decode attention
    layer_s=30e-6,  # Llama 2 7B in float16, one request
    peak_share=0.68,  # Mistral 7B, 1,024 requests at once, 128 tokens in and out
    passes=22,  # the profile of that run
    overlap=0.8,  # the products' times at 128 and 256 rows
    attention_rate=0.33,  # the attention kernel's times
)
_FOUR_BIT_WEIGHT_RATE = 0.66  # Llama 2 7B in int4, one request
_HOST_STEP_S = 1e-3  # Pythia-14M's time for a token, taken to be all the host's
_MEASURED = Coverage(gpus=("h100",), precisions=("float16", "bfloat16", "fp8", "int8", "int4"))


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns a profile with a paged cache, mixed steps, and the host's work hidden behind the GPU's."""
    kernels = _KERNELS
    if engine.precision != engine.checkpoint.dtype and not formats.quantizes_activations(engine):
        kernels = kernels._replace(dequantizes_weights=True)  # its cost follows the products' times at 16 to 512 rows
    if engine.precision in ("int4", "mxfp4"):
        kernels = kernels._replace(weight_rate=_FOUR_BIT_WEIGHT_RATE)
    host = HostWork(step_s=_HOST_STEP_S, overlapped=engine.parallel.pp == 1)
    return StepProfile(mixes_prompts=True, host=host, kernels=kernels, measured=_MEASURED)
