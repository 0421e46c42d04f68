"""How weights are quantized and stored on the device, and the limits of their matmuls. It imports no torch."""

from typing import Literal, NamedTuple

import numpy as np

from pipeline.models.tensors import FLOAT_BYTES, numpy_dtype
from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8
from pipeline.quant.packed import PackedLayout, groups_align_with_blocks, num_padded_columns
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype

WeightKind = Literal["float", "int8", "fp8", "int4", "fp4"]

LEVELS_PER_WORD = {"float": 1, "int8": 2, "fp8": 2, "int4": 4, "fp4": 4}
MAX_FUSED_TOKENS = 256  # with more tokens, it is faster to dequantize a matrix once and hand it to cuBLAS
MAX_DEQUANTIZED_WEIGHTS = 2**27  # the most weights that are held as floats at one time
SPLIT_K_FLOATS = 2**22  # the scratch for partial sums, which all matmuls share
_GROUP_SIZES = (256, 128, 64, 32, 16)
_ALIGNMENT = 512  # PyTorch rounds each allocation up to this many bytes


class WeightFormat(NamedTuple):
    """How the rows of one matrix are stored. `pipeline.kernels.dequantize` describes the layout."""

    kind: WeightKind
    group_size: int  # 0 where each row has one scale, or none
    columns: int  # the columns of a row, including padding
    gathers: bool = False  # the inputs must be sorted into their groups first

    @property
    def num_groups(self) -> int:
        """Returns the number of groups in a row."""
        return -(-self.columns // self.group_size)

    def size_bytes(self, num_rows: int, itemsize: int) -> int:
        """Returns the memory that `num_rows` rows take with their scales, where a float has `itemsize` bytes."""
        if self.kind == "float":
            return _allocated_bytes(num_rows * self.columns * itemsize)
        level_bytes = 2 * self.columns // LEVELS_PER_WORD[self.kind]
        scale_bytes = 2 * itemsize * self.num_groups if self.group_size else 4
        total = _allocated_bytes(num_rows * level_bytes) + _allocated_bytes(num_rows * scale_bytes)
        if self.gathers:
            total += _allocated_bytes(4 * self.columns)
        return total


def quantize_weight(weight: Array, bits: int, quantization: Quantization, dtype: Dtype) -> QuantizedMatrix:
    """Returns the matrix in 8 bits with a scale for each row, or 4 with a scale and zero point for each group."""
    if quantization.weights == "fp8":
        return quantize_fp8(weight, np.float32)
    if bits == 8:
        return quantize(weight, bits, weight.shape[1], grid="positive", search=False)
    search = quantization.uses_scale_search(bits)
    return quantize(weight, bits, quantization.group_size, grid="offset", search=search, scale_type=numpy_dtype(dtype))


def packed_layout(engine: EngineSpec) -> PackedLayout | None:
    """Returns the layout for weights that were published quantized, at their own bit width, or None for floats."""
    packing = engine.checkpoint.packing
    if packing is None:
        return None
    if packing.width == 8 and packing.group_size is None and packing.symmetric:
        return PackedLayout(8, (), 4)
    bits = 4 if packing.format == "mxfp4" else packing.width
    return _grouped_layout(engine, bits)


def _grouped_layout(engine: EngineSpec, bits: int) -> PackedLayout:
    """Returns the layout in which each group has a scale and a zero point, both of the compute dtype."""
    return PackedLayout(bits, _GROUP_SIZES, 2 * FLOAT_BYTES[engine.checkpoint.dtype])


def _is_published_in_groups(engine: EngineSpec) -> bool:
    """Returns whether the weights were published quantized, and need more than one scale for each row."""
    layout = packed_layout(engine)
    return bool(layout and layout.block_sizes)


def choose_format(engine: EngineSpec, bits: int, groups: Array) -> WeightFormat:
    """Returns the device's format for a matrix of `bits`-bit levels. `groups` has each input column's group."""
    kind: WeightKind = "int4" if bits == 4 else "int8"
    if engine.precision == "fp8":
        kind = "fp8"
    elif engine.precision == "mxfp4":
        kind = "fp4"
        bits = 4
    if bits == 8 and not _is_published_in_groups(engine):
        return WeightFormat(kind, 0, _round_up(len(groups), 32))

    # Gathering the inputs takes a kernel, which costs more than the extra scales of any but the smallest groups.
    aligned_sizes = [size for size in _GROUP_SIZES[:-1] if groups_align_with_blocks(groups, size)]
    group_size = aligned_sizes[0] if aligned_sizes else _grouped_layout(engine, bits).block_size(groups)
    gathers = not groups_align_with_blocks(groups, group_size)
    columns = num_padded_columns(groups, group_size) if gathers else len(groups)
    # No tile of the kernels, which are at most 64 words wide, may straddle two groups.
    tile_columns = LEVELS_PER_WORD[kind] * min(group_size, 64)
    return WeightFormat(kind, group_size, _round_up(columns, tile_columns), gathers)


def quantizes_activations(engine: EngineSpec) -> bool:
    """Returns whether a large step rounds its activations to FP8, on a GPU that has FP8 matmuls."""
    return engine.precision == "fp8" and not _is_published_in_groups(engine) and engine.checkpoint.dtype != "float32"


def _allocated_bytes(size: int) -> int:
    """Returns the bytes that PyTorch allocates for a tensor of `size` bytes."""
    return _round_up(size, _ALIGNMENT)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
