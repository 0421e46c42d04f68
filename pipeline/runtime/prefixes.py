"""How much of what a KV slot holds a new prompt can begin with."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.spec.base import Array


class Prefix(NamedTuple):
    """Tokens whose keys and values a slot holds."""

    tokens: Array
    long: bool = False  # they are beyond longrope's switch, where every position has other keys

    def shared(self, other: "Prefix") -> int:
        length = min(len(self.tokens), len(other.tokens)) * (self.long == other.long)
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        return int(differing[0]) if len(differing) else length


@dataclass(frozen=True)
class Reuse:
    """Attention for one token rounds otherwise than for several, however many.

    An engine that rounds its activations turns that into other tokens. So a `strict` one reuses only what steps of
    several tokens computed, and never has a token computed alone that would not have been.
    """

    chunk: int
    strict: bool = False

    def offered(self, held: Prefix, prompt_len: int) -> Prefix:
        """Of a sequence whose prompt was so long."""
        return held._replace(tokens=held.tokens[: prompt_len - 1]) if self.strict else held

    def taken(self, shared: int, prompt_len: int) -> int:
        if not self.strict:
            return shared
        length = max(0, min(shared, prompt_len - 2))
        return max(0, length - ((length + 1) % self.chunk == 0))
