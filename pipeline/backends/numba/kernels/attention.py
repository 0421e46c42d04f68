"""Attention over the paged cache, one chunk of keys at a time.

Chunks start at fixed positions. Each gives a partial result for a query: its largest score, the sum of its weights,
and its weighted values. Partial results are always merged in the order of their chunks, whether one task computes
them all or each has its own. So a token's output does not depend on how the step was divided.
"""

import math
from typing import NamedTuple

from pipeline.backends.numba.arguments import (
    AttendArgs,
    AttentionBuffers,
    Bytes,
    Floats,
    Ints,
    MergePartialsArgs,
    Product,
    QueryTile,
)
from pipeline.backends.numba.kernels.functions import exp, soft_cap
from pipeline.backends.numba.kernels.kv_cache import keys_of, values_of
from pipeline.backends.numba.kernels.language import as_bytes, call, jit, kernel, on_stack, row_of
from pipeline.backends.numba.kernels.rows import copy
from pipeline.backends.numba.kernels.vectors import (
    first_lane,
    fma,
    lane_indices,
    load,
    max_of_lanes,
    maximum,
    splat,
    store,
    sum_of_lanes,
    where,
)
from pipeline.backends.numba.sizes import BLOCK_SIZE, KEYS_PER_CHUNK, LANES, PANEL_WIDTH

# Where a partial result has these, after its values. A sum of 0 means that the query saw no key.
_MAX = 0
_SUM = 1
_LOWEST_SCORE = -3e38  # finite, so that a masked score less the largest is still minus infinity


class _Chunk(NamedTuple):
    """One task's work on one chunk. There is a row of scores and a partial result for each query."""

    kv_head: int
    num_rows: int
    block_table: Ints
    start: int  # the positions that any of the queries sees
    stop: int
    first_block: int
    last_block: int
    next_block: int  # the block whose keys are likely to be needed after this chunk
    scores: Floats  # from the start of the first block
    partials: Floats


