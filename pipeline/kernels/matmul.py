"""The product of tokens and a matrix in any format, or of tokens and the experts that they chose.

With few tokens this is bound by reading the weights. They are the left operand, whose 64 rows the tensor cores take
from registers, so that they are dequantized there and the tokens are padded only to 8.
"""

from typing import Any, NamedTuple  # noqa: F401

import triton
import triton.language as tl

from pipeline.kernels.dequantize import Levels, Tensor, plane_of
from pipeline.kernels.launching import pdl_options, wait_for_inputs


class Tiles(NamedTuple):
    tokens: int
    rows: int
    words: int
    splits: int  # programs that share the columns of one tile of rows
    warps: int
    stages: int
    prefetched: int = 0  # words of each row that a program asks for before the previous kernel has finished
    join: bool = False


class Scratch(NamedTuple):
    """Where the programs that share a tile meet."""

    sums: Tensor  # float32
    arrivals: Tensor  # int32: zeros, before and after each launch


class Routing(NamedTuple):
    """Which choices went to each expert. Choice c is token c // chosen's."""

    choices: Tensor  # int32 [experts, tokens]
    counts: Tensor  # int32 [experts]: how much of each row of `choices` is filled


@triton.jit
def _prefetch(first: tl.tensor, rows: tl.tensor, width: tl.tensor, words: tl.tensor, THREADS: tl.constexpr) -> None:
    """Starts reading so many words of each row into the L2 cache."""
    thread = tl.arange(0, THREADS)
    if words > 0:
        size = tl.where(thread < rows, 2 * words, 0)
        code: tl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
        tl.inline_asm_elementwise(code, "=r,l,r", [first + thread * width, size], tl.int32, is_pure=False, pack=1)
    else:
        for start in range(0, -words * rows, 64 * THREADS):
            line = start // 64 + thread
            address = first + line % rows * width + tl.minimum(line // rows * 64, -words - 1)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1)


@triton.jit
def _choices_of_block(
    choices: tl.tensor, counts: tl.tensor, stride: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Returns this program's expert, or EXPERTS if there is none left for it, and its choices, padded with -1."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    blocks = tl.cdiv(count, BLOCK_M)
    earlier = tl.cumsum(blocks) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    places = (tl.program_id(0) - tl.sum(tl.where(earlier, blocks, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    filled = places < tl.sum(tl.where(experts == expert, count, 0))
    return expert, tl.load(choices + expert * stride + places, filled, -1)


@triton.jit
def _sum_of_splits(total: tl.tensor, sums: tl.tensor, arrivals: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns whether this is the tile's last program to finish, and if so the sum of them all, in a fixed order."""
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    TOGETHER: tl.constexpr = min(max(8192 // SIZE, 1), 8)  # loads in flight
    tile, splits = tl.program_id(0) * tl.num_programs(2) + tl.program_id(2), tl.num_programs(1)
    places = tl.arange(0, total.shape[0])[:, None] + tl.arange(0, total.shape[1])[None, :] * total.shape[0]
    sums += tile * splits * SIZE + places
    tl.store(sums + tl.program_id(1) * SIZE, total, wanted)
    tl.debug_barrier()  # every thread has stored its share before one of them says so
    last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    if last:
        tl.store(arrivals + tile, 0)
        total = tl.zeros_like(total)
        for first in range(0, splits, TOGETHER):
            for index in tl.static_range(TOGETHER):
                split = first + index
                total += tl.load(sums + split * SIZE, wanted & (split < splits), 0, cache_modifier=".cg")
    return last, total


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit(do_not_specialize=["tokens", "prefetched"])
def _matmul(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    prefetched: tl.tensor,
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    PTX: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS_PER_INPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_W: tl.constexpr,
    THREADS: tl.constexpr,
    JOIN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    share = tl.cdiv(width, BLOCK_W * tl.num_programs(1)) * BLOCK_W
    first_word = tl.program_id(1) * share
    last_word = tl.minimum(first_word + share, width)
    first_row = tl.program_id(2) * BLOCK_N
    out_columns = first_row + tl.arange(0, BLOCK_N)
    rows = tl.minimum(out_columns, outputs - 1)
    if EXPERTS:
        wait_for_inputs(PDL)
        expert, out_rows = _choices_of_block(choices, counts, tokens, EXPERTS, BLOCK_M)
        if expert >= EXPERTS:
            return
        rows += expert * outputs
        all_rows = EXPERTS * outputs
        filled = out_rows >= 0
    else:
        if PDL:
            first = words + first_row.to(tl.int64) * width + first_word
            most = tl.maximum(last_word - first_word, 0)
            ahead = tl.maximum(tl.minimum(prefetched, most), -most)
            _prefetch(first, tl.minimum(outputs - first_row, BLOCK_N), width, ahead, THREADS)
        wait_for_inputs(PDL)
        out_rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        all_rows = outputs
        filled = out_rows < tokens

    words += rows[:, None].to(tl.int64) * width
    x += (out_rows // OUTPUTS_PER_INPUT)[None, :].to(tl.int64) * inputs
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(first_word, last_word, BLOCK_W):
        places = start + tl.arange(0, BLOCK_W)
        tile = tl.load(words + places[None, :], places[None, :] < width, 0)
        if JOIN:
            planes = ()  # type: tuple[Any, ...]
            for plane in tl.static_range(PLANES):
                column = plane * width + start
                planes += (
                    plane_of(tile, scales, rows, all_rows, column, plane, KIND, GROUP, out.dtype.element_ty, PTX),
                )
            weights = _beside(planes[0], planes[1])
            if PLANES == 4:
                weights = _beside(weights, _beside(planes[2], planes[3]))
            each = tl.arange(0, PLANES * BLOCK_W)
            within = start + each % BLOCK_W
            columns = each // BLOCK_W * width + within
            inside = filled[None, :] & ((within < width) & (columns < inputs))[:, None]
            total = tl.dot(weights, tl.load(x + columns[:, None], inside, 0), total)
        else:
            for plane in tl.static_range(PLANES):
                columns = plane * width + places[:, None]
                inside = filled[None, :] & (columns < tl.minimum(inputs, (plane + 1) * width))
                activations = tl.load(x + columns, inside, 0)
                column = plane * width + start
                weights = plane_of(tile, scales, rows, all_rows, column, plane, KIND, GROUP, activations.dtype, PTX)
                total = tl.dot(weights, activations, total)

    wanted = filled[None, :] & (out_columns[:, None] < outputs)
    if tl.num_programs(1) > 1:
        last, total = _sum_of_splits(total, sums, arrivals, wanted)
        if not last:
            return
    if KIND != "float" and not GROUP:
        total *= tl.load(scales + rows)[:, None]
    if bias is not None:
        total += tl.load(bias + rows)[:, None].to(tl.float32)
    tl.store(out + out_rows[None, :].to(tl.int64) * out_stride + out_columns[:, None], total, wanted)


def choose_tiles(matrix: Levels, outputs: int, tokens: int, blocks: int, processors: int) -> Tiles:
    """Returns the tiles for `blocks` runs of `tokens` each, both powers of two, on a GPU with so many SMs."""
    block_m = min(max(tokens, 8), 128)
    block_n = 64 if matrix.planes < 4 and block_m <= 32 else 128
    block_w = min(matrix.group_size, 64) or 128
    while (
        3 * 2 * block_w * (block_n + matrix.planes * block_m) > 99 * 1024 or block_m * matrix.planes * block_w > 16384
    ):
        block_w //= 2
    programs = blocks * triton.cdiv(tokens, block_m) * triton.cdiv(outputs, block_n)
    splits = max(1, min(2 * processors // programs, matrix.words.shape[1] // (4 * block_w), 8))
    if block_m > 64:
        splits = 1
    return Tiles(block_m, block_n, block_w, splits, 4, 3, 256, matrix.planes > 1)


def matmul(
    x: Tensor,
    matrix: Levels,
    bias: Tensor | None,
    out: Tensor,
    tiles: Tiles,
    scratch: Scratch,
    routing: Routing | None = None,
) -> None:
    """Fills `out` with x times the transpose of the matrix, plus the bias.

    With a routing, the matrix and bias are all the experts', one below the other, and `out` has a row for each choice.
    x then has one for each choice too, or one for each token.
    """
    experts, tokens, blocks = 0, len(x), triton.cdiv(len(x), tiles.tokens)
    if routing:
        experts, tokens = routing.choices.shape
        blocks = min(len(out), experts + len(out) // tiles.tokens)  # each expert's last block may be part empty
    grid = (blocks, tiles.splits, triton.cdiv(out.shape[1], tiles.rows))
    assert tiles.splits == 1 or blocks * tiles.splits * grid[2] * tiles.rows * tiles.tokens <= len(scratch.sums)
    _matmul[grid](
        x,
        matrix.words,
        matrix.scales,
        bias,
        out,
        *scratch,
        *(routing or (None, None)),
        tokens,
        x.shape[1],
        out.shape[1],
        matrix.words.shape[1],
        out.stride(0),
        0 if matrix.words.shape[1] % 8 else tiles.prefetched,  # a prefetch must be aligned to 16 bytes
        **matrix.constants(),
        EXPERTS=experts,
        OUTPUTS_PER_INPUT=len(out) // len(x),
        BLOCK_M=tiles.tokens,
        BLOCK_N=tiles.rows,
        BLOCK_W=tiles.words,
        JOIN=tiles.join,
        THREADS=32 * tiles.warps,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **pdl_options(),
    )
