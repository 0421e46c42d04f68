"""The definition of sampling, in numpy. `kernels/sampling.py` draws the same tokens on a GPU.

This is Gumbel-max sampling, in its exponential form. Each token gets noise from the exponential distribution, by a
hash of the seed, the position and the token's id, and the token with the largest probability / noise is sampled. So no
state is kept, and a rounding error in one logit changes the result only in a near tie, whereas it would shift every
later boundary of a cumulative sum.
"""

import math
from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from pipeline.runtime.step import LogitEdits, SamplingParams
from pipeline.spec.base import Array

_SMALL_NOISE = 1 / 512  # the share of tokens whose noise counts as small; it affects only speed
_GROUP_SIZE = 4  # tokens that share one bound in a top_p test; it affects only speed
_FLOAT32_MIN = float(np.finfo(np.float32).min)
_MIN_TEMPERATURE = np.float32(1e-30)  # float32 can hold its inverse

# What the sampler needs to know of a row. The GPU kernels read these 32-bit words in this order.
ROW_SETTINGS = np.dtype(
    [
        ("key", np.uint64),  # the noise's key, a hash of the seed and the position
        ("scale", np.float32),  # 1 / temperature, or 0 for greedy
        ("min_p_gap", np.float32),  # min_p keeps the logits that are at most this far below the best
        ("top_k", np.int32),
        ("top_p", np.float32),
    ]
)


def log_softmax(logits: Array) -> Array:
    """Returns the log probabilities for logits, along the last axis."""
    with np.errstate(invalid="ignore"):  # NaN stays NaN, for evaluation to find
        shifted: Array = logits - logits.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def apply_repetition_penalty(scores: Array, seen: Collection[int] | Array, penalty: float) -> Array:
    """Returns the scores with the `seen` tokens made less likely, whichever sign their score has."""
    if penalty == 1:
        return scores
    scores = scores.copy()
    index = seen if isinstance(seen, np.ndarray) else np.fromiter(seen, np.int64, len(seen))
    scores[index] = np.where(scores[index] > 0, scores[index] / penalty, scores[index] * penalty)
    return scores


def _add_by_token(scores: Array, shifts: Mapping[int, float]) -> Array:
    """Returns the scores with an amount added to some tokens' scores."""
    if not shifts:
        return scores
    scores = scores.copy()
    token_ids = np.fromiter(shifts, np.int64, len(shifts))
    scores[token_ids] += np.fromiter(shifts.values(), np.float32, len(shifts))
    return scores


def top_k_indices(scores: Array, k: int) -> Array:
    """Returns the indices of the k largest scores, best first. Ties, common in float16, go to the lower index."""
    if k < len(scores):
        kth_largest = np.partition(scores, -k)[-k]
        top = np.flatnonzero(~(scores < kth_largest))  # unlike >=, this keeps NaN
    else:
        top = np.arange(len(scores))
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
        scores = logits[row]
        if row in params.edits:
            scores = apply_edits(scores, params.edits[row])
        tokens[row] = _sample_row(scores, settings)
    return tokens


def is_plain_greedy(params: SamplingParams) -> bool:
    """Returns whether every row takes its largest logit, unedited."""
    return not params.edits and not np.count_nonzero(params.temperatures)


def row_settings(params: SamplingParams) -> Array:
    """Returns an array of ROW_SETTINGS, with an entry for each row."""
    temperatures = np.maximum(params.temperatures, _MIN_TEMPERATURE)
    settings = np.empty(len(temperatures), ROW_SETTINGS)
    hashed_seeds = _splitmix64(params.seeds.astype(np.uint64))
    settings["key"] = _splitmix64(hashed_seeds + params.positions.astype(np.uint64))
    settings["scale"] = (params.temperatures > 0) / temperatures
    with np.errstate(divide="ignore"):
        settings["min_p_gap"] = -temperatures * np.log(params.min_ps)
    settings["top_k"] = params.top_ks
    settings["top_p"] = params.top_ps
    return settings


def apply_edits(logits: Array, edits: LogitEdits) -> Array:
    """Returns one row of logits with a request's biases, penalties and grammar applied."""
    scores = _add_by_token(logits, edits.biases)
    scores = apply_repetition_penalty(scores, edits.seen, edits.repetition_penalty)
    scores = _add_by_token(scores, edits.penalties)
    if edits.allowed is None:
        return scores
    allowed = np.unpackbits(edits.allowed, count=len(scores), bitorder="little").view(bool)
    return np.where(allowed, scores, np.float32(-np.inf))


def noise_bits(key: int, token_ids: Array) -> Array:
    """Returns 32 random bits for each of some uint32 token ids.

    With 24 bits, the unlikely tokens of a vocabulary of 256,000 could together be off by 1% of all draws.
    """
    bits: Array = token_ids * np.uint32((key >> 32) | 1)
    bits += np.uint32(key & 0xFFFFFFFF)
    # The two rounds of Chris Wellons's lowbias32.
    bits ^= bits >> 16
    bits *= np.uint32(0x7FEB352D)
    bits ^= bits >> 15
    bits *= np.uint32(0x846CA68B)
    return bits


def _splitmix64(states: Array) -> Array:
    """Returns the SplitMix64 hash of each uint64."""
    mixed: Array = states + np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> 30
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> 27
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> 31
    return mixed


@cache
def _all_token_ids(vocab_size: int) -> Array:
    """Returns every token id, as uint32."""
    return np.arange(vocab_size, dtype=np.uint32)


