"""Folders in the layouts that GPTQModel, llmcompressor, auto-round and Model Optimizer save."""

import copy
import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.models import load_reference
from pipeline.models.parts import Part
from pipeline.models.published import open_weights
from tests import tiny
from tests.evaluation import test_layers
from tests.models.test_adapters import IDS, adapt
from tests.problems import only_problem
from tests.quant.publishers import FP8, SCHEMES, Awq, Fp8, Gptq, publish
from tests.quant.test_published import base as base

ON_TRTLLM_TORCH = ["backend=trtllm_torch", "hardware=h100"]
FP8_TENSOR = {"type": "float", "num_bits": 8, "strategy": "tensor"}
FP8_DYNAMIC = {
    "format": "float-quantized",
    "targets": ["Linear"],
    "weights": FP8_TENSOR | {"strategy": "channel"},
    "input_activations": FP8_TENSOR | {"strategy": "token"},
}
FP8_ATTENTION = {"format": "dense", "targets": ["LlamaAttention"], "weights": None, "input_activations": FP8_TENSOR}
KV_ONLY = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": FP8_TENSOR}


def rewrite(model, change):
    file = model.path / "model.safetensors"
    state = change({name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, file, {"format": "pt"})


def add_attention_scales(model, letters):
    added = {}
    for module in (f"model.layers.{layer}.self_attn.{letter}" for layer in range(2) for letter in letters):
        added |= {f"{module}_scale": torch.tensor([0.02]), f"{module}_zero_point": torch.zeros(1).to(FP8)}
    rewrite(model, lambda state: state | added)


def assert_reference_computes(model):
    loaded = load_reference(ReferenceRequest(str(model.path), ["model.safetensors"], None, "", "float32", {}))
    np.testing.assert_allclose(tiny.Tiny(None, loaded).logits(IDS), model.logits(IDS), atol=1e-4)


def assert_both_unpack(model):
    """The converter and the reference each get the weights that were packed."""
    assert_reference_computes(model)
    plan = pipeline.plan([model.override])
    weights, attention = open_weights(plan.source, plan.engine.checkpoint), model.model.model.layers[1].self_attn
    for part, module in {"k": attention.k_proj, "dense": attention.o_proj}.items():
        np.testing.assert_array_equal(weights.read(Part(1, part)).dequantized(), module.weight.detach())
    return plan.engine.checkpoint.packing


def assert_the_default_command_agrees(cli, model, *overrides):
    outcome = cli(model.override, "generation.max_new_tokens=6", "evaluate.speed=false", *overrides)
    assert outcome.result["metrics"]["kl"] < 1e-6
    assert tuple(outcome.rows[0]["token_ids"]) == model.generate(outcome.rows[0]["prompt_token_ids"], 6)


def with_separate_experts(floats, path, scheme, block, names):
    """Returns a copy in which each expert has three modules, quantized unless `scheme` is None."""
    model = tiny.Tiny(shutil.copytree(floats.path, path), copy.deepcopy(floats.model))
    held = model.model.state_dict()
    state = {name: tensor for name, tensor in held.items() if ".experts." not in name}
    for prefix in (name.removesuffix(".down_proj") for name in held if name.endswith("experts.down_proj")):
        for index, (gate_up, down) in enumerate(
            zip(held[f"{prefix}.gate_up_proj"], held[f"{prefix}.down_proj"], strict=True)
        ):
            modules = [f"{prefix}.{index}.{name}" for name in names]
            if model.model.config.model_type == "gpt_oss":
                matrices = (gate_up.T[0::2], gate_up.T[1::2], down.T)
                both, last = held[f"{prefix}.gate_up_proj_bias"][index], held[f"{prefix}.down_proj_bias"][index]
                for module, bias in zip(modules, (both[0::2], both[1::2], last), strict=True):
                    state[f"{module}.bias"] = bias
            else:
                matrices = (*gate_up.chunk(2), down)
            for module, matrix in zip(modules, matrices, strict=True):
                restored, tensors = SCHEMES[scheme](matrix) if scheme else (matrix, {"weight": matrix})
                matrix.copy_(restored)
                state |= {f"{module}.{kind}": tensor for kind, tensor in tensors.items()}
    rewrite(model, lambda _: {name.replace(".mlp.", f".{block}."): tensor.clone() for name, tensor in state.items()})
    if scheme:
        tiny.edit_json(path / "config.json", quantization_config=SCHEMES[scheme].config)
    return model


PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


@pytest.mark.parametrize(
    ("name", "scheme", "block", "names"),
    [
        ("mixtral", "gptq", "mlp", PROJECTIONS),
        ("mixtral", "w4a16", "block_sparse_moe", PROJECTIONS),
        ("mixtral", "fp8_channels", "mlp", NUMBERED),
        ("gpt_oss", "gptq", "mlp", PROJECTIONS),
    ],
    ids=str,
)
def test_experts_are_read_under_each_quantizers_names(tmp_path, name, scheme, block, names):
    floats = tiny.VARIED[name](tmp_path / "floats", intermediate_size=64, num_hidden_layers=2)
    model = with_separate_experts(floats, tmp_path / "model", scheme, block, names)
    assert_reference_computes(model)
    plan = pipeline.plan([model.override])
    weights, experts = open_weights(plan.source, plan.engine.checkpoint), model.model.model.layers[1].mlp.experts
    gate_up = experts.gate_up_proj[3].detach()
    expected = (gate_up.T[0::2], gate_up.T[1::2]) if name == "gpt_oss" else gate_up.chunk(2)
    for module, matrix in zip(("fc", "gate"), expected, strict=True):
        np.testing.assert_array_equal(weights.read(Part(1, module, expert=3)).dequantized(), matrix)


@pytest.mark.long
@pytest.mark.parametrize(("name", "scheme"), [("gpt_oss", "fp8_channels"), ("gpt_oss", None), ("mixtral", None)])
def test_separate_experts_pass_the_default_command_on_two_ranks(cli, family, tmp_path, name, scheme):
    model = with_separate_experts(family(name), tmp_path / "model", scheme, "mlp", PROJECTIONS)
    assert_the_default_command_agrees(cli, model, "parallel=tp2")
    np.testing.assert_allclose(test_layers.layered_logits(model), model.logits(test_layers.IDS), atol=1e-4)


def test_an_unknown_layout_is_named_and_not_only_called_damaged(refusal, family, tmp_path):
    model = with_separate_experts(family("mixtral"), tmp_path / "model", None, "mlp", ("first", "second", "last"))
    said = refusal("plan", model.override)
    assert "experts.0.first" in said
    assert "layout is not supported" in said


@pytest.mark.parametrize(
    ("scheme", "packer", "layout"),
    [
        (Gptq(), "auto_round:auto_gptq", "gptq"),
        (Gptq(), None, "gptq"),
        (Gptq(symmetric=False, version="gptq_v2"), "auto_round:gptqmodel", "gptq_v2"),
        (Gptq(2, symmetric=False, version="gptq_v2"), "auto_round", "gptq_v2"),
        (Awq(), "auto_round:auto_awq", "awq"),
    ],
    ids=str,
)
def test_auto_rounds_own_format(base, tmp_path, scheme, packer, layout):
    model = publish(base, tmp_path / "model", scheme, lambda name: "_proj" in name and "0.mlp.down" not in name)
    rewrite(model, lambda state: {name: tensor for name, tensor in state.items() if not name.endswith("g_idx")})
    config = {"quant_method": "auto-round", "packing_format": packer, "data_type": "int", "group_size": 32}
    config |= {"bits": scheme.bits, "sym": scheme.symmetric}
    config["extra_config"] = {"model.layers.0.mlp.down_proj": {"bits": 16, "data_type": "float"}}
    tiny.edit_json(model.path / "config.json", quantization_config=config)
    packing = assert_both_unpack(model)
    assert (packing.format, packing.but) == (layout, ("0.proj",))


def test_auto_rounds_symmetric_awq(base, tmp_path):
    assert_both_unpack(publish(base, tmp_path / "model", Awq(symmetric=True), zero_point=False))


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"extra_config": {"model.layers.1.mlp.up_proj": {"bits": 8}}}, "model.layers.1.mlp.up_proj bits=8"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"data_type": "mx_fp"}, "mx_fp"),
        ({"sym": False}, "packing_format"),
    ],
)
def test_what_auto_round_saves_and_we_cannot_compute_is_refused(refusal, base, tmp_path, declared, named):
    model = publish(base, tmp_path / "model", "gptq", quant_method="auto-round", **declared)
    said = refusal("plan", model.override)
    assert named in said
    assert "unquantized model" in said


