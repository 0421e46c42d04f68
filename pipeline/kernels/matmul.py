"""The product of tokens and a matrix in any format, or of tokens and the experts that they chose.

With few tokens this is bound by reading the weights. They are the left operand, whose 64 rows the tensor cores take
from registers, so that they are dequantized there and the tokens are padded only to 8.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from pipeline.kernels.dequantize import KernelMatrix, Tensor, dequantize_plane
from pipeline.kernels.launching import current_sm, pdl_options, wait_for_inputs

_MAX_SPLITS = 8
_TENSOR_MEMORY_SMS = range(100, 120)  # the GPUs that have tensor memory: Blackwell, except its RTX cards


class MatmulTiling(NamedTuple):
    """The block sizes and launch options of the matmul kernel. Each distinct tiling is compiled apart."""

    tokens: int  # the tokens in a tile
    rows: int  # the matrix's rows in a tile
    words: int  # the words of each row that one turn of the loop reads
    warps: int
    stages: int
    per_sm: int  # the programs that keep an SM busy. If there are too few tiles, several programs split each one


class SplitKScratch(NamedTuple):
    """The buffers in which programs that split a tile's columns add up their partial sums."""

    sums: Tensor  # float32
    arrivals: Tensor  # int32: zeros, before and after each launch


class Routing(NamedTuple):
    """The tokens' choices of experts, grouped by expert. Choice c belongs to token c // chosen."""

    choices: Tensor  # int32 [experts, tokens]
    counts: Tensor  # int32 [experts]: how much of each row of `choices` is filled


