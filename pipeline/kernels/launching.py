"""Programmatic dependent launch (PDL): from sm90 on, a kernel starts while the one before it is still running.

A decode step is hundreds of short kernels, so the gaps between them would otherwise take a tenth of its time.
"""

from functools import cache

import triton
import triton.language as tl

_PDL_SM = 90


@cache
def current_sm() -> int:
    """Returns the compute capability of this process's GPU, such as 90, or 0 in Triton's interpreter."""
    if triton.knobs.runtime.interpret:
        return 0
    return int(triton.runtime.driver.active.get_current_target().arch)


def pdl_options() -> dict[str, bool]:
    """Returns the arguments for launching a kernel that calls `wait_for_inputs`."""
    if current_sm() >= _PDL_SM:
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Waits until earlier kernels have finished, and lets the next one start. Does nothing without PDL.

    Before this, a kernel may read only what never changes, such as weights, and may write nothing.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
