"""Agreement from an engine's top log probabilities, against torch's own KL and against engines with known faults."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pipeline
from pipeline.evaluation.checks.agreement import logits, top_logprobs
from pipeline.spec.record import Completion
from pipeline.spec.work import Likelihood, ScoreOutput
from tests import tiny
from tests.models.test_adapters import adapt


def likelihoods(logprobs, token_ids, num_top):
    best = logprobs.topk(num_top)
    tops = [tuple(zip(*row, strict=True)) for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)]
    return [Likelihood(row[token].item(), top) for row, token, top in zip(logprobs, token_ids, tops, strict=True)]


def compare(engine_logprobs, reference, token_ids, num_top):
    table = top_logprobs.as_table(token_ids, likelihoods(engine_logprobs, token_ids, num_top), num_top)
    return top_logprobs.compare_positions(table, reference.numpy())


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_the_kl_is_that_of_the_listed_tokens_and_one_bucket_for_the_rest():
    reference = 2 * noise(6, 50)
    expected = reference.log_softmax(1)
    engine = (reference + noise(6, 50, seed=1)).log_softmax(1)
    token_ids = [*engine[:3].argmax(1).tolist(), *engine[3:].argmin(1).tolist()]
    agrees, kl, errors = compare(engine, reference, token_ids, 5)

    for position, token_id in enumerate(token_ids):
        listed = list({*engine[position].topk(5).indices.tolist(), token_id})
        theirs = expected[position, listed].exp()
        ours = engine[position, listed].exp()
        buckets = [torch.cat([probs, 1 - probs.sum(0, keepdim=True)]) for probs in (theirs, ours)]
        exact = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, buckets))
        assert kl[position] == pytest.approx(exact.item(), abs=1e-3)
        assert errors[position] == pytest.approx((expected - engine)[position, listed].abs().max().item())
    assert agrees.tolist() == (engine.argmax(1) == reference.argmax(1)).tolist()

    whole = torch.nn.functional.kl_div(engine, expected.exp(), reduction="none").sum(1).numpy()
    assert (kl < whole).all()
    np.testing.assert_allclose(compare(engine, reference, token_ids, 50)[1], whole, rtol=1e-6)


@pytest.mark.parametrize("bias", [-3e-5, 0, 3e-5])
@pytest.mark.parametrize("lead", [5, 20, 25, 30, 2000])
def test_a_remainder_that_is_lost_in_rounding_adds_nothing(lead, bias):
    reference = noise(4, 5000)
    reference[:, 7] += lead
    engine = (reference.log_softmax(1) + bias).float()
    agrees, kl, _ = compare(engine, reference, [7, 7, 8, 9], 20)
    assert agrees.all()
    assert (kl < 1e-7).all()


def test_an_engine_that_is_sure_of_the_wrong_token_has_a_large_kl():
    reference = noise(1, 5000)
    engine = reference.clone()
    engine[0, 7] += 2000
    agrees, kl, _ = compare(engine.log_softmax(1), reference, [7], 1)
    assert not agrees[0]
    assert 5 < kl[0] < np.inf


def test_nan_agrees_with_nothing():
    reference = noise(1, 50)
    top = ((reference.argmax().item(), np.nan),)
    table = top_logprobs.as_table([3], [Likelihood(np.nan, top)], 5)
    agrees, kl, error = top_logprobs.compare_positions(table, reference.numpy())[:, 0]
    assert not agrees
    assert np.isnan([kl, error]).all()


def failed_metrics(engine, reference, dtype, scratch):
    """The metrics that miss the default bounds of backend=vllm, if its server computes as `engine` does."""
    plan = pipeline.plan([reference.override, "backend=vllm", "hardware=h100", f"dtype={dtype}"])
    parity = plan.evaluation.parity
    rows = []
    for index, prompt in enumerate(plan.prompts):
        answer = reference.generate(prompt.token_ids, 4)
        rows.append(Completion(index, prompt.content, prompt.token_ids, answer, "", "length"))
    samples = logits.sample_requests(rows, parity)
    served = copy.deepcopy(engine.model).to(getattr(torch, dtype))

    def answers(requests):
        for index, request in enumerate(requests):
            assert not request.keep_logits
            scores = served(input_ids=torch.tensor([request.token_ids])).logits[0, request.start - 1 : -1]
            scored = likelihoods(scores.float().log_softmax(1), request.token_ids[request.start :], 20)
            yield index, ScoreOutput((), greedy=False, likelihoods=tuple(scored))

    logits.save_engine_logits(SimpleNamespace(answers=answers), samples, None, scratch)
    files = [scratch / f"reference{index}.npy" for index in range(len(samples))]
    for file, sample in zip(files, samples, strict=True):
        np.save(file, reference.logits(sample.token_ids)[sample.start - 1 : -1])
    metrics = logits.compare_logits(scratch, files, top_only=True)
    return {verdict.metric for verdict in logits.parity_verdicts(metrics, parity) if not verdict.passed}


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "weight_error"), [("float32", 0.01), ("bfloat16", 0.5)])
def test_each_fault_fails_the_default_bounds(llama, tmp_path, dtype, weight_error):
    assert failed_metrics(llama, llama, dtype, tmp_path) == set()

    perturbed = copy.deepcopy(llama)
    weight = perturbed.model.model.layers[1].mlp.down_proj.weight.data
    weight *= 1 + weight_error * noise(*weight.shape)
    assert "kl" in failed_metrics(perturbed, llama, dtype, tmp_path)

    wrong_rope = tiny.native(tmp_path / "rope", "llama", rope_parameters={"rope_type": "default", "rope_theta": 2e4})
    assert "kl" in failed_metrics(wrong_rope, llama, dtype, tmp_path)

    adapted = tiny.Tiny(llama.path, adapt(llama, tmp_path / "adapter", target_modules=["q_proj", "v_proj"]).model)
    assert "kl" in failed_metrics(llama, adapted, dtype, tmp_path)
