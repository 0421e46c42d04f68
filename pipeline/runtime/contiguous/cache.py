"""Gives each sequence a slot of `max_seq_len` positions. So it is never full, and it shares a prefix by copying."""

from collections.abc import Collection, Sequence

import numpy as np

from pipeline.runtime.contiguous.prefixes import Prefix, Reuse
from pipeline.runtime.contiguous.slots import Slots
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.kv_cache import sharing_unit
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.artifacts import Limits
from pipeline.spec.base import Array
from pipeline.text import common_prefix_len


class ContiguousKvCache:
    def __init__(self, limits: Limits, prefill_chunk: int, reuse: Reuse | None) -> None:
        self.prefill_chunk: int | None = prefill_chunk
        self._max_seq_len = limits.max_seq_len
        self._reuse = reuse
        self._slots = Slots(limits.slots)
        self.copies = self._slots.copies
        self._live_prompts: dict[RequestState, Prefix] = {}  # of the running requests that share theirs
        # For each slot in use, how many leading positions are known to hold no NaN. Only those are reused: these
        # engines multiply masked positions by zero, so one token's NaN spoils the earlier tokens of its step too.
        self._num_finite = [0] * limits.slots

    def allocate(self, request: RequestState, running: Collection[RequestState]) -> bool:
        self.compact(running)
        source, num_tokens = self._match(request)
        # Clear of every slot that the running requests may need while this prompt is read.
        lowest = sum(other.group.width for other in running)
        for sequence in request.sequences:
            sequence.row = self._slots.take(lowest, source, num_tokens)
            sequence.num_cached_tokens = self._num_finite[sequence.row] = num_tokens
            sequence.capacity = self._max_seq_len
        return True

    def reserve(self, request: RequestState, num_tokens: int) -> bool:
        return True

    def fork(self, request: RequestState, parent: SequenceState, replaced: SequenceState | None) -> SequenceState:
        if replaced:  # only the positions in which the two beams differ are copied
            slot = replaced.row
            start = len(request.group.prompt)
            start += common_prefix_len(parent.token_ids[start:], replaced.token_ids[start:])
        else:
            slot = self._slots.take()
            start = 0
        self.copies.append(BlockCopy(parent.row, slot, start, parent.num_cached_tokens))
        self._num_finite[slot] = self._num_finite[parent.row]
        return SequenceState(parent.token_ids.copy(), parent.num_cached_tokens, slot, capacity=self._max_seq_len)

    def drop(self, sequence: SequenceState) -> None:
        self._slots.release(sequence.row)

    def offer_prefix(self, request: RequestState, chunk_start: int) -> None:
        if prefix := self._offered(request, len(request.group.prompt)):
            self._live_prompts[request] = prefix

    def free(self, request: RequestState) -> None:
        self._live_prompts.pop(request, None)
        for sequence in request.sequences:
            self.drop(sequence)
        first = request.sequences[0]
        if prefix := self._offered(request, first.num_cached_tokens):
            self._slots.keep(first.row, self._finite_part(first.row, prefix))

    def compact(self, running: Collection[RequestState]) -> None:
        """Moves the sequences into the first slots, since a decode step runs over adjacent ones."""
        sequences = [sequence for request in running for sequence in request.sequences]
        for sequence in sequences:
            if sequence.row >= len(sequences):
                hole = self._slots.take()
                self.copies.append(BlockCopy(sequence.row, hole, 0, sequence.num_cached_tokens))
                self._num_finite[hole] = self._num_finite[sequence.row]
                self._slots.release(sequence.row)
                sequence.row = hole

    def block_tables(self, rows: Sequence[int], seq_len: int) -> Array:
        return np.array(rows, np.int32)[:, None]

    def begin_step(self) -> tuple[BlockCopy, ...]:
        copies = tuple(self.copies)
        self.copies.clear()
        return copies

    def note_step(self, step: SlotStep, finite: Array) -> None:
        """Takes, for each row of a step that has run, whether its last logits are known to be finite."""
        for row, (past, tokens) in enumerate(zip(step.num_cached_tokens, step.tokens, strict=True)):
            slot = step.first_slot + row
            self._num_finite[slot] = past + len(tokens) if finite[row] else min(past, self._num_finite[slot])

    def _finite_part(self, slot: int, prefix: Prefix) -> Prefix:
        return prefix._replace(tokens=prefix.tokens[: self._num_finite[slot]])

    def _match(self, request: RequestState) -> tuple[int | None, int]:
        """Returns the slot that a new prompt can begin from, and with how many tokens."""
        if not (self._reuse and request.max_reused_tokens) or request.num_output_tokens:
            return None, 0
        prompt = Prefix(np.array(request.group.prompt), request.long_rope, request.owner)
        live = {other.sequences[0].row: prefix for other, prefix in self._live_prompts.items()}
        live = {slot: self._finite_part(slot, prefix) for slot, prefix in live.items()}
        slot, shared = self._slots.longest_match(prompt, live)
        usable = min(shared, request.max_reused_tokens)
        taken = self._reuse.taken(usable, len(prompt.tokens), sharing_unit(request.owner))
        return (slot, taken) if taken else (None, 0)

    def _offered(self, request: RequestState, num_tokens: int) -> Prefix | None:
        """Returns what others may reuse of the start of its first sequence."""
        if not (self._reuse and request.request.reuse_prefix):
            return None
        held = Prefix(np.array(request.sequences[0].token_ids[:num_tokens]), request.long_rope, request.owner)
        return self._reuse.offered(held, len(request.group.prompt))
