"""What the speed forecast needs to know of this backend's steps."""

from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.step_profile import HostWork, StepProfile


def step_profile(engine: EngineSpec) -> StepProfile:
    """Returns a profile with a paged cache, mixed steps, and the host's work hidden behind the GPU's."""
    host = HostWork(overlapped=engine.parallel.pp == 1)
    return StepProfile(mixes_prompts=True, host=host)
