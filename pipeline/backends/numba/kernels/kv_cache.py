"""Rotates a step's queries and keys, and appends its keys and values to the paged cache.

Within a block, a head's keys are [head size, tokens] and its values are [value size / 32, tokens, 32]. Both are then
float32 panels, so attention multiplies with the same tiles as the projections do.
"""

from pipeline.backends.numba.arguments import AttentionBuffers, Floats, StoreKvArgs
from pipeline.backends.numba.kernels.language import jit, kernel, row_of
from pipeline.backends.numba.kernels.rows import copy
from pipeline.backends.numba.kernels.vectors import first_lane, load, splat, store, sum_of_lanes, where
from pipeline.backends.numba.sizes import BLOCK_SIZE, LANES, PANEL_WIDTH


@jit
def keys_of(buffers: AttentionBuffers, block: int, kv_head: int) -> Floats:
    """Returns a pointer to one head's keys in a block."""
    return row_of(buffers.kv_cache, block) + kv_head * BLOCK_SIZE * (buffers.head_size + buffers.value_size)


@jit
def values_of(buffers: AttentionBuffers, block: int, kv_head: int) -> Floats:
    """Returns a pointer to one head's values in a block."""
    return keys_of(buffers, block, kv_head) + BLOCK_SIZE * buffers.head_size


@kernel
def store_kv(args: StoreKvArgs, token: int, thread: int) -> None:
    """Writes a token's queries where `attend` reads them, and its keys and values into the cache."""
    buffers = args.buffers
    head_size = buffers.head_size
    info = buffers.tokens[token]
    offset = info.position % BLOCK_SIZE
    key = row_of(buffers.scratch, thread)

    for kv_head in range(buffers.num_kv_heads):
        for member in range(buffers.group_size):
            query = row_of(args.q, token) + (kv_head * buffers.group_size + member) * head_size
            target = row_of(buffers.queries, kv_head) + (token * buffers.group_size + member) * head_size
            _rotate(args, info.rotary_row, query, target)
        _rotate(args, info.rotary_row, row_of(args.k, token) + kv_head * head_size, key)

        # Earlier tokens multiply this value by a weight of 0, so a NaN or an infinity would spoil a prefix that other
        # requests reuse. It is stored as 0, and the key passes a NaN on to this token and later ones.
        value = row_of(args.v, token) + kv_head * head_size
        cached_value = values_of(buffers, info.block, kv_head) + offset * PANEL_WIDTH
        zero_or_nan = splat(0.0)
        for i in range(0, head_size, LANES):
            channels = load(value + i, head_size - i)
            zero_or_nan += channels * 0.0
            target = cached_value + (i - i % PANEL_WIDTH) * BLOCK_SIZE + i % PANEL_WIDTH
            store(target, where(channels * 0.0 == 0.0, channels, 0.0), LANES)
        key[0] += first_lane(sum_of_lanes(zero_or_nan))

        cached_key = keys_of(buffers, info.block, kv_head) + offset
        for i in range(head_size):
            cached_key[i * BLOCK_SIZE] = key[i]


@jit
def _rotate(args: StoreKvArgs, rotary_row: int, head: Floats, out: Floats) -> None:
    """Writes a head with the rotary embedding applied.

    Interleaved pairs are sorted into two halves. Queries and keys are sorted alike, so their products stay the same.
    """
    num_pairs = args.cos.width
    copy(head, out, args.buffers.head_size)
    if args.is_interleaved:
        for pair in range(num_pairs):
            out[pair] = head[2 * pair]
            out[num_pairs + pair] = head[2 * pair + 1]

    for i in range(0, num_pairs, LANES):
        count = num_pairs - i
        cos = load(row_of(args.cos, rotary_row) + i, count)
        sin = load(row_of(args.sin, rotary_row) + i, count)
        first = load(out + i, count)
        second = load(out + num_pairs + i, count)
        store(out + i, first * cos - second * sin, count)
        store(out + num_pairs + i, second * cos + first * sin, count)