@pytest.mark.parametrize("algo", ["FP8_PB_WO", "fp8_pb_wo"])
def test_model_optimizers_fp8_in_blocks(cli, base, tmp_path, algo):
    scheme = Fp8({"quant_method": "modelopt", "quant_algo": algo, "group_size": 32}, (32, 32))
    model = publish(base, tmp_path / "model", scheme)
    rewrite(
        model, lambda state: {k: t[:, None, :, None] if k.endswith("weight_scale") else t for k, t in state.items()}
    )
    assert_both_unpack(model)
    outcome = cli("plan", model.override, *ON_TRTLLM_TORCH, code=0 if algo.islower() else 2)
    assert algo.islower() or '"fp8_pb_wo"' in outcome.err  # the fix is the other case of this test


def test_a_group_that_rounds_only_attentions_inputs_is_passed_over(refused, base, tmp_path):
    groups = {"group_0": FP8_ATTENTION, "group_1": FP8_DYNAMIC}
    model = publish(base, tmp_path / "model", "fp8_channels", config_groups=groups, kv_cache_scheme=FP8_TENSOR)
    add_attention_scales(model, "qkv")
    assert_both_unpack(model)
    only_problem(refused("plan", model.override, *ON_TRTLLM_TORCH), key="model.source")  # it reads only group_0


