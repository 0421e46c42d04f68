"""Elementary functions of vectors, each within a few units in the last place of 1. All pass a NaN on."""

import math

from pipeline.backends.numba.kernels.language import jit
from pipeline.backends.numba.kernels.vectors import Vector, fma, from_bits, maximum, minimum, to_bits, where

# Adding this to a float of magnitude below 2**22 rounds it to an integer, which is then in the sum's low bits.
ROUNDER = 1.5 * 2**23
_MIN_EXPONENT = -87.0  # a lower one would give a subnormal, on which some processors are very slow
_MAX_EXPONENT = 89.0  # this gives a power of two that is infinite
_LOG2_E = math.log2(math.e)
# The logarithm of 2, as a part whose small multiples are exact in float32, and the rest.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF = math.sqrt(0.5)
_GELU_TANH_SCALE = math.sqrt(2 / math.pi)


@jit
def magnitude_bits(x: Vector) -> Vector:
    """Returns the bits of |x|. As integers they are ordered as the floats are, with NaN above infinity."""
    return to_bits(x) & 0x7FFFFFFF


@jit
def exp(x: Vector) -> Vector:
    """Returns e ** x, or 0 where that is too small for a normal float32. It is infinite from about 88.4 on."""
    clamped = minimum(_MAX_EXPONENT, maximum(_MIN_EXPONENT, x))
    # e ** x = 2 ** n * e ** r, where r is small enough for a short Taylor series.
    rounded = fma(clamped, _LOG2_E, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, clamped))
    series = fma(r, 1 / 5040, 1 / 720)
    series = fma(r, series, 1 / 120)
    series = fma(r, series, 1 / 24)
    series = fma(r, series, 1 / 6)
    series = fma(r, series, 1 / 2)
    series = fma(r, series, 1.0)
    series = fma(r, series, 1.0)
    power_of_two = from_bits((to_bits(rounded) + 127) << 23)
    return where(x < _MIN_EXPONENT, 0.0, series * power_of_two)


@jit
def times_sigmoid(x: Vector, logit: Vector) -> Vector:
    """Returns x * sigmoid(logit)."""
    return x / (1.0 + exp(0.0 - logit))


@jit
def soft_cap(x: Vector, cap: float) -> Vector:
    """Returns cap * tanh(x / cap)."""
    return cap - (2 * cap) / (1.0 + exp(x * (2 / cap)))


@jit
def gelu(x: Vector) -> Vector:
    """Returns x times the normal distribution function of x, by formula 7.1.26 of Abramowitz and Stegun."""
    z = from_bits(magnitude_bits(x)) * _SQRT_HALF
    t = 1.0 / fma(z, 0.3275911, 1.0)
    series = fma(t, 1.061405429, -1.453152027)
    series = fma(t, series, 1.421413741)
    series = fma(t, series, -0.284496736)
    series = fma(t, series, 0.254829592)
    tail = 0.5 * t * series * exp(0.0 - z * z)
    return x * where(x < 0.0, tail, 1.0 - tail)


@jit
def gelu_tanh(x: Vector) -> Vector:
    """Returns GELU's approximation by tanh."""
    return times_sigmoid(x, (2 * _GELU_TANH_SCALE) * fma(0.044715 * x * x, x, x))
