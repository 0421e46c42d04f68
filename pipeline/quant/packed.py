"""A matrix as its publisher quantized it, and how it is laid out in the blocks that a backend's kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pipeline.quant import QuantizedMatrix
from pipeline.spec.base import Array

# The 8-bit level of each FP4 code, for half of the code's scale.
FP4_LEVELS = (128 + np.outer((1, -1), (0, 1, 2, 3, 4, 6, 8, 12))).astype(np.uint8).ravel()


@dataclass(frozen=True)
class PackedMatrix:
    """weight[n, k] is (levels[n, k] - zero_points[n, groups[k]]) * scales[n, groups[k]]. It is cut as an array is."""

    levels: Array  # [out, in]: uint8, or float8
    scales: Array  # float32 [out, groups]
    zero_points: Array  # uint8 [out, groups]
    groups: Array  # int32 [in], in no order where the publisher sorted the inputs by their activations
    bits: int  # 4 or 8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, index: Any) -> "PackedMatrix":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        used, groups = np.unique(self.groups[columns], return_inverse=True)
        scales, zero_points = self.scales[rows][:, used], self.zero_points[rows][:, used]
        return PackedMatrix(self.levels[rows][:, columns], scales, zero_points, groups.astype(np.int32), self.bits)

    def dequantized(self) -> Array:
        """The weights, in float32."""
        weights: Array = self.levels.astype(np.float32)
        weights -= self.zero_points[:, self.groups]
        weights *= self.scales[:, self.groups]
        return weights

    def padded_to_rows(self, rows: int) -> "PackedMatrix":
        """Lengthened with rows whose scale is zero."""
        more = ((0, rows - len(self)), (0, 0))
        zero_points = np.pad(self.zero_points, more, constant_values=(self.levels.dtype == np.uint8) << self.bits - 1)
        return replace(
            self, levels=np.pad(self.levels, more), scales=np.pad(self.scales, more), zero_points=zero_points
        )

    def to_blocks(self, size: int) -> tuple[QuantizedMatrix, Array | None]:
        """Each group as whole blocks, and the input that each column then takes, unless that is its own.

        What a group leaves of its last block repeats an input, with a weight of zero.
        """
        counts, order = np.bincount(self.groups), np.argsort(self.groups, kind="stable")
        blocks = -(-counts // size)
        owners = np.repeat(np.arange(len(counts)), blocks)
        padding = blocks * size - counts
        places = np.arange(len(order)) + np.repeat(np.cumsum(padding) - padding, counts)
        inputs = order[np.searchsorted(places, np.arange(len(owners) * size), "right") - 1]
        levels, zero_points = self.levels.take(inputs, axis=1), self.zero_points.take(owners, axis=1)
        spare = np.setdiff1d(np.arange(len(inputs)), places)
        levels[:, spare] = zero_points[:, spare // size]
        quantized = QuantizedMatrix(levels.reshape(len(self), -1, size), self.scales.take(owners, axis=1), zero_points)
        return quantized, None if np.array_equal(inputs, np.arange(len(order))) else inputs


Matrix = Array | PackedMatrix


def stack_matrices(matrices: Sequence[Matrix]) -> list[Matrix]:
    """One below the other, in as few matrices as can be. Packed ones must group their inputs alike."""
    runs = [
        list(run) for _, run in groupby(matrices, lambda each: isinstance(each, PackedMatrix) and each.groups.tobytes())
    ]
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _joined(run: list[Any]) -> Matrix:
    if not isinstance(run[0], PackedMatrix):
        return np.concatenate(run)
    by_row = zip(*((each.levels, each.scales, each.zero_points) for each in run), strict=True)
    levels, scales, zero_points = map(np.concatenate, by_row)
    return PackedMatrix(levels, scales, zero_points, run[0].groups, run[0].bits)


class PackedLayout(NamedTuple):
    """How a backend holds a publisher's levels."""

    bits: int
    block_sizes: tuple[int, ...]  # empty where a whole row has one scale
    block_bytes: int  # beside its levels

    def block_size(self, groups: Array) -> int:
        """The one that takes the least memory."""
        return min(self.block_sizes or (len(groups),), key=lambda size: self.row_bytes(groups, size))

    def row_bytes(self, groups: Array, size: int) -> int:
        return num_padded_columns(groups, size) // size * (size * self.bits // 8 + self.block_bytes)


def num_padded_columns(groups: Array, size: int) -> int:
    return int((-(-np.bincount(groups) // size)).sum()) * size


def groups_align_with_blocks(groups: Array, size: int) -> bool:
    """Returns whether each run of `size` inputs is in one group, so that a kernel can read them where they are."""
    return np.array_equal(groups, groups[::size].repeat(size)[: len(groups)])
