"""Generates the matrix product for one format of weights and one processor, as LLVM IR.

The function computes a `Product`, a tile of rows at a time, with the tile's sums in registers. Each output is summed
in one fixed order, whatever the tile's shape. So a row's result depends neither on the other rows nor on the processor.
"""

from typing import NamedTuple, get_type_hints

from llvmlite import ir

from pipeline.backends.numba.arguments import Product
from pipeline.backends.numba.dot_products import choose_dot_product
from pipeline.backends.numba.emitter import F32, I32, I64, POINTER, Emitter, filled, fma, prefetch, splat
from pipeline.backends.numba.formats import BFLOAT12, INPUTS_PER_DOT, PanelFormat
from pipeline.backends.numba.panel_reader import HALVES, WORD_BYTES, PanelReader
from pipeline.backends.numba.processor import Processor
from pipeline.backends.numba.sizes import CACHE_LINE_BYTES, LANES, QUANTIZED_BLOCK_EXTRA_BYTES

# The inputs are summed in runs of this many, and the runs are then added up. One long sum would have several times the
# rounding error. Integers need fewer runs, since a block's sum is exact.
_FLOAT_RUN_INPUTS = 128
_INTEGER_RUN_INPUTS = 4096

_Sums = list[list[ir.Value]]  # a tile's variables, by row and by half of the panel


class TileShape(NamedTuple):
    """The largest tile whose sums fit a processor's registers."""

    rows: int
    lanes: int  # of each of its two vectors. With fewer than `LANES`, a panel takes several passes


def tile_shape(processor: Processor, weight_format: PanelFormat) -> TileShape:
    """Returns the largest tile for the format. Integers have two sets of sums, so they get fewer rows."""
    if processor.has("avx512f"):  # 32 registers of 16 floats
        return TileShape(6 if weight_format.is_integer else 10, lanes=16)
    if processor.is_arm:  # 32 registers of 4 floats
        return TileShape(3 if weight_format.is_integer else 5, lanes=8)
    return TileShape(4 if weight_format.is_integer else 6, lanes=8)  # AVX2 has 16 registers of 8 floats


def generate_product(name: str, processor: Processor, weight_format: PanelFormat) -> str:
    """Returns a module with one function of this name, which takes a pointer to a `Product`."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), name)
    builder = Emitter(function.append_basic_block())
    field_types = [I64 if hint is int else POINTER for hint in get_type_hints(Product).values()]
    product = Product(*(builder.read(each, function.args[0], 8 * index) for index, each in enumerate(field_types)))
    shape = tile_shape(processor, weight_format)

    # The tiles are as equal as they can be, and each does an equal share of the prefetching.
    num_tiles = builder.udiv(builder.add(product.num_rows, I64(shape.rows - 1)), I64(shape.rows))
    prefetching = _Prefetch(builder.variable(product.prefetch), num_tiles)
    next_row = builder.variable(I64(0))
    with builder.loop(num_tiles) as tile_index:
        first_row = builder.load(next_row)
        num_rows = builder.udiv(builder.sub(product.num_rows, first_row), builder.sub(num_tiles, tile_index))
        builder.store(builder.add(first_row, num_rows), next_row)
        for rows in range(1, shape.rows + 1):
            with builder.if_then(builder.icmp_signed("==", num_rows, I64(rows))):
                # A lone row has the registers to take the whole panel in one pass.
                own_shape = TileShape(rows, LANES if rows == 1 else shape.lanes)
                _Tile(builder, processor, weight_format, product, own_shape, first_row, prefetching).emit()
    builder.ret_void()
    return str(module)


class _Prefetch(NamedTuple):
    """The state of a product's prefetching."""

    next_address: ir.Value  # a variable
    num_tiles: ir.Value


