"""What the speed forecast needs to know of an ONNX Runtime engine's steps, beside the probe's times."""

from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.step_profile import HostWork, StepProfile

# Sampling's time for each logit. On one AVX-512 core it is 0.9 ns with a temperature alone, and 1.6 with top_p too.
_SAMPLED_LOGIT_S = 1.5e-9


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns a profile in which numpy samples the whole batch between two steps."""
    return StepProfile(host=HostWork(sampled_logit_s=_SAMPLED_LOGIT_S))
