"""The measures of a paged KV cache, which its backends and the planner share."""

import math
from typing import NamedTuple

from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard


class KvPool(NamedTuple):
    """The sizes, in tokens, that an engine's paged KV cache can have."""

    block_size: int
    least: int  # holds one request of full length. A backend's `forecast` counts this much
    most: int  # holds a full batch of them
    memory_share: float = 1.0  # of the memory that is left, the most that the backend lets it take

    def in_whole_blocks(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size) * self.block_size


def kv_bytes_per_token(engine: EngineSpec, shard: Shard) -> int:
    """Returns what one token's keys and values take of a rank's paged KV cache."""
    itemsize = 1 if engine.kv_cache == "fp8" else FLOAT_BYTES[engine.checkpoint.dtype]
    return 2 * len(shard.layers) * len(shard.kv_heads) * engine.model.head_size * itemsize
