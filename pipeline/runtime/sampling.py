"""From one row of logits to one token."""

from collections.abc import Collection, Mapping

import numpy as np

from pipeline.spec.base import Array
from pipeline.spec.work import Generation

_LIKELY_ENOUGH = 256  # top_p is usually reached within this many tokens, which spares a full sort


def log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):  # NaN stays NaN, for evaluation to find
        shifted: Array = logits - logits.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def penalised(scores: Array, seen: Collection[int], penalty: float) -> Array:
    """Tokens that were seen become less likely, whichever sign their score has."""
    if penalty == 1:
        return scores
    scores = scores.copy()
    index = np.fromiter(seen, np.int64, len(seen))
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
