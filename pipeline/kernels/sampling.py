"""Draws the tokens that `runtime/sampling.py` defines, with two kernels and no sort.

`scan_chunks` reads each row once, in parallel chunks. It notes the largest logit of each group of 128 tokens, and the
winner of each chunk. `pick_tokens` then has one program for each row. For top_k, min_p and top_p it goes over
the row again, but only over the groups that can still matter, which in a trained model's logits are few.

Sampling is Gumbel-max in its exponential form: the winner has the largest ratio of probability to exponential noise.
A mass is a sum of unnormalized probabilities.

Tokens rank by logit, and equals by the lower id. A cut is a (logit, id): it keeps that token and all that rank above.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# The int32 words of a row's entry in the table: runtime.sampling.ROW_SETTINGS, and two more for its edits.
_KEY_LOW, _KEY_HIGH, _SCALE, _MIN_P_GAP, _TOP_K, _TOP_P = map(tl.constexpr, range(6))
ROW_WORDS = tl.constexpr(8)

# Of five sets of sizes timed on an H100, these were the fastest for top_k, and close to it for the rest.
GROUP = tl.constexpr(128)  # the tokens in a group
CHUNK_GROUPS = tl.constexpr(16)  # the groups in a chunk, which one program of `scan_chunks` reads
_TILE_GROUPS = tl.constexpr(64)  # the groups that `pick_tokens` holds at once
SCAN_WARPS = 4
PICK_WARPS = 16
SCRATCH_LISTS = tl.constexpr(3)  # each row's scratch space is this many lists of GROUPS words: see `_load_row`

_INF = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3.4028234663852886e38)  # the largest finite float32
_LAST_ID = tl.constexpr(2**31 - 1)
_LOG2_E = tl.constexpr(1.4426950408889634)
_BISECTIONS = tl.constexpr(12)


class SamplingRow(NamedTuple):
    """One row's pointers into the logits and the scratch space, and its sampling settings."""

    logits: tl.tensor
    maxima: tl.tensor  # each group's largest logit
    live: tl.tensor  # the groups that the current cut leaves any token in
    chunks: tl.tensor  # four words for each chunk: largest logit, mass, and the winner's ratio and id
    key_low: tl.tensor  # the low half of the noise's 64-bit key
    key_high: tl.tensor
    scale: tl.tensor  # log2(e) / temperature, for use with exp2, or 0 for greedy
    min_p_gap: tl.tensor  # min_p keeps the logits that are at most this far below the best
    top_k: tl.tensor
    top_p: tl.tensor


@triton.jit
def scan_chunks(
    logits: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Writes one chunk's group maxima. If the row samples without top_k or min_p, also writes the winner and mass.

    The grid is (chunks, rows). GROUPS is a power of two, and PTX is false in the interpreter.
    """
    chunk = tl.program_id(0)
    row = _load_row(logits, table, scratch, tl.program_id(1), VOCAB, GROUPS)
    groups = chunk * CHUNK_GROUPS + tl.arange(0, CHUNK_GROUPS)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    scores = _with_nan_largest(tl.load(row.logits + ids, ids < VOCAB, other=-_INF))
    maxima = tl.max(scores, axis=1)
    tl.store(row.maxima + groups, maxima)

    if (row.scale > 0) & ~_has_top_k_or_min_p(row, VOCAB):
        largest = tl.maximum(tl.max(maxima), -_LARGEST)
        weights = tl.exp2((scores - largest) * row.scale)
        ratio, winner = _max_and_argmax(weights / _exponential_noise(row, ids, PTX), ids)
        results = row.chunks + 4 * chunk
        tl.store(results, largest)
        tl.store(results + 1, tl.sum(weights))
        tl.store(results + 2, ratio)
        tl.store(results + 3, winner.to(tl.float32))


@triton.jit
def pick_tokens(
    logits: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Writes one row's token. Launch one program for each row, after `scan_chunks`."""
    row = _load_row(logits, table, scratch, tl.program_id(0), VOCAB, GROUPS)
    groups = tl.arange(0, GROUPS)
    maxima = tl.load(row.maxima + groups, groups * GROUP < VOCAB, other=-_INF)
    best, best_group = _max_and_argmax(maxima, groups)

    if (row.scale == 0) | (tl.abs(best) >= _LARGEST):
        ids = best_group * GROUP + tl.arange(0, GROUP)
        scores = _with_nan_largest(tl.load(row.logits + ids, ids < VOCAB, other=-_INF))
        winner = tl.min(tl.where(scores == best, ids, _LAST_ID))
    else:
        if _has_top_k_or_min_p(row, VOCAB):
            winner, mass = _sample_top_k_and_min_p(row, maxima, best, VOCAB, PTX)
        else:
            winner, mass = _merge_chunks(row, best, VOCAB, GROUPS)
        if row.top_p < 1:
            winner = _sample_top_p(row, maxima, best, winner, row.top_p * mass, VOCAB, PTX)
    tl.store(tokens + tl.program_id(0), winner)


@triton.jit
def _load_row(
    logits: tl.tensor, table: tl.tensor, scratch: tl.tensor, index: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr
) -> SamplingRow:
    """Returns the pointers and settings of row `index`."""
    words = table + index * ROW_WORDS
    scratch += index * (SCRATCH_LISTS * GROUPS)
    return SamplingRow(
        logits + index.to(tl.int64) * VOCAB,
        scratch,
        scratch + GROUPS,
        scratch + 2 * GROUPS,
        tl.load(words + _KEY_LOW).to(tl.uint32, bitcast=True),
        tl.load(words + _KEY_HIGH).to(tl.uint32, bitcast=True),
        tl.load(words + _SCALE).to(tl.float32, bitcast=True) * _LOG2_E,
        tl.load(words + _MIN_P_GAP).to(tl.float32, bitcast=True),
        tl.load(words + _TOP_K),
        tl.load(words + _TOP_P).to(tl.float32, bitcast=True),
    )


@triton.jit
def _has_top_k_or_min_p(row: SamplingRow, VOCAB: tl.constexpr) -> tl.tensor:
    """Returns whether the row has a top_k or a min_p that can drop tokens."""
    return ((row.top_k > 0) & (row.top_k < VOCAB)) | (row.min_p_gap < _INF)


@triton.jit
def _with_nan_largest(scores: tl.tensor) -> tl.tensor:
    """Returns scores in which NaN ranks above +inf, as in numpy's argmax."""
    return tl.where(scores == scores, tl.minimum(scores, _LARGEST), _INF)


@triton.jit
def _max_and_argmax(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest value, and the lowest id that has it."""
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, ids, _LAST_ID))


@triton.jit
def _noise_bits(row: SamplingRow, ids: tl.tensor) -> tl.tensor:
    """Returns the bits of `runtime.sampling.noise`."""
    bits = ids.to(tl.uint32) * (row.key_high | 1) + row.key_low
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    return (bits ^ (bits >> 15)) * 0x846CA68B


@triton.jit
def _exponential_noise(row: SamplingRow, ids: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Returns -log(1 - u) for each token's uniform noise u.

    The small values decide the winner, and 1 - u would round them away, so they are computed by a series.
    """
    u = _noise_bits(row, ids).to(tl.float32) * 2.0**-32 + 2.0**-33
    rest = tl.maximum(1 - u, 2.0**-25)
    if PTX:  # one instruction, where tl.log2 takes about twenty
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [rest], tl.float32, True, 1)
    else:
        log2 = tl.log2(rest)
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3))), log2 * (-1 / _LOG2_E))


