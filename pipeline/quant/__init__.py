"""Quantization: how many bits each weight gets, and rounding in groups of input channels."""

from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec, Shard, Span

# Where a group's levels lie: about a zero point of its own, or about the middle level with a scale
# that may be negative, or about the middle level with one that may not.
Grid = Literal["offset", "signed", "positive"]

FP8_MAX = 448.0

_BLOCK = 2**16  # weights worked on at a time, so that the search stays in the processor's cache
# The scales tried, as the number of steps that a group's range is made to span, less the usual number.
_TRIED_STEPS = (0.0, -0.5, 0.5, 1.0, 1.5, 2.0)
_SMALLEST_SCALE = 2.0**-24  # that float16 can hold


class QuantizedMatrix(NamedTuple):
    levels: Array  # uint8 or float8 [out, groups, group size]; the last group is padded
    scales: Array  # [out, groups]
    zero_points: Array  # uint8 [out, groups]

    def dequantized(self) -> Array:
        """The weights that these stand for, in float32 and with the padding."""
        steps = self.levels.astype(np.float32) - self.zero_points[..., None]
        weights: Array = (steps * self.scales[..., None].astype(np.float32)).reshape(len(steps), -1)
        return weights


def quantize(
    weight: Array, bits: int, group_size: int, *, grid: Grid, search: bool, scale_type: Any = np.float32
) -> QuantizedMatrix:
    """With `search`, each group gets whichever scale leaves the least squared error."""
    rows, columns = weight.shape
    groups = -(-columns // group_size)
    result = QuantizedMatrix(
        np.empty((rows, groups, group_size), np.uint8),
        np.empty((rows, groups), scale_type),
        np.empty((rows, groups), np.uint8),
    )
    step = max(1, _BLOCK // columns)
    for start in range(0, rows, step):
        block = np.zeros((min(step, rows - start), groups * group_size), np.float32)
        block[:, :columns] = weight[start : start + step]
        # One group to a column: numpy reduces across rows much faster than along short ones.
        values, top = np.ascontiguousarray(block.reshape(-1, group_size).T), 2**bits - 1
        scales, zeros = _fit(values, top, grid, search)
        if grid == "positive":
            scales = np.maximum(scales, _SMALLEST_SCALE)
        scales = scales.astype(scale_type).astype(np.float32)  # the levels must fit the scale as it is stored
        with np.errstate(invalid="ignore"):  # a NaN weight makes its scale NaN, and evaluation then fails
            levels = (_steps(values, scales, zeros, top) + zeros).astype(np.uint8)
        result.levels[start : start + step] = levels.T.reshape(-1, groups, group_size)
        result.scales[start : start + step] = scales.reshape(-1, groups)
        result.zero_points[start : start + step] = zeros.reshape(-1, groups)
    return result


def quantize_fp8(weight: Array, scale_type: Any) -> QuantizedMatrix:
    """A scale for each output channel."""
    import ml_dtypes  # takes longer to import than numpy, and planning never needs it

    levels, scales = np.empty(weight.shape, ml_dtypes.float8_e4m3fn), np.empty((len(weight), 1), scale_type)
    step = max(1, _BLOCK // weight.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        block = weight[rows].astype(np.float32)
        scales[rows] = np.maximum(np.abs(block).max(axis=1, keepdims=True) / FP8_MAX, _SMALLEST_SCALE)
        levels[rows] = np.clip(block / scales[rows].astype(np.float32), -FP8_MAX, FP8_MAX)  # a cast gives NaN beyond
    return QuantizedMatrix(levels[:, None], scales, np.zeros(scales.shape, np.uint8))


def _fit(values: Array, top: int, grid: Grid, search: bool) -> tuple[Array, Array]:
    low, high = np.minimum(values.min(axis=0), 0), np.maximum(values.max(axis=0), 0)
    middle = np.full_like(low, (top + 1) // 2)

    def candidate(extra: float) -> tuple[Array, Array]:
        if grid == "signed":  # the longer, negative side of the range goes to the largest weight
            return np.where(high > -low, -high, -low) / (middle + extra / 2), middle
        if grid == "positive":
            return np.maximum(-low / (middle + extra / 2), high / (middle - 1 + extra / 2)), middle
        scales = (high - low) / (top + extra)
        return scales, np.clip(np.rint(top / 2 - _divide(high + low, 2 * scales)), 0, top)

    best_scales, best_zeros = candidate(0.0)
    best_gain = np.zeros_like(low)
    for extra in _TRIED_STEPS if search else ():
        scales, zeros = candidate(extra)
        rounded = _steps(values, scales, zeros, top)
        along = np.einsum("ij,ij->j", rounded, values)
        refitted = _divide(along, np.einsum("ij,ij->j", rounded, rounded))  # least squares
        better = (gain := along * refitted) > best_gain
        best_gain = np.where(better, gain, best_gain)
        best_scales, best_zeros = np.where(better, refitted, best_scales), np.where(better, zeros, best_zeros)
    return best_scales, best_zeros


def _steps(values: Array, scales: Array, zeros: Array, top: int) -> Array:
    rounded: Array = np.rint(values * _divide(np.ones_like(scales), scales))
    np.minimum(np.maximum(rounded, -zeros, out=rounded), top - zeros, out=rounded)
    return rounded


def _divide(numerator: Array, denominator: Array) -> Array:
    quotient: Array = np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator != 0)
    return quotient


def to_signed_levels(levels: Array, bits: int) -> Array:
    """Integers about their middle level. FP8 has its own sign."""
    return (levels - np.uint8(2 ** (bits - 1))).view(np.int8) if levels.dtype == np.uint8 else levels


def split_into_nibbles(weight: QuantizedMatrix) -> QuantizedMatrix:
    """8-bit levels as 4-bit ones for the input taken twice: their high halves, and then their low ones."""
    levels, scales, zeros = weight
    return QuantizedMatrix(
        np.hstack([levels >> 4, levels & 15]), np.hstack([16 * scales, scales]), np.hstack([zeros >> 4, zeros & 15])
    )


def with_positive_scales(weight: QuantizedMatrix, bits: int, scale_type: Any) -> QuantizedMatrix:
    """The same weights. A group whose scale is negative is mirrored, and one whose scale is zero is emptied."""
    levels, scales, zeros = weight
    if (mirrored := scales < 0).any():
        if levels.dtype == np.uint8:
            levels = np.where(mirrored[..., None], 2**bits - 1 - levels, levels)
            zeros = np.where(mirrored, 2**bits - 1 - zeros, zeros)
        else:
            levels = np.where(mirrored[..., None], -levels, levels)
    scales = np.abs(scales).astype(scale_type)
    if (empty := scales == 0).any():
        levels = np.where(empty[..., None], zeros[..., None].astype(levels.dtype), levels)
        scales[empty] = _SMALLEST_SCALE
    return QuantizedMatrix(levels, scales, zeros)


def pack_nibbles(levels: Array) -> Array:
    """Two 4-bit values a byte along the last axis, the first in the low half."""
    if levels.shape[-1] % 2:
        levels = np.concatenate([levels, np.zeros_like(levels[..., :1])], axis=-1)
    packed: Array = levels[..., 0::2] | (levels[..., 1::2] << 4)
    return packed


def unpack_nibbles(pairs: Array) -> Array:
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


class RowRange(NamedTuple):
    rows: Span
    bits: int


def bits_for_module(quantization: Quantization, module: str) -> int:
    """Returns the bits of each weight in a module, which is named as in `Part.module`: "q", "v", "head" and so on.

    The head and the value projections lose far more to 4 bits than they save, so a search keeps them at 8.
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