@kernel
def attend(args: AttendArgs, task: int, thread: int) -> None:
    """Writes the partial results of one tile of queries that share a KV head."""
    buffers = args.buffers
    kv_head = task // args.num_tiles[0]
    tile = args.tiles[task % args.num_tiles[0]]
    first_position = buffers.tokens[tile.first_token].position
    num_rows = tile.num_tokens * buffers.group_size
    queries = row_of(buffers.queries, kv_head) + tile.first_token * buffers.group_size * buffers.head_size
    scores = row_of(buffers.scratch, thread)
    last_block = (first_position + tile.num_tokens - 1) // BLOCK_SIZE

    for token in range(tile.num_tokens):
        for member in range(buffers.group_size):
            _tile_partial(buffers, tile, token, kv_head * buffers.group_size + member)[buffers.value_size + _SUM] = 0

    for index in range(tile.first_chunk, tile.stop_chunk):
        start = max(index * KEYS_PER_CHUNK, first_position + 1 - args.window)
        stop = min((index + 1) * KEYS_PER_CHUNK, first_position + tile.num_tokens)
        if start >= stop:
            continue
        chunk = _Chunk(
            kv_head=kv_head,
            num_rows=num_rows,
            block_table=args.block_tables + tile.table_start,
            start=start,
            stop=stop,
            first_block=start // BLOCK_SIZE,
            last_block=(stop - 1) // BLOCK_SIZE,
            next_block=min(stop // BLOCK_SIZE, last_block),
            scores=scores,
            partials=scores + num_rows * KEYS_PER_CHUNK,
        )
        _score_keys(args, chunk, queries)
        for token in range(tile.num_tokens):
            for member in range(buffers.group_size):
                slope = args.slopes[kv_head * buffers.group_size + member]
                _softmax(args, chunk, token * buffers.group_size + member, first_position + token, slope)
        _weigh_values(args, chunk)
        for token in range(tile.num_tokens):
            for member in range(buffers.group_size):
                total = _tile_partial(buffers, tile, token, kv_head * buffers.group_size + member)
                partial = chunk.partials + (token * buffers.group_size + member) * buffers.partials.stride
                _merge(total, partial, buffers.value_size)


@jit
def _tile_partial(buffers: AttentionBuffers, tile: QueryTile, token: int, head: int) -> Floats:
    """Returns a pointer to the partial result that a tile gives one head of its token with this index."""
    return _partial_of(buffers, buffers.tokens[tile.first_token + token].first_partial + tile.first_chunk, head)


@jit
def _partial_of(buffers: AttentionBuffers, index: int, head: int) -> Floats:
    return row_of(buffers.partials, index * buffers.num_kv_heads * buffers.group_size + head)


@jit
def _score_keys(args: AttendArgs, chunk: _Chunk, queries: Floats) -> None:
    """Writes the products of the queries and the keys, for the whole of each block."""
    buffers = args.buffers
    for block in range(chunk.first_block, chunk.last_block + 1):
        if block < chunk.last_block:
            upcoming = keys_of(buffers, chunk.block_table[block + 1], chunk.kv_head)
        else:
            upcoming = values_of(buffers, chunk.block_table[chunk.first_block], chunk.kv_head)
        keys = as_bytes(keys_of(buffers, chunk.block_table[block], chunk.kv_head))
        product = Product(
            num_rows=chunk.num_rows,
            depth=buffers.head_size,
            x=queries,
            x_stride=buffers.head_size,
            initial=args.zeros,
            initial_stride=0,
            out=chunk.scores + (block - chunk.first_block) * BLOCK_SIZE,
            out_stride=KEYS_PER_CHUNK,
            weights=keys,
            prefetch=as_bytes(upcoming),
            scales=keys,
            zero_points=keys,
            group_shift=0,
        )
        call(args.product, on_stack(product))


@jit
def _softmax(args: AttendArgs, chunk: _Chunk, row: int, position: int, slope: float) -> None:
    """Turns one query's products into weights, in place, and writes their sum and the largest score."""
    scores = chunk.scores + row * KEYS_PER_CHUNK
    first_key = chunk.first_block * BLOCK_SIZE
    num_keys = chunk.stop - first_key

    largest = splat(_LOWEST_SCORE)
    distances = (position - first_key) - lane_indices()
    for i in range(0, num_keys, LANES):
        score = load(scores + i, LANES) * args.scale
        if args.cap:
            score = soft_cap(score, args.cap)
        score = fma(distances, -slope, score)
        score = where((distances >= 0.0) & (distances < args.window), score, -math.inf)
        store(scores + i, score, LANES)
        largest = maximum(score, largest)
        distances = distances - LANES
    largest = max_of_lanes(largest)

    total = splat(0.0)
    for i in range(0, num_keys, LANES):
        weights = exp(load(scores + i, LANES) - largest)
        store(scores + i, weights, LANES)
        total += weights

    state = chunk.partials + row * args.buffers.partials.stride + args.buffers.value_size
    state[_MAX] = first_lane(largest)
    state[_SUM] = first_lane(sum_of_lanes(total))


@jit
def _weigh_values(args: AttendArgs, chunk: _Chunk) -> None:
    """Writes the sums of the values, times their weights. It reads no position that no query sees."""
    buffers = args.buffers
    for block in range(chunk.first_block, chunk.last_block + 1):
        if block < chunk.last_block:
            upcoming = values_of(buffers, chunk.block_table[block + 1], chunk.kv_head)
        else:
            upcoming = keys_of(buffers, chunk.block_table[chunk.next_block], chunk.kv_head)
        start = max(chunk.start, block * BLOCK_SIZE)
        stop = min(chunk.stop, (block + 1) * BLOCK_SIZE)
        first_value = values_of(buffers, chunk.block_table[block], chunk.kv_head) + start % BLOCK_SIZE * PANEL_WIDTH
        is_first = block == chunk.first_block
        for channel in range(0, buffers.value_size, PANEL_WIDTH):
            values: Bytes = as_bytes(first_value + channel * BLOCK_SIZE)
            product = Product(
                num_rows=chunk.num_rows,
                depth=stop - start,
                x=chunk.scores + (start - chunk.first_block * BLOCK_SIZE),
                x_stride=KEYS_PER_CHUNK,
                initial=args.zeros if is_first else chunk.partials + channel,
                initial_stride=0 if is_first else buffers.partials.stride,
                out=chunk.partials + channel,
                out_stride=buffers.partials.stride,
                weights=values,
                prefetch=as_bytes(upcoming + channel * BLOCK_SIZE),
                scales=values,
                zero_points=values,
                group_shift=0,
            )
            call(args.product, on_stack(product))


@jit
def _merge(total: Floats, partial: Floats, value_size: int) -> None:
    """Adds a partial result to a total. If either is empty, the total becomes exactly the other."""
    total_state = total + value_size
    state = partial + value_size
    if state[_SUM] == 0:
        return
    if total_state[_SUM] == 0:
        copy(partial, total, value_size + LANES)
        return

    largest = max(total_state[_MAX], state[_MAX])
    total_factor = exp(splat(total_state[_MAX] - largest))
    factor = exp(splat(state[_MAX] - largest))
    for i in range(0, value_size, LANES):
        store(total + i, fma(load(partial + i, LANES), factor, load(total + i, LANES) * total_factor), LANES)
    total_state[_MAX] = largest
    total_state[_SUM] = first_lane(fma(state[_SUM], factor, total_state[_SUM] * total_factor))


@kernel
def merge_partials(args: MergePartialsArgs, token: int, thread: int) -> None:
    """Merges a token's partial results and any sinks, and writes the token's output."""
    buffers = args.buffers
    info = buffers.tokens[token]
    head_size = buffers.head_size
    for head in range(buffers.num_kv_heads * buffers.group_size):
        total = _partial_of(buffers, info.first_partial, head)
        for part in range(1, info.num_partials):
            _merge(total, _partial_of(buffers, info.first_partial + part, head), buffers.value_size)

        state = total + buffers.value_size
        denominator = splat(state[_SUM])
        if args.has_sinks:  # a sink is a score that has no value
            denominator += exp(splat(args.sinks[head] - state[_MAX]))
        out = row_of(args.out, token) + head * head_size
        for i in range(0, head_size, LANES):
            store(out + i, load(total + i, LANES) / denominator, head_size - i)
