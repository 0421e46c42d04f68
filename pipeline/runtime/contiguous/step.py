"""The forward step of an engine whose KV cache has one contiguous slot for each sequence."""

from typing import NamedTuple, Protocol

import numpy as np

from pipeline.runtime.step import Copy
from pipeline.spec.artifacts import PREFILL_CHUNK, Limits
from pipeline.spec.base import Array


class SlotStep(NamedTuple):
    """Several tokens of one sequence (prefill, or guesses), or one token each of several (decode).

    Row i lives in KV slot `first_slot + i`, which holds `past[i]` tokens once `copies` are done.
    """

    tokens: list[list[int]]
    past: list[int]
    first_slot: int = 0
    picked: int = 1  # logits are wanted for this many tokens at the end of each row
    copies: tuple[Copy, ...] = ()
    greedy: bool = False  # only the best token is wanted, so the logits need not leave the device
    top: bool = False  # the executor's few best tokens will do
    prompt_len: int = 0  # of the prompt that this is a chunk of
    draft: bool = False  # it is for the engine that guesses

    def rotary_rows(self, switch: int) -> Array:
        """Each token's row of longrope's table: its position, after the `switch` short rows in a long sequence."""
        positions = np.add.outer(self.past, np.arange(len(self.tokens[0])))
        rows: Array = positions + switch * (np.maximum(positions[:, -1:] + 1, self.prompt_len) > switch)
        return rows


class SlotExecutor(Protocol):
    """One rank's engine, loaded."""

    chunk: int  # the most prompt tokens that it takes in a step
    top_k: int  # how many of a row's best logits it can pick out; 0 where it gives them all or only the best

    def forward(self, step: SlotStep) -> Array | None:
        """Runs this rank's share. The last pipeline stage returns logits, [rows, picked, its vocabulary].

        For a greedy step it returns [rows, picked, 2] instead: its best logit, and that one's index.
        For a `top` step it returns [rows, picked, 2k]: its k best logits, and then their indices.
        """

    def device_memory(self) -> int | None: ...


def check_step(step: SlotStep, limits: Limits, chunk: int = PREFILL_CHUNK) -> None:
    """An engine's buffers are sized by its limits, so it runs nothing beyond them."""
    slots = max([step.first_slot + len(step.tokens), *(max(copy[:2]) + 1 for copy in step.copies)])
    tokens = len(step.tokens[0])
    if slots > limits.slots:
        raise ValueError(f"{slots} sequences exceed the engine's max_batch_size × max_beam_width = {limits.slots}")
    if (length := max(step.past) + tokens) > limits.max_seq_len:
        raise ValueError(f"{length} tokens exceed the engine's max_seq_len={limits.max_seq_len}")
    if tokens > (chunk if len(step.tokens) == 1 else 1):
        raise ValueError(f"a step takes up to {chunk} tokens of one sequence, or one token of each")
    if step.picked > limits.picked:
        raise ValueError(f"a step gives logits for up to {limits.picked} tokens")
