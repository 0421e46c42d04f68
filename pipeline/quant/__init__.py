"""Quantization: how many bits each weight gets, and rounding weights in groups of input channels."""

from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec, Shard, Span

# How a group's levels map to weights:
#   offset    asymmetric: each group has a zero point of its own
#   signed    symmetric about the middle level, with a scale that may be negative
#   positive  symmetric about the middle level, with a scale above zero
Grid = Literal["offset", "signed", "positive"]

FP8_MAX = 448.0

_WEIGHTS_PER_CHUNK = 2**16  # so that the search stays in the processor's cache
# The scales that the search tries: each spreads a group's range over this many more steps than usual.
_EXTRA_STEPS = (0.0, -0.5, 0.5, 1.0, 1.5, 2.0)
_MIN_SCALE = 2.0**-24  # the smallest that float16 can hold


class QuantizedMatrix(NamedTuple):
    """A matrix in groups of equal size. Each weight is (level - zero point) × scale."""

    levels: Array  # uint8 or float8 [out, groups, group size]; the last group is padded
    scales: Array  # [out, groups]
    zero_points: Array  # uint8 [out, groups]

    def dequantized(self) -> Array:
        """Returns the weights in float32, with the last group's padding."""
        steps = self.levels.astype(np.float32) - self.zero_points[..., None]
        weights: Array = (steps * self.scales[..., None].astype(np.float32)).reshape(len(steps), -1)
        return weights


