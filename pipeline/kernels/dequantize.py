"""The layout of quantized weights on the GPU, and the kernels that convert from and to it.

A row is `width` 16-bit words, each holding two or four levels. Level p of word i is column p * width + i. So a tile
of words gives a whole tile of columns for each p, called a plane, without moving anything between threads.

`scales` is float32 [rows], or else [groups, rows, 2] in the activations' type: each group's scale, and its zero point
less the middle level.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pipeline.kernels.launching import current_sm, pdl_options, wait_for_inputs

Tensor = Any  # stands for torch.Tensor


class KernelMatrix(NamedTuple):
    """A weight matrix in the layout that the kernels read. With the kind "float", `words` is simply the weights."""

    words: Tensor
    scales: Tensor | None
    kind: str  # "float", "int8", "fp8", "int4" or "fp4"
    planes: int  # the levels in one word, or 1 for floats
    group_size: int  # the columns that share a scale; 0 if a whole row does, or there are no scales

    def constants(self) -> dict[str, Any]:
        """Returns the compile-time arguments that describe this matrix to a kernel."""
        return {"KIND": self.kind, "PLANES": self.planes, "GROUP": self.group_size, "PTX": current_sm() > 0}


@triton.jit
def _extract_bits(
    words: tl.tensor, LEFT: tl.constexpr, MASK: tl.constexpr, other: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Returns ((words << LEFT) & MASK) ^ other. In PTX, which the interpreter lacks, it does two words at once."""
    other = other + tl.zeros_like(words)
    if PTX:
        shift: tl.constexpr = f"shl.b32 t, $1, {LEFT};" if LEFT >= 0 else f"shr.b32 t, $1, {-LEFT};"
        code: tl.constexpr = f"{{ .reg .b32 t; {shift} lop3.b32 $0, t, {MASK * 0x10001}, $2, 0x6A; }}"
        result = tl.inline_asm_elementwise(code, "=r,r,r", [words, other], tl.uint16, is_pure=True, pack=2)
    elif LEFT >= 0:
        result = ((words << LEFT) & MASK) ^ other
    else:
        result = ((words >> -LEFT) & MASK) ^ other
    return result


