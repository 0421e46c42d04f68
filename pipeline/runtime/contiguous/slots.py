"""The KV cache's slots: which are free, what the free ones still hold, and the copies between them."""

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from pipeline.runtime.contiguous.prefixes import Prefix
from pipeline.runtime.step import BlockCopy


class _Kept(NamedTuple):
    used: int  # higher is more recent
    prefix: Prefix


class Slots:
    def __init__(self, slots: int) -> None:
        self._free = set(range(slots))
        self._kept: dict[int, _Kept] = {}  # in free slots
        self._clock = count()
        self.copies: list[BlockCopy] = []  # to be made, in order, before the next step

    def take(self, lowest: int = 0, source: int | None = None, length: int = 0) -> int:
        """Returns the lowest free slot from `lowest` on, which will begin with `length` positions of `source`."""
        slot = min(slot for slot in self._free if slot >= lowest)
        self._free.remove(slot)
        if source in self._kept and len(self._kept[source].prefix.tokens) == length:
            del self._kept[source]  # the new sequence holds all of it
        self._move_aside(slot, but=source)
        if source not in (None, slot):
            self.copies.append(BlockCopy(source, slot, 0, length))
        return slot

    def release(self, slot: int) -> None:
        self._free.add(slot)

    def keep(self, slot: int, prefix: Prefix) -> None:
        """Remembers what a slot that was just released holds."""
        self._kept[slot] = _Kept(next(self._clock), prefix)

    def longest_match(self, prompt: Prefix, live: Mapping[int, Prefix]) -> tuple[int | None, int]:
        """Returns the slot that shares the most tokens with a prompt, and how many."""
        held = {**live, **{slot: kept.prefix for slot, kept in self._kept.items()}}
        shared = {slot: prefix.shared(prompt) for slot, prefix in sorted(held.items())}
        best = max(shared, key=shared.__getitem__, default=None)
        return (None, 0) if best is None else (best, shared[best])

    def _move_aside(self, slot: int, but: int | None) -> None:
        """What a slot holds goes to an empty one, or else replaces what was used longest ago."""
        if kept := self._kept.pop(slot, None):
            used = {other: self._kept[other].used if other in self._kept else -1 for other in self._free - {but}}
            target = min(used, key=lambda other: (used[other], -other), default=None)  # the high ones are taken last
            if target is not None and used[target] < kept.used:
                self.copies.append(BlockCopy(slot, target, 0, len(kept.prefix.tokens)))
                self._kept[target] = kept
