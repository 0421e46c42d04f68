"""The sizes that the kernels, the executor's buffers and the memory forecast all follow."""

import math
from typing import NamedTuple, Self

from pipeline.spec.artifacts import PREFILL_CHUNK, EngineSpec
from pipeline.spec.model import Shard

LANES = 16  # the floats in a vector. It is the same on every processor, so all of them sum in the same order
CACHE_LINE_BYTES = 64
PANEL_WIDTH = 2 * LANES  # the outputs whose weights are stored together, and computed by one task
BLOCK_SIZE = PANEL_WIDTH  # the tokens in a block of the KV cache, so that a block's keys are a panel
KEYS_PER_CHUNK = 4 * BLOCK_SIZE  # attention takes a softmax over each chunk of positions, and then merges the chunks
QUANTIZED_BLOCK_EXTRA_BYTES = 8  # a block of int8 activations is followed by its float32 scale and its int32 sum

MAX_SERIAL_ROWS = 4  # one thread normalizes or adds so few rows in less time than sharing them out would take

_ROWS_PER_QUERY_TILE = 48  # the queries that share one pass over a chunk's keys and values
_MAX_SPLIT_TOKENS = 8  # a step with more tokens has enough tasks for the threads without splitting their keys


def round_up(value: int, multiple: int) -> int:
    """Returns the least multiple of `multiple` that is not below `value`."""
    return -(-value // multiple) * multiple


class StepCapacity(NamedTuple):
    """The most that one forward step holds."""

    tokens: int
    logit_rows: int

    @classmethod
    def of(cls, engine: EngineSpec) -> Self:
        """Returns sizes that let every sequence decode in one step, with room for prompts beside them."""
        limits = engine.limits
        return cls(max(PREFILL_CHUNK, 2 * limits.slots), limits.slots + limits.num_logits)


class AttentionSizes(NamedTuple):
    """The sizes of one rank's attention."""

    head_size: int
    value_size: int  # the head size, padded to whole panels
    num_kv_heads: int
    group_size: int  # the query heads that share a KV head
    tile_tokens: int  # the most tokens in a tile of queries
    max_partials: int  # the most partial results that a step keeps for each head

    @classmethod
    def of(cls, engine: EngineSpec, shard: Shard) -> Self:
        """Returns the sizes for the rank that has this shard."""
        head_size = engine.model.head_size
        group_size = len(shard.heads) // len(shard.kv_heads)
        max_chunks = math.ceil(engine.limits.max_seq_len / KEYS_PER_CHUNK)
        return cls(
            head_size=head_size,
            value_size=round_up(head_size, PANEL_WIDTH),
            num_kv_heads=len(shard.kv_heads),
            group_size=group_size,
            tile_tokens=max(1, _ROWS_PER_QUERY_TILE // group_size),
            max_partials=max(StepCapacity.of(engine).tokens, _MAX_SPLIT_TOKENS * max_chunks),
        )

    @property
    def partial_size(self) -> int:
        """Returns the floats in a partial result: the weighted values, and a vector that has the softmax's state."""
        return self.value_size + LANES

    @property
    def head_block_size(self) -> int:
        """Returns the floats that one KV head of one layer has in a block: its keys, and then its values."""
        return BLOCK_SIZE * (self.head_size + self.value_size)


def row_stride(width: int) -> int:
    """Returns the floats from one row of activations to the next.

    That is an odd number of cache lines, so that the rows of a tile fall in different sets of the cache.
    """
    num_lines = math.ceil(width / LANES)
    if num_lines % 2 == 0:
        num_lines += 1
    return LANES * num_lines
