"""The buffers that a program's kernels pass to one another."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pipeline.backends.numba.allocation import lazy_zeros
from pipeline.backends.numba.arguments import RowBatch, Rows
from pipeline.backends.numba.program import ONCE
from pipeline.backends.numba.sizes import row_stride
from pipeline.spec.base import Array


class RowSet(NamedTuple):
    """A kind of row, such as a step's tokens. How many there are changes with each step, so kernels read that here."""

    capacity: int
    num_rows: Array
    batches: Array  # a `RowBatch` for each expert that has rows
    num_batches: Array

    @classmethod
    def dense(cls, capacity: int) -> Self:
        """Returns rows that are all in one batch, which ends at their count."""
        batch = np.zeros(len(RowBatch._fields), np.int64)
        return cls(capacity, batch[RowBatch._fields.index("stop") :], batch, ONCE)


@dataclass(frozen=True, eq=False)
class Activations:
    """A value of the decoder: float32 [rows, channels], in a buffer that has room for the largest step."""

    array: Array
    row_set: RowSet

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    @property
    def rows(self) -> Rows:
        return rows_of(self.array)

    def columns(self, start: int, width: int) -> Rows:
        """Returns some of the channels, for a kernel."""
        return rows_of(self.array[:, start : start + width])

    def current(self) -> Array:
        """Returns a view of the rows that the current step has."""
        return self.array[: self.row_set.num_rows[0]]


def rows_of(array: Array) -> Rows:
    """Returns a float32 matrix, as a kernel takes it."""
    return Rows(array, array.strides[0] // array.itemsize, array.shape[1])


class BufferPool:
    """Hands out buffers while a program is recorded.

    As in the capture of a CUDA graph, a buffer is handed out again once Python has dropped the value in it. Every
    layer then works in the same few buffers, which stay in the processor's cache.
    """

    def __init__(self) -> None:
        self._free: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)

    def new(self, row_set: RowSet, width: int, padded_width: int = 0) -> Activations:
        """Returns a value for a kernel to write. The kernel may write `padded_width` channels, if that is more."""
        shape = (row_set.capacity, row_stride(max(width, padded_width)))
        free = self._free[shape]
        buffer = free.pop() if free else lazy_zeros(*shape)
        value = Activations(buffer[:, :width], row_set)
        weakref.finalize(value, free.append, buffer)
        return value
