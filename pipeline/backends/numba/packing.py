"""Rearranges rows of a matrix into panels, in the layouts that `formats` describes."""

from collections.abc import Callable, Iterable

import numpy as np

from pipeline.backends.numba.formats import INPUTS_PER_DOT
from pipeline.backends.numba.sizes import LANES, PANEL_WIDTH
from pipeline.spec.base import Array, Dtype

_HIGH_HALF = np.uint32(0xFFFF0000)


def narrowest_dtype(read_chunks: Callable[[], Iterable[Array]]) -> Dtype:
    """Returns the narrowest float type that holds every value exactly. `read_chunks` gives the values, in parts."""
    if all(map(fits_bfloat16, read_chunks())):
        return "bfloat16"
    if all(map(_fits_float16, read_chunks())):
        return "float16"
    return "float32"


def fits_bfloat16(values: Array) -> bool:
    """Returns whether the low half of every value's float32 bits is zero."""
    if values.dtype.name == "bfloat16":
        return True
    all_bits = np.bitwise_or.reduce(_float32_bits(values), axis=None)
    return not all_bits & ~_HIGH_HALF


def _fits_float16(values: Array) -> bool:
    """Returns whether every value is the same after rounding to float16."""
    if values.dtype == np.float16:
        return True
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float16), values)


def _float32_bits(values: Array) -> Array:
    return values.astype(np.float32, copy=False).view(np.uint32)


def bfloat16_bits(values: Array) -> Array:
    """Returns the uint16 bits of values that fit bfloat16."""
    if values.dtype.name == "bfloat16":
        return values.view(np.uint16)
    return (_float32_bits(values) >> 16).astype(np.uint16)


def pack_floats(rows: Array, dtype: Dtype) -> Array:
    """Returns [outputs, inputs] as panels of this type, with the bytes of each panel in a row."""
    panels = to_panels(rows)
    if dtype != "bfloat16":
        return panel_bytes(panels.astype(dtype, copy=False).swapaxes(1, 2))
    bits = _float32_bits(panels)
    words: Array = (bits[:, :LANES] >> 16) | bits[:, LANES:]  # the low halves are zero
    return panel_bytes(words.swapaxes(1, 2))


def pack_levels(levels: Array, bits: int) -> Array:
    """Returns uint8 [outputs, inputs] as panels of `bits`-bit levels, with the bytes of each panel in a row."""
    assert levels.shape[1] % INPUTS_PER_DOT == 0, "a row is padded to whole blocks"
    words: Array = to_panels(np.ascontiguousarray(levels)).view(np.uint32)
    if bits == 4:
        words = words[:, :LANES] | (words[:, LANES:] << 4)
    return panel_bytes(words.swapaxes(1, 2))


def pack_zero_points(zero_points: Array) -> Array:
    """Returns uint8 [outputs, groups] as panels, with the bytes of each panel in a row."""
    return panel_bytes(to_panels(zero_points).swapaxes(1, 2))


def to_panels(rows: Array) -> Array:
    """Returns [outputs, columns] as [panels, PANEL_WIDTH, columns], with rows of zeros to fill the last panel."""
    num_missing = -len(rows) % PANEL_WIDTH
    if num_missing:
        rows = np.pad(rows, ((0, num_missing), (0, 0)))
    return rows.reshape(-1, PANEL_WIDTH, rows.shape[1])


def panel_bytes(panels: Array) -> Array:
    """Returns an array's bytes, with a row for each index of its first axis."""
    return np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8)