def _sample_row(logits: Array, settings: np.void) -> int:
    """Returns the token for one row of logits, given the row's entry of ROW_SETTINGS."""
    key, scale, min_p_gap, top_k, top_p = settings.item()
    best = int(logits.argmax())
    if scale == 0 or not np.isfinite(logits[best]):
        return best

    token_ids = _all_token_ids(len(logits))
    if 0 < top_k < len(logits):
        kept = top_k_indices(logits, top_k)
        token_ids = token_ids[kept]
        logits = logits[kept]
        best = 0
    if min_p_gap < np.inf:  # before top_p, as in vLLM and TensorRT-LLM
        kept = np.flatnonzero(logits >= logits[best] - min_p_gap)
        token_ids = token_ids[kept]
        logits = logits[kept]
        best = int(kept.searchsorted(best))

    sampler = _GumbelMax(logits, best, scale, noise_bits(key, token_ids))
    sampled = sampler.sample()
    # If the sampled token is outside the nucleus, so is every less likely one. Sampling is then repeated among the
    # likelier tokens, with the same noise.
    nucleus = _Nucleus(logits, best, scale, top_p)
    while top_p < 1 and sampled != best:
        logit = logits[sampled]
        is_likelier = np.concatenate([logits[:sampled] >= logit, logits[sampled:] > logit])  # ties go by index
        if nucleus.has_room_after(is_likelier):
            break
        sampled = sampler.sample(is_likelier)
    return int(token_ids[sampled])


class _Nucleus:
    """Tests whether top_p keeps a token, without sorting. A token's weight is its probability over the best one's."""

    def __init__(self, logits: Array, best: int, scale: float, top_p: float) -> None:
        self._logits = logits
        self._best_logit = logits[best]
        self._scale = scale
        self._top_p = top_p
        self._weights: Array | None = None

    def has_room_after(self, is_likelier: Array) -> bool:
        """Returns whether the likelier tokens have less than top_p of the mass, so that top_p keeps the next one."""
        if self._weights is None:
            if self._surely_has_room_after(is_likelier):
                return True
            self._weights = self._weights_of(self._logits)
        # The product below is the mask's mass, less top_p of the whole mass.
        shares = is_likelier.astype(np.float32)
        shares -= self._top_p
        return bool(self._weights @ shares < 0)

    def _surely_has_room_after(self, is_likelier: Array) -> bool:
        """Returns True if an upper bound on the mask's mass is below top_p. False decides nothing.

        This settles most draws with a fraction of the exponentials, by weighing only the best token of each group.
        """
        num_grouped = len(is_likelier) // _GROUP_SIZE * _GROUP_SIZE
        group_maxima = self._logits[:num_grouped].reshape(_GROUP_SIZE, -1).max(axis=0)
        weights = self._weights_of(group_maxima)
        counts = is_likelier[:num_grouped].view(np.uint8).reshape(_GROUP_SIZE, -1).sum(axis=0, dtype=np.uint8)
        max_likelier_mass = weights @ counts.astype(np.float32) + np.count_nonzero(is_likelier[num_grouped:])
        min_other_mass = weights @ (counts == 0).astype(np.float32)
        return bool(max_likelier_mass < self._top_p * (max_likelier_mass + min_other_mass))

    def _weights_of(self, logits: Array) -> Array:
        """Returns the weights of tokens with these logits."""
        with np.errstate(over="ignore"):
            weights: Array = logits - self._best_logit
            weights *= self._scale
        np.exp(weights, out=weights)
        return weights


class _GumbelMax:
    """Finds the token with the highest score: its weight over its noise, -log(1 - u), where u = (bits + 0.5) / 2**32.

    That token has either small noise or a large weight, so only the few tokens that have one of the two are scored.
    """

    def __init__(self, logits: Array, best: int, scale: float, bits: Array) -> None:
        self._logits = logits
        self._best_logit = float(logits[best])
        self._scale = scale
        self._bits = bits
        is_candidate = bits < int(_SMALL_NOISE * 2**32)
        is_candidate[best] = True  # so that there is always a candidate
        self._small_noise_indices = np.flatnonzero(is_candidate)

    def sample(self, allowed: Array | None = None) -> int:
        """Returns the index of the token with the highest score. An `allowed` mask must include the best logit."""
        index, score = self._highest_scoring(self._small_noise_indices, allowed)
        # Any other token's noise is above _SMALL_NOISE, so to do better it needs a weight above score × _SMALL_NOISE.
        min_logit = self._best_logit + math.log(score * _SMALL_NOISE) / self._scale
        if min_logit <= self._best_logit:
            heavy_indices = np.flatnonzero(self._logits >= max(min_logit, _FLOAT32_MIN))
            heavy_index, heavy_score = self._highest_scoring(heavy_indices, allowed)
            if heavy_score > score:
                return heavy_index
        return index

    def _highest_scoring(self, indices: Array, allowed: Array | None) -> tuple[int, float]:
        """Returns the allowed one of these indices that has the highest score, and that score."""
        if allowed is not None:
            indices = indices[allowed[indices]]
        weights = np.exp((self._logits[indices].astype(np.float64) - self._best_logit) * self._scale)
        noise = -np.log1p((self._bits[indices] + 0.5) / -(2**32))
        scores = weights / noise
        highest = scores.argmax()
        return int(indices[highest]), float(scores[highest])
