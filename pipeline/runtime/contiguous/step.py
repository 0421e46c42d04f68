"""The forward step of an engine whose KV cache has one contiguous slot for each sequence."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from pipeline.runtime.step import BlockCopy, SamplingParams
from pipeline.spec.artifacts import PREFILL_CHUNK, Limits
from pipeline.spec.base import Array


class SlotStep(NamedTuple):
    """Several tokens of one sequence (prefill, or guesses), or one token each of several (decode).

    Row i lives in KV slot `first_slot + i`, which holds `past[i]` tokens once `copies` are done.
    """

    tokens: list[list[int]]
    num_cached_tokens: list[int]
    first_slot: int = 0
    num_logits: int = 1  # logits are wanted for this many tokens at the end of each row
    copies: tuple[BlockCopy, ...] = ()
    greedy: bool = False  # only the best token is wanted, so the logits need not leave the device
    sampling: SamplingParams | None = None  # for an executor that `samples`: one entry for each row of logits
    long_rope: bool = False  # it is a chunk of a sequence that goes beyond longrope's switch
    draft: bool = False  # it is for the engine that guesses

    def rotary_rows(self, switch: int) -> Array:
        """Each token's row of longrope's table: its position, after the `switch` short rows in a long sequence."""
        positions = np.add.outer(self.num_cached_tokens, np.arange(len(self.tokens[0])))
        rows: Array = positions + switch * ((positions[:, -1:] >= switch) | self.long_rope)
        return rows


@runtime_checkable
class SlotExecutor(Protocol):
    """One rank's engine, loaded."""

    chunk: int  # the most prompt tokens that it takes in a step
    samples: bool  # whether it can draw tokens itself

    def forward(self, step: SlotStep) -> Array | None:
        """Runs this rank's share. The last pipeline stage returns logits, [rows, picked, its vocabulary].

        For a greedy step it returns [rows, picked, 2] instead: its best logit, and that one's index.
        For a step with `sampling` it returns int32 tokens, [rows, picked], drawn from the whole vocabulary.
        """

    def device_memory(self) -> int | None: ...


def check_step(step: SlotStep, limits: Limits, chunk: int = PREFILL_CHUNK) -> None:
    """An engine's buffers are sized by its limits, so it runs nothing beyond them."""
    slots = max([step.first_slot + len(step.tokens), *(max(copy[:2]) + 1 for copy in step.copies)])
    tokens = len(step.tokens[0])
    if slots > limits.slots:
        raise ValueError(f"{slots} sequences exceed the engine's max_batch_size × max_beam_width = {limits.slots}")
    if (length := max(step.num_cached_tokens) + tokens) > limits.max_seq_len:
        raise ValueError(f"{length} tokens exceed the engine's max_seq_len={limits.max_seq_len}")
    if tokens > (chunk if len(step.tokens) == 1 else 1):
        raise ValueError(f"a step takes up to {chunk} tokens of one sequence, or one token of each")
    if step.num_logits > limits.num_logits:
        raise ValueError(f"a step gives logits for up to {limits.num_logits} tokens")
