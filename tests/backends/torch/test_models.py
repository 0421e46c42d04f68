"""Every family, dtype and published format on the torch backend, against transformers."""

from contextlib import ExitStack
from copy import deepcopy

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import pipeline
from pipeline.evaluation.reference import ReferenceQuery
from pipeline.spec.work import ScoreRequest
from tests import tiny
from tests.evaluation.test_layers import outputs, request_for
from tests.models.test_families import LONG, assert_matches
from tests.models.test_varied_families import assert_switches, longrope
from tests.quant.publishers import SCHEMES
from tests.quant.test_published import base as base
from tests.quant.test_published import error
from tests.quant.test_published import published as published
from tests.quant.test_published_experts import published as published_mixture  # noqa: F401 - a fixture
from tests.quant.test_quantization import errors

pytestmark = pytest.mark.usefixtures("rank_here")
EXACT = ("dtype=float32", "limits.max_seq_len=330")


@pytest.mark.parametrize("name", tiny.EVERY_FAMILY)
@pytest.mark.sample("cpu-(llama|baichuan2_13b|gpt_oss)$")
def test_family_matches_its_reference(torch_backend, family, name):
    assert_matches(family(name), *torch_backend, *EXACT)


@pytest.mark.long
def test_longrope_changes_its_factors_with_each_sequences_length(torch_backend, tmp_path):
    assert_switches(longrope(tmp_path), *torch_backend, *EXACT)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: tiny.native(path, "llama", head_dim=10, num_key_value_heads=1),
        lambda path: tiny.native(path, "gpt2", seed=1, n_embd=90, scale_attn_by_inverse_layer_idx=True),
    ],
    ids=["10", "15"],
)
@pytest.mark.long
def test_odd_head_sizes(torch_backend, tmp_path, make):
    assert_matches(make(tmp_path), *torch_backend, *EXACT)


def distance(logits, model):
    """Returns the median relative error of a position of LONG. Rounding changes the experts of a few."""
    expected = model.logits(LONG)[:-1]
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


def assert_near(model, most, *overrides):
    """Unrelated logits would be 1.4 apart, and a token picked by chance 3 standard deviations behind the best."""
    with pipeline.load([model.override, "limits.max_seq_len=330", *overrides]) as engine:
        (scored,) = engine.score([LONG], logits=True)
        rows = engine.generate([LONG[:1], LONG[:40], LONG], max_new_tokens=24, ignore_eos=True)
    assert 1e-5 < distance(scored.logits, model) < most
    behind = []
    for row in rows:
        logits = model.logits(row.prompt_token_ids + row.token_ids[:-1])[-24:]
        behind += list((logits.max(axis=1) - logits[range(24), row.token_ids]) / logits.std(axis=1))
    assert np.mean(behind) < most


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", "float16"),
        ("llama", "bfloat16"),
        ("baichuan1_13b", "float16"),
        ("gemma2", "bfloat16"),
        ("gpt_oss", "bfloat16"),
        ("gpt2", "float16"),
    ],
)
@pytest.mark.sample("cpu-llama-float16")
def test_16_bits_lose_no_more_than_they_do_in_transformers(torch_backend, family, name, dtype):
    model = family(name)
    request = request_for(
        model, {"logits.npy": ReferenceQuery.of_sample([ScoreRequest(LONG)])}, "hardware=cpu", "backend=onnxruntime"
    )
    (theirs,) = outputs(replace(request, dtype=dtype, num_layers=0))
    assert_near(model, 1.25 * distance(theirs, model), *torch_backend, f"dtype={dtype}")


@pytest.mark.long
def test_int8_stays_near_the_reference(torch_backend, llama):
    assert_near(llama, 0.06, *torch_backend, "dtype=int8")


def in_fp8(rows):
    scales = rows.abs().amax(dim=-1, keepdim=True) / 448
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.long
def test_fp8_loses_no_more_than_rounding_the_activations_does_in_transformers(torch_backend, llama):
    """Both start from weights in FP8. A GPU rounds the activations of a long step too, and a CPU never does."""
    rounded = tiny.Tiny(llama.path, deepcopy(llama.model))
    linears = [module for name, module in rounded.model.named_modules() if name.endswith(("_proj", "lm_head"))]
    for linear in linears:
        linear.weight.data = in_fp8(linear.weight.data.half().float())
    with ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_pre_hook(lambda _, inputs: in_fp8(inputs[0])))
        theirs = rounded.logits(LONG)[:-1]
    assert_near(rounded, 1.25 * distance(theirs, rounded), *torch_backend, "dtype=fp8", "dtype.compute=float16")


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama_tied", "int4"), ("gpt2", "int8"), ("llama", "fp8"), ("mixtral", "int4")]
)
@pytest.mark.long
def test_a_quantized_engine_equals_the_reference_with_its_weights_rounded_alike(torch_backend, family, name, dtype):
    from_float, from_rounded = errors(family(name), *torch_backend, f"dtype={dtype}", "dtype.compute=float32")
    assert from_rounded < 1e-4 < 5e-3 < from_float


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.sample("cpu-awq")
def test_a_published_format_is_exact(torch_backend, published, scheme):
    assert error(published(scheme), *torch_backend, "dtype.compute=float32") < 1e-4


@pytest.mark.parametrize("scheme", ["mxfp4", "awq", "w8a16", "fp8_blocks", "gptq_act_order"])
@pytest.mark.long
def test_a_published_mixture_is_exact(torch_backend, published_mixture, scheme):  # noqa: F811
    assert error(published_mixture(scheme), *torch_backend, "dtype.compute=float32") < 1e-4


@pytest.mark.parametrize("scheme", ["gptq_act_order", "awq", "w8a8", "fp8_blocks"])
@pytest.mark.long
def test_a_published_format_in_16_bits(torch_backend, published, scheme):
    """A GPU multiplies packed weights in kernels that float32 does not reach."""
    assert_near(published(scheme), 0.01, *torch_backend, "dtype.compute=float16")
