"""The kernels' elementary functions, against numpy, scipy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

from pipeline.backends.numba import arguments
from pipeline.backends.numba.activations import rows_of
from pipeline.backends.numba.program import KernelProgram, shared_pool

EPS = np.finfo(np.float32).eps
_MAGNITUDES = np.concatenate([[0, 1e-45, 3.4e38], np.geomspace(1e-38, 1e38, 2001), np.linspace(0, 110, 50_001)])
FINITE = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(np.float32)
EXACT = FINITE.astype(np.float64)
NOT_FINITE = np.array([np.nan, np.inf, -np.inf], np.float32)


def apply_kernel(args_type, x, *constants):
    """Returns the output of a kernel that takes one row, and checks that it writes nothing past the row's end."""
    out = np.full((1, len(x) + 32), 7, np.float32)
    program = KernelProgram(shared_pool(1))
    program.add_kernel(args_type(rows_of(x[None]), rows_of(out[:, : len(x)]), *constants))
    program.run()
    assert (out[0, len(x) :] == 7).all()
    return out[0, : len(x)]


@pytest.mark.parametrize(
    ("name", "gate"),
    [
        ("SILU", special.expit),
        ("GELU", special.ndtr),
        ("GELU_NEW", lambda x: special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))),
        ("RELU", lambda x: x > 0),
    ],
)
def test_activations(name, gate):
    kind = arguments.ActivationKind[name]
    error = np.abs(apply_kernel(arguments.ActivateArgs, FINITE, kind, False) - EXACT * gate(EXACT))
    assert (error <= 4 * EPS * np.abs(EXACT) + 1e-44).all()
    assert error[EXACT < -30].max() < 1e-9  # however large the input is

    from_nan, from_infinity, _ = apply_kernel(arguments.ActivateArgs, NOT_FINITE, kind, False)
    assert np.isnan(from_nan)
    assert from_infinity == np.inf


@pytest.mark.parametrize("cap", [0.5, 30.0, 50.0])
def test_soft_cap(cap):
    capped = apply_kernel(arguments.ScaleArgs, FINITE, 1.0, cap)
    np.testing.assert_allclose(capped, cap * np.tanh(EXACT / cap), rtol=0, atol=3 * EPS * cap)
    assert np.abs(capped).max() <= cap
    np.testing.assert_array_equal(apply_kernel(arguments.ScaleArgs, NOT_FINITE, 1.0, cap), [np.nan, cap, -cap])


@pytest.mark.parametrize("scale", [2.0**-90, 1.0, 2.0**119])
def test_fp8_rounding_at_every_level_and_tie(scale):
    levels = np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    levels = levels[levels <= 256]
    ties = (levels[:-1] + levels[1:]) / 2
    magnitudes = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, 999)])
    x = np.concatenate([magnitudes, -magnitudes])
    expected = x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(apply_kernel(arguments.RoundToFp8Args, x * scale), expected * scale)


def test_fp8_rounding_keeps_zeros_and_passes_on_what_is_not_finite():
    assert not apply_kernel(arguments.RoundToFp8Args, np.zeros(5, np.float32)).any()
    for value in NOT_FINITE:
        assert np.isnan(apply_kernel(arguments.RoundToFp8Args, np.array([1, value], np.float32))[1])


@pytest.mark.long
def test_exp():
    """No kernel gives the function's own result, so Numba compiles a loop around it."""
    import numba

    from pipeline.backends.numba.kernels import functions, vectors

    @numba.cfunc("void(CPointer(float32), int64)", error_model="numpy")
    def exp_in_place(x, size):
        for i in range(size):
            vectors.store(x + i, functions.exp(vectors.load(x + i, 1)), 1)

    def exp(x):
        out = x.copy()
        exp_in_place.ctypes(np.ctypeslib.as_ctypes(out), len(out))
        return out

    in_range = np.abs(FINITE) <= 87
    np.testing.assert_allclose(exp(FINITE[in_range]), np.exp(EXACT[in_range]), rtol=2 * EPS)
    assert not exp(FINITE[FINITE < -87]).any()
    assert (exp(FINITE[FINITE > 87]) > 6e37).all()
    assert exp(np.zeros(1, np.float32)) == 1
    np.testing.assert_array_equal(exp(NOT_FINITE), [np.nan, np.inf, 0])
