"""What the speed forecast needs to know of this backend's steps, beside the probe's times."""

from pipeline.backends.numba.formats import BFLOAT12
from pipeline.backends.numba.memory import float_dtype
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.sizes import DTYPE_BITS
from pipeline.spec.step_profile import NUMPY_SAMPLING, CpuAllReduce, StepProfile

# An all-reduce leaves the kernels for Python, gathers the ranks' rows through shared memory, and adds them in numpy.
# Both figures are estimates, so the forecast of a split model has the wider range.
_ALL_REDUCE = CpuAllReduce(latency_s=20e-6, value_s=1e-9)


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns a profile in which prompts share steps with decoding, and numpy samples between two steps."""
    dtype = "float32" if engine.precision == "fp8" else float_dtype(engine)  # FP8 is stored dequantized
    # Only the build finds out whether a bfloat16 matrix fits 12 bits, but a dense one nearly always does.
    float_bits = BFLOAT12.bits if dtype == "bfloat16" else DTYPE_BITS[dtype]
    return StepProfile(
        evicts_beyond_window=True,  # attention skips the older blocks. That the pool keeps them takes no time
        mixes_prompts=True,
        host=NUMPY_SAMPLING,
        cpu_float_bits=float_bits,
        cpu_all_reduce=_ALL_REDUCE,
    )
