"""The KV cache's slots: who has which, what the free ones still hold, and the copies between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from pipeline.runtime.prefixes import Prefix
from pipeline.runtime.sequences import Branch
from pipeline.runtime.step import Copy


@dataclass(eq=False)
class Row:
    """A sequence in the cache."""

    slot: int
    length: int = 0  # tokens whose keys and values are stored
    decoded: list[int] = field(default_factory=list)  # tokens after the prompt; the last is not yet stored


class _Kept(NamedTuple):
    used: int  # higher is more recent
    prefix: Prefix


class Slots:
    def __init__(self, slots: int) -> None:
        self._free = set(range(slots))
        self._kept: dict[int, _Kept] = {}  # in free slots
        self._clock = count()
        self._copies: list[Copy] = []

    def take(self, lowest: int = 0, source: int | None = None, length: int = 0) -> Row:
        """The lowest free slot from `lowest` on, which begins with the first `length` positions of `source`."""
        self._free.remove(slot := min(slot for slot in self._free if slot >= lowest))
        if source in self._kept and len(self._kept[source].prefix.tokens) == length:
            del self._kept[source]  # the new row holds all of it
        self._move_aside(slot, but=source)
        if source not in (None, slot):
            self._copies.append(Copy(source, slot, 0, length))
        return Row(slot, length)

    def keep(self, slot: int, prefix: Prefix) -> None:
        """Remembers what a slot that was just released holds."""
        self._kept[slot] = _Kept(next(self._clock), prefix)

    def most_alike(self, prompt: Prefix, live: Mapping[int, Prefix]) -> tuple[int | None, int]:
        """The slot that shares the most with a prompt, and how much."""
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
                self._copies.append(Copy(slot, target, 0, len(kept.prefix.tokens)))
                self._kept[target] = kept

    def release(self, rows: Sequence[Row]) -> None:
        self._free.update(row.slot for row in rows)

    def branch(self, rows: Sequence[Row], branches: Sequence[Branch]) -> list[Row]:
        """A parent's first child stays in its slot. The others take over from rows that have no child."""
        heirs = {parent: index for index, (parent, _) in reversed(list(enumerate(branches)))}
        childless = [row for index, row in enumerate(rows) if index not in heirs]
        children: dict[int, Row] = {}
        for index, (parent, token) in enumerate(branches):
            if heirs[parent] != index:
                source, target = rows[parent], childless.pop() if childless else self.take()
                self._copies.append(Copy(source.slot, target.slot, _shared(source, target), source.length))
                children[index] = Row(target.slot, source.length, [*source.decoded, token])
        for parent, index in heirs.items():
            rows[parent].decoded.append(branches[index].token)
            children[index] = rows[parent]
        self.release(childless)
        return [children[index] for index in range(len(branches))]

    def compact(self, rows: Sequence[Row]) -> None:
        """Moves the rows into the first slots, since a decode step runs over one contiguous block."""
        for row in rows:
            if row.slot >= len(rows):
                hole = self.take().slot
                self._copies.append(Copy(row.slot, hole, 0, row.length))
                self.release([row])
                row.slot = hole

    @property
    def settled(self) -> bool:
        """Whether every row is where it says."""
        return not self._copies

    def pending_copies(self) -> tuple[Copy, ...]:
        """The copies that must be made, in order, before the next step."""
        copies, self._copies = tuple(self._copies), []
        return copies


def _shared(source: Row, target: Row) -> int:
    """How many leading positions two beams of one request already have in common."""
    if not target.length:
        return 0
    pairs = enumerate(zip(source.decoded, target.decoded, strict=True))
    agreed = next((index for index, (ours, theirs) in pairs if ours != theirs), len(source.decoded))
    return source.length - len(source.decoded) + agreed
