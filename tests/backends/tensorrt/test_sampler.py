"""Triton really compiles the sampling kernels for each GPU that TensorRT runs on. test_cuda.py launches them."""

import re

import pytest

from pipeline.backends.tensorrt.sampler import compile_kernel
from pipeline.runtime.sampling_launches import SamplingKernels


@pytest.mark.long
@pytest.mark.parametrize("sm", [75, 86, 100, 121])
def test_a_kernel_needs_only_what_the_launch_gives_it(sm):
    for launch in SamplingKernels(151936).all:
        compiled = compile_kernel(launch, sm)
        parameters = re.findall(rf"\.param (\.\w+) .*{compiled.name}_param_\d", compiled.asm["ptx"])
        assert parameters == [".u64"] * (len(launch.buffers) + 2)
        assert (compiled.metadata.global_scratch_size, compiled.metadata.profile_scratch_size) == (0, 0)
        assert compiled.metadata.num_warps == launch.num_warps
        assert compiled.metadata.shared <= 48 * 1024  # more would have to be asked for
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