@triton.jit
def _centered_levels(
    words: tl.tensor, zero: tl.tensor, PLANE: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Returns one plane's levels less their zero point, exactly.

    The GPU's conversion instructions are slower than its memory, so the bits are placed in a float directly.
    """
    BITS: tl.constexpr = 4 if KIND == "int4" or KIND == "fp4" else 8
    FIRST: tl.constexpr = PLANE * BITS
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    BIAS: tl.constexpr = DTYPE.exponent_bias
    UNIT: tl.constexpr = (BIAS + MANTISSA) << MANTISSA  # the float 2**MANTISSA, whose last bit is worth 1
    if KIND == "fp8" or KIND == "fp4":
        LEFT: tl.constexpr = MANTISSA - (3 if KIND == "fp8" else 1)
        sign = _extract_bits(words, 16 - BITS - FIRST, 0x8000, 0, PTX)
        bits = _extract_bits(words, LEFT - FIRST, (2 ** (BITS - 1) - 1) << LEFT, sign, PTX)
        result = bits.to(DTYPE, bitcast=True) * tl.full([1, 1], 2.0 ** (BIAS - (7 if KIND == "fp8" else 1)), DTYPE)
    elif BITS <= MANTISSA:
        shifted = _extract_bits(words, -FIRST, 2**BITS - 1, UNIT, PTX).to(DTYPE, bitcast=True)
        result = shifted - (zero + tl.full([1, 1], 2**MANTISSA + 2 ** (BITS - 1), DTYPE))
    else:  # bfloat16 has room for seven bits: (128 + those) - (128 or 256, by the eighth) is the level less 128
        low = _extract_bits(words, -FIRST, 0x7F, UNIT, PTX).to(DTYPE, bitcast=True)
        high = _extract_bits(words, -FIRST, 0x80, UNIT + 0x80, PTX).to(DTYPE, bitcast=True)
        result = low - high - zero
    return result


@triton.jit
def dequantize_plane(
    words: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    all_rows: tl.tensor,
    column: tl.tensor,
    PLANE: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Returns the weights in one plane of a tile, which begins at `column`. A row's own scale is left to the caller."""
    if KIND == "float":
        weights = words
    elif GROUP:
        pairs = tl.load(scales.to(tl.pointer_type(tl.int32)) + column // GROUP * all_rows + rows)[:, None]
        scale = pairs.to(tl.int16).to(DTYPE, bitcast=True)
        zero = (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True)
        weights = _centered_levels(words.to(tl.uint16, bitcast=True), zero, PLANE, KIND, DTYPE, PTX) * scale
    else:
        weights = _centered_levels(words.to(tl.uint16, bitcast=True), tl.zeros([1, 1], DTYPE), PLANE, KIND, DTYPE, PTX)
    return weights


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    PTX: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Writes one tile of the `count` rows from `first_row` on to `out`, as floats."""
    start = tl.program_id(0) * BLOCK_W
    word_indices = start + tl.arange(0, BLOCK_W)[None, :]
    out_rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = first_row + tl.minimum(out_rows, count - 1)
    in_bounds = (out_rows[:, None] < count) & (word_indices < width)
    tile = tl.load(words + rows[:, None].to(tl.int64) * width + word_indices, in_bounds)
    for plane in tl.static_range(PLANES):
        column = plane * width + start
        weights = dequantize_plane(tile, scales, rows, all_rows, column, plane, KIND, GROUP, out.dtype.element_ty, PTX)
        if not GROUP:
            weights = weights.to(tl.float32) * tl.load(scales + rows)[:, None]
        tl.store(out + (out_rows[:, None] * PLANES + plane) * width + word_indices, weights, in_bounds)


def dequantize(matrix: KernelMatrix, first_row: int, out: Tensor) -> None:
    """Fills `out` [rows, planes * width] with the weights from `first_row` on."""
    all_rows, width = matrix.words.shape
    block_n, block_w = 32, min(matrix.group_size or 64, 64)
    grid = (triton.cdiv(width, block_w), triton.cdiv(len(out), block_n))
    arguments = (matrix.words, matrix.scales, out, first_row, len(out), all_rows, width)
    _dequantize[grid](*arguments, **matrix.constants(), BLOCK_N=block_n, BLOCK_W=block_w)


@triton.jit
def _round_to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one token's activations in FP8, and the scale that maps the largest of them to FP8's maximum."""
    token = tl.program_id(0).to(tl.int64)
    word_indices = tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    first = tl.load(x + token * inputs + word_indices, (word_indices < width) & (word_indices < inputs), 0).to(
        tl.float32
    )
    second = tl.load(x + token * inputs + width + word_indices, width + word_indices < inputs, 0).to(tl.float32)
    largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)))
    scale = tl.maximum(largest, 2.0**-14) / 448.0
    tl.store(scales + token, scale)
    rounded = tl.interleave((first * (1 / scale)).to(tl.float8e4nv), (second * (1 / scale)).to(tl.float8e4nv))
    byte_indices = tl.arange(0, 2 * BLOCK)
    tl.store(out + token * 2 * width + byte_indices, rounded, byte_indices < 2 * width)


def round_to_fp8(x: Tensor, out: Tensor, scales: Tensor) -> None:
    """Fills `out` with x in FP8, and `scales` with each token's scale.

    The two halves of a token's columns are interleaved, which is the order of the bytes in a row of weights.
    """
    width = out.shape[1] // 2
    block = triton.next_power_of_2(width)
    _round_to_fp8[(len(x),)](x, out, scales, x.shape[1], width, BLOCK=block, num_warps=8, **pdl_options())
