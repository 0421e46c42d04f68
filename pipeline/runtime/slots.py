"""The KV cache's slots: who has which, and the copies that keep the decoding sequences side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.runtime.sequences import Branch
from pipeline.runtime.step import Copy


@dataclass(eq=False)
class Row:
    """A sequence in the cache."""

    slot: int
    length: int = 0  # tokens whose keys and values are stored
    decoded: list[int] = field(default_factory=list)  # tokens after the prompt; the last is not yet stored


class Slots:
    def __init__(self, count: int) -> None:
        self._free = set(range(count))
        self._copies: list[Copy] = []

    def take(self, lowest: int = 0) -> Row:
        self._free.remove(slot := min(slot for slot in self._free if slot >= lowest))
        return Row(slot)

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
