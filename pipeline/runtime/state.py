"""What the scheduler knows of each request, and of its sequences."""

from dataclasses import dataclass, field

from pipeline.runtime.sequences import SequenceGroup
from pipeline.spec.work import LOCAL_OWNER, GenerateRequest, Request


@dataclass(eq=False, slots=True)
class SequenceState:
    token_ids: list[int]  # the prompt and the answer so far, without a token that a step in flight is drawing
    num_cached_tokens: int = 0  # in the KV cache, once the steps that were launched are done
    # The KV cache sets these.
    row: int = -1  # of its block tables
    blocks: list[int] = field(default_factory=list)
    capacity: int = 0  # positions below this one can be written without `reserve`


@dataclass(eq=False, slots=True)
class RequestState:
    request_id: int
    request: Request
    arrival: int  # counts the requests that were submitted
    joined: float = 0.0  # when it got a place in the batch
    index: int = -1  # that place, below max_batch_size
    finished: bool = False  # or cancelled

    # Set by `prepare`, when it is first in line.
    group: SequenceGroup = field(init=False)
    sequences: list[SequenceState] = field(default_factory=list)

    long_rope: bool = False
    num_shared_blocks: int = 0  # that other running requests held when it started
    sampled_row: int = -1  # where the last step that it was in draws its token

    # For the answer.
    num_reused_tokens: int = 0
    num_guessed: int = 0
    num_accepted: int = 0
    num_preemptions: int = 0

    def prepare(self, group: SequenceGroup) -> None:
        self.group = group
        self.sequences = [SequenceState(list(group.prompt))]

    @property
    def owner(self) -> str | None:
        """Returns whose prefixes it may share. None is an anonymous client of a server."""
        return self.request.cache_owner if isinstance(self.request, GenerateRequest) else LOCAL_OWNER

    @property
    def num_output_tokens(self) -> int:
        return len(self.sequences[0].token_ids) - len(self.group.prompt)

    @property
    def max_reused_tokens(self) -> int:
        """Returns how many tokens may come from the prefix cache: all before the first whose logits are needed."""
        if not self.request.reuse_prefix:
            return 0
        if self.num_output_tokens:
            return len(self.sequences[0].token_ids) - 1
        return self.group.first_unread
