"""Projections and experts in every format, against float64."""

import pytest
import torch

from pipeline.backends.torch import experts, linear
from pipeline.backends.torch.experts import MoeLayer
from pipeline.backends.torch.linear import Linear
from pipeline.backends.torch.weights import RankWeights
from pipeline.kernels.launching import current_sm
from pipeline.spec.model import Experts
from tests.kernels.matrices import FORMATS, random_weight, worst_error

BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
CPU = torch.device("cpu")
MIXTURES = {
    "mixtral": Experts(4, 2),
    "unnormalised": Experts(6, 3, normalised=False),
    "gpt_oss": Experts(4, 2, alpha=1.702, beta=1.0, limit=0.8),
}


@pytest.fixture(autouse=True)
def kernels_on_any_device(monkeypatch):
    for module in (linear, experts):
        monkeypatch.setattr(module, "has_kernels", lambda x: x.dtype != torch.float32)


def projection(name, outputs, inputs, dtype, device):
    """Returns a `Linear` with a bias, and a function that does the same in float64."""
    weight, exact = random_weight(name, outputs, inputs, dtype, device)
    bias = torch.randn(outputs, device=device).to(dtype)
    return Linear([weight], bias, inputs, dtype), lambda x: x.double() @ exact.T + bias


def mixture(name, how, hidden, width, dtype, device):
    """Returns a `MoeLayer` with biases, and a function that does the same in float64, a token at a time."""
    fc, exact_fc = random_weight(name, how.count * 2 * width, hidden, dtype, device)
    proj, exact_proj = random_weight(name, how.count * hidden, width, dtype, device)
    router, router_bias = torch.randn(how.count, hidden, device=device) / 8, torch.randn(how.count, device=device)
    fc_bias, proj_bias = (torch.randn(len(each), device=device).to(dtype) / 4 for each in (exact_fc, exact_proj))

    def expected(token):
        probabilities = (router.double() @ token + router_bias).softmax(0)
        chosen = probabilities.argsort(descending=True)[: how.chosen].tolist()
        total = 0
        for expert in chosen:
            gate, up = (exact_fc.chunk(how.count)[expert] @ token + fc_bias.chunk(how.count)[expert]).chunk(2)
            if how.limit:
                gate, up = gate.clamp(-how.limit, how.limit), up.clamp(max=how.limit)
            wide = up / (1 + torch.exp(-how.alpha * up)) * (gate + how.beta)
            output = exact_proj.chunk(how.count)[expert] @ wide + proj_bias.chunk(how.count)[expert]
            total += probabilities[expert] * output
        return total / probabilities[chosen].sum() if how.normalised else total

    module = MoeLayer(how, router, router_bias, fc, fc_bias, proj, proj_bias, dtype)
    return module, lambda x: torch.stack([expected(token) for token in x.double()])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_at_odd_sizes(device, half, name):
    for dtype in {torch.float32, torch.float16, half}:
        module, expected = projection(name, 75, 203, dtype, device)
        for tokens in (3, 300):  # our kernel, then cuBLAS
            x = torch.randn(tokens, 203, device=device).to(dtype)
            assert worst_error(module(x), expected(x)) < BOUNDS[dtype]


@pytest.mark.parametrize("name", ["float", "int4"])
@pytest.mark.parametrize("tokens", [1, 13, 50, 130])
def test_long_rows_are_shared_among_programs_and_summed_the_same_way_each_time(device, half, name, tokens):
    module, expected = projection(name, 80, 2176, half, device)
    x = torch.randn(tokens, 2176, device=device).to(half)
    first = module(x)
    assert worst_error(first, expected(x)) < BOUNDS[half]
    for _ in range(200 if device.type == "cuda" else 1):
        assert torch.equal(module(x), first)


