"""The kernels that work on one row of activations at a time."""

from pipeline.backends.numba.arguments import (
    ActivateArgs,
    ActivationKind,
    AddArgs,
    Floats,
    GatherColumnsArgs,
    GatherRowsArgs,
    NormArgs,
    ScaleArgs,
)
from pipeline.backends.numba.kernels.functions import gelu, gelu_tanh, soft_cap, times_sigmoid
from pipeline.backends.numba.kernels.language import jit, kernel, row_of
from pipeline.backends.numba.kernels.vectors import (
    Vector,
    fma,
    lane_indices,
    load,
    maximum,
    splat,
    sqrt,
    store,
    sum_of_lanes,
    where,
)
from pipeline.backends.numba.sizes import LANES


@jit
def copy(source: Floats, target: Floats, size: int) -> None:
    for i in range(0, size, LANES):
        store(target + i, load(source + i, size - i), size - i)


@kernel
def add(args: AddArgs, row: int, thread: int) -> None:
    x = row_of(args.x, row)
    y = row_of(args.y, row)
    out = row_of(args.out, row)
    for i in range(0, args.out.width, LANES):
        count = args.out.width - i
        store(out + i, load(x + i, count) + load(y + i, count), count)


@kernel
def scale(args: ScaleArgs, row: int, thread: int) -> None:
    """Multiplies a row by a constant, and then applies any soft cap."""
    x = row_of(args.x, row)
    out = row_of(args.out, row)
    for i in range(0, args.out.width, LANES):
        count = args.out.width - i
        scaled = load(x + i, count) * args.factor
        if args.cap:
            scaled = soft_cap(scaled, args.cap)
        store(out + i, scaled, count)


@kernel
def norm(args: NormArgs, row: int, thread: int) -> None:
    """Applies the RMS norm or layer norm to each `size` channels of a row. It can work in place."""
    size = args.size
    for head in range(args.out.width // size):
        x = row_of(args.x, row) + head * size
        out = row_of(args.out, row) + head * size

        mean = splat(0.0)
        if args.is_layer_norm:
            for i in range(0, size, LANES):
                mean += load(x + i, size - i)
            mean = sum_of_lanes(mean) / size

        squares = splat(0.0)
        for i in range(0, size, LANES):
            deviation = where(lane_indices() < size - i, load(x + i, size - i) - mean, 0.0)
            squares = fma(deviation, deviation, squares)
        factor = 1.0 / sqrt(sum_of_lanes(squares) / size + args.eps)

        for i in range(0, size, LANES):
            count = size - i
            normalized = (load(x + i, count) - mean) * factor * load(args.weight + i, count)
            if args.is_layer_norm:
                normalized += load(args.bias + i, count)
            store(out + i, normalized, count)


@jit
def _activation(x: Vector, kind: int) -> Vector:
    if kind == ActivationKind.SILU:
        return times_sigmoid(x, x)
    if kind == ActivationKind.GELU:
        return gelu(x)
    if kind == ActivationKind.GELU_NEW:
        return gelu_tanh(x)
    return maximum(0.0, x)


@kernel
def activate(args: ActivateArgs, row: int, thread: int) -> None:
    """Applies the MLP's activation function to a row, and multiplies the result by any gate."""
    width = args.out.width
    gate = row_of(args.x, row)
    x = gate + args.is_gated * width
    out = row_of(args.out, row)
    for i in range(0, width, LANES):
        count = width - i
        activated = _activation(load(x + i, count), args.kind)
        if args.is_gated:
            activated = activated * load(gate + i, count)
        store(out + i, activated, count)


@kernel
def gather_rows(args: GatherRowsArgs, row: int, thread: int) -> None:
    copy(row_of(args.x, args.indices[row]), row_of(args.out, row), args.out.width)


@kernel
def gather_columns(args: GatherColumnsArgs, row: int, thread: int) -> None:
    x = row_of(args.x, row)
    out = row_of(args.out, row)
    for i in range(args.out.width):
        out[i] = x[args.indices[i]]