def test_groups_that_differ_only_in_activations_are_one_scheme(base, tmp_path):
    groups = {
        "group_0": FP8_DYNAMIC | {"targets": ["re:.*self_attn.*"]},
        "group_1": FP8_DYNAMIC | {"targets": ["re:.*mlp.*"], "format": "naive-quantized", "input_activations": None},
    }
    assert_both_unpack(
        publish(base, tmp_path / "model", "fp8_channels", config_groups=groups, format="mixed-precision")
    )


def test_mixed_schemes_are_not_taken_for_the_first_groups(refusal, refused, base, tmp_path):
    int4 = SCHEMES["w4a16"].config["config_groups"]["group_0"] | {"targets": ["re:.*mlp.*"]}
    groups = {"group_0": FP8_DYNAMIC | {"targets": ["re:.*self_attn.*"]}, "group_1": int4}
    half = publish(base, tmp_path / "half", "fp8_channels", lambda name: "self_attn" in name)
    model = publish(
        half, tmp_path / "model", "w4a16", lambda n: ".mlp." in n, config_groups=groups, format="mixed-precision"
    )
    on_a_cpu = refusal("plan", model.override)
    assert re.search(r"group_0 is float8.*group_1 is int4", on_a_cpu)
    assert "trtllm_torch" not in on_a_cpu
    only_problem(refused("plan", model.override, *ON_TRTLLM_TORCH), key="model.source")


@pytest.fixture(params=["compressed-tensors", "modelopt"])
def kv_only(request, base, tmp_path):
    model = tiny.Tiny(shutil.copytree(base.path, tmp_path / "model"), base.model)
    add_attention_scales(model, "kv")
    if request.param == "modelopt":
        config = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
        (model.path / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        tiny.edit_json(model.path / "config.json", quantization_config=KV_ONLY)
    return model


@pytest.mark.long
def test_a_folder_with_only_its_cache_quantized_passes_the_default_command(cli, kv_only):
    assert_the_default_command_agrees(cli, kv_only)


def test_a_folder_with_only_its_cache_quantized_is_a_float_model(kv_only, tmp_path):
    adapter = adapt(kv_only, tmp_path / "adapter", target_modules=["q_proj"])
    plan = pipeline.plan([kv_only.override, "dtype=int4", f"model.adapter={adapter.path}"])
    assert (plan.engine.precision, plan.engine.checkpoint.packing) == ("int4", None)


@pytest.mark.parametrize("kv_only", ["modelopt"], indirect=True)
def test_trtllm_torch_follows_the_cache_of_a_float_folder(kv_only):
    assert pipeline.plan([kv_only.override, *ON_TRTLLM_TORCH]).engine.kv_cache == "fp8"


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"config_groups": {"group_0": FP8_DYNAMIC}}, "save_compressed"),
    ],
)
def test_float_weights_that_are_not_the_whole_model_are_refused(refusal, own_llama, declared, named):
    tiny.edit_json(own_llama.path / "config.json", quantization_config=KV_ONLY | declared)
    assert named in refusal("plan", own_llama.override)
