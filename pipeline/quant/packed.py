"""A matrix as its publisher quantized it, and how it is laid out in the blocks that a backend's kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pipeline.quant import QuantizedMatrix
from pipeline.spec.base import Array

# The 8-bit level that stands for each FP4 code. FP4's values are multiples of 0.5, so the scale is halved to match.
FP4_LEVELS = (128 + np.outer((1, -1), (0, 1, 2, 3, 4, 6, 8, 12))).astype(np.uint8).ravel()


@dataclass(frozen=True)
class PackedMatrix:
    """A publisher's quantized matrix, which can be sliced as an array can.

    weight[n, k] is (levels[n, k] - zero_points[n, groups[k]]) * scales[n, groups[k]].
    """

    levels: Array  # [out, in]: uint8, or float8
    scales: Array  # float32 [out, groups]
    zero_points: Array  # uint8 [out, groups]
    groups: Array  # int32 [in]: each input's group. They are unsorted if the publisher used activation order
    bits: int  # 4 or 8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, index: Any) -> "PackedMatrix":
        """Returns some rows, or some rows and columns, with only the groups that those columns use."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        used_groups, groups = np.unique(self.groups[columns], return_inverse=True)
        return PackedMatrix(
            levels=self.levels[rows][:, columns],
            scales=self.scales[rows][:, used_groups],
            zero_points=self.zero_points[rows][:, used_groups],
            groups=groups.astype(np.int32),
            bits=self.bits,
        )

    def dequantized(self) -> Array:
        """Returns the weights in float32."""
        weights: Array = self.levels.astype(np.float32)
        weights -= self.zero_points[:, self.groups]
        weights *= self.scales[:, self.groups]
        return weights

    def padded_to_rows(self, rows: int) -> "PackedMatrix":
        """Returns the matrix lengthened to `rows` rows. The new rows have a scale of zero."""
        padding = ((0, rows - len(self)), (0, 0))
        middle_level = 2 ** (self.bits - 1) if self.levels.dtype == np.uint8 else 0
        return replace(
            self,
            levels=np.pad(self.levels, padding),
            scales=np.pad(self.scales, padding),
            zero_points=np.pad(self.zero_points, padding, constant_values=middle_level),
        )

    def to_blocks(self, size: int) -> tuple[QuantizedMatrix, Array | None]:
        """Returns the matrix with each group as whole blocks of `size` columns, and the input of each new column.

        The inputs are None if no column is moved or added. A group's last block is padded with columns that repeat an
        input and have a weight of zero.
        """
        group_sizes = np.bincount(self.groups)
        blocks_per_group = -(-group_sizes // size)
        group_of_block = np.repeat(np.arange(len(group_sizes)), blocks_per_group)
        num_columns = len(group_of_block) * size

        # The inputs are sorted by group, and each moves right by the padding of the groups before it.
        sorted_inputs = np.argsort(self.groups, kind="stable")
        padding = blocks_per_group * size - group_sizes
        real_columns = np.arange(len(sorted_inputs)) + np.repeat(np.cumsum(padding) - padding, group_sizes)
        inputs = sorted_inputs[np.searchsorted(real_columns, np.arange(num_columns), "right") - 1]

        levels = self.levels.take(inputs, axis=1)
        zero_points = self.zero_points.take(group_of_block, axis=1)
        padding_columns = np.setdiff1d(np.arange(num_columns), real_columns)
        levels[:, padding_columns] = zero_points[:, padding_columns // size]
        scales = self.scales.take(group_of_block, axis=1)
        blocks = QuantizedMatrix(levels.reshape(len(self), -1, size), scales, zero_points)

        if np.array_equal(inputs, np.arange(len(sorted_inputs))):
            return blocks, None
        return blocks, inputs


Matrix = Array | PackedMatrix


def stack_matrices(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Returns the matrices one below the other, joining neighbours that are both floats or are packed alike."""
    return [_concatenate_rows(list(neighbours)) for _, neighbours in groupby(matrices, _grouping_key)]


def _grouping_key(matrix: Matrix) -> bytes | None:
    """Returns a value that is equal for matrices that can be joined: packed ones must group their inputs alike."""
    return matrix.groups.tobytes() if isinstance(matrix, PackedMatrix) else None


def _concatenate_rows(matrices: list[Any]) -> Matrix:
    """Returns matrices of one kind as a single matrix."""
    first: Matrix = matrices[0]
    if len(matrices) == 1:
        return first
    if not isinstance(first, PackedMatrix):
        return np.concatenate(matrices)
    return replace(
        first,
        levels=np.concatenate([matrix.levels for matrix in matrices]),
        scales=np.concatenate([matrix.scales for matrix in matrices]),
        zero_points=np.concatenate([matrix.zero_points for matrix in matrices]),
    )


class PackedLayout(NamedTuple):
    """How a backend stores a publisher's levels."""

    bits: int
    block_sizes: tuple[int, ...]  # the block sizes that the kernels take; empty if a whole row has one scale
    block_bytes: int  # the bytes of one block's scale and zero point

    def block_size(self, groups: Array) -> int:
        """Returns the block size that takes the least memory. `groups` has the group of each input."""
        return min(self.block_sizes or (len(groups),), key=lambda size: self.row_bytes(groups, size))

    def row_bytes(self, groups: Array, size: int) -> int:
        """Returns the bytes that one row takes in blocks of `size` columns."""
        num_blocks = num_padded_columns(groups, size) // size
        return num_blocks * (size * self.bits // 8 + self.block_bytes)


def num_padded_columns(groups: Array, size: int) -> int:
    """Returns the number of columns in a row, once each group has been padded to whole blocks of `size`."""
    blocks_per_group = -(-np.bincount(groups) // size)
    return int(blocks_per_group.sum()) * size


def groups_align_with_blocks(groups: Array, size: int) -> bool:
    """Returns whether each run of `size` inputs is in one group, so that a kernel can read them where they are."""
    return np.array_equal(groups, groups[::size].repeat(size)[: len(groups)])
