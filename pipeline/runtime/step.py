"""The forward step, its output, and the executor that runs it: all that the scheduler needs of a backend."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from pipeline.spec.base import Array


class BlockCopy(NamedTuple):
    """Positions [start, stop) of one KV block, copied to the same positions of another."""

    source: int
    target: int
    start: int
    stop: int


class LogitEdits(NamedTuple):
    """What one request does to its logits before a token is sampled, in this order."""

    biases: Mapping[int, float]  # amounts to add, by token id
    repetition_penalty: float  # divides the positive logits of `seen` tokens, and multiplies their negative ones
    seen: Array  # int32: the ids that the prompt and the answer have so far, without repeats
    penalties: Mapping[int, float]  # amounts to add, by token id; -inf bans a token
    allowed: Array | None  # a grammar's mask, as uint8: token t is bit t % 8 of byte t // 8


class SamplingParams(NamedTuple):
    """How to sample a token from each of some rows of logits. Every array has one entry for each row."""

    temperatures: Array  # float32; 0 is greedy
    top_ks: Array  # int32; 0 keeps all
    top_ps: Array  # float32
    min_ps: Array  # float32
    seeds: Array  # int64, not negative: from the request's seed and its prompt
    positions: Array  # int32: how many tokens the answer has before this one
    edits: Mapping[int, LogitEdits]  # by row, for the rows that have any


class PagedStep(NamedTuple):
    """One forward pass over a flat list of tokens: prefill, decode and draft tokens, of any number of sequences."""

    # int32 [tokens]. An id of -1 - i stands for the token that the previous step sampled from its row i.
    token_ids: Array
    query_starts: Array  # int32 [sequences + 1]: sequence s has token_ids[query_starts[s] : query_starts[s + 1]]
    seq_lens: Array  # int32 [sequences]: the tokens that each has in the KV cache once this step is done
    block_tables: Array  # int32 [sequences, blocks]: position p is in block_tables[s, p // block_size]
    long_rope: Array  # bool [sequences]: whether each takes longrope's factors for long sequences
    logit_indices: Array  # int32 [rows]: the tokens, as indices of `token_ids`, that get a row of logits
    sampling: SamplingParams  # a token is sampled from each of the first rows, one for each entry here
    returned_rows: Array  # int32: the rows whose logits the host needs, as they were before any edit
    copies: tuple[BlockCopy, ...] = ()  # the copies to make, in order, before the forward pass
    draft: bool = False  # the step is for the draft model


class StepOutput(NamedTuple):
    """The tokens that a step sampled, and the logits that it was asked to return."""

    token_ids: Array  # int32, one for each entry of the step's `sampling`
    logits: Array  # float32 [returned rows, vocabulary]


class PagedExecutor(Protocol):
    """One rank's loaded engine, with a KV cache that is a pool of blocks."""

    block_size: int
    num_blocks: int
    max_step_tokens: int
    max_logit_rows: int  # the most rows of logits that a step computes
    max_returned_rows: int  # the most rows of logits that a step sends to the host
    # Whether a step may be launched before the last one's output is read, with negative ids for its tokens.
    # At most two steps are then unread at once.
    overlaps_steps: bool

    def launch(self, step: PagedStep) -> Callable[[], StepOutput] | None:
        """Starts this rank's share of a step. Returns a function that waits for the output.

        Every rank of the last pipeline stage gets the same output, over the whole vocabulary. Other stages return None.
        """

    def warm_up(self) -> None:
        """Compiles and records all that a step could need. Every rank calls this, before the first step."""

    def device_memory(self) -> int | None:
        """Returns the most bytes that this rank has held on its GPU, or None if it has no GPU."""
