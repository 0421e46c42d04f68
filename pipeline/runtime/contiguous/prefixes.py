"""How much of what a KV slot holds a new prompt can begin with."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.runtime.kv_cache import sharing_unit
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec
from pipeline.spec.work import LOCAL_OWNER

_PRODUCT_ROWS = 4  # a multiple of those that ONNX Runtime's quantized kernels were seen to take at once
# Its attention takes min(2 * head size, L2 bytes / (32 * head size)), which this divides if a head is a power of two.
_ATTENTION_ROWS = 16


class Prefix(NamedTuple):
    """Tokens whose keys and values a slot holds."""

    tokens: Array
    long: bool = False  # they are beyond longrope's switch, where every position has other keys
    owner: str | None = LOCAL_OWNER

    def shared(self, other: "Prefix") -> int:
        """Returns how many leading tokens one of the two may take from the other."""
        if self.long != other.long or self.owner != other.owner:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        if len(differing):
            length = int(differing[0])
        return length - length % sharing_unit(self.owner)


@dataclass(frozen=True)
class Reuse:
    """How much of a matching prefix is reused.

    A kernel takes rows in tiles, and rounds differently for a single row that is left over. In an engine that quantizes
    its activations, that can change a token. So with a `tile`, only whole tiles of a prompt are reused, and never so
    that a token is left over that would not be without reuse.
    """

    chunk: int
    tile: int | None = None

    @classmethod
    def exact(cls, chunk: int, model: ModelSpec) -> "Reuse":
        """Returns the rule under which reuse changes no logit."""
        # Whole chunks where the tiles are not known. An expert's rows are whichever tokens of a chunk chose it.
        return cls(chunk, chunk if model.experts or model.head_size.bit_count() > 1 else _PRODUCT_ROWS)

    def offered(self, held: Prefix, prompt_len: int) -> Prefix:
        """Returns the part of a sequence that others may reuse."""
        return held._replace(tokens=held.tokens[: prompt_len - prompt_len % self.tile]) if self.tile else held

    def taken(self, shared: int, prompt_len: int, block: int = 1) -> int:
        """Returns how many of the shared tokens a prompt reuses: a multiple of `block`."""
        if not self.tile:
            return shared - shared % block
        tile = math.lcm(block, self.chunk if prompt_len % _ATTENTION_ROWS == 1 else self.tile)
        length = shared // tile * tile
        leaves_one_alone = length % self.chunk and (prompt_len - length) % _ATTENTION_ROWS == 1
        return length - tile if leaves_one_alone else length
