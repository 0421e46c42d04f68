"""Loops, memory accesses and vector instructions for the tile generator, on top of llvmlite's IR builder."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

F16 = ir.HalfType()
F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
POINTER = ir.PointerType()

_PREFETCH_FOR_READING = (I32(0), I32(3), I32(1))  # a read, into every level of the data cache


class Emitter(ir.IRBuilder):  # type: ignore[misc]
    """An IR builder in which offsets are in bytes, and may be Python's integers."""

    def offset(self, pointer: ir.Value, offset: ir.Value | int, times: int = 1) -> ir.Value:
        """Returns the pointer, moved by `offset * times` bytes."""
        if isinstance(offset, int):
            offset = I64(offset)
        return self.gep(pointer, [self.mul(offset, I64(times))], source_etype=I8)

    def read(self, value_type: ir.Type, pointer: ir.Value, offset: int = 0) -> ir.Value:
        """Returns the value at an address, which need not be aligned."""
        return self.load(self.offset(pointer, offset), typ=value_type, align=1)

    def variable(self, initial: ir.Value) -> ir.Value:
        """Returns a pointer to a local variable. LLVM keeps the variable in a register if there is one to spare."""
        with self.goto_block(self.function.entry_basic_block):
            self.position_at_start(self.block)
            pointer = self.alloca(initial.type)
        self.store(initial, pointer)
        return pointer

    @contextmanager
    def loop(self, count: ir.Value) -> Iterator[ir.Value]:
        """Yields the index of a loop that runs the block's code `count` times."""
        counter = self.variable(I64(0))
        test = self.append_basic_block("test")
        body = self.append_basic_block("body")
        after = self.append_basic_block("after")
        self.branch(test)
        self.position_at_end(test)
        index = self.load(counter)
        self.cbranch(self.icmp_signed("<", index, count), body, after)
        self.position_at_end(body)
        yield index
        self.store(self.add(index, I64(1)), counter)
        self.branch(test)
        self.position_at_end(after)

    def opaque(self, value: ir.Value) -> ir.Value:
        """Returns an integer unchanged, but hides from LLVM how it changes in a loop.

        LLVM would otherwise give each row a pointer of its own to advance, where one index serves them all.
        """
        return self.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)

    def split(self, vector: ir.Value, lanes: int) -> list[ir.Value]:
        """Returns the vector in pieces of so many lanes."""
        starts = range(0, vector.type.count, lanes)
        return [shuffle(self, vector, vector, list(range(start, start + lanes))) for start in starts]

    def join(self, pieces: list[ir.Value]) -> ir.Value:
        """Returns the pieces as one vector. Their number must be a power of two."""
        if len(pieces) == 1:
            return pieces[0]
        first = self.join(pieces[: len(pieces) // 2])
        second = self.join(pieces[len(pieces) // 2 :])
        return shuffle(self, first, second, list(range(2 * first.type.count)))


def intrinsic(builder: ir.IRBuilder, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Returns the result of calling one of LLVM's intrinsics, or a function of the C library."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result_type, [each.type for each in arguments]), name)
    return builder.call(function, arguments)


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Starts fetching a cache line. The address need not be valid."""
    intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *_PREFETCH_FOR_READING)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    """Returns the lanes at these indices, of two vectors side by side."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    """Returns a vector that has the scalar in every lane."""
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def filled(vector_type: ir.VectorType, value: float) -> ir.Value:
    """Returns a constant vector that has the value in every lane."""
    return vector_type([value] * vector_type.count)


def fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    """Returns x * y + addend for float32 vectors, rounded once."""
    return intrinsic(builder, f"llvm.fma.v{x.type.count}f32", x.type, x, y, addend)
