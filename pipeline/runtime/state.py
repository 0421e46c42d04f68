"""The scheduler's record of each request, and of the request's sequences."""

import time
from dataclasses import dataclass, field

from pipeline.runtime.sequences import SequenceGroup
from pipeline.spec.work import Request, cache_owner_of


@dataclass(eq=False, slots=True)
class SequenceState:
    """One sequence's tokens, and where its keys and values are."""

    token_ids: list[int]  # the prompt and the answer so far, without a token that a step in flight is sampling
    num_cached_tokens: int = 0  # the tokens that the KV cache will hold once the scheduled steps are done
    # The KV cache sets these.
    table_row: int = -1  # its row of the block tables; in a contiguous cache, its slot
    blocks: list[int] = field(default_factory=list)
    capacity: int = 0  # positions below this one can be written without `KvCache.reserve`


@dataclass(eq=False, slots=True)
class RequestState:
    """One request, from its submission until it finishes or is cancelled."""

    request_id: int
    request: Request
    arrival_order: int  # how many requests were submitted before this one
    arrival_time: float = field(default_factory=time.perf_counter)
    join_time: float = 0.0  # when it got a place in the batch, by `time.perf_counter`
    batch_index: int = -1  # its place in the batch, below max_batch_size; -1 until it has one
    finished: bool = False  # the request has ended or was cancelled

    # Set by `set_group`, when the request is next to start.
    group: SequenceGroup = field(init=False)
    sequences: list[SequenceState] = field(default_factory=list)

    long_rope: bool = False  # its sequences are beyond longrope's switch
    num_shared_blocks: int = 0  # how many of its blocks other running requests held when it started
    sampled_row: int = -1  # the row of logits from which its latest step samples its token

    # Reported in the final output.
    num_reused_tokens: int = 0  # prompt tokens that came from the prefix cache when it first started
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_preemptions: int = 0
    queue_time_s: float = 0.0

    def set_group(self, group: SequenceGroup) -> None:
        """Gives the request its sequence group, and a first sequence that holds the prompt."""
        self.group = group
        self.sequences = [SequenceState(list(group.prompt))]

    @property
    def cache_owner(self) -> str | None:
        """Returns the owner whose cached prefixes the request may share. None is an anonymous client of a server."""
        return cache_owner_of(self.request)

    @property
    def num_output_tokens(self) -> int:
        """Returns how many tokens each sequence has after the prompt."""
        return len(self.sequences[0].token_ids) - len(self.group.prompt)

    @property
    def max_reusable_tokens(self) -> int:
        """Returns how many tokens may come from the prefix cache: all before the first whose logits are needed."""
        if not self.request.reuse_prefix:
            return 0
        if self.num_output_tokens:
            return len(self.sequences[0].token_ids) - 1
        return self.group.first_logits_position
