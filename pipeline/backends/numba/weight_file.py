"""Appends arrays and matrices to a weights' file, in the layouts of `formats`. Each function returns where they are."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgspec
import numpy as np

from pipeline.backends.numba import bfloat12, formats, packing
from pipeline.backends.numba.formats import PanelFormat, StoredArray, StoredRows
from pipeline.backends.numba.sizes import CACHE_LINE_BYTES, PANEL_WIDTH, round_up
from pipeline.models.tensors import numpy_dtype, raw_bytes
from pipeline.quant import QuantizedMatrix
from pipeline.quant.packed import PackedLayout, PackedMatrix, groups_align_with_blocks
from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array, Dtype

_WEIGHTS_PER_CHUNK = 2**17  # the weights that are packed at a time: few enough to stay in the processor's cache
_MAX_OUTLIER_SHARE = 0.001  # with more, as in a pruned matrix, adding them costs more time than the smaller size saves


def append_array(file: BinaryIO, chunks: Iterable[Array]) -> StoredArray:
    """Writes the chunks as one array, from the start of a cache line. Returns where that array is."""
    offset = round_up(file.tell(), CACHE_LINE_BYTES)
    file.write(bytes(offset - file.tell()))
    num_rows = 0
    for chunk in chunks:
        file.write(raw_bytes(chunk))
        num_rows += len(chunk)
    return StoredArray(offset, chunk.dtype.name, (num_rows, *chunk.shape[1:]))


def append_bfloat12(file: BinaryIO, matrix: Array, num_experts: int) -> StoredRows | None:
    """Writes a matrix in 12 bits a weight. Returns None, and leaves the file as it was, if that does not suit it."""
    start = file.tell()
    spare_outliers = _MAX_OUTLIER_SHARE * matrix.size
    pieces: list[StoredArray] = []
    scales = []
    outliers = []
    outlier_counts = [np.zeros(1, np.int64)]
    for rows in _row_chunks(matrix, num_experts):
        packed = bfloat12.pack(rows)
        if packed is None or len(packed.outliers) > spare_outliers:
            file.seek(start)
            file.truncate()
            return None
        spare_outliers -= len(packed.outliers)
        pieces.append(append_array(file, [packed.weights]))  # a panel is whole cache lines, so these leave no gaps
        scales.append(packed.scales)
        outliers.append(packed.outliers)
        outlier_counts.append(packed.outlier_counts)

    num_panels = sum(piece.shape[0] for piece in pieces)
    return StoredRows(
        format=formats.BFLOAT12,
        num_rows=len(matrix) // num_experts,
        depth=matrix.shape[1],
        weights=msgspec.structs.replace(pieces[0], shape=(num_panels, pieces[0].shape[1])),
        scales=append_array(file, scales),
        outliers=append_array(file, outliers),
        outlier_starts=append_array(file, [np.concatenate(outlier_counts).cumsum()]),
    )


def append_embedding(file: BinaryIO, table: Array) -> StoredArray:
    """Writes a table row by row, in the narrowest type that holds it. Returns where it is."""
    dtype = numpy_dtype(packing.narrowest_dtype(lambda: _row_chunks(table, 1)))
    return append_array(file, (chunk.astype(dtype) for chunk in _row_chunks(table, 1)))


def append_bias(file: BinaryIO, part: StoredRows, bias: Array) -> StoredRows:
    """Writes a bias of [experts, rows], and returns the part with that bias."""
    panels = (packing.pack_floats(expert[:, None], "float32").view(np.float32) for expert in bias)
    return msgspec.structs.replace(part, bias=append_array(file, panels))


def append_floats(file: BinaryIO, matrix: Array, num_experts: int) -> StoredRows:
    """Writes a matrix in the narrowest format that holds every weight."""
    stored = append_bfloat12(file, matrix, num_experts)
    if stored:
        return stored
    dtype = packing.narrowest_dtype(lambda: _row_chunks(matrix, 1))
    weights = append_array(file, (packing.pack_floats(chunk, dtype) for chunk in _row_chunks(matrix, num_experts)))
    return StoredRows(PanelFormat(dtype), len(matrix) // num_experts, matrix.shape[1], weights)


def append_rounded(
    file: BinaryIO, matrix: Array, num_experts: int, quantization: Quantization, bits: int, dtype: Dtype
) -> StoredRows:
    """Writes a float matrix, rounded to integers of `bits` bits. `dtype` is the checkpoint's."""
    chunks = (formats.quantize_weight(rows, bits, quantization, dtype) for rows in _row_chunks(matrix, num_experts))
    weight_format = formats.rounded_format(quantization, bits)
    shape = (len(matrix) // num_experts, matrix.shape[1])
    return _append_integers(file, chunks, weight_format, quantization.group_size, shape)


def append_published(file: BinaryIO, matrix: PackedMatrix, num_experts: int, layout: PackedLayout) -> StoredRows:
    """Writes a publisher's levels, scales and zero points, all unchanged."""
    aligned_sizes = [size for size in formats.GROUP_SIZES if groups_align_with_blocks(matrix.groups, size)]
    if aligned_sizes:
        group_size = aligned_sizes[0]
        blocks = _in_aligned_groups(matrix, group_size)
        order = None
    else:
        group_size = layout.block_size(matrix.groups)
        blocks, order = matrix.to_blocks(group_size)

    scale_dtype = packing.narrowest_dtype(lambda: [matrix.scales])
    has_zero_points = bool((matrix.zero_points != 2 ** (matrix.bits - 1)).any())
    weight_format = formats.integer_format(matrix.bits, group_size, scale_dtype, has_zero_points)
    experts = map(QuantizedMatrix, *(np.split(array, num_experts) for array in blocks))
    num_rows = len(matrix) // num_experts
    if order is None:
        return _append_integers(file, experts, weight_format, group_size, (num_rows, matrix.shape[1]))
    part = _append_integers(file, experts, weight_format, group_size, (num_rows, len(order)))
    return msgspec.structs.replace(part, order=append_array(file, [order.astype(np.int64)]))


def _append_integers(
    file: BinaryIO,
    chunks: Iterable[QuantizedMatrix],
    weight_format: PanelFormat,
    group_size: int,
    shape: tuple[int, int],
) -> StoredRows:
    """Writes quantized rows, which come in chunks that each start a panel. `shape` is one expert's."""
    num_rows, num_inputs = shape
    depth = round_up(num_inputs, weight_format.block_size)
    scale_dtype = weight_format.scale_dtype
    assert scale_dtype
    scales: list[Array] = []
    zero_points: list[Array] = []

    def pack(chunk: QuantizedMatrix) -> Array:
        """Returns a chunk's packed levels, and keeps its scales and zero points to be written after all levels."""
        scales.append(packing.pack_floats(chunk.scales, scale_dtype))
        zero_points.append(packing.pack_zero_points(chunk.zero_points))
        return packing.pack_levels(chunk.levels.reshape(len(chunk.levels), -1)[:, :depth], weight_format.bits)

    return StoredRows(
        format=weight_format,
        num_rows=num_rows,
        depth=depth,
        weights=append_array(file, map(pack, chunks)),
        group_size=group_size,
        scales=append_array(file, scales),
        zero_points=append_array(file, zero_points) if weight_format.has_zero_points else None,
    )


def _row_chunks(matrix: Array, num_experts: int) -> Iterator[Array]:
    """Yields the matrix a few panels' rows at a time. No chunk has rows of two experts."""
    rows_per_chunk = round_up(_WEIGHTS_PER_CHUNK // matrix.shape[1] + 1, PANEL_WIDTH)
    for expert in np.split(matrix, num_experts):
        for start in range(0, len(expert), rows_per_chunk):
            yield expert[start : start + rows_per_chunk]


def _in_aligned_groups(matrix: PackedMatrix, group_size: int) -> QuantizedMatrix:
    """Returns the matrix in groups of this size, each of which must lie within one of the publisher's groups."""
    published_groups = matrix.groups[::group_size]
    levels = np.pad(matrix.levels, ((0, 0), (0, -matrix.shape[1] % group_size)))
    return QuantizedMatrix(
        levels.reshape(len(matrix), -1, group_size),
        matrix.scales[:, published_groups],
        matrix.zero_points[:, published_groups],
    )
