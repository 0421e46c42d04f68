"""The definition of sampling, in numpy. `kernels/sampling.py` draws the same tokens on a GPU.

Every token runs a race (Gumbel-max): it has a clock, drawn from the exponential distribution by a hash of the seed,
the position and its id, and the largest probability / clock wins. So no state is kept, and a rounding error in one
logit changes the winner only in a near tie, whereas it would shift every later boundary of a cumulative sum.
"""

from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from pipeline.runtime.step import LogitEdits, SamplingParams
from pipeline.spec.base import Array
from pipeline.spec.work import Generation

_LIKELY_ENOUGH = 256  # top_p is usually reached within this many tokens, which spares a full sort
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


def shifted(scores: Array, shifts: Mapping[int, float]) -> Array:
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
        scores = edited(logits[row], params.edits[row]) if row in params.edits else logits[row]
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


def edited(logits: Array, edits: LogitEdits) -> Array:
    """Returns one row of logits with a request's biases, penalties and grammar applied."""
    scores = shifted(logits, edits.biases)
    scores = penalised(scores, edits.seen, edits.repetition_penalty)
    scores = shifted(scores, edits.penalties)
    if edits.allowed is None:
        return scores
    allowed = np.unpackbits(edits.allowed, count=len(scores), bitorder="little").view(bool)
    return np.where(allowed, scores, np.float32(-np.inf))


def noise(key: int, token_ids: Array) -> Array:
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
    best_id = int(logits.argmax())
    best = logits[best_id]
    if scale == 0 or not np.isfinite(best):
        return best_id

    token_ids = _all_ids(len(logits))
    if 0 < top_k < len(logits):
        kept = largest(logits, top_k)
        token_ids, logits = token_ids[kept], logits[kept]
    if min_p_gap < np.inf:  # before top_p, as in vLLM and TensorRT-LLM
        kept = np.flatnonzero(logits >= best - min_p_gap)
        token_ids, logits = token_ids[kept], logits[kept]

    with np.errstate(over="ignore"):
        weights = logits - best
        weights *= scale
    np.exp(weights, out=weights)
    bits = noise(key, token_ids)
    winner = _race(weights, bits)
    if top_p == 1:
        return int(token_ids[winner])

    # If the winner is outside the nucleus, so is every less likely token. The others race again, on the same clocks.
    nucleus_mass = top_p * weights.sum()
    while True:
        likelier = logits > logits[winner]
        likelier[:winner] = logits[:winner] >= logits[winner]  # of equals, the first
        weights *= likelier
        mass = weights.sum()
        if mass < nucleus_mass or mass == 0:
            return int(token_ids[winner])
        winner = _race(weights, bits)


def _race(weights: Array, bits: Array) -> int:
    """Returns the index of the largest weight / clock, where a clock is -log(1 - u) and u is (bits + 0.5) / 2**32."""

    def speeds(indices: Array | np.intp) -> Array:
        clocks = -np.log1p((bits[indices] + 0.5) / -(2**32))
        exact: Array = weights[indices] / (clocks * 2**32)
        return exact

    # A clock is at least u, so weight / u rules out nearly every token without a logarithm.
    bounds = bits.astype(np.float32)
    bounds += 0.5
    np.divide(weights, bounds, out=bounds)
    to_beat = np.float32(0.999 * speeds(bounds.argmax()))  # with room for rounding
    contenders = np.flatnonzero(bounds >= to_beat)
    return int(contenders[speeds(contenders).argmax()])


def choose(logits: Array, generation: Generation, rng: np.random.Generator) -> int:
    best = int(logits.argmax())
    if generation.temperature == 0 or not np.isfinite(logits[best]):
        return best
    kept = np.flatnonzero(logits > -np.inf)  # few, where the device has picked out the best
    if generation.top_k:
        kept = kept[largest(logits[kept], generation.top_k)]
    with np.errstate(over="ignore"):
        scores = (logits[kept] - logits[best]).astype(np.float64) / generation.temperature
    if generation.min_p:  # before top_p, as in vLLM and TensorRT-LLM
        likely = scores >= np.log(generation.min_p)
        kept, scores = kept[likely], scores[likely]
    if generation.top_p < 1:
        nucleus = _nucleus(np.exp(scores), generation.top_p)
        kept, scores = kept[nucleus], scores[nucleus]
    # Every token races on a clock of its own. A rounding error in one logit can then change the winner
    # only in a near tie, whereas it would shift every later boundary of a cumulative sum.
    clocks = rng.standard_exponential(len(logits))
    return int(kept[np.argmax(scores - np.log(clocks[kept]))])


def _nucleus(weights: Array, top_p: float) -> Array:
    """The fewest tokens whose probabilities add up to top_p."""
    needed = top_p * weights.sum()
    order = largest(weights, _LIKELY_ENOUGH)
    if weights[order].sum() < needed:
        order = largest(weights, len(weights))
    return order[: np.searchsorted(np.cumsum(weights[order]), needed) + 1]