class _Tile:
    """Emits the code for one tile."""

    _panel: PanelReader  # set by `emit`, inside the loop over the passes

    def __init__(
        self,
        builder: Emitter,
        processor: Processor,
        weight_format: PanelFormat,
        product: Product,
        shape: TileShape,
        first_row: ir.Value,
        prefetching: _Prefetch,
    ) -> None:
        self._builder = builder
        self._format = weight_format
        self._product = product
        self._shape = shape
        self._first_row = first_row
        self._dot = choose_dot_product(processor, weight_format.bits)
        self._floats = ir.VectorType(F32, shape.lanes)
        self._num_passes = LANES // shape.lanes

        self._prefetch_address = prefetching.next_address
        num_sharing = builder.mul(prefetching.num_tiles, I64(self._num_passes))
        self._prefetch_step = builder.udiv(builder.add(num_sharing, I64(CACHE_LINE_BYTES - 1)), num_sharing)

    def emit(self) -> None:
        """Emits the passes over the panel, each of which computes some of its outputs for every row."""
        builder = self._builder
        product = self._product
        num_blocks = builder.udiv(product.depth, I64(self._format.block_size))
        run_inputs = _INTEGER_RUN_INPUTS if self._format.is_integer else _FLOAT_RUN_INPUTS
        run_blocks = I64(run_inputs // self._format.block_size)
        num_runs = builder.udiv(builder.add(num_blocks, builder.sub(run_blocks, I64(1))), run_blocks)

        with builder.loop(I64(self._num_passes)) as pass_index:
            lanes = self._shape.lanes
            first_lane = builder.mul(pass_index, I64(lanes))
            self._panel = PanelReader(
                builder, self._format, product, first_lane, lanes, takes_signed_levels=self._dot.takes_signed_levels
            )
            with builder.loop(num_runs) as run:
                first_block = builder.mul(run, run_blocks)
                num_left = builder.sub(num_blocks, first_block)
                count = builder.select(builder.icmp_signed("<", num_left, run_blocks), num_left, run_blocks)
                sums = self._sum_blocks(first_block, count)
                self._add_to_output(sums, is_first=builder.icmp_signed("==", run, I64(0)))

    def _sum_blocks(self, first_block: ir.Value, count: ir.Value) -> _Sums:
        """Returns the sums of the products of `count` blocks of inputs."""
        builder = self._builder
        x_rows = self._rows(self._product.x, self._product.x_stride)
        add_block = self._add_integer_block if self._format.is_integer else self._add_float_block
        sums = [[builder.variable(filled(self._floats, 0.0)) for _ in HALVES] for _ in x_rows]
        with builder.loop(count) as offset:
            add_block(sums, x_rows, builder.opaque(builder.add(first_block, offset)))
        return sums

    def _add_to_output(self, sums: _Sums, is_first: ir.Value) -> None:
        """Adds one run's sums to the output, or for the first run, to `Product.initial`."""
        builder = self._builder
        product = self._product
        scales = [filled(self._floats, 1.0) for _ in HALVES]
        if self._format == BFLOAT12:
            scales = self._panel.read_scales(I64(0))
        earlier = builder.select(is_first, product.initial, product.out)
        earlier_rows = self._rows(earlier, builder.select(is_first, product.initial_stride, product.out_stride))
        out_rows = self._rows(product.out, product.out_stride)
        for row_sums, earlier_row, out_row in zip(sums, earlier_rows, out_rows, strict=True):
            addends = self._panel.read_floats("float32", earlier_row)
            for half, pointer in enumerate(self._panel.halves(out_row, WORD_BYTES)):
                builder.store(fma(builder, builder.load(row_sums[half]), scales[half], addends[half]), pointer, align=1)

    def _add_float_block(self, sums: _Sums, x_rows: list[ir.Value], index: ir.Value) -> None:
        """Adds one block's products to the sums."""
        builder = self._builder
        block_size = self._format.block_size
        weights = builder.offset(self._product.weights, index, self._format.panel_bytes(block_size))
        x_blocks = [builder.offset(row, index, block_size * WORD_BYTES) for row in x_rows]
        for offset, halves in enumerate(self._panel.read_float_block(weights)):
            for x_block, row_sums in zip(x_blocks, sums, strict=True):
                x = self._broadcast(F32, x_block, offset * WORD_BYTES)
                for half, total in zip(halves, row_sums, strict=True):
                    builder.store(fma(builder, half, x, builder.load(total)), total)
        self._prefetch(self._format.panel_bytes(block_size))

    def _add_integer_block(self, sums: _Sums, x_rows: list[ir.Value], index: ir.Value) -> None:
        """Adds one block's products to the sums. They are summed as integers, and then scaled."""
        builder = self._builder
        block_size = self._format.block_size
        x_blocks = [builder.offset(row, index, block_size + QUANTIZED_BLOCK_EXTRA_BYTES) for row in x_rows]
        weights = builder.offset(self._product.weights, index, self._format.panel_bytes(block_size))
        group = builder.lshr(index, self._product.group_shift)

        # sum((level - zero point) * x) = zero point * -sum(x) + sum(level * x)
        zero_points = self._panel.read_zero_points(group)
        dots = []
        for x_block in x_blocks:
            minus_sum = self._broadcast(I32, x_block, block_size + WORD_BYTES)
            dots.append([builder.variable(builder.mul(half, minus_sum)) for half in zero_points])

        with builder.loop(I64(block_size // INPUTS_PER_DOT)) as step:
            step = builder.opaque(step)
            step_bytes = self._format.panel_bytes(INPUTS_PER_DOT)
            levels = self._panel.read_levels(builder.offset(weights, step, step_bytes))
            for x_block, row_dots in zip(x_blocks, dots, strict=True):
                x = self._broadcast(I32, builder.offset(x_block, step, INPUTS_PER_DOT))
                for half, dot in zip(levels, row_dots, strict=True):
                    builder.store(self._dot(builder, builder.load(dot), half, x), dot)
            self._prefetch(step_bytes)

        scales = self._panel.read_scales(group)
        for x_block, row_dots, row_sums in zip(x_blocks, dots, sums, strict=True):
            x_scale = self._broadcast(F32, x_block, block_size)
            for dot, scale, total in zip(row_dots, scales, row_sums, strict=True):
                scaled = builder.fmul(builder.sitofp(builder.load(dot), self._floats), scale)
                builder.store(fma(builder, scaled, x_scale, builder.load(total)), total)

    def _rows(self, first: ir.Value, stride: ir.Value) -> list[ir.Value]:
        """Returns a pointer to each of the tile's rows, in a matrix with a stride of so many floats."""
        builder = self._builder
        indices = [builder.add(self._first_row, I64(row)) for row in range(self._shape.rows)]
        return [builder.offset(first, builder.mul(index, stride), WORD_BYTES) for index in indices]

    def _broadcast(self, scalar_type: ir.Type, pointer: ir.Value, offset: int = 0) -> ir.Value:
        """Returns a vector that has the scalar at this address in every lane."""
        return splat(self._builder, self._builder.read(scalar_type, pointer, offset), self._shape.lanes)

    def _prefetch(self, num_bytes: int) -> None:
        """Does this tile's share of the prefetching, for so many bytes of weights that it reads."""
        builder = self._builder
        for _ in range(num_bytes // CACHE_LINE_BYTES):
            address = builder.load(self._prefetch_address)
            prefetch(builder, address)
            builder.store(builder.offset(address, self._prefetch_step), self._prefetch_address)