@triton.jit
def _choices_of_block(
    choices: tl.tensor, counts: tl.tensor, stride: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Returns this program's expert, and its block of that expert's choices, padded with -1.

    The expert is EXPERTS or more if the program has no work.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    blocks = tl.cdiv(count, BLOCK_M)
    earlier = tl.cumsum(blocks) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    offsets = (tl.program_id(0) - tl.sum(tl.where(earlier, blocks, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    filled = offsets < tl.sum(tl.where(experts == expert, count, 0))
    return expert, tl.load(choices + expert * stride + offsets, filled, -1)


@triton.jit
def _sum_of_splits(total: tl.tensor, sums: tl.tensor, arrivals: tl.tensor, store_mask: tl.tensor) -> tl.tensor:
    """Stores this split's `total`, and returns whether it was the tile's last to finish, and a total.

    Only the last split's total is the sum of them all. They are added in a fixed order.
    """
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    # Loads in flight, from 1 to 8. In Triton 3.5, min() of constants is no constant.
    NUM_LOADS: tl.constexpr = 8 if SIZE <= 1024 else triton.cdiv(8192, SIZE)
    tile, splits = tl.program_id(0) * tl.num_programs(2) + tl.program_id(2), tl.num_programs(1)
    offsets = tl.arange(0, total.shape[0])[:, None] + tl.arange(0, total.shape[1])[None, :] * total.shape[0]
    sums += tile * splits * SIZE + offsets
    tl.store(sums + tl.program_id(1) * SIZE, total, store_mask)
    tl.debug_barrier()  # every thread has stored its share before one of them says so
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        tl.store(arrivals + tile, 0)
        total = tl.zeros_like(total)
        for first in range(0, splits, NUM_LOADS):
            for index in tl.static_range(NUM_LOADS):
                split = first + index
                total += tl.load(sums + split * SIZE, store_mask & (split < splits), 0, cache_modifier=".cg")
    return is_last, total


@triton.jit(do_not_specialize=["tokens"])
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
    KIND: tl.constexpr,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    PTX: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS_PER_INPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_W: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one tile of the product. The grid is (blocks of tokens, splits of the columns, tiles of rows)."""
    out_columns = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(out_columns, outputs - 1)
    wait_for_inputs(PDL)
    if EXPERTS:
        expert, out_rows = _choices_of_block(choices, counts, tokens, EXPERTS, BLOCK_M)
        if expert >= EXPERTS:
            return
        rows += expert * outputs
        all_rows = EXPERTS * outputs
        filled = out_rows >= 0
    else:
        out_rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        all_rows = outputs
        filled = out_rows < tokens

    words_per_split = tl.cdiv(width, BLOCK_W * tl.num_programs(1)) * BLOCK_W
    first_word = tl.program_id(1) * words_per_split
    words += rows[:, None].to(tl.int64) * width
    x += (out_rows // OUTPUTS_PER_INPUT)[None, :].to(tl.int64) * inputs
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(first_word, tl.minimum(first_word + words_per_split, width), BLOCK_W):
        offsets = start + tl.arange(0, BLOCK_W)
        tile = tl.load(words + offsets[None, :], offsets[None, :] < width, 0)
        for plane in tl.static_range(PLANES):
            columns = plane * width + offsets[:, None]
            in_bounds = filled[None, :] & (columns < tl.minimum(inputs, (plane + 1) * width))
            activations = tl.load(x + columns, in_bounds, 0)
            column = plane * width + start
            weights = dequantize_plane(tile, scales, rows, all_rows, column, plane, KIND, GROUP, activations.dtype, PTX)
            total = tl.dot(weights, activations, total)

    store_mask = filled[None, :] & (out_columns[:, None] < outputs)
    if tl.num_programs(1) > 1:
        is_last, total = _sum_of_splits(total, sums, arrivals, store_mask)
        if not is_last:
            return
    if KIND != "float" and not GROUP:
        total *= tl.load(scales + rows)[:, None]
    if bias is not None:
        total += tl.load(bias + rows)[:, None].to(tl.float32)
    tl.store(out + out_rows[None, :].to(tl.int64) * out_stride + out_columns[:, None], total, store_mask)


@cache
def gpu_limits() -> tuple[int, int]:
    """Returns the number of SMs that this process's GPU has, and the bytes of shared memory that a program may have."""
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return properties["multiprocessor_count"], properties["max_shared_mem"]


@cache
def choose_tiles(planes: int, group_size: int, tokens: int) -> MatmulTiling:
    """Returns the tiling for `tokens`, a power of two. The sizes were measured on an H100, and shrink to fit others."""
    _, shared_bytes = gpu_limits()
    if planes > 1 and current_sm() in _TENSOR_MEMORY_SMS:
        tokens = min(tokens, 64)  # dequantized weights share tensor memory's 512 columns with the sums
    if tokens <= 16 and planes == 4:
        tiles = MatmulTiling(max(tokens, 8), rows=64, words=64, warps=2, stages=3, per_sm=6)
    elif tokens <= 16:
        tiles = MatmulTiling(max(tokens, 8), rows=64, words=128, warps=4, stages=3, per_sm=3)
    elif tokens <= 64 and planes < 4:
        tiles = MatmulTiling(tokens, rows=64, words=128 // planes, warps=4, stages=4, per_sm=2)
    elif tokens <= 128 or shared_bytes < 4 * 128 * 256:  # a tile's sums pass through shared memory
        tiles = MatmulTiling(min(tokens, 128), rows=128, words=64 if planes == 1 else 32, warps=4, stages=4, per_sm=1)
    else:
        tiles = MatmulTiling(128, rows=256, words=64 if planes == 1 else 32, warps=8, stages=4, per_sm=1)
    if group_size:
        tiles = tiles._replace(words=min(tiles.words, group_size, 64))
    while tiles.stages * (2 * tiles.words * (tiles.rows + planes * tiles.tokens) + 16 * tiles.rows) > shared_bytes:
        tiles = tiles._replace(stages=3) if tiles.stages > 3 else tiles._replace(words=tiles.words // 2)
    return tiles


def _num_splits(tiles: MatmulTiling, programs: int, width: int, scratch: SplitKScratch) -> int:
    """Returns how many programs should share each tile's columns, so as to fill the GPU once."""
    sm_count, _ = gpu_limits()
    max_programs = min(sm_count * tiles.per_sm, len(scratch.sums) // (tiles.rows * tiles.tokens))
    return max(1, min(max_programs // programs, width // (2 * tiles.words), _MAX_SPLITS))


def matmul(
    x: Tensor,
    matrix: KernelMatrix,
    bias: Tensor | None,
    out: Tensor,
    tiles: MatmulTiling,
    scratch: SplitKScratch,
    routing: Routing | None = None,
) -> None:
    """Fills `out` with x times the transpose of the matrix, plus the bias.

    x must be contiguous. Each row of `out` must be too, but its rows may have any stride.
    With a routing, the matrix and bias are all the experts', one below the other, and `out` has a row for each choice.
    x then has one for each choice too, or one for each token.
    """
    experts, tokens, blocks = 0, len(x), triton.cdiv(len(x), tiles.tokens)
    if routing:
        experts, tokens = routing.choices.shape
        blocks = min(len(out), experts + len(out) // tiles.tokens)  # each expert's last block may be part empty
    width, row_tiles = matrix.words.shape[1], triton.cdiv(out.shape[1], tiles.rows)
    grid = (blocks, _num_splits(tiles, blocks * row_tiles, width, scratch), row_tiles)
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
        width,
        out.stride(0),
        **matrix.constants(),
        EXPERTS=experts,
        OUTPUTS_PER_INPUT=len(out) // len(x),
        BLOCK_M=tiles.tokens,
        BLOCK_N=tiles.rows,
        BLOCK_W=tiles.words,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **pdl_options(),
    )
