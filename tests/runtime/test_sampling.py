"""The definition of sampling, against transformers' distribution and against a plain sort."""

import numpy as np
import pytest
import torch
import transformers

from pipeline.runtime.sampling import apply_edits, sample
from tests import sampling_cases as cases


def by_sorting(logits, bits, temperature, top_k, top_p, min_p):
    """The textbook way, in float64."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    if temperature == 0:
        return order[0]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    order, weights = order[weights >= min_p], weights[weights >= min_p]
    kept = np.searchsorted(np.cumsum(weights), top_p * weights.sum()) + 1
    gumbel = -np.log(-np.log1p(-(bits[order] + 0.5) / 2**32))
    return order[np.argmax((np.log(weights) + gumbel)[:kept])]


@pytest.mark.parametrize("vocab", [6, 3000])
def test_a_draw_is_the_gumbel_winner_among_the_tokens_that_a_sort_keeps(vocab):
    logits, params = cases.mixed_batch(vocab, repeats=10)
    before = logits.copy()
    settings = (params.temperatures, params.top_ks, params.top_ps, params.min_ps)
    expected = [by_sorting(*row) for row in zip(logits, cases.noise_of(params, vocab), *settings, strict=True)]
    tokens = sample(logits, params)
    assert (tokens.tolist(), tokens.dtype) == (expected, np.int32)
    assert np.array_equal(logits, before)


@pytest.mark.parametrize("settings", cases.SETTINGS[1:], ids=str)
@pytest.mark.sample("0.7|1.2")
def test_draws_follow_transformers_distribution(settings):
    rows, logits = 10000, np.random.default_rng(0).normal(0, 2, 400).astype(np.float32)
    tokens = sample(np.broadcast_to(logits, (rows, 400)), cases.params_for(rows, *settings))
    cases.check_distribution(tokens, cases.exact_probabilities(logits, *settings))


def test_the_chi_square_test_notices_a_temperature_that_is_off_by_a_tenth():
    rows, logits = 10000, np.random.default_rng(0).normal(0, 2, 400).astype(np.float32)
    tokens = sample(np.broadcast_to(logits, (rows, 400)), cases.params_for(rows, 0.77))
    with pytest.raises(AssertionError):
        cases.check_distribution(tokens, cases.exact_probabilities(logits, 0.7, 0, 1.0, 0.0))


def test_draws_are_independent_across_positions_and_seeds():
    cases.check_draws_are_independent(sample, 6000)


@pytest.mark.parametrize("distance", [1, 2, 128, 65536])
def test_the_noise_of_neighbouring_ids_is_independent(distance):
    sixteenths = cases.noise_of(cases.params_for(8), 4 * 65536) >> 28
    pairs = sixteenths.reshape(-1, 2, distance)
    cases.check_independence(pairs[:, 0].ravel(), pairs[:, 1].ravel())


def test_the_luckiest_noise_is_as_common_as_it_should_be():
    rows, vocab, lucky = 300, 256000, []
    for position in range(rows):
        bits = cases.noise_of(cases.params_for(1, positions=position), vocab)
        lucky += bits[bits < 2**16].tolist()
    expected = rows * vocab / 2**16
    assert len(lucky) == pytest.approx(expected, abs=4 * expected**0.5)
    cases.check_distribution(np.array(lucky) % 32, np.full(32, 1 / 32))


def test_an_unlikely_token_wins_exactly_when_its_noise_says_so():
    cases.check_finest_noise(sample, 256000)


def test_a_row_does_not_depend_on_its_batch():
    logits, params = cases.mixed_batch(500)
    alone = [sample(logits[[row]], type(params)(*(each[[row]] for each in params[:-1]), {})) for row in range(27)]
    assert np.concatenate(alone).tolist() == sample(logits, params).tolist()


def test_extreme_rows_and_settings():
    cases.check_extremes(sample, 300)


def test_edits_come_first_and_in_their_order():
    logits, params = cases.edited_batch(300)
    expected = torch.tensor(logits)
    for row, edits in params.edits.items():
        for token, bias in edits.biases.items():
            expected[row, token] += bias
        penalty = transformers.RepetitionPenaltyLogitsProcessor(edits.repetition_penalty)
        expected[row] = penalty(torch.tensor(edits.seen[None]).long(), expected[[row]])
        for token, shift in edits.penalties.items():
            expected[row, token] += shift
        if edits.allowed is not None:
            expected[row, [not edits.allowed[token // 8] >> token % 8 & 1 for token in range(300)]] = -np.inf
        np.testing.assert_array_equal(apply_edits(logits[row], edits), expected[row])
    assert sample(logits, params).tolist() == sample(expected.numpy(), params._replace(edits={})).tolist()


def test_a_seeds_tokens_change_only_with_the_sampler_version():
    params = cases.params_for(4, seeds=[0, 0, 1, 2**63 - 1], positions=[0, 1, 0, 2**31 - 1])
    assert sample(np.zeros((4, 256000), np.float32), params).tolist() == [50925, 94053, 109023, 206882]
