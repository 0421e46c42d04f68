"""Each format of weights, and wide and long models, against transformers. tests/models has every family."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.evaluation.reference.rounding import round_weights
from tests import tiny
from tests.backends.numba.engines import built, matrix_formats, rounded_to
from tests.backends.numba.steps import TOKENS, assert_same_bits, chunked_logits, open_executor, sample_logits
from tests.quant.publishers import SCHEMES, Awq, Compressed, Gptq, publish

STOPS = [1, 2, 5, 18, 47, 48, 49, 50]
LONG_STOPS = [1, 127, 128, 129, 130, 255, 258, 514, 515, 640, 641, 660, 661]
# Rounding the activations to int8 moves a tiny model's logits by about 0.01. A misplaced scale moves them by 0.1.
INT8_ERROR = 0.03


def errors(plan, reference, stops=STOPS):
    """Returns the relative error of the logits at the end of each chunk."""
    token_ids = TOKENS[: stops[-1]]
    actual = chunked_logits(open_executor(plan, threads=2), token_ids, stops)
    expected = reference.logits(token_ids)[np.array(stops) - 1]
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def with_rounded_weights(model, plan):
    """Returns a copy of the model whose weights are rounded as the engine's are."""
    rounded = copy.deepcopy(model.model)
    round_weights(rounded, plan.engine, plan.engine.quantization)
    return tiny.Tiny(model.path, rounded)


def engine_bytes(plan):
    return sum(file.stat().st_size for file in Path(plan.stages["build"].path).glob("rank0/*"))


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """No width is a multiple of a vector, a panel or a group, and a row has more than one group of any size."""
    shape = {"hidden_size": 270, "intermediate_size": 531, "head_dim": 18, "num_hidden_layers": 2}
    return tiny.native(
        tmp_path_factory.mktemp("odd"), "llama", spread=0.04, mlp_bias=True, attention_bias=True, **shape
    )


@pytest.mark.parametrize(
    ("dtype", "stored_as", "bits"), [(torch.bfloat16, "bfloat12", 12), (torch.float16, "float16", 16)], ids=str
)
def test_weights_take_fewer_bits_only_where_that_loses_nothing(tmp_path, dtype, stored_as, bits):
    model = rounded_to(dtype, tiny.native(tmp_path / "model", "llama"))
    narrow = built(model, "dtype=float32")
    assert matrix_formats(narrow) == {stored_as}
    assert errors(narrow, model).max() < 1e-4
    assert engine_bytes(narrow) < 0.6 * 4 * model.model.num_parameters()

    head = model.model.lm_head.weight.data
    head[-1, -1] = torch.nextafter(head[-1, -1], torch.tensor(9.0))
    model.model.save_pretrained(model.path)
    wider = built(model, "dtype=float32")
    assert engine_bytes(wider) - engine_bytes(narrow) == pytest.approx((32 - bits) / 8 * head.numel(), rel=0.1)
    assert_same_bits(sample_logits(wider)[:, :-1], sample_logits(narrow)[:, :-1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_dtype_rounds_the_weights_and_nothing_else(tmp_path, dtype):
    model = tiny.native(tmp_path / "model", "llama")
    plan = built(model, f"dtype={dtype}")
    assert errors(plan, model).max() > 1e-3
    assert errors(plan, rounded_to(getattr(torch, dtype), model)).max() < 1e-4


@pytest.mark.parametrize("group_size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(("dtype", "method"), [("int8", "round"), ("int4", "round"), ("int4", "search")])
@pytest.mark.sample("int8-round-16|search-128")
def test_each_group_size_and_method(odd, dtype, method, group_size):
    plan = built(odd, f"dtype={dtype}", f"dtype.method={method}", f"dtype.group_size={group_size}")
    assert errors(plan, with_rounded_weights(odd, plan)).max() < INT8_ERROR


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("name", tiny.VARIED)
def test_the_varied_families_in_integers(tmp_path, name, dtype):
    """The median is compared, since rounding the activations may change a token's experts."""
    model = tiny.VARIED[name](tmp_path / "model", spread=0.06)
    plan = built(model, f"dtype={dtype}")
    assert np.median(errors(plan, with_rounded_weights(model, plan))) < INT8_ERROR


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    shape = {"hidden_size": 288, "intermediate_size": 416, "num_hidden_layers": 2}
    return tiny.native(tmp_path_factory.mktemp("base"), "llama", spread=0.04, mlp_bias=True, **shape)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.sample("gptq_act_order")
def test_each_published_format(base, tmp_path, scheme):
    model = publish(base, tmp_path / "model", scheme)
    bound = 1e-5 if scheme.startswith("fp8") else INT8_ERROR
    assert errors(built(model), model).max() < bound


@pytest.mark.long
@pytest.mark.parametrize(
    "scheme",
    [
        Compressed(4, 128, symmetric=False),
        Compressed(4, 24, symmetric=False),
        Compressed(8, 8),
        Compressed(8, None),
        Compressed(4, 48, symmetric=False, reordered=True),
    ],
    ids=repr,
)
def test_published_groups_that_divide_no_width(odd, tmp_path, scheme):
    model = publish(odd, tmp_path / "model", scheme)
    assert errors(built(model), model).max() < INT8_ERROR


@pytest.mark.long
@pytest.mark.parametrize("scheme", [Gptq(8, symmetric=False, reordered=True), Awq()], ids=repr)
@pytest.mark.parametrize("kept", ["k_proj", "gate_proj"])
def test_a_float_matrix_among_the_packed_ones_that_it_is_joined_to(base, tmp_path, scheme, kept):
    model = publish(base, tmp_path / "model", scheme, lambda name: "_proj" in name and kept not in name)
    assert errors(built(model), model).max() < INT8_ERROR


WIDE_MODELS = {
    "llama": {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 5632},
    "qwen2": {"hidden_size": 896, "num_attention_heads": 14, "use_sliding_window": True, "sliding_window": 300},
    "mistral": {"hidden_size": 512, "num_attention_heads": 64, "num_key_value_heads": 1, "sliding_window": 128},
    "gemma2": {"hidden_size": 576, "head_dim": 256, "sliding_window": 200, "attn_logit_softcapping": 50.0},
    "phi3": {"hidden_size": 480, "num_key_value_heads": 6, "sliding_window": 129},
    "gpt_oss": {"hidden_size": 360, "head_dim": 64, "sliding_window": 128, "num_local_experts": 32},
}


@pytest.mark.parametrize("name", WIDE_MODELS)
@pytest.mark.sample("phi3")
def test_real_widths_and_windows_over_many_chunks_of_keys(tmp_path, name):
    shape = WIDE_MODELS[name] | {"num_hidden_layers": 1 if name == "llama" else 2}
    if name == "qwen2":
        shape["max_window_layers"] = 1
    model = tiny.native(tmp_path / "model", name, spread=1.5 / shape["hidden_size"] ** 0.5, **shape)
    assert errors(built(model, "limits.max_seq_len=661"), model, LONG_STOPS).max() < 1e-4
