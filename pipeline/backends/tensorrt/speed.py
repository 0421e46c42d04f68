"""What the speed forecast needs to know of a TensorRT engine's steps."""

from pipeline.backends.tensorrt.profiles import cache_length, slices_kv_cache, span_for
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.step_profile import StepProfile


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns a profile in which attention reads masked positions too, since TensorRT takes a mask and no lengths."""
    whole = cache_length(engine)
    profile = StepProfile(attended_positions=lambda _: whole, revision=1)
    if not slices_kv_cache(engine.limits):
        return profile
    # The span is read, written to a copy, and read again.
    return profile._replace(attended_positions=lambda longest: span_for(longest, whole), cache_passes=3)
