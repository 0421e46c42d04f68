"""Gives blocks to sequences. Beams, and prompts with a common prefix, share blocks with copy-on-write."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from pipeline.runtime.kv_cache import sharing_unit
from pipeline.runtime.paged.admission import AdmissionControl
from pipeline.runtime.paged.pool import BlockPool
from pipeline.runtime.paged.prefix_tree import PrefixMatch, PrefixTree
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.artifacts import Limits
from pipeline.spec.base import Array
from pipeline.text import common_prefix_len


class PagedKvCache:
    """The `KvCache` for an executor whose keys and values are in a pool of blocks."""

    prefill_chunk: int | None = None

    def __init__(
        self, limits: Limits, num_blocks: int, block_size: int, *, prefix_reuse: bool, step_cost_tokens: int | None
    ) -> None:
        """Starts with every block free.

        `step_cost_tokens` is how many prompt tokens take as long as one more step. A request waits a step if it can
        then reuse at least so many more. With None, no request waits for a prefix.
        """
        self._num_blocks = num_blocks
        self._block_size = block_size
        self._prefix_reuse = prefix_reuse
        self._step_cost_tokens = step_cost_tokens
        max_blocks_per_sequence = self._num_blocks_for(limits.max_seq_len)
        max_blocks_per_request = limits.max_beam_width * max_blocks_per_sequence
        if num_blocks < max_blocks_per_request:
            raise ValueError(
                f"the KV cache holds {num_blocks * block_size} tokens, "
                f"and one request may need {max_blocks_per_request * block_size}"
            )
        self.pool = BlockPool(num_blocks)
        self.pending_copies: list[BlockCopy] = []
        self._tree = PrefixTree(block_size)
        self._admission = AdmissionControl(num_blocks, block_size, max_blocks_per_sequence)
        self._block_tables = np.zeros((limits.slots, max_blocks_per_sequence), np.int32)
        self._free_table_rows = list(reversed(range(limits.slots)))
        # For each cached block that the step being scheduled will write, the offset at which the writing starts. That
        # step's copies come first, so they can read only the tokens before the offset.
        self._write_offsets: dict[int, int] = {}

    @property
    def usage(self) -> float:
        """Returns the share of the blocks that sequences hold."""
        return 1 - self.pool.num_free / self._num_blocks

    def allocate(self, request: RequestState, running: Collection[RequestState]) -> bool:
        """Gives blocks to a request's sequences, starting with any cached prefix. Returns False if it has to wait."""
        first, *other_beams = request.sequences
        blocks_per_sequence = self._num_blocks_for(len(first.token_ids))
        longest_match = self._match_prefix(request)
        match = self._reusable_now(longest_match, sharing_unit(request.cache_owner))
        if self._step_cost_tokens and longest_match.num_tokens - match.num_tokens >= self._step_cost_tokens:
            return False

        reused_blocks = match.blocks[: match.num_tokens // self._block_size]
        # A beam that resumes shares the whole blocks that it has in common with the first, which is computed first.
        common_block_counts = [
            common_prefix_len(first.token_ids[:-1], beam.token_ids) // self._block_size for beam in other_beams
        ]
        num_shared = sum(self.pool.ref_counts[block] > 0 for block in reused_blocks)
        num_needed = blocks_per_sequence * len(request.sequences) - sum(common_block_counts) - num_shared
        if num_needed > self.pool.num_free:
            return False
        if not self._admission.admit(request, num_needed, running, self._num_blocks - self.pool.num_free):
            return False

        request.num_shared_blocks = num_shared
        self._start_sequence(first, reused_blocks, match.num_tokens)
        num_partial_tokens = match.num_tokens % self._block_size
        if num_partial_tokens:
            self._grow_to(first, len(reused_blocks) + 1)
            if first.blocks[-1] != match.blocks[-1]:  # they are equal if the block was evicted for this very sequence
                self.pending_copies.append(BlockCopy(match.blocks[-1], first.blocks[-1], 0, num_partial_tokens))
        self._grow_to(first, blocks_per_sequence)
        for beam, num_common in zip(other_beams, common_block_counts, strict=True):
            self._start_sequence(beam, first.blocks[:num_common], num_common * self._block_size)
            self._grow_to(beam, blocks_per_sequence)
        return True

    def reserve(self, request: RequestState, num_tokens: int) -> bool:
        """Gives each of a request's sequences blocks of its own for `num_tokens` more. Returns False if it cannot.

        After False, the earlier sequences keep the blocks that they were given.
        """
        for sequence in request.sequences:
            block_index, num_written = divmod(sequence.num_cached_tokens, self._block_size)
            must_copy = num_written > 0 and self.pool.ref_counts[sequence.blocks[block_index]] > 1
            num_blocks = self._num_blocks_for(sequence.num_cached_tokens + num_tokens)
            num_needed = num_blocks - len(sequence.blocks)
            if must_copy:
                num_needed += 1
            if num_needed > self.pool.num_free:
                return False
            if must_copy:
                shared_block = sequence.blocks[block_index]
                own_block = self._allocate_block()
                self.pending_copies.append(BlockCopy(shared_block, own_block, start=0, stop=num_written))
                self._release_block(shared_block)
                sequence.blocks[block_index] = own_block
                self._block_tables[sequence.table_row, block_index] = own_block
            self._grow_to(sequence, num_blocks)
        return True

    def fork(self, request: RequestState, parent: SequenceState, replaced: SequenceState | None) -> SequenceState:
        """Returns a new beam that shares all of the parent's blocks, and frees the beam that it replaces, if any."""
        if replaced:
            self.free_sequence(replaced)
        child = SequenceState(parent.token_ids.copy())
        self._start_sequence(child, parent.blocks, parent.num_cached_tokens)
        parent.capacity = 0  # its last block is shared now, so it must `reserve` before it writes
        return child

    def free_sequence(self, sequence: SequenceState) -> None:
        """Releases a sequence's blocks and its row of the block tables."""
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            self._release_block(block)
        self._free_table_rows.append(sequence.table_row)
        sequence.blocks = []

    def publish_prefix(self, request: RequestState, chunk_start: int) -> None:
        """Caches a request's first sequence, whose tokens from `chunk_start` on are written by the next step."""
        self._cache_prefix(request)
        first_index, offset = divmod(chunk_start, self._block_size)
        first_block, *later_blocks = request.sequences[0].blocks[first_index:]
        self._write_offsets[first_block] = offset
        self._write_offsets.update(dict.fromkeys(later_blocks, 0))

    def free(self, request: RequestState) -> None:
        """Frees all of a request's sequences, and leaves the first in the prefix cache."""
        self._cache_prefix(request)
        for sequence in request.sequences:
            self.free_sequence(sequence)
        self._admission.invalidate()
        if request.finished:
            self._admission.observe_finished(request)

    def compact(self, running: Collection[RequestState]) -> None:
        """Does nothing, since blocks never have to move."""

    def block_tables(self, table_rows: Sequence[int], seq_len: int) -> Array:
        """Returns these rows of the block tables, wide enough for `seq_len` tokens."""
        tables: Array = self._block_tables[np.array(table_rows), : self._num_blocks_for(seq_len)]
        return tables

    def begin_step(self) -> tuple[BlockCopy, ...]:
        """Returns the pending copies for the step that is about to be launched, and clears them."""
        copies = tuple(self.pending_copies)
        self.pending_copies.clear()
        self._write_offsets.clear()
        self._admission.invalidate()
        return copies

    def _match_prefix(self, request: RequestState) -> PrefixMatch:
        """Returns the longest cached prefix that a request may begin with, which is empty if there is none."""
        if not self._prefix_reuse:
            return PrefixMatch([], 0)
        token_ids = request.sequences[0].token_ids[: request.max_reusable_tokens]
        blocks, num_tokens = self._tree.match(_prefix_namespace(request), token_ids)
        num_tokens -= num_tokens % sharing_unit(request.cache_owner)
        return PrefixMatch(blocks[: self._num_blocks_for(num_tokens)], num_tokens)

    def _reusable_now(self, match: PrefixMatch, unit: int) -> PrefixMatch:
        """Returns as much of a match as the step being scheduled can use, in multiples of `unit` tokens.

        Whole blocks are shared, even if that step writes them. Part of a block is copied, so it must be written first.
        """
        blocks, num_tokens = match
        while num_tokens:
            index, num_copied = divmod(num_tokens, self._block_size)
            if not num_copied or num_copied <= self._write_offsets.get(blocks[index], self._block_size):
                break
            num_tokens -= unit
        return PrefixMatch(blocks[: self._num_blocks_for(num_tokens)], num_tokens)

    def _cache_prefix(self, request: RequestState) -> None:
        """Inserts the blocks of a request's first sequence in the prefix tree, unless prefix reuse is off for it."""
        if not (self._prefix_reuse and request.request.reuse_prefix):
            return
        sequence = request.sequences[0]
        token_ids = sequence.token_ids[: sequence.num_cached_tokens]
        replaced_blocks = self._tree.insert(_prefix_namespace(request), token_ids, sequence.blocks)
        for block in replaced_blocks:
            self.pool.mark_uncached(block)

    def _start_sequence(self, sequence: SequenceState, shared_blocks: list[int], num_cached_tokens: int) -> None:
        """Gives a sequence a row of the block tables, and a reference to each of the blocks that it begins with."""
        for block in shared_blocks:
            self.pool.share(block)
        sequence.table_row = self._free_table_rows.pop()
        sequence.blocks = shared_blocks.copy()
        sequence.num_cached_tokens = num_cached_tokens
        sequence.capacity = 0
        self._block_tables[sequence.table_row, : len(shared_blocks)] = shared_blocks

    def _grow_to(self, sequence: SequenceState, num_blocks: int) -> None:
        """Appends new blocks to a sequence until it has `num_blocks`."""
        for index in range(len(sequence.blocks), num_blocks):
            block = self._allocate_block()
            sequence.blocks.append(block)
            self._block_tables[sequence.table_row, index] = block
        sequence.capacity = len(sequence.blocks) * self._block_size

    def _allocate_block(self) -> int:
        """Returns a free block, and evicts any prefix that it held."""
        block = self.pool.allocate()
        self._tree.remove(block)
        return block

    def _release_block(self, block: int) -> None:
        """Removes one reference to a block."""
        self.pool.release(block, cached=block in self._tree)

    def _num_blocks_for(self, num_tokens: int) -> int:
        """Returns how many blocks hold `num_tokens`."""
        return -(-num_tokens // self._block_size)


def _prefix_namespace(request: RequestState) -> Hashable:
    """Returns what two requests must have in common to share a prefix: their owner, and their longrope factors."""
    return request.cache_owner, request.long_rope
