"""The sizes of a KV cache, which the backends and the planner share."""

import math
from typing import NamedTuple, Self

from pipeline.models.sizes import kv_value_bytes, rank_sizes
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.model import Shard


class KvPool(NamedTuple):
    """The sizes, in tokens, that an engine's paged KV cache can have."""

    block_size: int
    least: int  # the size that holds one request of full length. A backend's memory forecast counts this much
    most: int  # the size that holds a full batch of such requests
    memory_share: float = 1.0  # the largest share of the free memory that the backend lets the cache take
    reserved: int = 0  # the size that the backend takes however little is asked. Its forecast counts this, if more

    @classmethod
    def of(cls, limits: Limits, block_size: int) -> Self:
        """Returns the sizes that our own paged cache can have under these limits."""
        blocks = math.ceil(limits.max_seq_len / block_size)
        if limits.max_beam_width > 1:
            blocks += 1  # a beam copies a shared block before it writes to it
        one_request = limits.max_beam_width * blocks * block_size
        return cls(block_size, one_request, limits.max_batch_size * one_request)

    def in_whole_blocks(self, tokens: int) -> int:
        """Returns `tokens`, rounded up to a whole number of blocks."""
        return math.ceil(tokens / self.block_size) * self.block_size


def kv_bytes_per_token(engine: EngineSpec, shard: Shard) -> int:
    """Returns the bytes that one token takes in a rank's KV cache."""
    return rank_sizes(engine, shard).kv_values_per_token * kv_value_bytes(engine)
