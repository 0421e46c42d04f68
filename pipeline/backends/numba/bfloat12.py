"""bfloat16 weights in 12 bits each, with nothing lost. Decoding is bound by memory, so it gains what this saves.

Nearly all of a row's weights lie within 16 powers of two of its largest. Divided by a power of two, which is the row's
scale, their exponents all begin with the same four bits, and those are not stored. A smaller weight, or a zero, is an
outlier: the least weight that fits is stored as its stand-in, and the difference is listed. A row that would be mostly
outliers has a scale of zero, so that all of its nonzero weights are in the list.

Four inputs take the room of three. The first three are laid out as in a bfloat16 panel, and the fourth is spread over
their unused bits.
"""

from typing import NamedTuple

import numpy as np

from pipeline.backends.numba import packing
from pipeline.backends.numba.formats import BFLOAT12
from pipeline.backends.numba.sizes import LANES, PANEL_WIDTH
from pipeline.spec.base import Array

# These masks are for a word, which has two weights.
STORED_BITS = 0x87FF_87FF  # the sign, the exponent's low four bits and the mantissa
IMPLIED_BITS = 0x3800_3800  # with these, a weight is at least 2 ** -15 and below 2
_LEAST_WEIGHT = 2.0**-15

# These are for one weight.
_MAGNITUDE = 0x7FFF
_EXPONENT = 0x7F80
_EXPONENT_ONE = 0x0080
_EXPONENT_RANGE = 15 * _EXPONENT_ONE


class SpareField(NamedTuple):
    """Some bits of a block's fourth input, and where the block keeps them."""

    host: int  # the input whose unused bits hold them
    mask: int
    left_shift: int  # how far they are moved, which is to the right if this is negative


SPARE_FIELDS = (
    SpareField(host=0, mask=0x0780_0780, left_shift=4),
    SpareField(host=1, mask=0x0078_0078, left_shift=8),
    SpareField(host=2, mask=0x0007_0007, left_shift=11),
    SpareField(host=2, mask=0x8000_8000, left_shift=-1),
)


class PackedPanels(NamedTuple):
    """Some panels in this format."""

    weights: Array  # the bytes of each panel
    scales: Array  # the same, as a bfloat16 panel with one input
    outliers: Array  # int64 [outliers, 3], in the order of their panels. Each has the bytes of an `Outlier`
    outlier_counts: Array  # for each panel


def pack(rows: Array) -> PackedPanels | None:
    """Returns [outputs, inputs] as panels, or None unless the weights are finite bfloat16 values in whole blocks."""
    if rows.shape[1] % BFLOAT12.block_size or not packing.fits_bfloat16(rows):
        return None
    bits = packing.bfloat16_bits(rows)
    magnitudes = bits & _MAGNITUDE
    scale_bits = magnitudes.max(axis=1, keepdims=True) & _EXPONENT
    if (scale_bits == _EXPONENT).any():
        return None

    outputs, inputs = _find_outliers(magnitudes, scale_bits)
    # If most of a row were outliers, the rounding of their stand-ins' sum could be far larger than the true sum.
    mostly_outliers = np.bincount(outputs, minlength=len(rows)) > rows.shape[1] // 2
    if mostly_outliers.any():
        scale_bits[mostly_outliers] = 0
        outputs, inputs = _find_outliers(magnitudes, scale_bits)

    codes = bits - (scale_bits - _EXPONENT_RANGE)
    codes[outputs, inputs] = 0
    weights = _pack_codes(codes)
    scales = (scale_bits.astype(np.uint32) << 16).view(np.float32)
    outputs, inputs, differences = _list_differences(rows, scales, outputs, inputs)
    panels, columns = np.divmod(outputs, PANEL_WIDTH)
    return PackedPanels(
        weights=weights,
        scales=packing.pack_floats(scales, "bfloat16"),
        outliers=np.stack([inputs, columns, differences.view(np.int64)], axis=1),
        outlier_counts=np.bincount(panels, minlength=len(weights)),
    )


def _find_outliers(magnitudes: Array, scale_bits: Array) -> tuple[Array, Array]:
    """Returns the output and the input of each weight that does not fit its row's scale. No subnormal fits."""
    least_fitting = np.maximum(scale_bits, _EXPONENT_RANGE + _EXPONENT_ONE) - _EXPONENT_RANGE
    is_outlier = magnitudes < least_fitting
    zero_scale = scale_bits[:, 0] == 0
    is_outlier[zero_scale] = magnitudes[zero_scale] != 0
    return np.divmod(np.flatnonzero(is_outlier), magnitudes.shape[1])


def _list_differences(rows: Array, scales: Array, outputs: Array, inputs: Array) -> tuple[Array, Array, Array]:
    """Returns the outputs, inputs and float64 differences that turn these outliers' stand-ins into their weights.

    A weight so small that float64 would round its difference is listed twice: to cancel the stand-in, then as itself.
    """
    weights = rows[outputs, inputs].astype(np.float64)
    stand_ins = _LEAST_WEIGHT * scales[outputs, 0].astype(np.float64)
    differences = weights - stand_ins
    rounded = stand_ins + differences != weights
    if not rounded.any():  # as is usual, and inserting nothing would slow the build
        return outputs, inputs, differences
    differences[rounded] = weights[rounded]
    before = np.flatnonzero(rounded)
    return (
        np.insert(outputs, before, outputs[rounded]),
        np.insert(inputs, before, inputs[rounded]),
        np.insert(differences, before, -stand_ins[rounded]),
    )


def _pack_codes(codes: Array) -> Array:
    """Returns uint16 [outputs, inputs], whose unused bits are zero, as the bytes of each panel."""
    panels = packing.to_panels(codes)
    words = panels[:, :LANES] | (panels[:, LANES:].astype(np.uint32) << 16)
    # Each of a block's inputs gets a contiguous array of [panels, blocks, lanes], on which numpy is fastest.
    by_input = np.ascontiguousarray(words.reshape(len(words), LANES, -1, BFLOAT12.block_size).transpose(3, 0, 2, 1))
    hosts = by_input[:-1]
    for host, mask, left_shift in SPARE_FIELDS:
        field = by_input[-1] & mask
        hosts[host] |= field << left_shift if left_shift > 0 else field >> -left_shift
    return packing.panel_bytes(hosts.transpose(1, 2, 0, 3))
