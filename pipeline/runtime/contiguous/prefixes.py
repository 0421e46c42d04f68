"""Decides how many of the tokens in a KV slot a new prompt can reuse."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.runtime.kv_cache import sharing_unit
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec
from pipeline.spec.work import LOCAL_OWNER

_MATMUL_TILE_ROWS = 4  # a multiple of the rows that ONNX Runtime's quantized kernels were seen to take at once
# ONNX Runtime's attention takes min(2 * head size, L2 bytes / (32 * head size)) rows at once. This divides that number
# if the head size is a power of two.
_ATTENTION_TILE_ROWS = 16


class SlotPrefix(NamedTuple):
    """Tokens whose keys and values a slot holds, or would hold."""

    tokens: Array
    long_rope: bool = False  # the sequence is beyond longrope's switch, where every position has other keys
    cache_owner: str | None = LOCAL_OWNER

    def num_shared_tokens(self, other: "SlotPrefix") -> int:
        """Returns how many leading tokens two prefixes have in common, rounded down to the owner's sharing unit.

        That is 0 if their owners or their longrope factors differ.
        """
        if self.long_rope != other.long_rope or self.cache_owner != other.cache_owner:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        mismatches = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        if len(mismatches):
            length = int(mismatches[0])
        return length - length % sharing_unit(self.cache_owner)


@dataclass(frozen=True)
class PrefixReusePolicy:
    """How much of a matching prefix is reused.

    A kernel takes rows in tiles, and rounds differently for a single row that is left over. In an engine that quantizes
    its activations, that can change a token. So with a `tile`, only whole tiles of a prompt are reused, and never so
    that a token is left over that would not be without reuse.
    """

    chunk: int  # the tokens in a prefill step
    tile: int | None = None  # reuse only multiples of this many tokens; None reuses any number

    @classmethod
    def exact(cls, chunk: int, model: ModelSpec) -> "PrefixReusePolicy":
        """Returns the policy under which reuse changes no logit."""
        # An expert's rows are whichever tokens of a chunk chose it.
        are_tiles_known = not model.experts and model.head_size.bit_count() <= 1
        return cls(chunk, _MATMUL_TILE_ROWS if are_tiles_known else chunk)

    def reusable_part(self, prefix: SlotPrefix, prompt_len: int) -> SlotPrefix:
        """Returns the part of a sequence that others may reuse: all of it, or the whole tiles of its prompt."""
        if not self.tile:
            return prefix
        return prefix._replace(tokens=prefix.tokens[: prompt_len - prompt_len % self.tile])

    def num_reused_tokens(self, num_shared: int, prompt_len: int, unit: int = 1) -> int:
        """Returns how many of `num_shared` matching tokens a prompt reuses, which is a multiple of `unit`."""
        if not self.tile:
            return num_shared - num_shared % unit
        has_leftover_without_reuse = prompt_len % _ATTENTION_TILE_ROWS == 1
        tile = math.lcm(unit, self.chunk if has_leftover_without_reuse else self.tile)
        num_reused = num_shared // tile * tile
        has_new_leftover = num_reused % self.chunk and (prompt_len - num_reused) % _ATTENTION_TILE_ROWS == 1
        return num_reused - tile if has_new_leftover else num_reused
