"""The forward step of an engine whose KV cache has one contiguous slot for each sequence."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from pipeline.runtime.step import BlockCopy, SamplingParams
from pipeline.spec.artifacts import PREFILL_CHUNK, Limits
from pipeline.spec.base import Array


class SlotStep(NamedTuple):
    """A rectangle of tokens: several of one sequence (prefill, or draft tokens), or one each of several (decode).

    Row i is in KV slot `first_slot + i`, which holds `num_cached_tokens[i]` tokens once `copies` are done.
    """

    tokens: list[list[int]]
    num_cached_tokens: list[int]
    first_slot: int = 0
    num_logits: int = 1  # logits are wanted for this many tokens at the end of each row
    copies: tuple[BlockCopy, ...] = ()
    greedy: bool = False  # only the best token is wanted, so the logits need not leave the device
    sampling: SamplingParams | None = None  # for an executor that `samples`: one entry for each row of logits
    long_rope: bool = False  # the tokens are a chunk of a sequence that goes beyond longrope's switch
    draft: bool = False  # the step is for the draft model

    def rotary_rows(self, rope_switch: int) -> Array:
        """Returns each token's row of longrope's table, where `rope_switch` short rows come before the long ones."""
        positions = np.add.outer(self.num_cached_tokens, np.arange(len(self.tokens[0])))
        is_long = (positions[:, -1:] >= rope_switch) | self.long_rope
        rows: Array = positions + rope_switch * is_long
        return rows


@runtime_checkable
class SlotExecutor(Protocol):
    """One rank's loaded engine, with a KV cache of contiguous slots."""

    chunk: int  # the most prompt tokens in one step
    samples: bool  # whether the executor can sample tokens itself

    def forward(self, step: SlotStep) -> Array | None:
        """Runs this rank's share of a step. Returns None, except on the last pipeline stage.

        There it returns logits, as [rows, num_logits, this rank's vocabulary].
        For a greedy step it returns [rows, num_logits, 2] instead: this rank's best logit, and that logit's index.
        A step with `sampling` returns the same, with a token sampled from the whole vocabulary in place of the index.
        """

    def device_memory(self) -> int | None:
        """Returns the most bytes that this rank has held on its GPU, or None if it has no GPU."""


def check_step(step: SlotStep, limits: Limits, chunk: int = PREFILL_CHUNK) -> None:
    """Raises ValueError if a step exceeds the limits by which the engine's buffers are sized."""
    num_slots = step.first_slot + len(step.tokens)
    for copy in step.copies:
        num_slots = max(num_slots, copy.source + 1, copy.target + 1)
    if num_slots > limits.slots:
        raise ValueError(f"{num_slots} sequences exceed the engine's max_batch_size × max_beam_width = {limits.slots}")

    query_len = len(step.tokens[0])
    seq_len = max(step.num_cached_tokens) + query_len
    if seq_len > limits.max_seq_len:
        raise ValueError(f"{seq_len} tokens exceed the engine's max_seq_len={limits.max_seq_len}")
    max_query_len = chunk if len(step.tokens) == 1 else 1
    if query_len > max_query_len:
        raise ValueError(f"a step takes up to {chunk} tokens of one sequence, or one token of each")
    if step.num_logits > limits.num_logits:
        raise ValueError(f"a step gives logits for up to {limits.num_logits} tokens")