def test_rows_of_several_formats_lie_side_by_side(device, half, monkeypatch):
    monkeypatch.setattr(linear, "MAX_DEQUANTIZED_WEIGHTS", 128 * 256)
    parts = [random_weight(name, rows, 96, half, device) for name, rows in (("int4", 150), ("int8", 21), ("float", 8))]
    weights, exact = zip(*parts, strict=True)
    bias = torch.randn(179, device=device).to(half)
    for tokens in (2, 300):
        x = torch.randn(tokens, 96, device=device).to(half)
        found = Linear(list(weights), bias, 96, half)(x)
        assert worst_error(found, x.double() @ torch.cat(exact).T + bias) < BOUNDS[half]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_tokens_meet_fp8_weights_in_fp8(device, dtype):
    if current_sm() < 89:
        pytest.skip("needs sm89")
    weight, exact = random_weight("fp8", 256, 1000, dtype, device)
    bias = torch.randn(256, device=device).to(dtype)
    x = (torch.randn(300, 1000, device=device) * torch.logspace(-2, 2, 300, device=device)[:, None]).to(dtype)
    steps = x.float().abs().amax(1, keepdim=True) / 448
    rounded = (x / steps).to(torch.float8_e4m3fn).double() * steps
    assert worst_error(Linear([weight], bias, 1000, dtype)(x), rounded @ exact.T + bias) < 0.015


@pytest.mark.parametrize(
    ("name", "family", "tokens"),
    [
        ("float", "mixtral", 1),
        ("int4", "unnormalised", 3),
        ("mxfp4", "gpt_oss", 5),
        ("fp8", "mixtral", 40),
        ("int4_act_order", "mixtral", 2),
        pytest.param("int8", "gpt_oss", 600, marks=pytest.mark.long),
    ],
)
def test_experts(device, half, name, family, tokens):
    for dtype in (torch.float32, half):
        module, expected = mixture(name, MIXTURES[family], 144, 40, dtype, device)
        x = torch.randn(tokens, 144, device=device).to(dtype)
        assert worst_error(module(x), expected(x)) < 2 * BOUNDS[dtype]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
def test_a_token_of_nans_harms_no_other_that_shares_its_experts(device, half):
    module, expected = mixture("float", MIXTURES["unnormalised"], 32, 16, half, device)
    x = torch.randn(3, 32, device=device).to(half)
    x[0] = torch.nan
    found = module(x)
    assert found[0].isnan().all()
    assert worst_error(found[1:], expected(x[1:])) < 2 * BOUNDS[half]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_graph_of_warmed_up_products_compiles_nothing_and_follows_its_inputs(device, dtype, monkeypatch):
    first, expected_first = projection("int4", 256, 2048, dtype, device)
    second, expected_second = mixture("int8", MIXTURES["mixtral"], 256, 128, dtype, device)
    RankWeights({}, {"first": first}, {"second": second}).warm_up(300)
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **kernel: pytest.fail(kernel["repr"]))
    for tokens in (1, 7, 16, 48, 100, 300):
        x, graph = first.new_input(tokens), torch.cuda.CUDAGraph()
        second(first(x))
        with torch.cuda.graph(graph):
            between = first(x)
            out = second(between)
        x.normal_()
        graph.replay()
        assert worst_error(between, expected_first(x)) < BOUNDS[dtype]
        assert worst_error(out, expected_second(between)) < 2 * BOUNDS[dtype]


@pytest.mark.parametrize("name", ["float", "fp8", "int4"])
def test_products_compile_and_fit(compiled, name, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", lambda *arguments, **options: None)
    module, _ = projection(name, 256, 2048, torch.bfloat16, CPU)
    for tokens in (1, 16, 32, 64, 128, 256, 512):
        module(module.new_input(tokens))
    variants = len(compiled)
    for tokens in (2, 7, 9, 17, 33, 100, 129, 500):
        module(module.new_input(tokens))
    assert len(compiled) == variants


@pytest.mark.parametrize(("name", "dtype"), [("mxfp4", torch.float16), ("int8_groups", torch.bfloat16)])
def test_experts_compile_and_fit(compiled, name, dtype):
    module, _ = mixture(name, MIXTURES["gpt_oss"], 256, 256, dtype, CPU)
    for tokens in (1, 512):
        module(module.new_input(tokens))
    assert {kernel.name for kernel in compiled} == {
        "_choose_experts",
        "_group_by_expert",
        "_matmul",
        "_swiglu",
        "_combine_expert_outputs",
    }
