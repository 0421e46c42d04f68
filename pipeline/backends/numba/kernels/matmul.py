"""The projections: rounding their inputs, and multiplying them by one panel of weights at a time."""

from pipeline.backends.numba.arguments import Floats, MatmulArgs, Product, QuantizeArgs, RoundToFp8Args
from pipeline.backends.numba.kernels.functions import ROUNDER, magnitude_bits
from pipeline.backends.numba.kernels.language import as_bytes, as_int32s, call, jit, kernel, on_stack, prefetch, row_of
from pipeline.backends.numba.kernels.vectors import (
    Vector,
    first_lane,
    fma,
    from_bits,
    load,
    max_of_lanes,
    maximum,
    splat,
    store,
    store_low_bytes,
    sum_of_lanes,
    to_bits,
)
from pipeline.backends.numba.sizes import LANES, PANEL_WIDTH, QUANTIZED_BLOCK_EXTRA_BYTES

_PREFETCH_BYTES = 8192  # far enough ahead to hide the memory's latency
_MAX_LEVEL = 127
_MIN_PEAK = 1e-30  # so that a row of zeros has a scale
_FP8_PEAK = 256.0  # what a row's largest channel is scaled to, as in the ONNX graphs
_FP8_MIN_NORMAL = 2.0**-6
_FP8_ROUNDER = 1.5 * 2**20  # FP8 has 3 of float32's 23 bits after the point
_EXPONENT_BITS = 0x7F800000


@kernel
def matmul(args: MatmulArgs, task: int, thread: int) -> None:
    """Multiplies one batch of rows by one panel, and adds the bias. It writes the panel's padding too."""
    batch = args.batches[task // args.num_panels]
    num_rows = batch.stop - batch.start
    if not num_rows:  # no token of this step gets logits
        return
    own_panel = task % args.num_panels
    panel = batch.expert * args.num_panels + own_panel
    weights = args.weights.data + panel * args.weights.stride
    # Several tiles read the panel again and again, and have the time to fetch all of the next one.
    prefetch_bytes = _PREFETCH_BYTES if num_rows <= args.tile_rows else args.weights.stride
    product = Product(
        num_rows=num_rows,
        depth=args.depth,
        x=row_of(args.x, batch.start),
        x_stride=args.x.stride,
        initial=args.bias + panel * args.bias_stride,
        initial_stride=0,
        out=row_of(args.out, batch.start) + own_panel * PANEL_WIDTH,
        out_stride=args.out.stride,
        weights=weights,
        prefetch=weights + prefetch_bytes,
        scales=args.scales.data + panel * args.scales.stride,
        zero_points=args.zero_points.data + panel * args.zero_points.stride,
        group_shift=args.group_shift,
    )
    if args.has_outliers:
        prefetch(args.outliers + args.outlier_starts[panel + 1])
    call(args.product, on_stack(product))
    if args.has_outliers:
        for index in range(args.outlier_starts[panel], args.outlier_starts[panel + 1]):
            outlier = args.outliers[index]
            for row in range(num_rows):
                x = product.x[row * product.x_stride + outlier.input]
                product.out[row * product.out_stride + outlier.output] += x * outlier.difference


@jit
def _peak(x: Floats, size: int) -> Vector:
    """Returns the largest magnitude of `size` floats, in every lane. It is NaN if any of them is."""
    peak = to_bits(splat(_MIN_PEAK))
    for i in range(0, size, LANES):
        peak = maximum(peak, magnitude_bits(load(x + i, size - i)))
    return from_bits(max_of_lanes(peak))


@kernel
def quantize(args: QuantizeArgs, row: int, thread: int) -> None:
    """Rounds a row to int8, with a scale for each block. The last block is padded with zeros."""
    block_size = args.block_size
    x = row_of(args.x, row)
    out = row_of(args.out, row)
    remaining = args.x.width
    while remaining > 0:
        peak = _peak(x, min(block_size, remaining))
        steps_per_unit = _MAX_LEVEL / peak
        total = to_bits(splat(0.0))
        for i in range(0, block_size, LANES):
            levels = to_bits(fma(load(x + i, remaining - i), steps_per_unit, ROUNDER)) - to_bits(splat(ROUNDER))
            store_low_bytes(as_bytes(out) + i, levels)
            total += levels
        extras = out + block_size // 4
        extras[0] = first_lane(peak * (1 / _MAX_LEVEL))
        as_int32s(extras)[1] = -first_lane(sum_of_lanes(total))

        x = x + block_size
        out = extras + QUANTIZED_BLOCK_EXTRA_BYTES // 4
        remaining -= block_size


@kernel
def round_to_fp8(args: RoundToFp8Args, row: int, thread: int) -> None:
    """Rounds a row as FP8 (e4m3) would, with a scale from its largest channel. The result is in float32."""
    width = args.out.width
    x = row_of(args.x, row)
    out = row_of(args.out, row)
    row_scale = _peak(x, width) / _FP8_PEAK
    for i in range(0, width, LANES):
        scaled = load(x + i, width - i) / row_scale
        rounder = maximum(from_bits(to_bits(scaled) & _EXPONENT_BITS), _FP8_MIN_NORMAL) * _FP8_ROUNDER
        store(out + i, ((scaled + rounder) - rounder) * row_scale, width - i)
