"""What the scheduler needs of a KV cache. `paged` and `contiguous` each have an implementation."""

from collections.abc import Collection, Sequence
from typing import Protocol

from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.base import Array

# Anonymous clients share only whole blocks, so that one cannot confirm another's prompt a token at a time.
ANONYMOUS_BLOCK = 32


def sharing_unit(owner: str | None) -> int:
    """Returns the unit, in tokens, in which this owner's requests share prefixes."""
    return ANONYMOUS_BLOCK if owner is None else 1


class KvCache(Protocol):
    """Decides where each sequence's keys and values are. The executor holds them."""

    # None if any tokens can share a step. Otherwise a step is either one chunk of a prompt, which ends at a multiple
    # of this, or decoding; and only a sequence that runs alone can have guesses.
    prefill_chunk: int | None
    copies: list[BlockCopy]  # to be made before the next forward pass

    def allocate(self, request: RequestState, running: Collection[RequestState]) -> bool:
        """Finds room for all of a request's tokens, and sets `num_cached_tokens` to the prefix that is reused.

        Returns False if the request has to wait, which it never does when none is running.
        """

    def reserve(self, request: RequestState, num_tokens: int) -> bool:
        """Finds room for so many more tokens in each of its sequences. Returns False if the cache is full."""

    def fork(self, request: RequestState, parent: SequenceState, replaced: SequenceState | None) -> SequenceState:
        """Returns a new beam with the parent's tokens. It takes over from `replaced`, which is then free."""

    def drop(self, sequence: SequenceState) -> None:
        """Frees a beam that the search has given up."""

    def offer_prefix(self, request: RequestState, chunk_start: int) -> None:
        """Lets later requests reuse its first sequence, whose tokens from `chunk_start` on are in the next step."""

    def free(self, request: RequestState) -> None:
        """Frees all its sequences. The first stays available for reuse until its room is needed."""

    def compact(self, running: Collection[RequestState]) -> None:
        """Moves the sequences to where one step can decode them all."""

    def block_tables(self, rows: Sequence[int], seq_len: int) -> Array:
        """Returns these rows of the block tables, wide enough for `seq_len` tokens."""

    def begin_step(self) -> tuple[BlockCopy, ...]:
        """Returns the copies for the step that is about to be launched, and forgets them."""