@triton.jit
def _merge_chunks(
    row: SamplingRow, best: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the winner and the mass of the whole row, from those of its chunks."""
    chunks = tl.arange(0, GROUPS // CHUNK_GROUPS)
    used = chunks * (CHUNK_GROUPS * GROUP) < VOCAB
    results = row.chunks + 4 * chunks
    factors = tl.exp2((tl.load(results, used, other=-_INF) - best) * row.scale)
    mass = tl.sum(factors * tl.load(results + 1, used, other=0))
    ratios = factors * tl.load(results + 2, used, other=0)
    _, winner = _max_and_argmax(ratios, tl.load(results + 3, used, other=0).to(tl.int32))
    return winner, mass


@triton.jit
def _sample_top_k_and_min_p(
    row: SamplingRow, maxima: tl.tensor, best: tl.tensor, VOCAB: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the winner and the mass of the tokens that top_k and min_p keep."""
    top_k = tl.where(row.top_k > 0, row.top_k, VOCAB)
    cut_logit = _raise_to_top_k_groups(maxima, tl.maximum(best - row.min_p_gap, -_LARGEST), best, top_k)
    cut_id = tl.full([], _LAST_ID, tl.int32)
    live = _list_live_groups(row, maxima, cut_logit)
    count, mass = _count_and_mass(row, live, cut_logit, cut_id, best, VOCAB)

    # Quickselect: the cut keeps too many tokens and the ceiling too few, and they close in on each other.
    ceiling_logit = tl.full([], _INF, tl.float32)
    ceiling_id = cut_id
    while count > top_k:
        pivot_id = _random_pivot(row, live, cut_logit, cut_id, ceiling_logit, ceiling_id, VOCAB)
        pivot_logit = tl.load(row.logits + pivot_id)
        pivot_count, pivot_mass = _count_and_mass(row, live, pivot_logit, pivot_id, best, VOCAB)
        if pivot_count < top_k:
            ceiling_logit, ceiling_id = pivot_logit, pivot_id
        elif pivot_count == top_k:
            cut_logit, cut_id = pivot_logit, pivot_id
            count, mass = pivot_count, pivot_mass
        else:
            cut_logit, cut_id = pivot_logit, pivot_id - 1
    return _sample_within_cut(row, live, cut_logit, cut_id, best, VOCAB, PTX), mass


@triton.jit
def _raise_to_top_k_groups(maxima: tl.tensor, low: tl.tensor, high: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Returns a lower bound for the top_k logits: `low`, or a larger logit that at least top_k groups reach."""
    if tl.sum((maxima >= low).to(tl.int32)) >= top_k:
        low = tl.min(tl.where(maxima >= low, maxima, _INF))
        for _ in range(_BISECTIONS):
            middle = 0.5 * low + 0.5 * high
            enough = tl.sum((maxima >= middle).to(tl.int32)) >= top_k
            low = tl.where(enough, middle, low)
            high = tl.where(enough, high, middle)
    return low


@triton.jit
def _sample_top_p(
    row: SamplingRow,
    maxima: tl.tensor,
    best: tl.tensor,
    winner: tl.tensor,
    nucleus_mass: tl.tensor,
    VOCAB: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Returns the winner within top_p. While a winner lies outside it, the likelier tokens are sampled again."""
    outside = tl.full([], 1, tl.int1)
    while outside:
        logit = tl.load(row.logits + winner)
        live = _list_live_groups(row, maxima, logit)
        _, mass = _count_and_mass(row, live, logit, winner - 1, best, VOCAB)
        outside = (mass >= nucleus_mass) & (mass > 0)
        if outside:
            winner = _sample_within_cut(row, live, logit, winner - 1, best, VOCAB, PTX)
    return winner


@triton.jit
def _list_live_groups(row: SamplingRow, maxima: tl.tensor, min_logit: tl.tensor) -> tl.tensor:
    """Writes to `row.live` the groups that have a logit of at least `min_logit`, and returns their number."""
    is_live = maxima >= min_logit
    indices = tl.cumsum(is_live.to(tl.int32))
    tl.debug_barrier()
    tl.store(row.live + indices - 1, tl.arange(0, maxima.shape[0]).to(tl.float32), is_live)
    tl.debug_barrier()
    return tl.max(indices)


@triton.jit
def _load_tile(row: SamplingRow, first: tl.tensor, live: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logits and ids of a tile of the `live` groups, from index `first` on, with -inf beyond the last."""
    indices = first + tl.arange(0, _TILE_GROUPS)[:, None]
    groups = tl.load(row.live + indices, indices < live, other=0).to(tl.int32)
    ids = groups * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(row.logits + ids, (indices < live) & (ids < VOCAB), other=-_INF), ids


@triton.jit
def _is_kept(scores: tl.tensor, ids: tl.tensor, cut_logit: tl.tensor, cut_id: tl.tensor) -> tl.tensor:
    """Returns whether each token ranks at or above the cut."""
    return (scores > cut_logit) | ((scores == cut_logit) & (ids <= cut_id))


@triton.jit
def _count_and_mass(
    row: SamplingRow, live: tl.tensor, cut_logit: tl.tensor, cut_id: tl.tensor, best: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the number and the mass of the tokens that a cut keeps."""
    counts = tl.zeros([_TILE_GROUPS, GROUP], tl.int32)
    masses = tl.zeros([_TILE_GROUPS, GROUP], tl.float32)
    for first in range(0, live, _TILE_GROUPS):
        scores, ids = _load_tile(row, first, live, VOCAB)
        kept = _is_kept(scores, ids, cut_logit, cut_id)
        counts += kept.to(tl.int32)
        masses += tl.where(kept, tl.exp2((scores - best) * row.scale), 0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _sample_within_cut(
    row: SamplingRow,
    live: tl.tensor,
    cut_logit: tl.tensor,
    cut_id: tl.tensor,
    best: tl.tensor,
    VOCAB: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Returns the winner among the tokens that a cut keeps."""
    best_ratios = tl.full([_TILE_GROUPS, GROUP], -1, tl.float32)
    best_ids = tl.zeros([_TILE_GROUPS, GROUP], tl.int32)
    for first in range(0, live, _TILE_GROUPS):
        scores, ids = _load_tile(row, first, live, VOCAB)
        ratios = tl.exp2((scores - best) * row.scale) / _exponential_noise(row, ids, PTX)
        is_better = _is_kept(scores, ids, cut_logit, cut_id) & (ratios > best_ratios)
        best_ratios = tl.where(is_better, ratios, best_ratios)
        best_ids = tl.where(is_better, ids, best_ids)
    _, winner = _max_and_argmax(best_ratios, best_ids)
    return winner


@triton.jit
def _random_pivot(
    row: SamplingRow,
    live: tl.tensor,
    cut_logit: tl.tensor,
    cut_id: tl.tensor,
    ceiling_logit: tl.tensor,
    ceiling_id: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Returns the id of a random token among those that the cut keeps and the ceiling does not."""
    best_draws = tl.zeros([_TILE_GROUPS, GROUP], tl.int32)
    for first in range(0, live, _TILE_GROUPS):
        scores, ids = _load_tile(row, first, live, VOCAB)
        between = _is_kept(scores, ids, cut_logit, cut_id) & ~_is_kept(scores, ids, ceiling_logit, ceiling_id)
        # The low 21 bits hold the id, and the ten above them are random.
        drawn = (_noise_bits(row, ids) >> 22 << 21).to(tl.int32) | ids
        best_draws = tl.maximum(best_draws, tl.where(between, drawn, 0))
    return tl.max(best_draws) & (2**21 - 1)
