"""Records kernels together with the buffers that they write."""

from typing import Any

from pipeline.backends.numba import arguments
from pipeline.backends.numba.activations import Activations, BufferPool, RowSet
from pipeline.backends.numba.program import KernelProgram
from pipeline.backends.numba.sizes import MAX_SERIAL_ROWS
from pipeline.spec.base import Array


class Recorder:
    """A program that is being recorded, and the pool of its buffers."""

    def __init__(self, program: KernelProgram) -> None:
        self.program = program
        self.buffers = BufferPool()

    def like(self, x: Activations, width: int | None = None) -> Activations:
        """Returns a buffer with x's rows, and with its width unless another is given."""
        return self.buffers.new(x.row_set, width or x.width)

    def for_each_row(self, out: Activations, args: Any) -> Activations:
        """Records a kernel that has a task for each row of `out`, and returns `out`."""
        self.program.add_kernel(args, out.row_set.num_rows, max_serial_tasks=MAX_SERIAL_ROWS)
        return out

    def gather_rows(self, x: Activations, indices: Array, row_set: RowSet) -> Activations:
        """Returns the rows of x at these indices, of which there is one for each row of `row_set`."""
        out = self.buffers.new(row_set, x.width)
        return self.for_each_row(out, arguments.GatherRowsArgs(x.rows, out.rows, indices))
