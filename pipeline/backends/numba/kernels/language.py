"""What the kernels need that Numba lacks: structs, pointer arithmetic, atomics, and calls by address.

A function that is marked `@primitive` runs in the compiler. It takes the types of a call's arguments, and returns the
type of the result with a function that emits the instructions.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, type_callable

from pipeline.backends.numba import emitter
from pipeline.backends.numba.arguments import Floats, Rows
from pipeline.backends.numba.emitter import I8, I32, I64, intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
Emit = Callable[[Any, ir.IRBuilder, Any, list[ir.Value]], ir.Value | None]  # takes Numba's context and signature too
Primitive = tuple[Any, Emit]

# The code must not call into Python, since it runs without Numba. Without fastmath, LLVM keeps the order of each sum.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_CLOCK_MONOTONIC = 1

EXPORTS: dict[str, Callable[[], Any]] = {}  # by symbol: a function that compiles the code for that symbol


def jit(function: Function) -> Function:
    """Returns the function, for kernels to call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def export(function: Function) -> Function:
    """Registers a function that Python calls. Its signature is taken from its annotations."""
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    _export_as(function.__name__, function, list(hints.values()))
    return function


def kernel(function: Function) -> Function:
    """Registers a function of (arguments, task, thread) under the name of its arguments' struct."""
    struct = get_type_hints(function)["args"]
    compiled = jit(function)

    def entry(pointer: Any, task: int, thread: int) -> None:
        compiled(pointer[0], task, thread)

    _export_as(struct.__name__, entry, [Annotated[Any, struct], int, int])
    return compiled


def _export_as(symbol: str, function: Callable[..., None], hints: list[Any]) -> None:
    signature = types.void(*map(_numba_type, hints))
    EXPORTS[symbol] = lambda: numba.cfunc(signature, **_OPTIONS)(function)


def _numba_type(hint: Any) -> types.Type:
    """Returns Numba's type for an annotation of `arguments`."""
    if hint is int:
        return types.int64
    if hint is float:
        return types.float64
    if isinstance(hint, str):
        return getattr(types, hint)
    if get_origin(hint) is Annotated:
        return types.CPointer(_numba_type(get_args(hint)[1]))
    fields = get_type_hints(hint, include_extras=True).values()
    return types.BaseTuple.from_types([_numba_type(field) for field in fields], hint)


def primitive(define: Callable[..., Primitive]) -> Callable[..., Any]:
    """Returns a function for kernels to call, whose instructions are emitted in place."""

    def type_call(typing_context: Any, *argument_types: types.Type) -> Any:
        result_type, emit = define(*argument_types)

        def emit_call(context: Any, builder: ir.IRBuilder, signature: Any, packed: list[ir.Value]) -> Any:
            result = emit(context, builder, result_type(*argument_types), cgutils.unpack_tuple(builder, packed[0]))
            return context.get_dummy_value() if result is None else result

        return result_type(types.StarArgTuple.from_types(argument_types)), emit_call

    type_call.__name__ = define.__name__
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=False)(type_call))


# Pointers


@type_callable(operator.add)
def _type_pointer_addition(context: Any) -> Callable[..., Any]:
    return lambda pointer, offset: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _emit_pointer_addition(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    return builder.gep(values[0], [values[1]])


def _pointer_cast(pointee: types.Type) -> Callable[..., Any]:
    """Returns a function that converts any pointer to a pointer to this type."""
    result_type = types.CPointer(pointee)

    def cast_pointer(pointer: types.Type) -> Primitive:
        return result_type, lambda context, builder, _, values: builder.bitcast(
            *values, context.get_value_type(result_type)
        )

    return primitive(cast_pointer)


as_bytes = _pointer_cast(types.uint8)
as_int32s = _pointer_cast(types.int32)


@primitive
def address_of(pointer: types.Type) -> Primitive:
    """Returns a pointer as an integer."""
    return types.int64, lambda context, builder, _, values: builder.ptrtoint(values[0], I64)


@primitive
def prefetch(pointer: types.Type) -> Primitive:
    """Starts fetching a cache line. The address need not be valid."""
    return types.void, lambda context, builder, _, values: emitter.prefetch(
        builder, builder.bitcast(*values, I8.as_pointer())
    )


@jit
def row_of(rows: Rows, index: int) -> Floats:
    """Returns a pointer to one row."""
    return rows.data + index * rows.stride


@primitive
def on_stack(value: types.Type) -> Primitive:
    """Returns a pointer to a copy of the value, which lasts until the calling function returns."""
    return types.CPointer(value), lambda context, builder, _, values: cgutils.alloca_once_value(builder, values[0])


@primitive
def call(address: types.Type, *arguments: types.Type) -> Primitive:
    """Calls the C function at an address. The function returns nothing."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), values[1:])

    return types.void, emit


# Threads


@primitive
def atomic_load(pointer: types.Type) -> Primitive:
    """Returns an int64 that other threads write."""
    return types.int64, lambda context, builder, _, values: builder.load_atomic(values[0], "seq_cst", 8)


@primitive
def atomic_store(pointer: types.Type, value: types.Type) -> Primitive:
    """Stores an int64. A thread that sees it also sees what this thread wrote before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.void, emit


@primitive
def atomic_add(pointer: types.Type, amount: types.Type) -> Primitive:
    """Adds to an int64, and returns its value from before."""
    return types.int64, lambda context, builder, _, values: builder.atomic_rmw("add", *values, "seq_cst")


@primitive
def monotonic_ns() -> Primitive:
    """Returns the monotonic clock, in nanoseconds."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        timespec = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        intrinsic(builder, "clock_gettime", I32, I32(_CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec), 2)
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64, emit


syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 5))
