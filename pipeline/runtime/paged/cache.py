"""Gives blocks to sequences. Beams and prompts with a common prefix share blocks, and copy one before writing to it."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from pipeline.runtime.kv_cache import sharing_unit
from pipeline.runtime.paged.admission import Admission
from pipeline.runtime.paged.pool import BlockPool
from pipeline.runtime.paged.prefix_tree import Match, PrefixTree
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.artifacts import Limits
from pipeline.spec.base import Array
from pipeline.text import common_prefix_len


class PagedKvCache:
    prefill_chunk: int | None = None

    def __init__(self, limits: Limits, num_blocks: int, block_size: int, *, prefix_reuse: bool) -> None:
        self._num_blocks = num_blocks
        self._block_size = block_size
        self._prefix_reuse = prefix_reuse
        max_blocks = self._blocks_for(limits.max_seq_len)
        if num_blocks < limits.max_beam_width * max_blocks:
            needed = limits.max_beam_width * max_blocks * block_size
            raise ValueError(f"the KV cache holds {num_blocks * block_size} tokens, and one request may need {needed}")
        self.pool = BlockPool(num_blocks)
        self.copies: list[BlockCopy] = []
        self._tree = PrefixTree(block_size)
        self._admission = Admission(num_blocks, block_size, max_blocks)
        self._tables = np.zeros((limits.slots, max_blocks), np.int32)
        self._free_rows = list(reversed(range(limits.slots)))
        # Blocks that the step being built will write. Its copies come first, so they cannot read these.
        self._unwritten: set[int] = set()

    def allocate(self, request: RequestState, running: Collection[RequestState]) -> bool:
        first, *beams = request.sequences
        num_blocks = self._blocks_for(len(first.token_ids))
        match = self._match(request)
        reused = match.blocks[: match.num_tokens // self._block_size]
        # A beam that resumes shares the whole blocks that it has in common with the first, which is computed first.
        common = [common_prefix_len(first.token_ids[:-1], beam.token_ids) // self._block_size for beam in beams]
        num_shared = sum(self.pool.ref_counts[block] > 0 for block in reused)
        needed = num_blocks * len(request.sequences) - sum(common) - num_shared
        if needed > self.pool.num_free:
            return False
        if not self._admission.admit(request, needed, running, self._num_blocks - self.pool.num_free):
            return False

        request.num_shared_blocks = num_shared
        self._begin(first, reused, match.num_tokens)
        if partial := match.num_tokens % self._block_size:
            self._grow(first, len(reused) + 1)
            if first.blocks[-1] != match.blocks[-1]:  # or the block was evicted for this very sequence
                self.copies.append(BlockCopy(match.blocks[-1], first.blocks[-1], 0, partial))
        self._grow(first, num_blocks)
        for beam, count in zip(beams, common, strict=True):
            self._begin(beam, first.blocks[:count], count * self._block_size)
            self._grow(beam, num_blocks)
        return True

    def reserve(self, request: RequestState, num_tokens: int) -> bool:
        for sequence in request.sequences:
            index, written = divmod(sequence.num_cached_tokens, self._block_size)
            must_copy = written > 0 and self.pool.ref_counts[sequence.blocks[index]] > 1
            num_blocks = self._blocks_for(sequence.num_cached_tokens + num_tokens)
            if must_copy + num_blocks - len(sequence.blocks) > self.pool.num_free:
                return False
            if must_copy:
                shared = sequence.blocks[index]
                own = self._new_block()
                self.copies.append(BlockCopy(shared, own, 0, written))
                self._release(shared)
                sequence.blocks[index] = self._tables[sequence.row, index] = own
            self._grow(sequence, num_blocks)
        return True

    def fork(self, request: RequestState, parent: SequenceState, replaced: SequenceState | None) -> SequenceState:
        if replaced:
            self.drop(replaced)
        child = SequenceState(parent.token_ids.copy())
        self._begin(child, parent.blocks, parent.num_cached_tokens)
        parent.capacity = 0  # its last block is shared now
        return child

    def drop(self, sequence: SequenceState) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            self._release(block)
        self._free_rows.append(sequence.row)
        sequence.blocks = []

    def offer_prefix(self, request: RequestState, chunk_start: int) -> None:
        self._cache_prefix(request)
        self._unwritten.update(request.sequences[0].blocks[chunk_start // self._block_size :])

    def free(self, request: RequestState) -> None:
        self._cache_prefix(request)
        for sequence in request.sequences:
            self.drop(sequence)
        self._admission.invalidate()
        if request.finished:
            self._admission.observe(request)

    def compact(self, running: Collection[RequestState]) -> None:
        """Blocks never have to move."""

    def block_tables(self, rows: Sequence[int], seq_len: int) -> Array:
        tables: Array = self._tables[np.array(rows), : self._blocks_for(seq_len)]
        return tables

    def begin_step(self) -> tuple[BlockCopy, ...]:
        copies = tuple(self.copies)
        self.copies.clear()
        self._unwritten.clear()
        self._admission.invalidate()
        return copies

    def _match(self, request: RequestState) -> Match:
        """Returns the cached prefix that a request may begin with."""
        if not self._prefix_reuse:
            return Match([], 0)
        token_ids = request.sequences[0].token_ids[: request.max_reused_tokens]
        blocks, num_tokens = self._tree.match(_namespace(request), token_ids)
        unit = sharing_unit(request.owner)
        num_tokens -= num_tokens % unit
        while num_tokens % self._block_size and blocks[num_tokens // self._block_size] in self._unwritten:
            num_tokens -= unit
        return Match(blocks[: self._blocks_for(num_tokens)], num_tokens)

    def _cache_prefix(self, request: RequestState) -> None:
        """Lists the first sequence's blocks in the prefix tree."""
        if not (self._prefix_reuse and request.request.reuse_prefix):
            return
        sequence = request.sequences[0]
        token_ids = sequence.token_ids[: sequence.num_cached_tokens]
        for block in self._tree.insert(_namespace(request), token_ids, sequence.blocks):
            self.pool.reorder(block, cached=False)

    def _begin(self, sequence: SequenceState, shared: list[int], num_cached_tokens: int) -> None:
        for block in shared:
            self.pool.share(block)
        sequence.row = self._free_rows.pop()
        sequence.blocks = shared.copy()
        sequence.num_cached_tokens = num_cached_tokens
        sequence.capacity = 0
        self._tables[sequence.row, : len(shared)] = shared

    def _grow(self, sequence: SequenceState, num_blocks: int) -> None:
        for index in range(len(sequence.blocks), num_blocks):
            block = self._new_block()
            sequence.blocks.append(block)
            self._tables[sequence.row, index] = block
        sequence.capacity = len(sequence.blocks) * self._block_size

    def _new_block(self) -> int:
        block = self.pool.allocate()
        self._tree.remove(block)
        return block

    def _release(self, block: int) -> None:
        self.pool.release(block, cached=block in self._tree)

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)


def _namespace(request: RequestState) -> Hashable:
    """Beyond longrope's switch, every position has other keys."""
    return request.owner, request.long_rope
