"""A step's inputs on the device. They share one buffer, so that they take one copy and keep their addresses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.torch.sizes import BLOCK_SIZE
from pipeline.runtime.step import PagedStep
from pipeline.spec.base import Array

_TILE_FIELDS = 4  # a tile is its first token, number of tokens, first position and start of the block table
_MAX_DECODE_TOKENS = 8  # a sequence with up to this many new tokens, such as drafts, takes a decode tile for each
_NUM_TOKEN_SECTIONS = 5  # the fields of a batch that have at most one entry for each token
# A section's alignment, in int32 values. Triton compiles a kernel again for an address that is not a multiple of 16.
_ALIGNMENT = 4


class BatchShape(NamedTuple):
    """The numbers of tokens and attention tiles that a step is run with, including padding."""

    tokens: int
    decode_tiles: int
    prefill_tiles: int


class DeviceBatch(NamedTuple):
    """A step's inputs, as views of the buffer on the device."""

    token_ids: Tensor
    rotary_rows: Tensor  # each token's position, or with longrope, its row of the rotary tables
    slots: Tensor  # where each token's keys and values go: block × BLOCK_SIZE + offset, or -1 for padding
    logit_indices: Tensor
    returned_rows: Tensor
    decode_tiles: Tensor
    prefill_tiles: Tensor
    block_tables: Tensor  # every sequence's block table, flattened


class HostBatch(NamedTuple):
    """The fields of a `DeviceBatch`, before they are padded and copied to the device."""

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
    """Turns each step into the tensors that the model reads."""

    def __init__(
        self, device: torch.device, max_tokens: int, max_table_entries: int, tile_tokens: int, rope_switch: int | None
    ) -> None:
        """Allocates the buffer for the largest step. A prefill tile has at most `tile_tokens` tokens."""
        self._tile_tokens = tile_tokens
        self._rope_switch = rope_switch
        largest = BatchShape(max_tokens, max_tokens, max_tokens)
        buffer_size = sum(_section_sizes(largest)) + max_table_entries
        self._buffer = torch.zeros(buffer_size, dtype=torch.int32, device=device)

    def max_prefill_tiles(self, num_tokens: int) -> int:
        """Returns the most prefill tiles that a step of `num_tokens` can need."""
        max_prefills = num_tokens // (_MAX_DECODE_TOKENS + 1)
        return min(num_tokens, max_prefills + num_tokens // self._tile_tokens)

    def prepare(self, step: PagedStep) -> HostBatch:
        """Returns the step's inputs on the host, with each token's cache slot and the attention tiles."""
        query_lens = np.diff(step.query_starts)

        # These have one entry for each token.
        seq_indices = np.repeat(np.arange(len(query_lens)), query_lens)
        token_indices = np.arange(len(seq_indices))
        query_offsets = token_indices - step.query_starts[seq_indices]  # within the sequence's new tokens
        positions = (step.seq_lens - query_lens)[seq_indices] + query_offsets
        blocks = step.block_tables[seq_indices, positions // BLOCK_SIZE]
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        rotary_rows = positions
        if self._rope_switch:
            rotary_rows = positions + self._rope_switch * step.long_rope[seq_indices]

        # Describe the tile that each token would start, then keep those of the tokens that do start one.
        is_decode = (query_lens <= _MAX_DECODE_TOKENS)[seq_indices]
        prefill_lens = np.minimum(query_lens[seq_indices] - query_offsets, self._tile_tokens)
        tile_lens = np.where(is_decode, 1, prefill_lens)
        table_starts = seq_indices * step.block_tables.shape[1]
        tiles = np.stack([token_indices, tile_lens, positions, table_starts], axis=1)
        starts_prefill_tile = ~is_decode & (query_offsets % self._tile_tokens == 0)
        return HostBatch(
            step.token_ids,
            rotary_rows,
            slots,
            step.logit_indices,
            step.returned_rows,
            _longest_first(tiles[is_decode]),
            _longest_first(tiles[starts_prefill_tile]),
            step.block_tables,
        )

    def upload(self, host: HostBatch, shape: BatchShape) -> DeviceBatch:
        """Overwrites the device's buffer with the batch, padded to `shape`, and returns views of that buffer.

        Their addresses depend only on `shape`, as a CUDA graph needs.
        """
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
    """Returns the length of each field's section of the buffer. The block tables, which come last, take the rest."""
    aligned_tokens = shape.tokens + -shape.tokens % _ALIGNMENT
    tile_sections = [shape.decode_tiles * _TILE_FIELDS, shape.prefill_tiles * _TILE_FIELDS]
    return [aligned_tokens] * _NUM_TOKEN_SECTIONS + tile_sections


def _longest_first(tiles: Array) -> Array:
    """Returns the tiles by falling position, so that the GPU does not end a step waiting for one long tile."""
    ordered: Array = tiles[np.argsort(-tiles[:, 2])]
    return ordered
