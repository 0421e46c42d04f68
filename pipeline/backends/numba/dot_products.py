"""The integer dot product of each processor, which is the only place where the kernels name an instruction.

Each adds to every int32 lane the four products of that lane's bytes. All are exact, so they give the same sums.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from pipeline.backends.numba.emitter import I8, I16, I32, Emitter, filled, intrinsic, shuffle
from pipeline.backends.numba.processor import Processor


class DotProduct(NamedTuple):
    """One way to multiply weights' levels by signed activations."""

    emit: Callable[[Emitter, ir.Value, ir.Value, ir.Value], ir.Value]  # takes the sums, levels and activations
    max_lanes: int
    takes_signed_levels: bool

    def __call__(self, builder: Emitter, sums: ir.Value, levels: ir.Value, x: ir.Value) -> ir.Value:
        """Returns the new sums. All three operands are vectors of int32, of any width."""
        lanes = min(self.max_lanes, sums.type.count)
        bytes_type = ir.VectorType(I8, 4 * lanes)
        pieces = zip(builder.split(sums, lanes), builder.split(levels, lanes), builder.split(x, lanes), strict=True)
        results = [
            self.emit(builder, own_sums, builder.bitcast(own_levels, bytes_type), builder.bitcast(own_x, bytes_type))
            for own_sums, own_levels, own_x in pieces
        ]
        return builder.join(results)


def choose_dot_product(processor: Processor, bits: int) -> DotProduct:
    """Returns the processor's fastest dot product for levels of `bits` bits."""
    if processor.is_arm:
        emit = _sdot if processor.has("dotprod") else _widening_multiply
        return DotProduct(emit, max_lanes=4, takes_signed_levels=True)
    if processor.has("avx512vnni"):
        return DotProduct(_vpdpbusd, max_lanes=16, takes_signed_levels=False)
    if processor.has("avxvnni"):
        return DotProduct(_vpdpbusd, max_lanes=8, takes_signed_levels=False)
    if bits == 4:
        return DotProduct(_pmaddubsw, max_lanes=8, takes_signed_levels=False)
    return DotProduct(_pmaddubsw_with_signs, max_lanes=8, takes_signed_levels=True)


def _vpdpbusd(builder: Emitter, sums: ir.Value, levels: ir.Value, x: ir.Value) -> ir.Value:
    return intrinsic(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, levels, x)


def _pmaddubsw(builder: Emitter, sums: ir.Value, levels: ir.Value, x: ir.Value) -> ir.Value:
    """Sums pairs of products in 16 bits, which would saturate with levels above 128."""
    pairs = intrinsic(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), levels, x)
    return builder.add(sums, intrinsic(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, filled(pairs.type, 1)))


def _pmaddubsw_with_signs(builder: Emitter, sums: ir.Value, levels: ir.Value, x: ir.Value) -> ir.Value:
    """Moves each level's sign to its activation, so that no level is above 128."""
    with_sign_of = partial(intrinsic, builder, "llvm.x86.avx2.psign.b", x.type)
    return _pmaddubsw(builder, sums, with_sign_of(levels, levels), with_sign_of(x, levels))


def _sdot(builder: Emitter, sums: ir.Value, levels: ir.Value, x: ir.Value) -> ir.Value:
    return intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, levels, x)


def _widening_multiply(builder: Emitter, sums: ir.Value, levels: ir.Value, x: ir.Value) -> ir.Value:
    """Uses no special instruction, for Arm processors from before `sdot`."""
    wide_type = ir.VectorType(I32, x.type.count)
    products = builder.mul(builder.sext(levels, wide_type), builder.sext(x, wide_type))
    for byte in range(4):
        sums = builder.add(sums, shuffle(builder, products, products, list(range(byte, x.type.count, 4))))
    return sums
