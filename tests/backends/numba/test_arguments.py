"""Python's values reach a kernel in the types that its struct declares."""

import numpy as np
import pytest

from pipeline.backends.numba.activations import rows_of
from pipeline.backends.numba.arguments import ScaleArgs
from pipeline.backends.numba.program import KernelProgram, shared_pool


def scaled(x, factor):
    out = np.zeros(x.shape, np.float32)
    program = KernelProgram(shared_pool(1))
    program.add_kernel(ScaleArgs(rows_of(x), rows_of(out), factor, cap=0))
    program.run()
    return out


@pytest.mark.parametrize("factor", [3, 3.0, np.float32(3)])
def test_any_number_may_stand_for_a_float(factor):
    assert scaled(np.ones((1, 2), np.float32), factor).tolist() == [[3, 3]]


def test_an_array_of_another_type_is_rejected():
    with pytest.raises(AssertionError):
        scaled(np.ones((1, 2), np.float64), 3.0)
