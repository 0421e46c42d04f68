"""Which replica last saw a prompt's beginning, and so may still have it in its KV cache."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate

_BLOCK = 32  # tokens. Anonymous clients share prefixes in no smaller blocks, so routing must not show less
_MOST_BLOCKS = 32_768  # remembered for a replica, in about 3 MiB


def beginnings(token_ids: tuple[int, ...], owner: str | None) -> list[int]:
    """A hash of the first block, of the first two, and so on. A collision costs only a poorer choice of replica."""
    blocks = (token_ids[end - _BLOCK : end] for end in range(_BLOCK, len(token_ids) + 1, _BLOCK))
    return list(accumulate(blocks, lambda before, block: hash((before, block)), initial=hash(owner)))[1:]


class Seen:
    """The beginnings that one replica was sent most recently."""

    def __init__(self) -> None:
        self._hashes = OrderedDict[int, None]()

    def blocks_of(self, hashes: Sequence[int]) -> int:
        return next((known for known, each in enumerate(hashes) if each not in self._hashes), len(hashes))

    def add(self, hashes: Sequence[int]) -> None:
        for each in reversed(hashes):  # so that a prompt is forgotten from its end
            self._hashes[each] = None
            self._hashes.move_to_end(each)
        while len(self._hashes) > _MOST_BLOCKS:
            self._hashes.popitem(last=False)
