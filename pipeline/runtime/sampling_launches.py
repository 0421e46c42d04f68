"""How the sampling kernels are launched and what they are sent, for every backend that samples on a GPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import triton

from pipeline.kernels import sampling, sampling_edits
from pipeline.runtime.sampling import ROW_SETTINGS, row_settings
from pipeline.runtime.step import LogitEdits, SamplingParams
from pipeline.spec.base import Array

ROW_WORDS: int = sampling.ROW_WORDS.value  # the int32 words in one row's entry of the table
_SETTINGS_WORDS = ROW_SETTINGS.itemsize // 4


class KernelLaunch(NamedTuple):
    """A kernel whose grid is (*`programs`, rows). Its arguments are the named buffers, and then constants."""

    kernel: Any
    programs: tuple[int, ...]
    buffers: tuple[str, ...]
    constants: dict[str, int]
    num_warps: int


class SamplingKernels:
    """The launches of the sampling kernels for one vocabulary size. Their buffers are contiguous:

    logits: float32 [rows, vocabulary], which edits overwrite
    table: int32, from `pack_table`
    scratch: float32 [rows, scratch_words]
    tokens: int32 [rows], the result
    """

    def __init__(self, vocab_size: int, *, interpreted: bool = False) -> None:
        chunk_groups = sampling.CHUNK_GROUPS.value
        chunks = triton.cdiv(vocab_size, chunk_groups * sampling.GROUP.value)
        groups = triton.next_power_of_2(chunks) * chunk_groups
        self.scratch_words: int = sampling.SCRATCH_LISTS.value * groups
        sizes = {"VOCAB": vocab_size, "GROUPS": groups, "PTX": not interpreted}
        inputs = ("logits", "table")
        self.all = (
            KernelLaunch(sampling_edits.edit_logits, (), inputs, {"VOCAB": vocab_size}, sampling_edits.WARPS),
            KernelLaunch(sampling.scan_chunks, (chunks,), (*inputs, "scratch"), sizes, sampling.SCAN_WARPS),
            KernelLaunch(sampling.pick_tokens, (), (*inputs, "scratch", "tokens"), sizes, sampling.PICK_WARPS),
        )

    def needed_for(self, params: SamplingParams) -> tuple[KernelLaunch, ...]:
        """Returns the launches that sample these rows' tokens, in order."""
        return self.all if params.edits else self.all[1:]  # the first only applies edits


def pack_table(params: SamplingParams) -> Array:
    """Returns all that the kernels need of `params` as int32 words: an entry for each row, and then the edits."""
    entries = np.zeros((len(params.temperatures), ROW_WORDS), np.int32)
    entries[:, :_SETTINGS_WORDS] = row_settings(params).view(np.int32).reshape(-1, _SETTINGS_WORDS)
    parts = [entries.reshape(-1)]
    start = entries.size
    for row, edits in params.edits.items():
        entries[row, _SETTINGS_WORDS] = start  # where the row's edits begin
        parts.append(_pack_edits(edits))
        start += len(parts[-1])
    return np.concatenate(parts)


def _pack_edits(edits: LogitEdits) -> Array:
    """Returns one row's edits as the record that `kernels/sampling_edits.py` describes."""
    seen = edits.seen if edits.repetition_penalty != 1 else edits.seen[:0]
    mask = np.zeros(0, np.int32)
    if edits.allowed is not None:
        mask = np.zeros(triton.cdiv(len(edits.allowed), 4), np.int32)
        mask.view(np.uint8)[: len(edits.allowed)] = edits.allowed
    counts = np.array([len(edits.biases), len(seen), len(edits.penalties), len(mask)], np.int32)
    penalty = np.array([edits.repetition_penalty], np.float32).view(np.int32)
    parts = [counts, penalty, *_pack_shifts(edits.biases), seen, *_pack_shifts(edits.penalties), mask]
    return np.concatenate(parts, dtype=np.int32)


def _pack_shifts(shifts: Mapping[int, float]) -> tuple[Array, Array]:
    """Returns the token ids of some biases or penalties, and their float32 amounts, both as int32 words."""
    token_ids = np.fromiter(shifts, np.int32, len(shifts))
    amounts = np.fromiter(shifts.values(), np.float32, len(shifts))
    return token_ids, amounts.view(np.int32)
