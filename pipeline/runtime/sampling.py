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
LEAST_TEMPERATURE = 1e-30  # float32 can hold its inverse
_UINT64 = 2**64 - 1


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
    tokens: Array = logits.argmax(axis=1).astype(np.int32)
    # Row by row, since a row fits in the processor's cache and a batch does not.
    for row in params.edits.keys() | params.temperatures.nonzero()[0].tolist():
        scores = logits[row]
        if row in params.edits:
            scores = edited(scores, params.edits[row])
            tokens[row] = scores.argmax()
        best = scores[tokens[row]]
        if params.temperatures[row] and np.isfinite(best):
            tokens[row] = _draw(scores, best, params, row)
    return tokens


def edited(logits: Array, edits: LogitEdits) -> Array:
    """Returns one row of logits with a request's biases, penalties and grammar applied."""
    scores = shifted(logits, edits.biases)
    scores = penalised(scores, edits.seen, edits.repetition_penalty)
    scores = shifted(scores, edits.penalties)
    if edits.allowed is None:
        return scores
    allowed = np.unpackbits(edits.allowed, count=len(scores), bitorder="little").view(bool)
    return np.where(allowed, scores, np.float32(-np.inf))


def noise(seed: int, position: int, token_ids: Array) -> Array:
    """Returns 32 random bits for each of some uint32 token ids.

    With 24 bits, the unlikely tokens of a vocabulary of 256,000 could together be off by 1% of all draws.
    """
    key = _splitmix64(_splitmix64(seed) + position)
    bits: Array = token_ids * np.uint32(key >> 32 | 1)
    bits += np.uint32(key & 0xFFFFFFFF)
    # The two rounds of Chris Wellons's lowbias32.
    bits ^= bits >> 16
    bits *= np.uint32(0x7FEB352D)
    bits ^= bits >> 15
    bits *= np.uint32(0x846CA68B)
    return bits


def _splitmix64(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) & _UINT64
    state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _UINT64
    state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _UINT64
    return state ^ state >> 31


@cache
def _all_ids(vocab_size: int) -> Array:
    return np.arange(vocab_size, dtype=np.uint32)


def _draw(logits: Array, best: float, params: SamplingParams, row: int) -> int:
    """Returns the token for one row, whose largest logit is `best`."""
    temperature = max(params.temperatures[row], np.float32(LEAST_TEMPERATURE))
    token_ids = _all_ids(len(logits))
    if min_p := params.min_ps[row]:  # before top_p, as in vLLM and TensorRT-LLM
        kept = np.flatnonzero(logits >= best + temperature * np.log(min_p))
        token_ids, logits = token_ids[kept], logits[kept]
    if 0 < params.top_ks[row] < len(logits):
        kept = largest(logits, params.top_ks[row])
        token_ids, logits = token_ids[kept], logits[kept]

    with np.errstate(over="ignore"):
        weights = logits - best
        weights *= 1 / temperature
    np.exp(weights, out=weights)
    bits = noise(int(params.seeds[row]), int(params.positions[row]), token_ids)
    winner = _race(weights, bits)
    if params.top_ps[row] == 1:
        return int(token_ids[winner])

    # If the winner is outside the nucleus, so is every less likely token. The others race again, on the same clocks.
    nucleus_mass = params.top_ps[row] * weights.sum()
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
