"""Gives each sequence a slot of `max_seq_len` positions. So the cache is never full, and shares a prefix by copying."""

from collections.abc import Collection, Sequence

import numpy as np

from pipeline.runtime.contiguous.prefixes import PrefixReusePolicy, SlotPrefix
from pipeline.runtime.contiguous.slots import SlotPool
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.kv_cache import sharing_unit
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.artifacts import Limits
from pipeline.spec.base import Array
from pipeline.text import common_prefix_len


class ContiguousKvCache:
    """The `KvCache` for a `SlotExecutor`. A sequence's `table_row` is its slot."""

    def __init__(self, limits: Limits, prefill_chunk: int, reuse_policy: PrefixReusePolicy | None) -> None:
        self.prefill_chunk: int | None = prefill_chunk
        self._max_seq_len = limits.max_seq_len
        self._reuse_policy = reuse_policy
        self._num_slots = limits.slots
        self._slots = SlotPool(limits.slots)
        self.pending_copies = self._slots.pending_copies
        self._running_prompts: dict[RequestState, SlotPrefix] = {}  # running requests' prompts that others may copy
        # For each slot in use, how many leading positions are known to hold no NaN. Only those are reused: these
        # engines multiply masked positions by zero, so one token's NaN spoils the earlier tokens of its step too.
        self._num_finite = [0] * limits.slots

    @property
    def usage(self) -> float:
        """Returns the share of the slots that sequences hold."""
        return 1 - self._slots.num_free / self._num_slots

    def allocate(self, request: RequestState, running: Collection[RequestState]) -> bool:
        """Gives each of a request's sequences a slot, which begins with any reused prefix. Always returns True.

        The running requests are compacted first, so their slots may change.
        """
        self.compact(running)
        source_slot, num_reused = self._match_prefix(request)
        # Above every slot that the running requests may need while this prompt is prefilled.
        min_slot = sum(other.group.max_num_seqs for other in running)
        for sequence in request.sequences:
            slot = self._slots.allocate(min_slot, source_slot, num_reused)
            sequence.table_row = slot
            sequence.num_cached_tokens = num_reused
            sequence.capacity = self._max_seq_len
            self._num_finite[slot] = num_reused
        return True

    def reserve(self, request: RequestState, num_tokens: int) -> bool:
        """Returns True, since a slot has room for the longest sequence."""
        return True

    def fork(self, request: RequestState, parent: SequenceState, replaced: SequenceState | None) -> SequenceState:
        """Returns a new beam that is a copy of the parent, in the slot of the beam that it replaces, if any."""
        if replaced:  # only the positions from where the two beams differ are copied
            slot = replaced.table_row
            prompt_len = len(request.group.prompt)
            start = prompt_len + common_prefix_len(parent.token_ids[prompt_len:], replaced.token_ids[prompt_len:])
        else:
            slot = self._slots.allocate()
            start = 0
        self.pending_copies.append(BlockCopy(parent.table_row, slot, start, parent.num_cached_tokens))
        self._num_finite[slot] = self._num_finite[parent.table_row]
        return SequenceState(
            parent.token_ids.copy(), parent.num_cached_tokens, table_row=slot, capacity=self._max_seq_len
        )

    def free_sequence(self, sequence: SequenceState) -> None:
        """Releases a sequence's slot."""
        self._slots.release(sequence.table_row)

    def publish_prefix(self, request: RequestState, chunk_start: int) -> None:
        """Lets later requests copy a running request's prompt."""
        if prefix := self._reusable_prefix(request, len(request.group.prompt)):
            self._running_prompts[request] = prefix

    def free(self, request: RequestState) -> None:
        """Releases all of a request's slots. The reusable part of its first sequence stays cached in that slot."""
        self._running_prompts.pop(request, None)
        for sequence in request.sequences:
            self.free_sequence(sequence)
        first = request.sequences[0]
        if prefix := self._reusable_prefix(request, first.num_cached_tokens):
            self._slots.cache_prefix(first.table_row, self._finite_part(first.table_row, prefix))

    def compact(self, running: Collection[RequestState]) -> None:
        """Moves the running sequences into the first slots, since a decode step runs over adjacent ones."""
        sequences = [sequence for request in running for sequence in request.sequences]
        for sequence in sequences:
            if sequence.table_row >= len(sequences):
                old_slot = sequence.table_row
                new_slot = self._slots.allocate()
                self.pending_copies.append(BlockCopy(old_slot, new_slot, 0, sequence.num_cached_tokens))
                self._num_finite[new_slot] = self._num_finite[old_slot]
                self._slots.release(old_slot)
                sequence.table_row = new_slot

    def block_tables(self, table_rows: Sequence[int], seq_len: int) -> Array:
        """Returns block tables of one column, in which each sequence's only block is its slot."""
        return np.array(table_rows, np.int32)[:, None]

    def begin_step(self) -> tuple[BlockCopy, ...]:
        """Returns the pending copies for the step that is about to be launched, and clears them."""
        copies = tuple(self.pending_copies)
        self.pending_copies.clear()
        return copies

    def record_finite(self, step: SlotStep, is_finite: Array) -> None:
        """Records how much of each slot is free of NaN after a step. `is_finite` has a flag for each of its rows."""
        for row, (num_cached, tokens) in enumerate(zip(step.num_cached_tokens, step.tokens, strict=True)):
            slot = step.first_slot + row
            if is_finite[row]:
                self._num_finite[slot] = num_cached + len(tokens)
            else:
                self._num_finite[slot] = min(num_cached, self._num_finite[slot])

    def _finite_part(self, slot: int, prefix: SlotPrefix) -> SlotPrefix:
        """Returns the start of a slot's prefix that is known to hold no NaN."""
        return prefix._replace(tokens=prefix.tokens[: self._num_finite[slot]])

    def _match_prefix(self, request: RequestState) -> tuple[int | None, int]:
        """Returns the slot from which a new request reuses a prefix and that prefix's length, or (None, 0)."""
        if not (self._reuse_policy and request.max_reusable_tokens) or request.num_output_tokens:
            return None, 0
        prompt = SlotPrefix(np.array(request.group.prompt), request.long_rope, request.cache_owner)
        running_prefixes = {}
        for other, prefix in self._running_prompts.items():
            other_slot = other.sequences[0].table_row
            running_prefixes[other_slot] = self._finite_part(other_slot, prefix)

        slot, num_shared = self._slots.longest_match(prompt, running_prefixes)
        num_shared = min(num_shared, request.max_reusable_tokens)
        unit = sharing_unit(request.cache_owner)
        num_reused = self._reuse_policy.num_reused_tokens(num_shared, len(prompt.tokens), unit)
        if not num_reused:
            return None, 0
        return slot, num_reused

    def _reusable_prefix(self, request: RequestState, num_tokens: int) -> SlotPrefix | None:
        """Returns what others may reuse of the first `num_tokens` of a request, or None if it shares nothing."""
        if not (self._reuse_policy and request.request.reuse_prefix):
            return None
        tokens = np.array(request.sequences[0].token_ids[:num_tokens])
        prefix = SlotPrefix(tokens, request.long_rope, request.cache_owner)
        return self._reuse_policy.reusable_part(prefix, len(request.group.prompt))
