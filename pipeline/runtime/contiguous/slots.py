"""The KV cache's slots: which are free, which prefixes the free ones still hold, and the copies between slots."""

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from pipeline.runtime.contiguous.prefixes import SlotPrefix
from pipeline.runtime.step import BlockCopy

_NEVER_USED = -1  # the `last_used` of a free slot that holds no prefix


class _CachedSlot(NamedTuple):
    """What a free slot still holds."""

    last_used: int  # higher is more recent
    prefix: SlotPrefix


class SlotPool:
    """Hands out slots, and keeps the most recently used prefixes in the free ones."""

    def __init__(self, num_slots: int) -> None:
        self._free = set(range(num_slots))
        self._cached: dict[int, _CachedSlot] = {}  # the prefixes that free slots hold, by slot
        self._use_counter = count()
        self.pending_copies: list[BlockCopy] = []  # the copies to make, in order, before the next step

    @property
    def num_free(self) -> int:
        """Returns how many slots no sequence holds."""
        return len(self._free)

    def allocate(self, min_slot: int = 0, source: int | None = None, num_tokens: int = 0) -> int:
        """Takes and returns the lowest free slot from `min_slot` on, and queues a copy of `num_tokens` from `source`.

        Any other prefix that the slot held is moved to another free slot, or evicted.
        """
        slot = min(slot for slot in self._free if slot >= min_slot)
        self._free.remove(slot)
        if source in self._cached and len(self._cached[source].prefix.tokens) == num_tokens:
            del self._cached[source]  # the new sequence holds all of that prefix
        self._relocate_prefix(slot, protected_slot=source)
        if source not in (None, slot):
            self.pending_copies.append(BlockCopy(source, slot, 0, num_tokens))
        return slot

    def release(self, slot: int) -> None:
        """Frees a slot."""
        self._free.add(slot)

    def cache_prefix(self, slot: int, prefix: SlotPrefix) -> None:
        """Records the prefix in a slot that was just released."""
        self._cached[slot] = _CachedSlot(next(self._use_counter), prefix)

    def longest_match(self, prompt: SlotPrefix, running: Mapping[int, SlotPrefix]) -> tuple[int | None, int]:
        """Returns the slot, free or among `running`, that shares the most tokens with a prompt, and how many.

        The count may be 0. The slot is None if no slot holds a prefix.
        """
        prefixes = dict(running)
        for slot, cached in self._cached.items():
            prefixes[slot] = cached.prefix
        if not prefixes:
            return None, 0
        num_shared = {slot: prefix.num_shared_tokens(prompt) for slot, prefix in sorted(prefixes.items())}
        best_slot = max(num_shared, key=num_shared.__getitem__)
        return best_slot, num_shared[best_slot]

    def _relocate_prefix(self, slot: int, protected_slot: int | None) -> None:
        """Moves a slot's cached prefix to an empty free slot, or else over the oldest prefix that is older than it.

        If there is neither, the prefix is evicted. `protected_slot` is never overwritten.
        """
        cached = self._cached.pop(slot, None)
        if not cached:
            return
        last_used = {
            other: self._cached[other].last_used if other in self._cached else _NEVER_USED
            for other in self._free - {protected_slot}
        }
        # A tie goes to the highest slot, since high slots are allocated last.
        target = min(last_used, key=lambda other: (last_used[other], -other), default=None)
        if target is not None and last_used[target] < cached.last_used:
            self.pending_copies.append(BlockCopy(slot, target, 0, len(cached.prefix.tokens)))
            self._cached[target] = cached
