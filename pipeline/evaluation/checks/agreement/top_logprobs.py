"""Compares an engine that gives only its top log probabilities, as vLLM does, with the reference's logits."""

from collections.abc import Sequence

import numpy as np

from pipeline.runtime.sampling import log_softmax
from pipeline.spec.base import Array
from pipeline.spec.work import Likelihood

_NO_TOKEN = -1
_ENTRY = np.dtype([("token_id", np.int64), ("logprob", np.float64)])
# An engine's softmax sums the vocabulary in float32, so its probabilities may add up to this far from 1.
_SUM_TOLERANCE = 1e-4


def as_table(token_ids: Sequence[int], likelihoods: Sequence[Likelihood], num_top: int) -> Array:
    """Returns a row of (token_id, logprob) for each scored token: the top tokens, best first, and the token itself.

    No token is listed twice, so a row may end in entries that hold no token.
    """
    table = np.empty((len(likelihoods), num_top + 1), _ENTRY)
    table[:] = (_NO_TOKEN, 0.0)
    for row, token_id, likelihood in zip(table, token_ids, likelihoods, strict=True):
        logprobs = dict(likelihood.top[:num_top])
        logprobs.setdefault(token_id, likelihood.logprob)
        row[: len(logprobs)] = list(logprobs.items())
    return table


def compare_positions(table: Array, reference: Array) -> Array:
    """Returns three rows, with a column for each position: top-1 agreement, KL, and the largest logprob error.

    The KL is over the table's tokens and one bucket for all the others. Merging tokens can only lower a KL, so this is
    a lower bound on the KL over the whole vocabulary.
    """
    token_ids = table["token_id"]
    is_listed = token_ids != _NO_TOKEN
    with np.errstate(invalid="ignore", divide="ignore"):
        all_expected = log_softmax(reference.astype(np.float64))
        expected = np.take_along_axis(all_expected, token_ids, axis=1)
        errors = np.where(is_listed, expected - table["logprob"], 0)
        agrees = (token_ids[:, 0] == reference.argmax(axis=1)) & np.isfinite(errors).all(axis=1)

        expected_probs = np.where(is_listed, np.exp(expected), 0)
        expected_remainder = np.maximum(1 - expected_probs.sum(axis=1), 0)
        listed_mass = np.where(is_listed, np.exp(table["logprob"]), 0).sum(axis=1)
        remainder = _engine_remainder(listed_mass, expected_remainder)

        remainder_error = np.where(expected_remainder > 0, np.log(expected_remainder / remainder), 0)
        kl = (expected_probs * errors).sum(axis=1) + expected_remainder * remainder_error
        kl += np.log(listed_mass + remainder)  # normalises the engine's buckets
        return np.stack([agrees, np.maximum(kl, 0), np.abs(errors).max(axis=1)])


def _engine_remainder(listed_mass: Array, expected_remainder: Array) -> Array:
    """Returns the engine's probability of all the unlisted tokens, at each position.

    Where the listed tokens have nearly all the mass, 1 - `listed_mass` is mostly rounding, and may be negative. So of
    the values that the rounding allows, this takes the one that is nearest to the reference's.
    """
    remainder = np.maximum(1 - listed_mass, 0)
    return np.clip(expected_remainder, remainder - _SUM_TOLERANCE, remainder + _SUM_TOLERANCE)
