"""Models that are published already quantized."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.models import load_reference
from pipeline.models.parts import Part
from pipeline.models.published import open_weights
from pipeline.quant import QuantizedMatrix, with_positive_scales
from tests import tiny
from tests.backends.tensorrt.test_tensorrt import gpus as gpus
from tests.models.test_adapters import adapt
from tests.models.test_families import CPU_BACKENDS, LONG
from tests.problems import only_problem
from tests.quant.publishers import SCHEMES, Gptq, publish

ON_A_GPU = ["backend=tensorrt", "dtype.compute=float32"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """At tp2 a rank has a group and a half of attention's channels, and two and a half of the MLP's."""
    return tiny.native(
        tmp_path_factory.mktemp("base"), "llama", intermediate_size=160, num_hidden_layers=2, mlp_bias=True
    )


@pytest.fixture(scope="module")
def published(base, tmp_path_factory):
    return cache(lambda scheme: publish(base, tmp_path_factory.mktemp(scheme) / "model", scheme))


def error(model, *overrides, over=np.mean):
    with pipeline.load([model.override, "limits.max_seq_len=64", *overrides]) as engine:
        (scored,) = engine.score([LONG[:48]], logits=True)
    expected = model.logits(LONG[:48])[:-1]
    return over(np.linalg.norm(scored.logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


def assert_reference_equal(model):
    loaded = load_reference(ReferenceRequest(str(model.path), ["model.safetensors"], None, "", "float32", {}))
    torch.testing.assert_close(loaded.state_dict(), model.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_converter_and_the_reference_each_unpack_it_exactly(published, scheme):
    model = published(scheme)
    assert_reference_equal(model)
    plan, attention = pipeline.plan([model.override]), model.model.model.layers[1].self_attn
    weights = open_weights(plan.source, plan.engine.checkpoint)
    for part, module in {"k": attention.k_proj, "dense": attention.o_proj}.items():
        np.testing.assert_array_equal(weights.read(Part(1, part)).dequantized(), module.weight.detach())


def test_gptqs_format_may_stand_in_either_file_but_not_differ(base, refusal, tmp_path):
    model = publish(base, tmp_path / "model", "gptq_v2_8bit")
    inline = json.loads((model.path / "config.json").read_text())["quantization_config"]
    (model.path / "quantize_config.json").write_text(json.dumps(inline))
    tiny.edit_json(model.path / "config.json", quantization_config=inline | {"checkpoint_format": "gptq"})
    assert "gptq by config.json, but gptq_v2 by quantize_config.json" in refusal("plan", model.override)
    del inline["checkpoint_format"]
    tiny.edit_json(model.path / "config.json", quantization_config=inline)
    assert pipeline.plan([model.override]).engine.checkpoint.packing.format == "gptq_v2"
    assert_reference_equal(model)


@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_an_act_order_model_passes_evaluation_through_the_command(cli, published, backend):
    words = [f"backend={backend}", "parallel=tp2", "generation.max_new_tokens=8", "evaluate.speed=false"]
    outcome = cli(published("gptq_act_order").override, *words)
    assert outcome.statuses == ["done"] * 4
    assert outcome.result["metrics"]["kl"] < 5e-3
    checkpoint = Path(outcome.result["stages"]["convert"]["path"], "rank0.safetensors")
    assert load_file(checkpoint)["transformer.layers.0.mlp.proj.weight.0.nibbles"].shape == (96, 40)


slowly = lambda *values: pytest.param(*values, marks=pytest.mark.slow)  # noqa: E731


@pytest.mark.parametrize(
    ("scheme", "layout", "bound"),
    [("awq", "tp1", 0.05), ("fp8_blocks", "tp1", 1e-5), slowly("w8a8", "tp2", 0.05), slowly("gptq_3bit", "pp2", 0.05)],
)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba")
def test_on_a_cpu_only_the_rounding_of_activations_is_left(published, scheme, layout, bound, backend):
    assert error(published(scheme), f"backend={backend}", f"parallel={layout}") < bound


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("gptq_act_order", "tp2"), slowly("w8a8", "tp1"), slowly("fp8_channels", "tp1"), slowly("w8a16", "tp1")],
)
def test_tensorrts_graph_is_exact(gpus, published, scheme, layout):
    gpus(int(layout[-1]))
    assert error(published(scheme), *ON_A_GPU, f"parallel={layout}") < 1e-4


@pytest.mark.slow
def test_a_packed_head_and_a_float_projection_among_packed_ones(machine, base, tmp_path):
    machine("l4", "l4")
    model = publish(base, tmp_path / "mixed", Gptq(8), lambda name: "k_proj" not in name and "embed" not in name)
    assert_reference_equal(model)
    assert error(model, *ON_A_GPU, "parallel=tp2") < 1e-4


@pytest.mark.slow
def test_gpt2_whose_float_matrices_are_transposed(tmp_path):
    model = publish(tiny.native(tmp_path / "float", "gpt2"), tmp_path / "gptq", "gptq_act_order", lambda n: ".h." in n)
    assert_reference_equal(model)
    for backend in CPU_BACKENDS:
        assert error(model, f"backend={backend}") < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers"), [("gemma3", "language_model"), ("gpt_neox", "gpt_neox"), ("phi3", "model")]
)
def test_families_whose_tensors_are_fused_or_nested(family, tmp_path, name, layers):
    model = publish(family(name), tmp_path / name, "w4a16_act_order", lambda n: layers in n and ".layers." in n)
    assert_reference_equal(model)
    for backend in CPU_BACKENDS:
        assert error(model, f"backend={backend}") < 0.05


def test_autogptqs_first_layout(base, tmp_path):
    """Its config is in a file of its own, its weights have another name, and every projection has a bias."""
    model = publish(base, tmp_path / "old", "gptq")
    (model.path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    tiny.edit_json(model.path / "config.json", quantization_config=None)
    state = load_file(file := model.path / "model.safetensors")
    save_file(state | {"model.layers.0.self_attn.q_proj.bias": torch.zeros(96)}, file)
    assert_reference_equal(model)
    file.rename(model.path / "gptq_model-4bit-32g.safetensors")
    assert pipeline.plan([model.override]).engine.precision == "int4"


def test_gptqs_dynamic_leaves_modules_as_floats(base, tmp_path):
    rules = {r"+:model\.layers\.0\.": {"bits": 4}, "-:.*down_proj": {}, r"-:.*mlp\.gate$": {}}
    model = publish(base, tmp_path / "model", "gptq", lambda n: "_proj" in n and "1.mlp.down" not in n, dynamic=rules)
    assert pipeline.plan([model.override]).engine.checkpoint.packing.but == ("1.proj",)
    assert_reference_equal(model)


def test_awqs_scales_on_activations_are_refused_unless_they_are_ones(refusal, tmp_path):
    floats = tiny.native(tmp_path / "floats", "gpt_neox", intermediate_size=64, num_key_value_heads=6)
    model = publish(floats, tmp_path / "model", "awq", lambda name: ".layers." in name)
    state, name = load_file(file := model.path / "model.safetensors"), "gpt_neox.layers.0.mlp.act.scales"
    ones = torch.ones(64)
    save_file(state | {name: ones}, file)
    assert pipeline.plan([model.override]).engine.precision == "int4"
    save_file(state | {name: 2 * ones}, file)
    assert "AWQ has scaled the MLP's activations" in refusal("plan", model.override)


def test_scales_are_made_positive_without_changing_a_weight():
    levels = np.random.default_rng(0).integers(0, 16, (2, 3, 8), np.uint8)
    weight = QuantizedMatrix(levels, np.array([[-1, 0, 2], [0.5, -4, 1]], np.float32), np.full((2, 3), 5, np.uint8))
    positive = with_positive_scales(weight, 4, np.float16)
    assert (positive.scales > 0).all()
    np.testing.assert_array_equal(positive.dequantized(), weight.dequantized())


@pytest.mark.parametrize(
    ("scheme", "kept", "widened"),
    [
        ("fp8_channels", "l4", "a10"),
        ("w8a16", "l4 backend.library=rtx", "t4"),
        ("awq", "a10", "t4"),
        ("fp8_tensors", "h100", "cpu"),
    ],
)
def test_the_plan_says_where_weights_are_widened_and_counts_them(base, published, scheme, kept, widened):
    def plan(model, hardware):
        return pipeline.plan([model.override, *f"hardware={hardware}".split()])

    narrow, wide = plan(published(scheme), kept), plan(published(scheme), widened)
    assert "levels and scales are kept" in " ".join(narrow.notes)
    assert "are widened to float" in " ".join(wide.notes)
    assert wide.ranks[0].memory.weights == plan(base, widened).ranks[0].memory.weights
    assert narrow.ranks[0].memory.weights < 0.9 * plan(base, kept).ranks[0].memory.weights


def test_it_is_never_quantized_twice(refused, base, published, tmp_path):
    model, adapter = published("awq").override, adapt(base, tmp_path / "lora").path
    only_problem(refused("plan", model, f"model.adapter={adapter}"), key="model.adapter")
    only_problem(refused("plan", model, "dtype=int8"), key="dtype.weights", fixes=[{"dtype": "auto"}])
    assert pipeline.plan([model, "dtype=int4"]).engine == pipeline.plan([model]).engine
    only_problem(refused("plan", model, "hardware.memory_gib=0.01"), fixes=[])


@pytest.mark.parametrize(
    ("scheme", "declared", "said"),
    [
        ("gptq", {"group_size": 64}, "qzeros is int32 [3, 12], not int32 [2, 12]"),
        ("gptq", {"checkpoint_format": "marlin"}, 'checkpoint_format="marlin"'),
        ("gptq", {"quant_method": "bitsandbytes"}, "declares bitsandbytes"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "one scheme for the rest"),
        ("gptq", {"quant_method": "mxfp4"}, "a format of gpt-oss's experts"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, '"checkpoint_format": "gptq".'),
        (Gptq(version="gptq_v2"), {"checkpoint_format": "gptq"}, '"checkpoint_format": "gptq_v2".'),
        ("gptq_act_order", {"sym": True}, '"sym": false'),
        ("w4a16_zero_points", {"config_groups": SCHEMES["w4a16"].config["config_groups"]}, '"symmetric": false'),
        ("awq", {"version": "gemv"}, 'version="gemv"'),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config="),
        ("w4a16", {"ignore": ["re:("]}, "a pattern that is not valid"),
        ("fp8_blocks", {"weight_block_size": None}, "weight_scale_inv is float32 [3, 2]"),
    ],
)
def test_what_cannot_be_unpacked_is_refused_by_name(refusal, base, tmp_path, scheme, declared, said):
    assert said in refusal("plan", publish(base, tmp_path / "model", scheme, **declared).override)


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "layout"), [("gptq_act_order", "tp2"), ("fp8_channels", "tp1"), ("w8a16", "tp1")])
def test_rtx_builds_it_as_small_as_is_forecast(tmp_path, scheme, layout):
    """From config.json alone, at a width where the weights outweigh all else."""
    config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 1024, "intermediate_size": 2816}
    config |= {"num_attention_heads": 8, "num_hidden_layers": 2, "max_position_embeddings": 128}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": SCHEMES[scheme].config}))
    words = [f"model={tmp_path}", "model.weights=random", "hardware=l4", "backend.library=rtx", f"parallel={layout}"]
    run = pipeline.run(words, until="build")
    built = json.loads(Path(run.stages["build"].path, "manifest.json").read_text())["measured"][0]
    memory = run.plan.ranks[0].memory
    assert built["weights"] == pytest.approx(memory.weights, rel=0.08)
    assert max(built["scratch"].values()) <= memory.workspace - memory.overhead


@pytest.mark.parametrize(("preset", "gib"), [("qwen3_32b_awq", 18.0), ("vicuna30b_gptq", 16.8)])
def test_the_quantized_presets_fit_one_consumer_gpu(preset, gib):
    """The first's published files are that large. The second has 32.1B weights at 4.25 bits, and 0.43B at 16."""
    plan = pipeline.plan([f"model={preset}", "model.weights=random", "hardware=rtx5090"])
    assert plan.ranks[0].memory.weights == pytest.approx(gib * 2**30, rel=0.03)
