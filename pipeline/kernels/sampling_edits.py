"""Applies biases, penalties and grammars to logits in place, as `runtime.sampling.edited` does.

The table that `runtime/sampling_launches.py` packs has a record for each edited row. It is a header of the words
below, and then the biases' ids and values, the seen ids, the penalties' ids and values, and the grammar's mask.
"""

import triton
import triton.language as tl

from pipeline.kernels.sampling import ROW_WORDS

_RECORD_START = tl.constexpr(6)  # this word of a row's entry holds its record's offset, or 0 if it has no edits
_BIASES, _SEEN, _PENALTIES, _MASK_WORDS, _REPETITION_PENALTY, _HEADER_WORDS = map(tl.constexpr, range(6))
_BLOCK = tl.constexpr(4096)
WARPS = 16


@triton.jit
def edit_logits(logits: tl.tensor, table: tl.tensor, VOCAB: tl.constexpr) -> None:
    """Applies one row's biases, penalties and grammar mask to its logits. Launch one program for each row."""
    row = tl.program_id(0)
    start = tl.load(table + row * ROW_WORDS + _RECORD_START)
    if start == 0:
        return
    logits += row.to(tl.int64) * VOCAB
    header = table + start
    bias_count = tl.load(header + _BIASES)
    seen_count = tl.load(header + _SEEN)
    penalty_count = tl.load(header + _PENALTIES)
    biases = header + _HEADER_WORDS
    seen = biases + 2 * bias_count
    penalties = seen + seen_count
    allowed = penalties + 2 * penalty_count

    # A token may be in several lists, and then other threads edit it in turn.
    _add_to_logits(logits, biases, bias_count)
    tl.debug_barrier()
    _apply_repetition_penalty(
        logits, seen, seen_count, tl.load(header + _REPETITION_PENALTY).to(tl.float32, bitcast=True)
    )
    tl.debug_barrier()
    _add_to_logits(logits, penalties, penalty_count)
    tl.debug_barrier()
    if tl.load(header + _MASK_WORDS) > 0:
        for first in range(0, VOCAB, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)
            words = tl.load(allowed + ids // 32, ids < VOCAB, other=-1)
            tl.store(logits + ids, float("-inf"), (words >> ids % 32) & 1 == 0)


@triton.jit
def _add_to_logits(logits: tl.tensor, shifts: tl.tensor, count: tl.tensor) -> None:
    """Adds values to tokens' logits. `shifts` holds `count` token ids, and then their float32 values."""
    for first in range(0, count, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        in_bounds = index < count
        targets = logits + tl.load(shifts + index, in_bounds, other=0)
        values = tl.load(shifts + count + index, in_bounds).to(tl.float32, bitcast=True)
        tl.store(targets, tl.load(targets, in_bounds) + values, in_bounds)


@triton.jit
def _apply_repetition_penalty(logits: tl.tensor, seen: tl.tensor, count: tl.tensor, penalty: tl.tensor) -> None:
    """Divides the positive logits of the `seen` tokens by the penalty, and multiplies the others by it."""
    for first in range(0, count, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        in_bounds = index < count
        targets = logits + tl.load(seen + index, in_bounds, other=0)
        scores = tl.load(targets, in_bounds)
        tl.store(targets, tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty), in_bounds)
