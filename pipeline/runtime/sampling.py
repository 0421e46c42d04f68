"""The definition of sampling, in numpy. `kernels/sampling.py` draws the same tokens on a GPU.

Every token runs a race (Gumbel-max): it has a clock, drawn from the exponential distribution by a hash of the seed,
the position and its id, and the largest probability / clock wins. So no state is kept, and a rounding error in one
logit changes the winner only in a near tie, whereas it would shift every later boundary of a cumulative sum.
"""

import math
from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from pipeline.runtime.step import LogitEdits, SamplingParams
from pipeline.spec.base import Array

_LUCKY = 1 / 512  # changes only how fast a race is decided
_GROUP = 4  # changes only how fast top_p is decided
_LOWEST = float(np.finfo(np.float32).min)
_LEAST_TEMPERATURE = np.float32(1e-30)  # float32 can hold its inverse

# What a draw needs to know of its row. The GPU kernels read these 32-bit words in this order.
ROW_SETTINGS = np.dtype(
    [
        ("key", np.uint64),  # of the noise
        ("scale", np.float32),  # 1 / temperature, or 0 for greedy
        ("min_p_gap", np.float32),  # min_p keeps the logits that are at most this far below the best
        ("top_k", np.int32),
        ("top_p", np.float32),
    ]
)


def log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):  # NaN stays NaN, for evaluation to find
        shifted: Array = logits - logits.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def penalised(scores: Array, seen: Collection[int] | Array, penalty: float) -> Array:
    """Tokens that were seen become less likely, whichever sign their score has."""
    if penalty == 1:
        return scores
    scores = scores.copy()
    index = seen if isinstance(seen, np.ndarray) else np.fromiter(seen, np.int64, len(seen))
    scores[index] = np.where(scores[index] > 0, scores[index] / penalty, scores[index] * penalty)
    return scores


def _shifted(scores: Array, shifts: Mapping[int, float]) -> Array:
    if not shifts:
        return scores
    scores = scores.copy()
    scores[np.fromiter(shifts, np.int64, len(shifts))] += np.fromiter(shifts.values(), np.float32, len(shifts))
    return scores


def largest(scores: Array, k: int) -> Array:
    """The indices of the k largest scores, in descending order. Of equals, which float16 has often, the first."""
    top = np.flatnonzero(~(scores < np.partition(scores, -k)[-k])) if k < len(scores) else np.arange(len(scores))
    ordered: Array = top[np.argsort(-scores[top], kind="stable")[:k]]
    return ordered


def sample(logits: Array, params: SamplingParams) -> Array:
    """Returns a token for each row of float32 logits, as int32. The logits are left as they are.

    A row that has NaN or +inf gives the first such token, and a row of -inf gives token 0.
    """
    if is_plain_greedy(params):
        best: Array = logits.argmax(axis=1)
        return best.astype(np.int32)
    tokens = np.empty(len(logits), np.int32)
    # Row by row, since a row fits in the processor's cache and a batch does not.
    for row, settings in enumerate(row_settings(params)):
        scores = apply_edits(logits[row], params.edits[row]) if row in params.edits else logits[row]
        tokens[row] = _draw(scores, settings)
    return tokens


def is_plain_greedy(params: SamplingParams) -> bool:
    """Returns whether every row takes its largest logit, unedited."""
    return not params.edits and not np.count_nonzero(params.temperatures)


def row_settings(params: SamplingParams) -> Array:
    """Returns an array of ROW_SETTINGS, with an entry for each row."""
    temperatures = np.maximum(params.temperatures, _LEAST_TEMPERATURE)
    settings = np.empty(len(temperatures), ROW_SETTINGS)
    settings["key"] = _splitmix64(_splitmix64(params.seeds.astype(np.uint64)) + params.positions.astype(np.uint64))
    settings["scale"] = (params.temperatures > 0) / temperatures
    with np.errstate(divide="ignore"):
        settings["min_p_gap"] = -temperatures * np.log(params.min_ps)
    settings["top_k"] = params.top_ks
    settings["top_p"] = params.top_ps
    return settings


def apply_edits(logits: Array, edits: LogitEdits) -> Array:
    """Returns one row of logits with a request's biases, penalties and grammar applied."""
    scores = _shifted(logits, edits.biases)
    scores = penalised(scores, edits.seen, edits.repetition_penalty)
    scores = _shifted(scores, edits.penalties)
    if edits.allowed is None:
        return scores
    allowed = np.unpackbits(edits.allowed, count=len(scores), bitorder="little").view(bool)
    return np.where(allowed, scores, np.float32(-np.inf))


def noise_bits(key: int, token_ids: Array) -> Array:
    """Returns 32 random bits for each of some uint32 token ids.

    With 24 bits, the unlikely tokens of a vocabulary of 256,000 could together be off by 1% of all draws.
    """
    bits: Array = token_ids * np.uint32(key >> 32 | 1)
    bits += np.uint32(key & 0xFFFFFFFF)
    # The two rounds of Chris Wellons's lowbias32.
    bits ^= bits >> 16
    bits *= np.uint32(0x7FEB352D)
    bits ^= bits >> 15
    bits *= np.uint32(0x846CA68B)
    return bits


