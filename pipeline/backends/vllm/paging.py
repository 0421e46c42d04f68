"""How vLLM's hybrid KV cache manager divides one pool of blocks among full attention, windows and recurrent state.

Layers of one kind form groups of equal size. A block holds one page for each layer of a group, and all pages are
equally large, so a request takes some blocks for every group.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pipeline.models.sizes import RankSizes
from pipeline.spec.model import Shard
from pipeline.spec.sizes import LayerSizes, ModelSizes

# vLLM pads the groups to the most numerous kind of layer, unless that has this many times the layers of the rarest.
_MAX_PADDING_RATIO = 1.5
_LATENT_ALIGNMENT = 128  # the tokens of a latent cache's block are a multiple of this, beside recurrent state


class _LayerKind(NamedTuple):
    """What one layer caches on a rank: keys and values, or else recurrent state."""

    token_bytes: int = 0
    window: int | None = None
    is_latent: bool = False
    state_bytes: int = 0


class BlockGroups(NamedTuple):
    """The groups that the layers of one kind form."""

    num_groups: int
    tokens_per_block: int | None  # None for recurrent state, whose size does not depend on the length
    window: int | None = None


class BlockLayout(NamedTuple):
    """The blocks of one rank's KV cache."""

    block_size: int  # the tokens in a block of the layers that cache the most for a token
    block_bytes: int
    groups: tuple[BlockGroups, ...]

    @property
    def has_state(self) -> bool:
        """Returns whether some layers keep recurrent state in the pool."""
        return any(groups.tokens_per_block is None for groups in self.groups)

    def blocks_for(self, length: int, in_flight_tokens: int, state_copies: int) -> int:
        """Returns the most blocks that a sequence of this length holds at once.

        A windowed layer frees old blocks only between steps, so it also holds the `in_flight_tokens`.
        """
        total = 0
        for groups in self.groups:
            if not groups.tokens_per_block:
                blocks = state_copies
            elif groups.window:
                held_tokens = min(length, groups.window - 1 + in_flight_tokens)
                blocks = math.ceil(held_tokens / groups.tokens_per_block) + 1  # a window may start within a block
            else:
                blocks = math.ceil(length / groups.tokens_per_block)
            total += groups.num_groups * blocks
        return total


@lru_cache(maxsize=256)
def block_layout(
    model: ModelSizes, shard: Shard, value_bytes: int, block_size: int, state_scale: int = 1
) -> BlockLayout:
    """Returns the blocks of a rank's cache, given the bytes of a cached value and the block size to start from.

    Recurrent state takes `state_scale` times the bytes that the model's sizes give it.
    """
    rank = RankSizes(model, shard)
    in_model = _count_kinds(rank, model.layers, value_bytes)
    on_rank = _count_kinds(rank, rank.layers, value_bytes)

    windows = {kind.window for kind in in_model}
    if len(windows) == 1 and not any(kind.state_bytes for kind in in_model):  # one group, whose pages may differ
        token_bytes = sum(count * kind.token_bytes for kind, count in on_rank.items())
        return BlockLayout(block_size, block_size * token_bytes, (BlockGroups(1, block_size, windows.pop()),))

    block_size, page_bytes = _common_page(list(in_model), block_size, state_scale)
    group_size = min(in_model.values())
    if max(in_model.values()) < _MAX_PADDING_RATIO * group_size:
        group_size = max(in_model.values())

    groups = []
    pages_per_block = 0
    for kind, count in in_model.items():
        num_groups = math.ceil(count / group_size)
        groups.append(BlockGroups(num_groups, _tokens_per_page(kind, page_bytes, block_size), kind.window))
        pages_per_block = max(pages_per_block, math.ceil(on_rank[kind] / num_groups))
    return BlockLayout(block_size, pages_per_block * page_bytes, tuple(groups))


def _count_kinds(rank: RankSizes, layers: tuple[LayerSizes, ...], value_bytes: int) -> Counter[_LayerKind]:
    """Returns how many of these layers are of each kind. A layer may have several caches, each of its own kind."""
    counts = Counter[_LayerKind]()
    for layer, count in Counter(layers).items():
        for kind in _kinds_of(rank, layer, value_bytes):
            counts[kind] += count
    return counts


def _kinds_of(rank: RankSizes, layer: LayerSizes, value_bytes: int) -> Iterator[_LayerKind]:
    """Yields what the rank caches for a layer, which may be nothing."""
    if layer.kv_values:
        token_bytes = value_bytes * rank.kv_values(layer)
        yield _LayerKind(token_bytes, layer.window, is_latent=layer.kv_split == "replicated")
    if layer.extra_kv_values:
        yield _LayerKind(value_bytes * layer.extra_kv_values, is_latent=True)
    if layer.state_bytes:
        yield _LayerKind(state_bytes=rank.share(layer.state_bytes, layer.state_split))


def _common_page(kinds: list[_LayerKind], block_size: int, state_scale: int) -> tuple[int, int]:
    """Returns the block size and the bytes of a page. Blocks grow until a page of attention holds a layer's state."""
    token_bytes = max(kind.token_bytes for kind in kinds)
    state_bytes = state_scale * max(kind.state_bytes for kind in kinds)
    if not token_bytes:
        return block_size, state_bytes
    if state_bytes:
        if any(kind.is_latent for kind in kinds):
            block_size = max(block_size, _LATENT_ALIGNMENT)
        block_size *= math.ceil(state_bytes / (block_size * token_bytes))
    return block_size, block_size * token_bytes


def _tokens_per_page(kind: _LayerKind, page_bytes: int, block_size: int) -> int | None:
    """Returns the tokens that a page holds of this kind of layer, or None for recurrent state."""
    if not kind.token_bytes:
        return None
    divides_evenly = page_bytes % (block_size * kind.token_bytes) == 0
    if divides_evenly or kind.is_latent:  # latent pages are packed, and others padded
        return page_bytes // kind.token_bytes
    return block_size
