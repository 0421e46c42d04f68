"""One request's NaN reaches no other request.

On an engine with contiguous slots, a NaN spoils its whole step, so nothing that the step wrote is reused. On a paged
engine, the tokens before a NaN stay sound.
"""

import math

import numpy as np
import pytest
from msgspec.structs import replace

import pipeline
from pipeline.runtime.contiguous.prefixes import PrefixReusePolicy
from pipeline.spec.work import ScoreRequest
from tests import tiny
from tests.backends.tensorrt.test_tensorrt import gpus as gpus
from tests.runtime import toy
from tests.runtime.test_scheduler import MODEL, plain

PREFIX = list(range(100, 140))
OVERFLOWS = 77
KINDS = {
    "greedy": {},
    "sampled": {"temperature": 0.8},
    "grammar": {"temperature": 0.8, "json_schema": {"type": "integer"}},
    "beams": {"num_beams": 2},
}


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    model = tiny.native(tmp_path_factory.mktemp("spoilt"), "llama")
    model.model.get_input_embeddings().weight.data[OVERFLOWS] = math.nan
    model.model.save_pretrained(model.path)
    return model


def answer(engine, prompt):
    """Returns four greedy tokens, and how many of the prompt's were reused."""
    ((_, generated),) = engine._ranks.answers([plain(prompt, 4)])
    return generated.token_ids, generated.cached_tokens


def assert_healthy_requests_are_spared(model, *overrides, num_reused_before_nan=0):
    limits = ["dtype=float32", "limits.max_seq_len=128", "limits.max_batch_size=3", "limits.max_beam_width=2"]
    with pipeline.load([model.override, *limits, *overrides]) as engine:
        assert math.isnan(engine.score([[*PREFIX, OVERFLOWS, 5]])[0].logprobs[-1])
        assert engine.generate([[*PREFIX, 6]], max_new_tokens=4)[0].token_ids == model.generate([*PREFIX, 6], 4)
        for first, settings in enumerate(KINDS.values(), 10):
            bad, good = [first, *PREFIX, OVERFLOWS], [first, *PREFIX, 6]
            engine.generate([bad], max_new_tokens=3, **settings)
            assert answer(engine, good) == (model.generate(good, 4, eos_token_id=None), num_reused_before_nan)
            healthy = [first + 10, *PREFIX]
            engine.generate([healthy], max_new_tokens=3, **settings)
            assert answer(engine, healthy) == (model.generate(healthy, 4, eos_token_id=None), len(healthy) - 1)
        _, beside = engine.generate([[9, *PREFIX, OVERFLOWS], [9, *PREFIX, 6]], max_new_tokens=4)
        assert beside.token_ids == model.generate([9, *PREFIX, 6], 4)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tp1", "tp2pp2"])
def test_on_numba(spoilt, layout):
    words = ["backend=numba", f"parallel={layout}"]
    assert_healthy_requests_are_spared(spoilt, *words, num_reused_before_nan=1 + len(PREFIX))


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "int8", "int4"])
def test_numba_reports_a_nan_and_leaves_none_in_a_block_that_is_used_again(spoilt, dtype):
    words = [spoilt.override, "backend=numba", f"dtype={dtype}", "limits.max_seq_len=64", "limits.max_batch_size=1"]
    with pipeline.load([*words, "prefix_reuse=false"]) as engine:
        (before,) = engine.score([PREFIX[:5]])
        (scored,) = engine.score([[5, 6, OVERFLOWS, *PREFIX]])
        (after,) = engine.score([PREFIX[:5]])
    assert np.isnan(scored.logprobs).tolist() == [False] * 2 + [True] * len(PREFIX)
    assert after.logprobs == before.logprobs


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tp1", "tp2pp2"])
def test_on_onnx_runtime(spoilt, layout):
    assert_healthy_requests_are_spared(spoilt, "backend=onnxruntime", f"parallel={layout}")


@pytest.mark.long
@pytest.mark.parametrize(("layout", "num_gpus"), [("tp1", 1), ("tp2pp2", 4)])
def test_on_tensorrt(gpus, spoilt, layout, num_gpus):
    gpus(num_gpus)
    assert_healthy_requests_are_spared(spoilt, "backend=tensorrt", f"parallel={layout}")


@pytest.mark.parametrize("token", [0, 3])
@pytest.mark.parametrize(
    ("best_logit", "num_reused"), [(1.5, 5), (np.nan, 0), (-np.inf, 0), (np.finfo(np.float32).min, 0)]
)
def test_a_step_that_the_executor_samples_is_judged_by_its_best_logit_not_its_token(token, best_logit, num_reused):
    """A GPU's maximum over a row of NaN may be NaN, or the value that the maximum started from."""
    engine = toy.Engine(MODEL, reuse=PrefixReusePolicy(toy.MAX_SEQ_LEN), samples=True)
    forward = engine.executor.forward

    def forward_with_best_logit(step):
        pairs = forward(step)
        if step.sampling:
            pairs[..., 0] = best_logit
        return pairs

    engine.executor.forward = forward_with_best_logit
    sampled = plain((1, 2, 3, 4, 5), 1, temperature=0.8)
    sampled = replace(sampled, generation=replace(sampled.generation, logit_bias={str(token): 100}))
    assert engine.answer(sampled).token_ids == (token,)
    assert engine.answer(plain((1, 2, 3, 4, 5, 6), 1)).cached_tokens == num_reused


@pytest.mark.parametrize("cancelled", [False, True])
def test_the_chunks_before_a_nan_are_still_reused(monkeypatch, cancelled):
    engine = toy.Engine(MODEL, batch=2, chunk=4, reuse=PrefixReusePolicy(4))
    forward = engine.executor.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            engine.executor, "forward", lambda step: forward(step) * (np.nan if step.num_cached_tokens[0] >= 4 else 1)
        )
        engine.scheduler.submit(1, ScoreRequest((1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 5), start=1))
        engine.scheduler.step()
        engine.scheduler.step()
        if cancelled:
            engine.scheduler.cancel(1)
        engine.drain()
    assert engine.answer(plain((1, 2, 3, 4, 5, 6, 1, 2, 6), 2)).cached_tokens == 4
