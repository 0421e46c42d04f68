"""Divides a step's attention into tasks, once for all the layers."""

from pipeline.backends.numba.arguments import PlanAttentionArgs, QueryTile, TokenInfo
from pipeline.backends.numba.kernels.language import jit, kernel
from pipeline.backends.numba.sizes import BLOCK_SIZE, KEYS_PER_CHUNK


@kernel
def plan_attention(args: PlanAttentionArgs, task: int, thread: int) -> None:
    """Writes where each token is, and the tiles of queries."""
    splits_keys = _should_split_keys(args)
    num_tiles = 0
    num_partials = 0
    for seq in range(args.num_seqs[0]):
        stop_token = args.query_starts[seq + 1]
        table_start = seq * args.table_width
        token_to_position = args.seq_lens[seq] - stop_token
        first_token = args.query_starts[seq]
        while first_token < stop_token:
            num_tokens = min(args.tile_tokens, stop_token - first_token)
            num_chunks = _count_chunks(token_to_position + first_token + num_tokens)
            num_parts = num_chunks if splits_keys else 1
            for part in range(num_parts):
                stop_chunk = part + 1 if splits_keys else num_chunks
                args.tiles[num_tiles] = QueryTile(first_token, num_tokens, table_start, part, stop_chunk)
                num_tiles += 1

            for token in range(first_token, first_token + num_tokens):
                position = token_to_position + token
                rotary_row = position + args.rope_switch * args.long_rope[seq]
                block = args.block_tables[table_start + position // BLOCK_SIZE]
                args.tokens[token] = TokenInfo(position, rotary_row, block, num_partials, num_parts)
                num_partials += num_parts
            first_token += num_tokens
    args.num_tiles[0] = num_tiles


@jit
def _should_split_keys(args: PlanAttentionArgs) -> bool:
    """Returns whether the threads need a task for each chunk of keys, and there is room for the partial results."""
    num_tiles = 0
    num_partials = 0
    for seq in range(args.num_seqs[0]):
        num_tokens = args.query_starts[seq + 1] - args.query_starts[seq]
        num_tiles += (num_tokens + args.tile_tokens - 1) // args.tile_tokens
        num_partials += num_tokens * _count_chunks(args.seq_lens[seq])
    return num_tiles < args.min_tiles and num_partials <= args.max_partials


@jit
def _count_chunks(num_keys: int) -> int:
    return (num_keys + KEYS_PER_CHUNK - 1) // KEYS_PER_CHUNK
