"""Reference counts of the KV cache's blocks, and the order in which free blocks are used again."""

from collections import OrderedDict


class BlockPool:
    """Hands out blocks. A free block may still hold a cached prefix, which is evicted when the block is allocated."""

    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        # Blocks that hold nothing come first, and then cached prefixes, from the least recently used.
        self._free_queue = OrderedDict.fromkeys(range(num_blocks))

    @property
    def num_free(self) -> int:
        """Returns how many blocks no sequence refers to."""
        return len(self._free_queue)

    def allocate(self) -> int:
        """Takes the first block of the free queue, which must not be empty, and returns it with one reference."""
        block, _ = self._free_queue.popitem(last=False)
        self.ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        """Adds a reference to a block, which may have been free."""
        self._free_queue.pop(block, None)
        self.ref_counts[block] += 1

    def release(self, block: int, *, cached: bool) -> None:
        """Removes a reference. A block that is then free goes last in the queue if it is `cached`, and else first."""
        self.ref_counts[block] -= 1
        if not self.ref_counts[block]:
            self._free_queue[block] = None
            self._free_queue.move_to_end(block, last=cached)

    def mark_uncached(self, block: int) -> None:
        """Makes a block the next to be allocated if it is free, since it no longer holds a cached prefix."""
        if block in self._free_queue:
            self._free_queue.move_to_end(block, last=False)
