"""What the scheduler needs of a KV cache. `paged` and `contiguous` each have an implementation."""

from collections.abc import Collection, Sequence
from typing import Protocol

from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import BlockCopy
from pipeline.spec.base import Array

# Anonymous clients share only whole blocks, so that one cannot confirm another's prompt a token at a time.
_ANONYMOUS_SHARING_UNIT = 32


def sharing_unit(cache_owner: str | None) -> int:
    """Returns the number of tokens of which a prefix must be a multiple, to be shared by this owner's requests."""
    return _ANONYMOUS_SHARING_UNIT if cache_owner is None else 1


class KvCache(Protocol):
    """Decides where each sequence's keys and values are. The executor holds the tensors themselves."""

    # None if prefill and decode can share a step. Otherwise a step is either decode or one chunk of a prompt, which
    # ends at a multiple of this; and only a request that runs alone can have draft tokens.
    prefill_chunk: int | None
    pending_copies: list[BlockCopy]  # the copies to make before the next forward pass

    @property
    def usage(self) -> float:
        """Returns the share of the cache that sequences hold, from 0 to 1. A prefix that is only cached is free."""

    def allocate(self, request: RequestState, running: Collection[RequestState]) -> bool:
        """Finds room for all of a request's tokens, and sets `num_cached_tokens` to the prefix that is reused.

        Returns False if the request has to wait, which never happens when no request is running.
        """

    def reserve(self, request: RequestState, num_tokens: int) -> bool:
        """Finds room for `num_tokens` more in each of a request's sequences. Returns False if the cache is full."""

    def fork(self, request: RequestState, parent: SequenceState, replaced: SequenceState | None) -> SequenceState:
        """Returns a new beam with the parent's tokens, and frees the beam that it replaces, if any."""

    def free_sequence(self, sequence: SequenceState) -> None:
        """Frees one sequence, such as a beam that the search has dropped."""

    def publish_prefix(self, request: RequestState, chunk_start: int) -> None:
        """Lets later requests reuse a request's first sequence. The next step writes it from `chunk_start` on."""

    def free(self, request: RequestState) -> None:
        """Frees all of a request's sequences. The first stays available for reuse until its room is needed."""

    def compact(self, running: Collection[RequestState]) -> None:
        """Moves the running requests' sequences to where one step can decode them all."""

    def block_tables(self, table_rows: Sequence[int], seq_len: int) -> Array:
        """Returns these rows of the block tables, wide enough for `seq_len` tokens."""

    def begin_step(self) -> tuple[BlockCopy, ...]:
        """Returns the pending copies for the step that is about to be launched, and clears them."""
