"""Records the products of activations and a rank's packed matrices."""

import math

from pipeline.backends.numba import arguments
from pipeline.backends.numba.activations import Activations
from pipeline.backends.numba.allocation import lazy_zeros
from pipeline.backends.numba.arguments import Panels, Rows
from pipeline.backends.numba.formats import StoredArray, StoredRows
from pipeline.backends.numba.machine_code import product_function
from pipeline.backends.numba.recorder import Recorder
from pipeline.backends.numba.sizes import PANEL_WIDTH, QUANTIZED_BLOCK_EXTRA_BYTES
from pipeline.backends.numba.weights import MappedWeights
from pipeline.spec.base import Array


class Projections:
    """Records projections by the matrices of one rank."""

    def __init__(self, recorder: Recorder, weights: MappedWeights) -> None:
        self._recorder = recorder
        self._weights = weights
        self._no_bias = lazy_zeros(PANEL_WIDTH)

    def record(self, x: Activations, name: str) -> Activations:
        """Returns x times the named matrix, plus its bias.

        The matrix's parts run from left to right, so each overwrites the padding that the one before it wrote.
        """
        parts = self._weights.matrices[name]
        width = sum(part.num_rows for part in parts)
        out = self._recorder.buffers.new(x.row_set, width, padded_width=width + PANEL_WIDTH - 1)
        inputs: dict[tuple[int, StoredArray | None], Activations] = {}
        start = 0
        for part in parts:
            key = (part.format.block_size, part.order)
            if key not in inputs:
                inputs[key] = self._prepare_input(x, part)
            args = self._matmul_args(inputs[key], out.columns(start, part.num_rows), part)
            self._recorder.program.add_kernel(args, x.row_set.num_batches, tasks_per_item=args.num_panels)
            start += part.num_rows
        return out

    def _prepare_input(self, x: Activations, part: StoredRows) -> Activations:
        """Returns x as the part's product takes it: in the order of its columns, and for integers, rounded to int8."""
        if part.order:
            ordered = self._recorder.like(x, part.depth)
            order = self._weights.view(part.order)
            x = self._recorder.for_each_row(ordered, arguments.GatherColumnsArgs(x.rows, ordered.rows, order))
        if not part.format.is_integer:
            return x
        block_size = part.format.block_size
        num_bytes = part.depth // block_size * (block_size + QUANTIZED_BLOCK_EXTRA_BYTES)
        blocks = self._recorder.like(x, num_bytes // x.array.itemsize)
        return self._recorder.for_each_row(blocks, arguments.QuantizeArgs(x.rows, blocks.rows, block_size))

    def _matmul_args(self, x: Activations, out: Rows, part: StoredRows) -> arguments.MatmulArgs:
        """Returns the arguments that multiply x by one part of a matrix."""
        product = product_function(part.format)
        blocks_per_group = math.ceil(part.group_size / part.format.block_size)
        return arguments.MatmulArgs(
            x=x.rows,
            out=out,
            batches=x.row_set.batches,
            product=product.address,
            tile_rows=product.tile_rows,
            num_panels=math.ceil(part.num_rows / PANEL_WIDTH),
            depth=part.depth,
            weights=self._panels(part.weights),
            scales=self._panels(part.scales),
            zero_points=self._panels(part.zero_points),
            group_shift=int(math.log2(blocks_per_group)),
            bias=self._weights.view(part.bias) if part.bias else self._no_bias,
            bias_stride=PANEL_WIDTH if part.bias else 0,
            has_outliers=part.outliers is not None,
            outliers=self._view_or_none(part.outliers),
            outlier_starts=self._view_or_none(part.outlier_starts),
        )

    def _view_or_none(self, stored: StoredArray | None) -> Array | None:
        if stored is None:
            return None
        return self._weights.view(stored)

    def _panels(self, stored: StoredArray | None) -> Panels:
        """Returns a stored array as a kernel takes it, or a null pointer if the format has no such array."""
        if stored is None:
            return Panels(None, 0)
        return Panels(self._weights.view(stored), stored.shape[1])
