"""The sizes of a rank's quantized matrices, whether we quantize them or their publisher did."""

from collections import Counter

from pipeline.models.packed import typical_groups
from pipeline.models.sizes import RankSizes, RankTensor
from pipeline.quant import bits_for_module
from pipeline.quant.packed import PackedLayout, num_padded_columns
from pipeline.spec.artifacts import Packing, Quantization
from pipeline.spec.base import Array


def row_counts_by_bits(quantization: Quantization, matrix: RankTensor) -> dict[int, int]:
    """Returns how many of a matrix's rows, over all its experts, we quantize to each number of bits."""
    counts = Counter[int]()
    for rows in matrix.rows:
        counts[bits_for_module(quantization, rows.module)] += rows.num_rows * max(1, matrix.num_experts)
    return counts


def packed_tensor_bytes(rank: RankSizes, tensor: RankTensor, layout: PackedLayout | None, float_bytes: int) -> int:
    """Returns the memory of a tensor in a backend that keeps a publisher's levels in this layout.

    Weights that were published as floats, or that the backend must dequantize, take `float_bytes` each.
    """
    packing = rank.packing
    if not (packing and layout and tensor.num_packed_rows):
        return float_bytes * tensor.weights
    if tensor.num_experts and packing.reordered:  # each expert has its own order of inputs, so all are dequantized
        return float_bytes * tensor.weights
    if tensor.num_experts and layout.block_sizes:
        return _blocked_experts_bytes(rank, tensor, packing, layout)

    groups = typical_column_groups(packing, tensor)
    packed_bytes = tensor.num_packed_rows * layout.row_bytes(groups, layout.block_size(groups))
    float_rows = tensor.num_rows - tensor.num_packed_rows
    return packed_bytes + float_bytes * float_rows * tensor.num_columns


def _blocked_experts_bytes(rank: RankSizes, tensor: RankTensor, packing: Packing, layout: PackedLayout) -> int:
    """Returns the memory of a stack of experts' matrices.

    An expert's projections share one block size, and the channels between them are padded to whole blocks.
    """
    hidden_groups = typical_groups(packing, "fc", rank.model.hidden_size)
    block_size = layout.block_size(hidden_groups)

    channel_groups = typical_groups(packing, "proj", rank.model.intermediate_size)
    channels = num_padded_columns(channel_groups[rank.shard.mlp.start : rank.shard.mlp.stop], block_size)
    packed_modules = sum(rows.is_packed for rows in tensor.rows)
    return tensor.num_experts * packed_modules * channels * layout.row_bytes(hidden_groups, block_size)


def typical_column_groups(packing: Packing, matrix: RankTensor) -> Array:
    """Returns the quantization group that each of the rank's columns of a matrix is likely to be in."""
    groups = typical_groups(packing, matrix.module, matrix.whole_columns)
    return groups[matrix.column_span.start : matrix.column_span.stop]