def _splitmix64(states: Array) -> Array:
    mixed: Array = states + np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> 30
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> 27
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> 31
    return mixed


@cache
def _all_ids(vocab_size: int) -> Array:
    return np.arange(vocab_size, dtype=np.uint32)


def _draw(logits: Array, settings: np.void) -> int:
    """Returns the token for one row."""
    key, scale, min_p_gap, top_k, top_p = settings.item()
    best = int(logits.argmax())
    if scale == 0 or not np.isfinite(logits[best]):
        return best

    token_ids = _all_ids(len(logits))
    if 0 < top_k < len(logits):
        kept = largest(logits, top_k)
        token_ids, logits, best = token_ids[kept], logits[kept], 0
    if min_p_gap < np.inf:  # before top_p, as in vLLM and TensorRT-LLM
        kept = np.flatnonzero(logits >= logits[best] - min_p_gap)
        token_ids, logits, best = token_ids[kept], logits[kept], int(kept.searchsorted(best))

    race = _Race(logits, best, scale, noise_bits(key, token_ids))
    winner = race.winner()
    # If the winner is outside the nucleus, so is every less likely token. The others race again, on the same clocks.
    nucleus = _Nucleus(logits, best, scale, top_p)
    while top_p < 1 and winner != best:
        logit = logits[winner]
        likelier = np.concatenate([logits[:winner] >= logit, logits[winner:] > logit])  # of equals, the first
        if nucleus.has_room_after(likelier):
            break
        winner = race.winner(likelier)
    return int(token_ids[winner])


class _Nucleus:
    """The tokens that top_p keeps. A token's weight is its probability over the best one's."""

    def __init__(self, logits: Array, best: int, scale: float, top_p: float) -> None:
        self._logits, self._best, self._scale, self._top_p = logits, logits[best], scale, top_p
        self._weights: Array | None = None

    def has_room_after(self, likelier: Array) -> bool:
        """Returns whether the tokens of this mask have less than top_p of the mass."""
        if self._weights is None:
            if self._surely_has_room_after(likelier):
                return True
            self._weights = self._weigh(self._logits)
        shares = likelier.astype(np.float32)
        shares -= self._top_p
        return bool(self._weights @ shares < 0)

    def _surely_has_room_after(self, likelier: Array) -> bool:
        """Settles most draws with a fraction of the exponentials, by weighing only the best token of each group."""
        grouped = len(likelier) // _GROUP * _GROUP
        weights = self._weigh(self._logits[:grouped].reshape(_GROUP, -1).max(axis=0))
        counts = likelier[:grouped].view(np.uint8).reshape(_GROUP, -1).sum(axis=0, dtype=np.uint8)
        most_likelier = weights @ counts.astype(np.float32) + np.count_nonzero(likelier[grouped:])
        least_of_others = weights @ (counts == 0).astype(np.float32)
        return bool(most_likelier < self._top_p * (most_likelier + least_of_others))

    def _weigh(self, logits: Array) -> Array:
        with np.errstate(over="ignore"):
            weights: Array = logits - self._best
            weights *= self._scale
        np.exp(weights, out=weights)
        return weights


class _Race:
    """A token's speed is its weight over its clock, -log(1 - u), where u is (bits + 0.5) / 2**32.

    A winner needs either a small u or a large weight, so only the few tokens that have one are timed.
    """

    def __init__(self, logits: Array, best: int, scale: float, bits: Array) -> None:
        self._logits, self._best, self._scale, self._bits = logits, float(logits[best]), scale, bits
        is_lucky = bits < int(_LUCKY * 2**32)
        is_lucky[best] = True  # so that every race has a runner
        self._lucky = np.flatnonzero(is_lucky)

    def winner(self, allowed: Array | None = None) -> int:
        """Returns the index of the fastest token, among all or those of a mask that includes the best."""
        winner, speed = self._fastest(self._lucky, allowed)
        # Any other token's clock is above _LUCKY, so it needs a weight above speed × _LUCKY.
        least_logit = self._best + math.log(speed * _LUCKY) / self._scale
        if least_logit <= self._best:
            heavy = np.flatnonzero(self._logits >= max(least_logit, _LOWEST))
            rival, rival_speed = self._fastest(heavy, allowed)
            if rival_speed > speed:
                return rival
        return winner

    def _fastest(self, indices: Array, allowed: Array | None) -> tuple[int, float]:
        if allowed is not None:
            indices = indices[allowed[indices]]
        weights = np.exp((self._logits[indices].astype(np.float64) - self._best) * self._scale)
        speeds = weights / -np.log1p((self._bits[indices] + 0.5) / -(2**32))
        fastest = speeds.argmax()
        return int(indices[fastest]), float(speeds[fastest])
