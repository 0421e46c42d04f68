"""The prefix cache's index: a tree of KV blocks, in which the path from a root to a block spells a prefix.

Tokens are compared, never hashes of them, so no collision can give one client another's keys.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from pipeline.text import common_prefix_len

_SORT_KEY = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class _BlockNode:
    """One cached block, or the root of a namespace."""

    tokens: tuple[int, ...]  # a whole block's tokens, or fewer at the end of a sequence
    block: int
    parent: "_BlockNode | None"
    namespace: Hashable
    children: list["_BlockNode"] = field(default_factory=list)  # sorted by their tokens

    def find_child(self, tokens: tuple[int, ...]) -> tuple[int, "_BlockNode | None"]:
        """Returns the index at which a child with these tokens belongs, and that child if there is one."""
        index = bisect_left(self.children, tokens, key=_SORT_KEY)
        if index < len(self.children) and self.children[index].tokens == tokens:
            return index, self.children[index]
        return index, None


class PrefixMatch(NamedTuple):
    """The cached blocks that hold the start of a prompt."""

    blocks: list[int]  # the last block may match only in part
    num_tokens: int


class PrefixTree:
    """Records which tokens each cached block holds. Prefixes are matched only within a namespace."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._roots: dict[Hashable, _BlockNode] = {}  # by namespace
        self._nodes: dict[int, _BlockNode] = {}  # by block

    def __contains__(self, block: int) -> bool:
        return block in self._nodes

    def match(self, namespace: Hashable, token_ids: Sequence[int]) -> PrefixMatch:
        """Returns the longest prefix of these tokens that was inserted in this namespace."""
        node = self._roots.get(namespace)
        blocks: list[int] = []
        start = 0
        while node and start < len(token_ids):
            tokens = tuple(token_ids[start : start + self._block_size])
            index, child = node.find_child(tokens)
            if not child:
                # In sorted order, the longest common prefix is with a neighbour.
                neighbours = node.children[max(0, index - 1) : index + 1]
                partial_matches = ((common_prefix_len(each.tokens, tokens), each.block) for each in neighbours)
                num_common, block = max(partial_matches, default=(0, 0))
                if num_common:
                    blocks.append(block)
                return PrefixMatch(blocks, start + num_common)
            blocks.append(child.block)
            start += len(tokens)
            node = child
        return PrefixMatch(blocks, start)

    def insert(self, namespace: Hashable, token_ids: Sequence[int], blocks: Sequence[int]) -> list[int]:
        """Records that these blocks hold these tokens. Returns the older blocks that they replace in the tree."""
        replaced_blocks: list[int] = []
        if not token_ids:
            return replaced_blocks
        parent = self._roots.setdefault(namespace, _BlockNode(tokens=(), block=-1, parent=None, namespace=namespace))
        for start, block in zip(range(0, len(token_ids), self._block_size), blocks, strict=False):
            tokens = tuple(token_ids[start : start + self._block_size])
            index, node = parent.find_child(tokens)
            if not node:
                node = _BlockNode(tokens, block, parent, namespace)
                parent.children.insert(index, node)
            elif node.block != block:
                replaced_blocks.append(node.block)
                del self._nodes[node.block]
                node.block = block
            if self._nodes.get(block) is not node:
                self.remove(block)  # the block may be in the tree already, with fewer tokens
                self._nodes[block] = node
            parent = node
        return replaced_blocks

    def remove(self, block: int) -> None:
        """Removes a block from the tree, if it is there. The blocks that followed it can then no longer be matched."""
        node = self._nodes.pop(block, None)
        if not (node and node.parent):
            return
        parent = node.parent
        index, _ = parent.find_child(node.tokens)
        del parent.children[index]
        is_empty_root = not parent.children and not parent.parent
        if is_empty_root:
            del self._roots[node.namespace]
