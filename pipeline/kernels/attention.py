"""Causal attention over a paged KV cache, with an online softmax.

The work comes in tiles. A tile is some neighbouring tokens of one sequence, as four int32 values: its first token's
index in the step, how many tokens it has, the first one's position, and where its block table starts.
A program takes one tile and one KV head, with all the query heads that share it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.kernels.fusions import tanh
from pipeline.kernels.launching import pdl_options, wait_for_inputs

TILE_FIELDS = tl.constexpr(4)
_MIN_DOT_SIZE = 16  # the shortest side that a tensor core takes
_MAX_SPLITS = 32
_TARGET_PROGRAMS = 512  # a few for each multiprocessor of the largest GPUs
_MASKED = tl.constexpr(-1e30)  # not -inf, so that a row with no key yet gives no NaN


class ScoreModifiers(NamedTuple):
    """What a layer does to its attention scores, besides the causal mask."""

    scale: float
    window: int | None = None  # the sliding window, in tokens
    cap: float | None = None  # scores become cap * tanh(score / cap)
    slopes: Tensor | None = None  # ALiBi's slopes, float32 [heads]
    sinks: Tensor | None = None  # each head's attention sink, [heads]


class AttentionTiling(NamedTuple):
    """The block sizes and launch options of the attention kernel."""

    rows: int  # tokens × the query heads of one KV head
    keys: int  # the keys that one turn of the loop reads
    warps: int
    stages: int


def decode_tiling(group: int, head_bytes: int) -> AttentionTiling:
    """Returns the tiling for decode, where a tile has one token.

    `group` query heads share a KV head, and one token's key takes `head_bytes`. Many small programs with deep pipelines
    read the cache fastest.
    """
    rows = max(triton.next_power_of_2(group), _MIN_DOT_SIZE)
    warps = min(max(rows // _vectors_that_fit(4 * 1024, head_bytes), 1), 4)
    return AttentionTiling(rows, _vectors_that_fit(8 * 1024, head_bytes), warps, stages=5)


def prefill_tiling(group: int, head_bytes: int) -> AttentionTiling:
    """Returns the tiling for prefill. The arguments are those of `decode_tiling`."""
    rows = max(triton.next_power_of_2(group), _vectors_that_fit(16 * 1024, head_bytes))
    return AttentionTiling(rows, _vectors_that_fit(8 * 1024, head_bytes), warps=4, stages=3)


def _vectors_that_fit(nbytes: int, head_bytes: int) -> int:
    """Returns how many vectors of `head_bytes` fit in `nbytes`, clamped to the 16 to 64 that suit the tensor cores."""
    return min(max(nbytes // int(triton.next_power_of_2(head_bytes)), _MIN_DOT_SIZE), 64)


@triton.jit(do_not_specialize=["num_splits"])
def _attend(
    qkv: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_tables: tl.tensor,
    tiles: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    split_lse: tl.tensor,
    num_splits: int,
    scale: float,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the attention of one tile's queries over one KV head.

    With `split_lse`, it covers only one split of the keys, and also writes that split's log-sum-exp.
    """
    wait_for_inputs(PDL)
    tile = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    first_token = tl.load(tiles + tile * TILE_FIELDS)
    num_tokens = tl.load(tiles + tile * TILE_FIELDS + 1)
    first_position = tl.load(tiles + tile * TILE_FIELDS + 2)
    block_table = block_tables + tl.load(tiles + tile * TILE_FIELDS + 3)
    if num_tokens == 0:
        return

    rows = tl.arange(0, BLOCK_M)
    is_row = rows // GROUP < num_tokens
    tokens = (first_token + rows // GROUP).to(tl.int64)
    positions = first_position + rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    channels = tl.arange(0, BLOCK_D)
    is_channel = channels[None, :] < HEAD_SIZE
    queries = qkv + (tokens * TOKEN_STRIDE + heads * HEAD_SIZE)[:, None] + channels[None, :]
    q = tl.load(queries, is_row[:, None] & is_channel, 0)

    start = 0
    if WINDOW is not None:
        start = tl.maximum(first_position - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    stop = first_position + num_tokens
    if split_lse is not None:
        keys_per_split = tl.cdiv(stop - start, num_splits * BLOCK_N) * BLOCK_N
        start += split * keys_per_split
        stop = tl.minimum(stop, start + keys_per_split)

    running_max = tl.full([BLOCK_M], _MASKED, tl.float32)
    running_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if sinks is not None:
        running_max = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), running_max)
        running_sum += tl.where(split == 0, 1.0, 0.0)
    if slopes is not None:
        slope = tl.load(slopes + heads)

    for first_key in range(start, stop, BLOCK_N):
        keys = tl.multiple_of(first_key, BLOCK_N) + tl.arange(0, BLOCK_N)
        is_key = keys < stop  # what lies beyond is another request's, and may be NaN
        blocks = tl.load(block_table + keys // BLOCK_SIZE, is_key, 0).to(tl.int64)
        offsets = ((blocks * KV_HEADS + kv_head) * BLOCK_SIZE + keys % BLOCK_SIZE) * HEAD_SIZE
        k = tl.load(key_cache + offsets[:, None] + channels[None, :], is_key[:, None] & is_channel, 0)
        v = tl.load(value_cache + offsets[:, None] + channels[None, :], is_key[:, None] & is_channel, 0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP is not None:
            scores = CAP * tanh(scores / CAP)
        distances = positions[:, None] - keys[None, :]
        if slopes is not None:
            scores -= slope[:, None] * distances
        is_visible = distances >= 0
        if WINDOW is not None:
            is_visible &= distances < WINDOW
        scores = tl.where(is_visible, scores, float("-inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        decay = tl.exp(running_max - new_max)
        running_sum = running_sum * decay + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(v.dtype), v, accumulator * decay[:, None], input_precision="ieee")
        running_max = new_max

    running_sum = tl.where(running_sum == 0, 1, running_sum)  # a split with no keys
    if split_lse is None:
        out_rows = tokens * (KV_HEADS * GROUP) + heads
    else:
        out_rows = (tile * (KV_HEADS * GROUP) + heads) * num_splits + split
        tl.store(split_lse + out_rows, running_max + tl.log(running_sum), is_row)
    outputs = out + out_rows[:, None] * HEAD_SIZE + channels[None, :]
    tl.store(outputs, accumulator / running_sum[:, None], is_row[:, None] & is_channel)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    split_out: tl.tensor,
    split_lse: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    num_splits: int,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one head's output for one token: the splits' outputs, weighted by their log-sum-exps."""
    wait_for_inputs(PDL)
    tile = tl.program_id(0)
    head = tl.program_id(1)
    token = tl.load(tiles + tile * TILE_FIELDS).to(tl.int64)
    has_token = tl.load(tiles + tile * TILE_FIELDS + 1) > 0
    splits = tl.arange(0, BLOCK_S)
    is_split = splits < num_splits
    channels = tl.arange(0, BLOCK_D)
    is_channel = channels < HEAD_SIZE
    rows = (tile * HEADS + head) * num_splits + splits
    lse = tl.load(split_lse + rows, is_split, float("-inf"))
    part_offsets = rows[:, None] * HEAD_SIZE + channels[None, :]
    parts = tl.load(split_out + part_offsets, is_split[:, None] & is_channel[None, :], 0)
    weights = tl.exp(lse - tl.max(lse))
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * HEADS + head) * HEAD_SIZE + channels, merged, is_channel & has_token)


def attend(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    tiles: Tensor,
    scores: ScoreModifiers,
    out: Tensor,
    *,
    decode: bool,
) -> None:
    """Writes the attention of the tiles' tokens to `out`, [tokens, heads × head size].

    Their keys and values must be in the cache already. With `decode`, each tile has one token. A few such tiles would
    leave the GPU idle, so their keys are split over several programs.
    """
    _, kv_heads, block_size, head_size = key_cache.shape
    heads = out.shape[1] // head_size
    group, head_bytes = heads // kv_heads, head_size * key_cache.element_size()
    tiling = decode_tiling(group, head_bytes) if decode else prefill_tiling(group, head_bytes)
    padded_head = max(triton.next_power_of_2(head_size), _MIN_DOT_SIZE)
    programs = len(tiles) * kv_heads
    num_splits = min(triton.cdiv(_TARGET_PROGRAMS, programs), _MAX_SPLITS) if decode else 1

    split_out, split_lse = out, None
    if num_splits > 1:
        split_out = out.new_empty((len(tiles), heads, num_splits, head_size), dtype=torch.float32)
        split_lse = split_out.new_empty((len(tiles), heads, num_splits))
    _attend[programs, num_splits](
        qkv,
        key_cache,
        value_cache,
        block_tables,
        tiles,
        scores.slopes,
        scores.sinks,
        split_out,
        split_lse,
        num_splits,
        scores.scale,
        WINDOW=scores.window,
        CAP=scores.cap,
        TOKEN_STRIDE=qkv.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.keys,
        BLOCK_D=padded_head,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(),
    )
    if num_splits > 1:
        _merge_splits[len(tiles), heads](
            split_out,
            split_lse,
            tiles,
            out,
            num_splits,
            HEADS=heads,
            HEAD_SIZE=head_size,
            BLOCK_S=_MAX_SPLITS,
            BLOCK_D=padded_head,
            **pdl_options(),
        )
