"""The norm, activation and rotary kernels, against PyTorch in float64."""

import pytest
import torch
from torch.nn import functional

from pipeline.kernels import fusions

ACTIVATIONS = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": lambda x: functional.gelu(x, approximate="tanh"),
}


def assert_rounded_from(actual, exact):
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=eps, atol=1e-4)


@pytest.mark.parametrize("width", [24, 4100])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_norm_adds_the_residual_first(device, half, width, has_bias):
    x, residual = (300 * torch.randn(2, 3, width, device=device) + 100).to(half)  # float16 cannot hold their squares
    weight, bias = torch.randn(2, width, device=device).to(half)
    total = x + residual
    if has_bias:
        expected = functional.layer_norm(total.double(), [width], weight.double(), bias.double(), 1e-5)
    else:
        expected = functional.rms_norm(total.double(), [width], weight.double(), 1e-5)
    out = torch.full_like(x, torch.nan)
    fusions.norm(x, out, weight, bias if has_bias else None, 1e-5, residual)
    assert torch.equal(x, total)
    assert_rounded_from(out, expected)


def test_heads_are_normalized_apart_and_in_place(device, half):
    qkv = torch.randn(3, 5 * 24, device=device).to(half)
    weight = torch.randn(24, device=device).to(half)
    expected = qkv.double()
    expected[:, 24:72] = functional.rms_norm(expected[:, 24:72].view(3, 2, 24), [24], weight.double(), 1e-6).flatten(1)
    fusions.norm(qkv[:, 24:72], qkv[:, 24:72], weight, None, 1e-6)
    assert_rounded_from(qkv, expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, half, name):
    x = (4 * torch.randn(2, 2 * 1100, device=device)).to(half)
    x[0, :4] = torch.tensor([-200, 200, 0, -1e-4])
    gate, rest = x.double().chunk(2, 1)
    assert_rounded_from(fusions.activate(x, name, gated=False), ACTIVATIONS[name](x.double()))
    assert_rounded_from(fusions.activate(x, name, gated=True), gate * ACTIVATIONS[name](rest))


def rotation_inputs(device, dtype, size, pairs):
    """Returns the arguments for three tokens of 9 query heads and 3 KV heads. The last token is padding."""
    qkv = torch.randn(3, 15 * size, device=device).to(dtype)
    caches = torch.zeros(2, 4, 3, 16, size, dtype=dtype, device=device)
    slots, rows = torch.tensor([[37, 2, -1], [5, 9, 0]], dtype=torch.int32, device=device)
    angles = 6 * torch.rand(10, pairs, device=device)
    return qkv, *caches, slots, (angles.cos(), angles.sin()), rows


@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (24, 5)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation_is_a_complex_product_and_padding_is_not_stored(device, half, size, pairs, interleaved):
    qkv, keys, values, _, (cos, sin), rows = arguments = rotation_inputs(device, half, size, pairs)
    expected = qkv.double().view(3, 15, size)
    real, imaginary = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        real, imaginary = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    turned = torch.complex(expected[:, :12, real], expected[:, :12, imaginary]) * torch.complex(cos, sin)[rows, None]
    expected[:, :12, real], expected[:, :12, imaginary] = turned.real, turned.imag
    expected_caches = torch.zeros(2, *keys.shape, dtype=torch.float64, device=device)
    expected_caches[:, 2, :, 5] = expected[0, 9:].view(2, 3, size)
    expected_caches[:, 0, :, 2] = expected[1, 9:].view(2, 3, size)

    fusions.rotate_and_store(*arguments, interleaved=interleaved)
    assert_rounded_from(qkv.view(3, 15, size)[:, :9], expected[:, :9])
    assert_rounded_from(torch.stack([keys, values]), expected_caches)


def test_a_value_is_stored_as_zero_where_its_key_is_nan(device, half):
    qkv, keys, values, *_ = arguments = rotation_inputs(device, half, 24, 5)
    heads = qkv.view(3, 15, 24)
    heads[0] = heads[1, 12:] = torch.nan
    fusions.rotate_and_store(*arguments, interleaved=False)
    assert keys[2, :, 5].isnan().all()
    assert not values[2, :, 5].any()
    assert values[0, :, 2].isnan().all()  # its key is a number, so nothing else would show the fault


def test_fusions_compile_once_for_any_number_of_tokens(compiled):
    for tokens in (1, 16, 37):
        x = torch.zeros(tokens, 4096, dtype=torch.bfloat16)
        fusions.norm(x, x, x[0], x[0], 1e-5, x)
        for name in ACTIVATIONS:
            fusions.activate(x, name, gated=True)
    fusions.rotate_and_store(*rotation_inputs("cpu", torch.bfloat16, 128, 64), interleaved=False)
    assert len(compiled) == 2 + len(ACTIVATIONS)