def quantize(
    weight: Array, bits: int, group_size: int, *, grid: Grid, search: bool, scale_type: Any = np.float32
) -> QuantizedMatrix:
    """Returns `weight`, which is [out, in], rounded to integers of `bits` bits in groups of input channels.

    With `search`, each group tries several scales, and gets the one that leaves the least squared error.
    """
    num_rows, num_columns = weight.shape
    num_groups = -(-num_columns // group_size)
    max_level = 2**bits - 1
    result = QuantizedMatrix(
        np.empty((num_rows, num_groups, group_size), np.uint8),
        np.empty((num_rows, num_groups), scale_type),
        np.empty((num_rows, num_groups), np.uint8),
    )

    rows_per_chunk = max(1, _WEIGHTS_PER_CHUNK // num_columns)
    for start in range(0, num_rows, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        chunk = np.zeros((min(rows_per_chunk, num_rows - start), num_groups * group_size), np.float32)
        chunk[:, :num_columns] = weight[rows]
        # One group to a column: numpy reduces across rows much faster than along short ones.
        groups = np.ascontiguousarray(chunk.reshape(-1, group_size).T)

        scales, zero_points = _fit_scales(groups, max_level, grid, search)
        if grid == "positive":
            scales = np.maximum(scales, _MIN_SCALE)
        scales = scales.astype(scale_type).astype(np.float32)  # the levels must fit the scale as it is stored
        with np.errstate(invalid="ignore"):  # a NaN weight makes its scale NaN, and evaluation then fails
            levels = (_round_to_steps(groups, scales, zero_points, max_level) + zero_points).astype(np.uint8)

        result.levels[rows] = levels.T.reshape(-1, num_groups, group_size)
        result.scales[rows] = scales.reshape(-1, num_groups)
        result.zero_points[rows] = zero_points.reshape(-1, num_groups)
    return result


def quantize_fp8(weight: Array, scale_type: Any) -> QuantizedMatrix:
    """Returns `weight`, which is [out, in], rounded to FP8 (e4m3) with one scale for each output channel."""
    import ml_dtypes  # takes longer to import than numpy, and planning never needs it

    levels = np.empty(weight.shape, ml_dtypes.float8_e4m3fn)
    scales = np.empty((len(weight), 1), scale_type)
    rows_per_chunk = max(1, _WEIGHTS_PER_CHUNK // weight.shape[1])
    for start in range(0, len(weight), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        chunk = weight[rows].astype(np.float32)
        scales[rows] = np.maximum(np.abs(chunk).max(axis=1, keepdims=True) / FP8_MAX, _MIN_SCALE)
        # A cast to FP8 gives NaN beyond its range, so the values are clipped first.
        levels[rows] = np.clip(chunk / scales[rows].astype(np.float32), -FP8_MAX, FP8_MAX)
    return QuantizedMatrix(levels[:, None], scales, np.zeros(scales.shape, np.uint8))


def _fit_scales(groups: Array, max_level: int, grid: Grid, search: bool) -> tuple[Array, Array]:
    """Returns a scale and a zero point for each column of `groups`."""
    low = np.minimum(groups.min(axis=0), 0)
    high = np.maximum(groups.max(axis=0), 0)
    best_scales, best_zero_points = _scales_for_range(low, high, max_level, grid, extra_steps=0.0)
    if not search:
        return best_scales, best_zero_points

    # Each candidate decides the levels, and least squares then gives the best scale for those levels.
    best_gain = np.zeros_like(low)
    for extra_steps in _EXTRA_STEPS:
        scales, zero_points = _scales_for_range(low, high, max_level, grid, extra_steps)
        steps = _round_to_steps(groups, scales, zero_points, max_level)
        correlation = np.einsum("ij,ij->j", steps, groups)
        fitted_scales = _divide_or_zero(correlation, np.einsum("ij,ij->j", steps, steps))
        gain = correlation * fitted_scales  # the fall in squared error, against weights of zero
        is_better = gain > best_gain
        best_gain = np.where(is_better, gain, best_gain)
        best_scales = np.where(is_better, fitted_scales, best_scales)
        best_zero_points = np.where(is_better, zero_points, best_zero_points)
    return best_scales, best_zero_points


def _scales_for_range(low: Array, high: Array, max_level: int, grid: Grid, extra_steps: float) -> tuple[Array, Array]:
    """Returns the scales and zero points that spread each group's range over the levels and `extra_steps` more."""
    if grid == "offset":
        scales = (high - low) / (max_level + extra_steps)
        zero_points = np.rint(max_level / 2 - _divide_or_zero(high + low, 2 * scales))
        return scales, np.clip(zero_points, 0, max_level)

    middle = np.full_like(low, (max_level + 1) // 2)
    if grid == "signed":  # there is one more level below the middle than above, so the largest weight goes below
        return np.where(high > -low, -high, -low) / (middle + extra_steps / 2), middle
    return np.maximum(-low / (middle + extra_steps / 2), high / (middle - 1 + extra_steps / 2)), middle


def _round_to_steps(groups: Array, scales: Array, zero_points: Array, max_level: int) -> Array:
    """Returns each weight's nearest level less its zero point, as floats."""
    steps: Array = np.rint(groups * _divide_or_zero(np.ones_like(scales), scales))
    np.maximum(steps, -zero_points, out=steps)
    np.minimum(steps, max_level - zero_points, out=steps)
    return steps


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Returns the quotient, with 0 where the denominator is 0."""
    quotient: Array = np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator != 0)
    return quotient


def to_signed_levels(levels: Array, bits: int) -> Array:
    """Returns uint8 levels as int8, less their middle level. FP8 levels have a sign already, and are unchanged."""
    if levels.dtype != np.uint8:
        return levels
    signed: Array = (levels - np.uint8(2 ** (bits - 1))).view(np.int8)
    return signed


def split_into_nibbles(weight: QuantizedMatrix) -> QuantizedMatrix:
    """Returns an 8-bit matrix as a 4-bit one of twice the width: the high nibbles, and then the low ones.

    Its product with the input taken twice equals the original product.
    """
    levels, scales, zero_points = weight
    return QuantizedMatrix(
        np.hstack([levels >> 4, levels & 15]),
        np.hstack([16 * scales, scales]),
        np.hstack([zero_points >> 4, zero_points & 15]),
    )


def with_positive_scales(weight: QuantizedMatrix, bits: int, scale_type: Any) -> QuantizedMatrix:
    """Returns the same weights, with every scale above zero and of type `scale_type`.

    A group with a negative scale has its levels mirrored. A group with a scale of zero has them set to its zero point.
    """
    levels, scales, zero_points = weight
    is_negative = scales < 0
    if is_negative.any():
        if levels.dtype == np.uint8:
            levels = np.where(is_negative[..., None], 2**bits - 1 - levels, levels)
            zero_points = np.where(is_negative, 2**bits - 1 - zero_points, zero_points)
        else:
            levels = np.where(is_negative[..., None], -levels, levels)

    scales = np.abs(scales).astype(scale_type)
    is_zero = scales == 0
    if is_zero.any():
        levels = np.where(is_zero[..., None], zero_points[..., None].astype(levels.dtype), levels)
        scales[is_zero] = _MIN_SCALE
    return QuantizedMatrix(levels, scales, zero_points)


def pack_nibbles(levels: Array) -> Array:
    """Returns 4-bit values two to a byte along the last axis, the first in the low nibble. An odd row gains a 0."""
    if levels.shape[-1] % 2:
        levels = np.concatenate([levels, np.zeros_like(levels[..., :1])], axis=-1)
    packed: Array = levels[..., 0::2] | (levels[..., 1::2] << 4)
    return packed


def unpack_nibbles(pairs: Array) -> Array:
    """Returns the two 4-bit values of each byte along the last axis, the low nibble first."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


class RowRange(NamedTuple):
    """Neighbouring rows of a matrix that are quantized to the same number of bits."""

    rows: Span
    bits: int


def bits_for_module(quantization: Quantization, module: str) -> int:
    """Returns the bits of each weight in a module, which is named as in `Part.module`: "q", "v", "head" and so on.

    The head and the value projections lose much accuracy in 4 bits, so the method "search" keeps them at 8.
    """
    if quantization.weights != "int4":
        return 8
    if quantization.method == "search" and module in ("head", "v"):
        return 8
    return 4


def rows_by_bits(quantization: Quantization, model: ModelSpec, shard: Shard, name: str, rows: int) -> list[RowRange]:
    """Returns the rows of the checkpoint's matrix `name`, as ranges that each have one number of bits."""
    if name.startswith("lm_head"):
        return [RowRange(Span(0, rows), bits_for_module(quantization, "head"))]
    usual_bits = bits_for_module(quantization, "q")
    value_bits = bits_for_module(quantization, "v")
    if ".qkv" in name and value_bits != usual_bits:
        first_value_row = rows - len(shard.kv_heads) * model.head_size
        return [RowRange(Span(0, first_value_row), usual_bits), RowRange(Span(first_value_row, rows), value_bits)]
    return [RowRange(Span(0, rows), usual_bits)]
