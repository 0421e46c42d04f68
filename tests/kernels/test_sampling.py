"""The sampling kernels against numpy's definition, and on a GPU against the exact distribution."""

import numpy as np
import pytest
import torch

from pipeline.backends.torch.sampling import KernelSampler, TorchSampler
from pipeline.runtime.sampling import apply_edits, sample
from tests import sampling_cases as cases

# The interpreter computes with numpy, which warns of the NaN and infinities that a GPU passes over.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw_on(device):
    def draw(logits, params):
        sampler = KernelSampler(device, *logits.shape)
        return sampler.sample(torch.tensor(logits, device=device), params).cpu().numpy()

    return draw


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU and a CUDA build of PyTorch")
    return torch.device("cuda", 0)


@pytest.mark.long
@pytest.mark.parametrize("vocab", [6, 9001])
def test_kernels_draw_numpys_tokens(device, vocab):
    logits, params = cases.mixed_batch(vocab)
    assert draw_on(device)(logits, params).tolist() == sample(logits, params).tolist()


def test_edits_give_numpys_logits_and_tokens(device):
    logits, params = cases.edited_batch(9001)
    on_device = torch.tensor(logits, device=device)
    tokens = KernelSampler(device, *logits.shape).sample(on_device, params)
    expected = [logits[0], *(apply_edits(logits[row], edits) for row, edits in params.edits.items())]
    np.testing.assert_array_equal(on_device.cpu().numpy(), expected)
    assert tokens.tolist() == sample(logits, params).tolist()


@pytest.mark.long
def test_extreme_rows_and_settings(device):
    cases.check_extremes(draw_on(device), 9001)


@pytest.mark.long
def test_an_unlikely_token_wins_exactly_when_its_noise_says_so(device):
    cases.check_finest_noise(draw_on(device), 9001)


def test_greedy_takes_the_first_of_equals(device):
    logits = np.zeros((3, 9001), np.float32)
    logits[1, [4000, 4001, 8000]] = 1
    logits[2, 9000] = 1
    assert draw_on(device)(logits, cases.params_for(3, temperature=0)).tolist() == [0, 4000, 9000]


def test_warming_up_compiles_all_that_any_batch_needs(compiled):
    vocab = 128256
    sampler = KernelSampler(torch.device("cpu"), 32, vocab)
    sampler.warm_up()
    assert len(compiled) == 3
    for rows, temperature in [(1, 0), (16, 0.7), (17, 1)]:
        sampler.sample(torch.empty(rows, vocab), cases.params_for(rows, temperature))
    assert len(compiled) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [32000, 50257, 256000])
def test_real_vocabularies(gpu, vocab):
    logits, params = cases.mixed_batch(vocab, repeats=8)
    assert draw_on(gpu)(logits, params).tolist() == sample(logits, params).tolist()


@pytest.mark.gpu
def test_draws_follow_the_exact_distribution(gpu):
    vocab, rows = 9001, 20000
    row = np.random.default_rng(0).normal(0, 2, vocab).astype(np.float32)
    logits, sampler = torch.tensor(row, device=gpu).repeat(rows, 1), TorchSampler(gpu, rows, vocab)
    for settings in cases.SETTINGS[1:]:
        tokens = sampler.sample(logits, cases.params_for(rows, *settings)).cpu().numpy()
        cases.check_distribution(tokens, cases.exact_probabilities(row, *settings))


@pytest.mark.gpu
def test_draws_are_independent(gpu):
    cases.check_draws_are_independent(draw_on(gpu), 60000)


@pytest.mark.gpu
def test_a_long_tail_of_unlikely_tokens_gets_its_share(gpu):
    """Each has a probability of 4e-9, which 24 bits of noise could not tell from 0 or from 6e-8."""
    vocab, rows, batches, share = 256000, 1000, 200, 1e-3
    logits = torch.full((rows, vocab), np.log(share / (1 - share) / (vocab - 1)), device=gpu)
    logits[:, 0] = 0
    sampler = TorchSampler(gpu, rows, vocab)
    drawn = [sampler.sample(logits, cases.params_for(rows, positions=batch)) for batch in range(batches)]
    expected = share * rows * batches
    assert torch.cat(drawn).count_nonzero().item() == pytest.approx(expected, abs=4 * expected**0.5)


@pytest.mark.gpu
def test_calls_queue_behind_a_busy_gpu_and_keep_their_own_params(gpu):
    batches = [cases.edited_batch(9001, seed) for seed in range(3)]
    sampler = TorchSampler(gpu, 8, 9001)
    sampler.warm_up()
    on_device = [torch.tensor(logits, device=gpu) for logits, _ in batches]
    torch.cuda._sleep(10**9)  # cycles
    busy = torch.cuda.Event()
    busy.record()
    drawn = [sampler.sample(logits, params) for logits, (_, params) in zip(on_device, batches, strict=True)]
    assert not busy.query()
    assert [tokens.tolist() for tokens in drawn] == [sample(*batch).tolist() for batch in batches]
