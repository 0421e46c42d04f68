"""Vectors of `LANES` numbers for the kernels, with Python's operators. A scalar operand stands for a vector of itself.

LLVM maps a vector onto as many of the processor's registers as it takes. Every operation is rounded as IEEE 754 says,
and lanes are reduced in a fixed order, so all processors give the same bits.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from pipeline.backends.numba import emitter
from pipeline.backends.numba.emitter import F32, I8, I32, filled, intrinsic, shuffle
from pipeline.backends.numba.kernels.language import Primitive, primitive
from pipeline.backends.numba.sizes import LANES

Vector = Any  # a vector's annotation in a kernel
_Combine = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a vector."""

    def __init__(self, scalar: types.Type, llvm_scalar: ir.Type) -> None:
        self.scalar = scalar
        self.llvm_type = ir.VectorType(llvm_scalar, LANES)
        super().__init__(f"vector of {scalar}")


register_model(_VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm_type))
_FLOATS = _VectorType(types.float32, F32)
_INTS = _VectorType(types.int32, I32)
_MASK = _VectorType(types.boolean, ir.IntType(1))


def _as_vectors(
    context: Any, builder: ir.IRBuilder, vector_type: _VectorType, value_types: Any, values: Any
) -> list[ir.Value]:
    """Returns the values, with each scalar converted to a vector of this type."""
    vectors = []
    for value, value_type in zip(values, value_types, strict=True):
        if not isinstance(value_type, _VectorType):
            value = emitter.splat(builder, context.cast(builder, value, value_type, vector_type.scalar), LANES)
        vectors.append(value)
    return vectors


def _first_vector(value_types: Any) -> _VectorType | None:
    return next((each for each in value_types if isinstance(each, _VectorType)), None)


def _define_operator(function: Any, by_type: dict[_VectorType, _Combine], result: _VectorType | None = None) -> None:
    """Defines a binary operator for these types of vector. Its result has their type, unless another is given."""

    def result_type(left: types.Type, right: types.Type) -> _VectorType | None:
        vector_type = _first_vector((left, right))
        return (result or vector_type) if vector_type in by_type else None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        vector_type = _first_vector(signature.args)
        assert vector_type
        return by_type[vector_type](builder, *_as_vectors(context, builder, vector_type, signature.args, values))

    type_callable(function)(lambda context: result_type)
    for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *operands)(emit)


def _compare(relation: str, builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Returns a mask of the lanes in which the relation holds. It holds for no NaN."""
    compare = builder.fcmp_ordered if left.type.element == F32 else builder.icmp_signed
    return compare(relation, left, right)


def _larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(_compare(">", builder, left, right), left, right)


def _smaller(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(_compare("<", builder, left, right), left, right)


_ADD = {_FLOATS: ir.IRBuilder.fadd, _INTS: ir.IRBuilder.add}
_define_operator(operator.add, _ADD)
_define_operator(operator.iadd, _ADD)
_define_operator(operator.sub, {_FLOATS: ir.IRBuilder.fsub, _INTS: ir.IRBuilder.sub})
_define_operator(operator.mul, {_FLOATS: ir.IRBuilder.fmul})
_define_operator(operator.truediv, {_FLOATS: ir.IRBuilder.fdiv})
_define_operator(operator.lshift, {_INTS: ir.IRBuilder.shl})
_define_operator(operator.and_, {_INTS: ir.IRBuilder.and_, _MASK: ir.IRBuilder.and_})
for _function, _relation in ((operator.lt, "<"), (operator.ge, ">="), (operator.eq, "==")):
    _define_operator(_function, dict.fromkeys((_FLOATS, _INTS), partial(_compare, _relation)), _MASK)


def _lanewise(emit: Callable[..., ir.Value], result: _VectorType | None = None) -> Callable[..., Any]:
    """Returns a function that applies `emit` to its operands, all as vectors. Scalars alone become float32."""

    def lanewise(*value_types: types.Type) -> Primitive:
        vector_type = _first_vector(each for each in value_types if each != _MASK) or _FLOATS

        def emit_call(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            return emit(builder, *_as_vectors(context, builder, vector_type, value_types, values))

        return result or vector_type, emit_call

    return primitive(lanewise)


splat = _lanewise(lambda builder, x: x)
fma = _lanewise(emitter.fma)
where = _lanewise(ir.IRBuilder.select)
maximum = _lanewise(_larger)  # these two give their second operand if either is NaN
minimum = _lanewise(_smaller)
sqrt = _lanewise(lambda builder, x: intrinsic(builder, f"llvm.sqrt.v{LANES}f32", x.type, x))
to_bits = _lanewise(lambda builder, x: builder.bitcast(x, _INTS.llvm_type), _INTS)
from_bits = _lanewise(lambda builder, x: builder.bitcast(x, _FLOATS.llvm_type), _FLOATS)
lane_indices = _lanewise(lambda builder: _FLOATS.llvm_type([float(lane) for lane in range(LANES)]))


def _across_lanes(by_type: dict[_VectorType, _Combine]) -> Callable[..., Any]:
    """Returns a function that combines a vector's lanes as a balanced tree, and leaves the result in every lane."""

    def across_lanes(vector_type: _VectorType) -> Primitive:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            vector = values[0]
            for distance in (8, 4, 2, 1):
                partners = shuffle(builder, vector, vector, [lane ^ distance for lane in range(LANES)])
                vector = by_type[vector_type](builder, vector, partners)
            return vector

        return vector_type, emit

    return primitive(across_lanes)


sum_of_lanes = _across_lanes(_ADD)
max_of_lanes = _across_lanes({_FLOATS: _larger, _INTS: _larger})


@primitive
def first_lane(vector: _VectorType) -> Primitive:
    """Returns lane 0, as a scalar."""
    return vector.scalar, lambda context, builder, _, values: builder.extract_element(values[0], I32(0))


# Memory. Only the end of a row needs a mask, and some processors' masked instructions are slow.


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Returns a mask of the first `count` lanes."""
    limit = emitter.splat(builder, builder.trunc(count, I32), LANES)
    return builder.icmp_signed("<", _INTS.llvm_type(list(range(LANES))), limit)


@primitive
def load(pointer: types.Type, count: types.Type) -> Primitive:
    """Returns the floats at a pointer. If `count` is below `LANES`, the other lanes are 0 and nothing more is read."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        vector_type = _FLOATS.llvm_type
        address = builder.bitcast(values[0], vector_type.as_pointer())
        result = cgutils.alloca_once(builder, vector_type)
        with builder.if_else(builder.icmp_signed(">=", values[1], values[1].type(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with part:
                operands = (address, _first_lanes(builder, values[1]), filled(vector_type, 0.0))
                builder.store(intrinsic(builder, f"llvm.masked.load.v{LANES}f32.p0", vector_type, *operands), result)
        return builder.load(result)

    return _FLOATS, emit


@primitive
def store(pointer: types.Type, vector: types.Type, count: types.Type) -> Primitive:
    """Stores a vector of floats, or only its first `count` lanes if that is fewer."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        address = builder.bitcast(values[0], _FLOATS.llvm_type.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", values[2], values[2].type(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(values[1], address, align=4)
            with part:
                operands = (values[1], address, _first_lanes(builder, values[2]))
                intrinsic(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)

    return types.void, emit


@primitive
def store_low_bytes(pointer: types.Type, vector: types.Type) -> Primitive:
    """Stores the low byte of each lane of a vector of integers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        low_bytes = builder.trunc(values[1], ir.VectorType(I8, LANES))
        builder.store(low_bytes, builder.bitcast(values[0], low_bytes.type.as_pointer()), align=1)

    return types.void, emit
