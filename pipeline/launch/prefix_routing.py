"""Prefix-aware routing: remembers which prompts each replica was sent, and so may still have in its KV cache."""

from collections import OrderedDict
from collections.abc import Sequence

# Anonymous clients share prefixes in blocks of this size, so routing must not reveal a match of fewer tokens.
_BLOCK_TOKENS = 32
_MAX_BLOCKS_PER_REPLICA = 32_768  # about 3 MiB


def prefix_hashes(token_ids: tuple[int, ...], owner: str | None) -> list[int]:
    """Returns a hash of the prompt's first block, of its first two blocks, and so on, for one cache owner.

    A last, partial block is left out. A collision costs only a poorer choice of replica.
    """
    hashes = []
    prefix_hash = hash(owner)
    for end in range(_BLOCK_TOKENS, len(token_ids) + 1, _BLOCK_TOKENS):
        block = token_ids[end - _BLOCK_TOKENS : end]
        prefix_hash = hash((prefix_hash, block))
        hashes.append(prefix_hash)
    return hashes


class RecentPrefixes:
    """The hashes of the prefixes that one replica was sent most recently."""

    def __init__(self) -> None:
        self._hashes = OrderedDict[int, None]()

    def num_matching_blocks(self, hashes: Sequence[int]) -> int:
        """Returns how many leading blocks of a prompt the replica has seen, given the prompt's `prefix_hashes`."""
        for index, prefix_hash in enumerate(hashes):
            if prefix_hash not in self._hashes:
                return index
        return len(hashes)

    def add(self, hashes: Sequence[int]) -> None:
        """Remembers a prompt's `prefix_hashes`, and forgets the least recently used hashes beyond the limit."""
        for prefix_hash in reversed(hashes):  # so that a prompt is forgotten from its end
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)
        while len(self._hashes) > _MAX_BLOCKS_PER_REPLICA:
            self._hashes.popitem(last=False)
