"""Which tokens each KV block holds, as a tree in which a path from a root spells a prefix.

Tokens are compared, never hashes of them, so no collision can give one client another's keys.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from pipeline.text import common_prefix_len

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class _Node:
    tokens: tuple[int, ...]  # fewer than a block holds, at the end of a sequence
    block: int
    parent: "_Node | None"
    namespace: Hashable
    children: list["_Node"] = field(default_factory=list)  # sorted by their tokens

    def find(self, tokens: tuple[int, ...]) -> tuple[int, "_Node | None"]:
        """Returns where a child with these tokens belongs, and that child if there is one."""
        index = bisect_left(self.children, tokens, key=_TOKENS)
        if index < len(self.children) and self.children[index].tokens == tokens:
            return index, self.children[index]
        return index, None


class Match(NamedTuple):
    blocks: list[int]  # the last may match only in part
    num_tokens: int


class PrefixTree:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._roots: dict[Hashable, _Node] = {}
        self._nodes: dict[int, _Node] = {}  # by block

    def __contains__(self, block: int) -> bool:
        return block in self._nodes

    def match(self, namespace: Hashable, token_ids: Sequence[int]) -> Match:
        """Returns the blocks of the longest prefix of these tokens that was inserted in this namespace."""
        node = self._roots.get(namespace)
        blocks: list[int] = []
        start = 0
        while node and start < len(token_ids):
            tokens = tuple(token_ids[start : start + self._block_size])
            index, child = node.find(tokens)
            if not child:
                # In sorted order, the longest common prefix is with a neighbour.
                neighbours = node.children[max(0, index - 1) : index + 1]
                shared, block = max(
                    ((common_prefix_len(n.tokens, tokens), n.block) for n in neighbours), default=(0, 0)
                )
                if shared:
                    blocks.append(block)
                return Match(blocks, start + shared)
            blocks.append(child.block)
            start += len(tokens)
            node = child
        return Match(blocks, start)

    def insert(self, namespace: Hashable, token_ids: Sequence[int], blocks: Sequence[int]) -> list[int]:
        """Records that these blocks hold these tokens. Returns the older blocks with the same tokens, now unlisted."""
        superseded: list[int] = []
        if not token_ids:
            return superseded
        parent = self._roots.setdefault(namespace, _Node((), -1, None, namespace))
        for start, block in zip(range(0, len(token_ids), self._block_size), blocks, strict=False):
            tokens = tuple(token_ids[start : start + self._block_size])
            index, node = parent.find(tokens)
            if not node:
                node = _Node(tokens, block, parent, namespace)
                parent.children.insert(index, node)
            elif node.block != block:
                superseded.append(node.block)
                del self._nodes[node.block]
                node.block = block
            if self._nodes.get(block) is not node:
                self.remove(block)  # it may be listed with fewer tokens
                self._nodes[block] = node
            parent = node
        return superseded

    def remove(self, block: int) -> None:
        """Forgets what a block holds. The blocks that followed it can then no longer be matched."""
        node = self._nodes.pop(block, None)
        if not (node and node.parent):
            return
        index, _ = node.parent.find(node.tokens)
        del node.parent.children[index]
        if not node.parent.children and not node.parent.parent:
            del self._roots[node.namespace]
