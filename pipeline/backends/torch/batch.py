"""A step's inputs on the device. They share one buffer, so that they take one copy and keep their addresses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.torch.sizes import BLOCK_SIZE
from pipeline.runtime.step import PagedStep
from pipeline.spec.base import Array

_TILE_FIELDS = 4  # first token, number of tokens, first position, start of the block table
_LONGEST_DECODE = 8  # a sequence with so few new tokens, such as guesses, takes a decode tile for each
_ALIGNMENT = 4  # int32 values. Triton would compile a kernel again for an address that is not a multiple of 16


class BatchShape(NamedTuple):
    """How many tokens and attention tiles a step is run with. Any beyond its own are padding."""

    tokens: int
    decode_tiles: int
    prefill_tiles: int


class DeviceBatch(NamedTuple):
    token_ids: Tensor
    rotary_rows: Tensor  # each token's position, or with longrope, its row of the rotary tables
    slots: Tensor  # where each token's keys and values go: block × BLOCK_SIZE + offset, or -1 for padding
    logit_indices: Tensor
    returned_rows: Tensor
    decode_tiles: Tensor
    prefill_tiles: Tensor
    block_tables: Tensor  # flat


class HostBatch(NamedTuple):
    """A Batch before it is padded and copied."""

    token_ids: Array
    rotary_rows: Array
    slots: Array
    logit_indices: Array
    returned_rows: Array
    decode_tiles: Array
    prefill_tiles: Array
    block_tables: Array

    @property
    def shape(self) -> BatchShape:
        return BatchShape(len(self.token_ids), len(self.decode_tiles), len(self.prefill_tiles))


NO_TOKENS = HostBatch(*(np.zeros(0, np.int32) for _ in HostBatch._fields))


class BatchBuilder:
    def __init__(
        self, device: torch.device, max_tokens: int, max_table_entries: int, tile_tokens: int, rope_switch: int | None
    ) -> None:
        """A prefill tile has at most `tile_tokens` tokens."""
        self._tile_tokens, self._rope_switch = tile_tokens, rope_switch
        most = sum(_section_sizes(BatchShape(max_tokens, max_tokens, max_tokens))) + max_table_entries
        self._buffer = torch.zeros(most, dtype=torch.int32, device=device)

    def most_prefill_tiles(self, tokens: int) -> int:
        most_sequences = tokens // (_LONGEST_DECODE + 1)
        return min(tokens, most_sequences + tokens // self._tile_tokens)

    def prepare(self, step: PagedStep) -> HostBatch:
        query_lens = np.diff(step.query_starts)
        sequences = np.repeat(np.arange(len(query_lens)), query_lens)
        tokens = np.arange(len(sequences))
        places = tokens - step.query_starts[sequences]  # within the sequence's new tokens
        positions = (step.seq_lens - query_lens)[sequences] + places
        slots = step.block_tables[sequences, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        rotary_rows = positions
        if self._rope_switch:
            rotary_rows = positions + self._rope_switch * step.long_rope[sequences]

        is_decode = (query_lens <= _LONGEST_DECODE)[sequences]
        tile_lens = np.where(is_decode, 1, np.minimum(query_lens[sequences] - places, self._tile_tokens))
        tiles = np.stack([tokens, tile_lens, positions, sequences * step.block_tables.shape[1]], axis=1)
        decode_tiles = _longest_first(tiles[is_decode])
        prefill_tiles = _longest_first(tiles[~is_decode & (places % self._tile_tokens == 0)])
        return HostBatch(
            step.token_ids,
            rotary_rows,
            slots,
            step.logit_indices,
            step.returned_rows,
            decode_tiles,
            prefill_tiles,
            step.block_tables,
        )

    def upload(self, host: HostBatch, shape: BatchShape) -> DeviceBatch:
        """Returns the batch on the device, padded to `shape`, which alone decides its tensors' addresses."""
        sizes = _section_sizes(shape)
        used = sum(sizes) + host.block_tables.size
        # PyTorch reuses pinned memory only once the copy from it is done.
        staging = torch.zeros(used, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        sections = HostBatch(*np.split(staging.numpy(), np.cumsum(sizes)))
        sections.slots[:] = -1
        for section, values in zip(sections, host, strict=True):
            section[: values.size] = values.ravel()
        self._buffer[:used].copy_(staging, non_blocking=True)

        padded = DeviceBatch(*self._buffer.split([*sizes, len(self._buffer) - sum(sizes)]))
        return DeviceBatch(
            padded.token_ids[: shape.tokens],
            padded.rotary_rows[: shape.tokens],
            padded.slots[: shape.tokens],
            padded.logit_indices[: len(host.logit_indices)],
            padded.returned_rows[: len(host.returned_rows)],
            padded.decode_tiles.view(shape.decode_tiles, _TILE_FIELDS),
            padded.prefill_tiles.view(shape.prefill_tiles, _TILE_FIELDS),
            padded.block_tables,
        )


def _section_sizes(shape: BatchShape) -> list[int]:
    """Returns the room for each of a Batch's fields but the last."""
    tokens = shape.tokens + -shape.tokens % _ALIGNMENT
    return [tokens] * 5 + [shape.decode_tiles * _TILE_FIELDS, shape.prefill_tiles * _TILE_FIELDS]


def _longest_first(tiles: Array) -> Array:
    """Returns the tiles by falling position, so that the GPU does not end a step waiting for one long tile."""
    ordered: Array = tiles[np.argsort(-tiles[:, 2])]
    return ordered
