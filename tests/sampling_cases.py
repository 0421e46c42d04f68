"""Rows and checks that every sampler is held to. A `draw` takes numpy logits and SamplingParams, and returns tokens."""

import itertools

import numpy as np

from pipeline.runtime.sampling import noise_bits, row_settings
from pipeline.runtime.step import LogitEdits, SamplingParams

# Temperature, top_k, top_p and min_p.
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (0.7, 0, 1.0, 0.0),
    (0.7, 0, 0.9, 0.0),
    (1.5, 0, 0.2, 0.0),
    (1.0, 5, 1.0, 0.0),
    (2.0, 1, 1.0, 0.0),
    (1.3, 40, 0.8, 0.0),
    (0.8, 0, 1.0, 0.1),
    (1.2, 300, 0.7, 0.02),
]
_LEAST_P_VALUE = 1e-4  # seeds are fixed, so a test that passes always does


def params_for(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, *, seeds=None, positions=0, edits=None):
    """Each setting is one value for all rows, or one for each. Rows have different seeds unless given some."""
    values = (temperature, top_k, top_p, min_p, np.arange(rows) if seeds is None else seeds, positions)
    dtypes = (np.float32, np.int32, np.float32, np.float32, np.int64, np.int32)
    arrays = [np.broadcast_to(value, rows).astype(dtype) for value, dtype in zip(values, dtypes, strict=True)]
    return SamplingParams(*arrays, edits or {})


def mixed_batch(vocab, repeats=1, seed=0):
    """Returns logits and params with each of SETTINGS, on flat logits, peaked ones and ones with many ties."""
    rng = np.random.default_rng(seed)
    shapes = [
        lambda: rng.normal(0, 0.3, vocab),
        lambda: rng.normal(-20, 4, vocab),
        lambda: rng.normal(0, 1, vocab).round(),
    ]
    cases = list(itertools.product(shapes, SETTINGS)) * repeats
    logits = np.array([shape() for shape, _ in cases], np.float32)
    settings = zip(*(setting for _, setting in cases), strict=True)
    seeds, positions = rng.integers(0, 2**63, len(cases)), rng.integers(0, 10**5, len(cases))
    return logits, params_for(len(cases), *settings, seeds=seeds, positions=positions)


def edited_batch(vocab, seed=0):
    """Returns logits and params in which most rows have edits, with the best tokens in several lists at once."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (8, vocab)).astype(np.float32)
    edits = {}
    for row in range(1, 8):
        best = np.argsort(-logits[row])[:6].tolist()
        seen = np.unique([*best[:4], *rng.integers(0, vocab, vocab // 3)]).astype(np.int32)
        allowed = np.packbits(rng.random(vocab) < 0.3, bitorder="little")
        edits[row] = LogitEdits(
            biases={best[0]: -9.0, best[3]: 1.5, vocab - 1: 2.0} if row & 1 else {},
            repetition_penalty=1.7 if row & 2 else 1.0,
            seen=seen,
            penalties={best[0]: -0.5, best[1]: -np.inf, best[3]: 0.25} if row != 2 else {},
            allowed=allowed if row & 4 else None,
        )
    return logits, params_for(8, [0.9, 0, 0, 0.9, 0, 0.5, 0, 0.9], top_p=0.9, edits=edits)


def check_extremes(draw, vocab):
    """Rows with NaN, infinities or one possible token, and settings at their limits."""
    last = vocab - 1
    logits = np.zeros((9, vocab), np.float32)
    logits[0] = np.nan
    logits[1, [3, last - 1, last]] = np.inf, np.nan, np.nan
    logits[2, [7, last]] = np.inf
    logits[3:5] = -np.inf
    logits[4, last] = -1e30
    logits[5:, 11] = 1e-3
    for top_k, top_p, min_p in [(0, 1.0, 0.0), (0, 0.5, 0.0), (3, 0.5, 1e-9)]:
        temperatures = [1, 1, 1, 1, 100, 1e-40, 1, 1, 1]
        top_ks = [top_k] * 6 + [1, 2**31 - 1, top_k]
        top_ps = [top_p] * 7 + [1e-50, top_p]
        min_ps = [min_p] * 8 + [1]
        tokens = draw(logits, params_for(9, temperatures, top_ks, top_ps, min_ps))
        assert tokens.tolist() == [0, last - 1, 7, 0, last, 11, 11, 11, 11]


def noise_of(params, vocab):
    """Returns the random bits of each row's tokens."""
    return np.array([noise_bits(int(key), np.arange(vocab, dtype=np.uint32)) for key in row_settings(params)["key"]])


def check_finest_noise(draw, vocab):
    """A token whose noise is too small for 24 bits wins from just above its break-even logit, and not from below."""
    for position in itertools.count():
        params = params_for(2, seeds=0, positions=position)
        bits = noise_of(params, vocab)[0]
        if bits.min() < 2**7:
            break
    clocks, lucky = -np.log1p(-(bits + 0.5) / 2**32), bits.argmin()
    logits = np.full((2, vocab), -np.inf, np.float32)
    logits[:, 0] = 0
    logits[:, lucky] = np.log(clocks[lucky] / clocks[0]) + np.array([1e-3, -1e-3])
    assert draw(logits, params).tolist() == [lucky, 0]


def exact_probabilities(logits, temperature, top_k, top_p, min_p):
    """Returns one row's distribution by transformers' warpers, in vLLM's order."""
    import torch
    import transformers

    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopPLogitsWarper(top_p),
    ]
    scores = torch.tensor(logits[None], dtype=torch.float64)
    for warper in warpers:
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


def check_distribution(tokens, probabilities):
    """A chi-square test. Tokens are pooled, from the least likely up, into bins that expect about 20 draws or more."""
    from scipy import stats

    assert probabilities[tokens].all(), "a token was drawn that the settings rule out"
    order = np.argsort(probabilities)
    order = order[probabilities[order] > 0]
    expected = probabilities[order] * len(tokens)
    _, bins = np.unique((np.cumsum(expected) - expected) // 20, return_inverse=True)
    observed = np.bincount(tokens, minlength=len(probabilities))[order]
    if len(order) > 1:
        assert stats.chisquare(np.bincount(bins, observed), np.bincount(bins, expected)).pvalue > _LEAST_P_VALUE


def check_independence(first, second):
    from scipy import stats

    assert stats.chi2_contingency(stats.contingency.crosstab(first, second).count).pvalue > _LEAST_P_VALUE


def check_draws_are_independent(draw, rows):
    """Of the next position's, of the next seed's, and of the draw with seed and position swapped."""
    logits, counter = np.zeros((rows, 6), np.float32), np.arange(rows)
    by_position = draw(logits, params_for(rows, seeds=0, positions=counter))
    by_seed = draw(logits, params_for(rows, seeds=counter, positions=0))
    for tokens in (by_position, by_seed):
        check_distribution(tokens, np.full(6, 1 / 6))
        check_independence(tokens[0::2], tokens[1::2])
    check_independence(by_position, by_seed)
