"""What an engine's folder holds, and what is loaded from it, against transformers' modules."""

import errno
import shutil
from pathlib import Path

import pytest
import torch

import pipeline
from pipeline.backends.torch import builder
from pipeline.backends.torch.formats import quantize_weight
from pipeline.backends.torch.memory import weight_bytes
from pipeline.backends.torch.weights import load_weights
from pipeline.models.sharding import shards
from tests import tiny
from tests.kernels.matrices import worst_error
from tests.quant.publishers import SCHEMES, publish
from tests.quant.test_published_experts import published as published

CPU = ["backend=torch", "hardware=cpu", "limits.max_seq_len=128"]
LAYER = "transformer.layers.1"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """At tp2 a rank has a group and a half of attention's channels, and two and a half of the MLP's."""
    shape = {"intermediate_size": 160, "num_hidden_layers": 2, "mlp_bias": True}
    return tiny.native(tmp_path_factory.mktemp("base"), "llama", **shape)


@pytest.fixture
def build(cli):
    def call(model, *overrides):
        cli("build", model.override, *CPU, *overrides)
        plan = pipeline.plan([model.override, *CPU, *overrides])
        return plan.engine, Path(plan.stages["build"].path)

    return call


def loaded(engine, folder):
    """Returns each rank's weights, having checked that they take the memory that was forecast."""
    ranks = []
    for shard in shards(engine.model, engine.parallel):
        ranks.append(load_weights(engine, shard, folder, torch.device("cpu")))
        held = sum(-(-tensor.nbytes // 512) * 512 for tensor in tensors_in(ranks[-1]))
        packing = engine.checkpoint.packing
        # A plan cannot know how a publisher's order of the inputs falls on the ranks.
        assert weight_bytes(engine, shard) == pytest.approx(held, rel=0.05 if packing and packing.reordered else 0.01)
    return ranks


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for each in value for tensor in tensors_in(each)] if isinstance(value, list | tuple) else []


def assert_same_mlp(ranks, model):
    x, total = torch.randn(5, model.config.hidden_size), 0
    for rank in ranks:
        if f"{LAYER}.mlp" in rank.experts:
            total += rank.experts[f"{LAYER}.mlp"](x)
        else:
            gate, activated = rank.linears[f"{LAYER}.mlp.fc"](x).chunk(2, dim=1)
            total += rank.linears[f"{LAYER}.mlp.proj"](gate * torch.nn.functional.silu(activated))
    with torch.no_grad():
        expected = model.model.layers[1].mlp(x[None])
    expected = expected[0] if isinstance(expected, tuple) else expected
    assert worst_error(total, expected[0]) < 1e-5


@pytest.mark.sample("gptq_act_order|fp8_blocks")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_published_model_keeps_its_weights_on_two_ranks(base, build, tmp_path, scheme):
    model = publish(base, tmp_path / "model", scheme)
    ranks = loaded(*build(model, "parallel=tp2", "dtype.compute=float32"))
    assert_same_mlp(ranks, model.model)
    dense = model.model.model.layers[1].self_attn.o_proj
    x = torch.randn(5, dense.in_features)
    projections = [rank.linears[f"{LAYER}.attention.dense"] for rank in ranks]
    shares = x.split([each.in_features for each in projections], dim=1)
    assert worst_error(sum(each(share) for each, share in zip(projections, shares, strict=True)), dense(x)) < 1e-5


@pytest.mark.sample("mxfp4")
@pytest.mark.parametrize("scheme", ["mxfp4", "awq", "gptq_act_order", "fp8_blocks", "fp8_channels"])
def test_published_experts_on_two_ranks(published, build, scheme):
    model = published(scheme)
    assert_same_mlp(loaded(*build(model, "parallel=tp2", "dtype.compute=float32")), model.model)


@pytest.mark.parametrize(("dtype", "widths"), [("int4", (4, 4, 8)), ("int8", (8, 8, 8)), ("fp8", (8, 8, 8))])
def test_the_build_rounds_as_the_reference_does_and_needs_no_checkpoint_afterwards(
    base, build, monkeypatch, dtype, widths
):
    monkeypatch.setattr(builder, "_WEIGHTS_PER_PIECE", 1000)
    engine, folder = build(base, f"dtype={dtype}", "dtype.compute=float32", "dtype.group_size=64")
    shutil.rmtree(folder.parents[1] / "checkpoints")
    (rank,) = loaded(engine, folder)
    attention, expected = base.model.model.layers[1].self_attn, []
    for module, bits in zip((attention.q_proj, attention.k_proj, attention.v_proj), widths, strict=True):
        rounded = quantize_weight(module.weight.detach().numpy(), bits, engine.quantization, "float32")
        expected.append(torch.from_numpy(rounded.dequantized()[:, : module.in_features]))
    found = rank.linears[f"{LAYER}.attention.qkv"](torch.eye(engine.model.hidden_size))
    assert torch.equal(found.T, torch.cat(expected))


@pytest.mark.long
def test_workers_write_the_same_files_as_one_process(family, build, monkeypatch):
    _, alone = build(family("qwen3_moe"), "dtype=int4", "parallel=tp2")
    monkeypatch.setattr(builder, "_WEIGHTS_PER_WORKER", 1)
    monkeypatch.setattr(builder, "host_cores", lambda: 3)
    monkeypatch.setattr(builder, "_write_quantized", None)
    engine, shared = build(family("qwen3_moe"), "dtype=int4", "parallel=tp2", "cache_dir=other")
    files = [file.relative_to(alone) for file in alone.glob("rank*/*")]
    assert len(files) == 2 * (engine.model.num_layers + 1)
    assert all((alone / file).read_bytes() == (shared / file).read_bytes() for file in files)
    loaded(engine, shared)


@pytest.mark.parametrize("links", [True, False])
def test_an_unquantized_engine_is_a_link_to_the_checkpoint_or_else_a_copy(base, build, monkeypatch, links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no hard links here")

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    engine, folder = build(base, "dtype=float32")
    assert (folder / "rank0/weights.safetensors").stat().st_nlink == 1 + links
    shutil.rmtree(folder.parents[1] / "checkpoints")
    assert_same_mlp(loaded(engine, folder), base.model)
