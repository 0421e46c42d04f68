"""Reference counts of the KV cache's blocks, and the order in which free ones are used again."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        # Blocks that hold nothing come first, and then cached prefixes, from the least recently used.
        self._free = OrderedDict.fromkeys(range(num_blocks))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        block, _ = self._free.popitem(last=False)
        self.ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        self._free.pop(block, None)
        self.ref_counts[block] += 1

    def release(self, block: int, *, cached: bool) -> None:
        self.ref_counts[block] -= 1
        if not self.ref_counts[block]:
            self._free[block] = None
            self._free.move_to_end(block, last=cached)

    def reorder(self, block: int, *, cached: bool) -> None:
        """Makes a free block the last to be allocated if it is worth keeping, and otherwise the first."""
        if block in self._free:
            self._free.move_to_end(block, last=cached)
