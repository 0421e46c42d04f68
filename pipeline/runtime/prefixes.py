"""How much of what a KV slot holds a new prompt can begin with."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.spec.base import Array

_ROWS = 4  # a multiple of those that ONNX Runtime's quantized kernels were seen to take at once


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
    """A token's last bits depend on the step that computed it. Attention rounds otherwise for a token that is alone,
    and so does a quantized product for a row that its kernel's tiles leave over.

    An engine that rounds its activations turns that into other tokens. It reuses only whole tiles of prompts, so
    that every token is computed as it would have been.
    """

    tile: int | None = None

    @classmethod
    def exact(cls, chunk: int, is_mixture: bool) -> "Reuse":
        """An expert's rows are whichever tokens of a chunk chose it."""
        return cls(chunk if is_mixture else _ROWS)

    def offered(self, held: Prefix, prompt_len: int) -> Prefix:
        """Of a sequence whose prompt was so long."""
        return held._replace(tokens=held.tokens[: prompt_len - prompt_len % self.tile]) if self.tile else held

    def taken(self, shared: int, prompt_len: int) -> int:
        return max(0, min(shared, prompt_len - 2)) // self.tile * self.tile if self.tile else shared
