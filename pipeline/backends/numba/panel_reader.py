"""Emits the loads that read a panel into a tile's vectors, for each layout that `formats` describes."""

from collections.abc import Iterator

from llvmlite import ir

from pipeline.backends.numba import bfloat12
from pipeline.backends.numba.arguments import Product
from pipeline.backends.numba.emitter import F16, F32, I8, I32, Emitter, filled, prefetch
from pipeline.backends.numba.formats import BFLOAT12, PanelFormat
from pipeline.backends.numba.sizes import CACHE_LINE_BYTES, LANES, PANEL_WIDTH
from pipeline.spec.sizes import DTYPE_BITS

WORD_BYTES = 4  # a float32, or the four bytes in a lane of a dot product
HALVES = (0, 1)  # a tile has a vector of outputs from each half of the panel


class PanelReader:
    """Emits the loads of one pass over a panel. A read returns a vector for either half of the panel.

    The pass computes `lanes` outputs of either half, from `first_lane` on.
    """

    def __init__(
        self,
        builder: Emitter,
        weight_format: PanelFormat,
        product: Product,
        first_lane: ir.Value,
        lanes: int,
        *,
        takes_signed_levels: bool,
    ) -> None:
        self._builder = builder
        self._format = weight_format
        self._product = product
        self._first_lane = first_lane
        self._lanes = lanes
        self._takes_signed_levels = takes_signed_levels
        self._floats = ir.VectorType(F32, lanes)
        self._ints = ir.VectorType(I32, lanes)

    def read_floats(self, dtype: str, pointer: ir.Value) -> list[ir.Value]:
        """Returns this pass's share of 32 floats of this type, widened to float32."""
        builder = self._builder
        if dtype == "bfloat16":
            return self._widen_bfloat16(self._read_words(pointer))
        if dtype == "float16":
            narrow_type = ir.VectorType(F16, self._lanes)
            return [builder.fpext(builder.read(narrow_type, half), self._floats) for half in self.halves(pointer, 2)]
        return [builder.read(self._floats, half) for half in self.halves(pointer, WORD_BYTES)]

    def _widen_bfloat16(self, words: ir.Value) -> list[ir.Value]:
        """Returns the two bfloat16 values of each word, each as the high half of a float32."""
        builder = self._builder
        halves = [builder.shl(words, filled(self._ints, 16)), builder.and_(words, filled(self._ints, 0xFFFF0000))]
        return [builder.bitcast(half, self._floats) for half in halves]

    def read_float_block(self, pointer: ir.Value) -> Iterator[list[ir.Value]]:
        """Yields the weights of each input of a block."""
        if self._format != BFLOAT12:
            yield self.read_floats(self._format.dtype, pointer)
            return
        builder = self._builder
        implied_bits = filled(self._ints, bfloat12.IMPLIED_BITS)
        fourth = implied_bits
        for host in range(BFLOAT12.block_size - 1):
            words = self._read_words(builder.offset(pointer, host, LANES * WORD_BYTES))
            for field in bfloat12.SPARE_FIELDS:
                if field.host == host:
                    shift_back = builder.lshr if field.left_shift > 0 else builder.shl
                    moved = shift_back(words, filled(self._ints, abs(field.left_shift)))
                    fourth = builder.or_(fourth, builder.and_(moved, filled(self._ints, field.mask)))
            own_bits = builder.and_(words, filled(self._ints, bfloat12.STORED_BITS))
            yield self._widen_bfloat16(builder.or_(own_bits, implied_bits))
        yield self._widen_bfloat16(fourth)

    def read_levels(self, pointer: ir.Value) -> list[ir.Value]:
        """Returns the levels of four inputs, as a byte each, less `_level_shift`."""
        builder = self._builder
        if self._format.bits == 4:
            words = self._read_words(pointer)
            low_nibbles = filled(self._ints, 0x0F0F0F0F)
            return [builder.and_(half, low_nibbles) for half in (words, builder.lshr(words, filled(self._ints, 4)))]
        sign_bits = filled(self._ints, 0x01010101 * self._level_shift)
        return [builder.xor(builder.read(self._ints, half), sign_bits) for half in self.halves(pointer, WORD_BYTES)]

    def read_zero_points(self, group: ir.Value) -> list[ir.Value]:
        """Returns a group's zero points as int32, less `_level_shift`."""
        builder = self._builder
        if self._format.has_zero_points:
            pointer = self._group_data(self._product.zero_points, group, PANEL_WIDTH)
            bytes_type = ir.VectorType(I8, self._lanes)
            halves = [builder.zext(builder.read(bytes_type, half), self._ints) for half in self.halves(pointer, 1)]
        else:
            halves = [filled(self._ints, 2 ** (self._format.bits - 1)) for _ in HALVES]
        return [builder.sub(half, filled(self._ints, self._level_shift)) for half in halves]

    def read_scales(self, group: ir.Value) -> list[ir.Value]:
        """Returns a group's scales as float32."""
        dtype = self._format.scale_dtype
        assert dtype
        pointer = self._group_data(self._product.scales, group, PANEL_WIDTH * DTYPE_BITS[dtype] // 8)
        return self.read_floats(dtype, pointer)

    @property
    def _level_shift(self) -> int:
        """Returns what is subtracted from a level, so that the dot product can take it."""
        return 128 if self._format.bits == 8 and self._takes_signed_levels else 0

    # Addresses

    def halves(self, pointer: ir.Value, item_bytes: int) -> Iterator[ir.Value]:
        """Yields a pointer to this pass's outputs in either half of 32 items."""
        first = self._builder.offset(pointer, self._first_lane, item_bytes)
        for half in HALVES:
            yield self._builder.offset(first, half * LANES, item_bytes)

    def _read_words(self, pointer: ir.Value) -> ir.Value:
        """Returns this pass's share of 16 words, in which the panel's two halves are interleaved."""
        return self._builder.read(self._ints, self._builder.offset(pointer, self._first_lane, WORD_BYTES))

    def _group_data(self, first: ir.Value, group: ir.Value, group_bytes: int) -> ir.Value:
        """Returns a pointer to a group's scales or zero points, and prefetches those of a later group."""
        pointer = self._builder.offset(first, group, group_bytes)
        prefetch(self._builder, self._builder.offset(pointer, 8 * CACHE_LINE_BYTES))
        return pointer
