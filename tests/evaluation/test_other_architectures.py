"""The reference for models that no family here describes, against the transformers model that each was saved from."""

import shutil
import subprocess
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.errors import Failed
from pipeline.evaluation.checks.agreement import memory
from pipeline.evaluation.reference import ReferenceQuery, ScoringWindow, _make_request, architectures
from pipeline.models.hub import open_folder
from pipeline.text import GIB, MIB
from tests import tiny, tiny_others
from tests.evaluation.test_layers import IDS, LOGITS, PEAK, outputs
from tests.models.test_adapters import adapt
from tests.problems import find_problem
from tests.quant.publishers import SCHEMES, publish

pytestmark = pytest.mark.long

ON_VLLM = ["backend=vllm", "hardware=h100"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """other(name) is a tiny model that tests share, and so must not change."""
    return cache(lambda name: tiny_others.OTHERS[name](tmp_path_factory.mktemp(name)))


def own_copy(model, tmp_path):
    return tiny.Tiny(shutil.copytree(model.path, tmp_path / "copy"), model.model)


def evaluation_of(model, *overrides):
    return pipeline.plan([model.override, *ON_VLLM, *overrides]).evaluation


def request_for(model, *overrides, by_layer=False):
    plan = pipeline.plan([model.override, *ON_VLLM, *overrides])
    assert plan.evaluation.parity, plan.evaluation.skipped
    parity = replace(plan.evaluation.parity, reference_by_layer=by_layer)
    folder = open_folder(str(model.path))
    return _make_request(plan.engine, parity, folder, plan.source.adapter, {"logits.npy": LOGITS})


def reference_logits(model, *overrides, by_layer=False):
    return outputs(request_for(model, *overrides, by_layer=by_layer))[0]


def assert_same_logits(actual, model):
    np.testing.assert_allclose(actual, model.logits(IDS), atol=1e-4)


@pytest.mark.parametrize("name", tiny_others.OTHERS)
def test_the_reference_is_transformers_own_model(other, name):
    model = other(name)
    assert_same_logits(reference_logits(model), model)
    if architectures.loads_by_layer(type(model.model).__name__):
        assert_same_logits(reference_logits(model, by_layer=True), model)


def test_mamba_beside_experts_loads_by_layer(tmp_path):
    model = tiny_others.nemotron_h(tmp_path / "model", hybrid_override_pattern="ME*E")
    assert_same_logits(reference_logits(model, by_layer=True), model)


def test_every_class_that_loads_by_layer_is_tested(other):
    tested = {type(other(name).model).__name__ for name in tiny_others.OTHERS}
    assert tested >= set(architectures._INDEPENDENT_LAYERS)


def test_the_classes_are_read_as_transformers_lists_them():
    tables = transformers.models.auto.modeling_auto
    for table in (tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, tables.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES):
        assert set(table.items()) <= set(architectures._model_classes())
    assert architectures.find_model_class("MPTForCausalLM") == "MptForCausalLM"
    assert architectures.find_model_class("starcoder2") == "Starcoder2ForCausalLM"
    assert architectures.find_model_class("Starcoder2ForSequenceClassification") is None


def test_a_models_own_code_never_runs(other, tmp_path):
    """Like Kimi K2, it has its own model_type and code for a class that transformers has."""
    model = own_copy(other("deepseek_v3"), tmp_path)
    (model.path / "custom.py").write_text("raise SystemExit('remote code ran')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    kernel = "kernels-community/flash-attn"
    tiny.edit_json(model.path / "config.json", model_type="kimi_k2", auto_map=auto_map, attn_implementation=kernel)
    assert_same_logits(reference_logits(model, "model.trust_remote_code=true"), model)


def test_an_architecture_that_transformers_lacks_is_skipped_or_refused(other, tmp_path, refused):
    model = own_copy(other("starcoder2"), tmp_path)
    tiny.edit_json(model.path / "config.json", model_type="internlm2", architectures=["InternLM2ForCausalLM"])
    assert "InternLM2ForCausalLM" in evaluation_of(model).skipped["parity"]
    find_problem(refused(model.override, *ON_VLLM, "evaluate.parity=true"), key="evaluate.parity")


def test_a_missing_weight_fails_unless_only_images_need_it(other, tmp_path):
    model = own_copy(other("qwen3_5"), tmp_path)
    file = model.path / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in load_file(file).items() if ".visual." not in key}
    save_file(state | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)}, file)
    assert_same_logits(reference_logits(model), model)
    assert_same_logits(reference_logits(model, by_layer=True), model)

    save_file({key: tensor for key, tensor in state.items() if "out_proj" not in key}, file)
    with pytest.raises(Failed, match="out_proj"):
        reference_logits(model)


@pytest.mark.filterwarnings("ignore:.*missing adapter keys")
@pytest.mark.parametrize("by_layer", [False, True])
def test_an_adapter_is_applied_whole_or_fails(other, tmp_path, by_layer):
    base = other("qwen3_5")
    adapted = adapt(base, tmp_path / "adapter", target_modules=["q_proj", "in_proj_qkv", "down_proj"])
    request = request_for(base, f"model.adapter={adapted.path}", by_layer=by_layer)
    assert_same_logits(outputs(request)[0], adapted)

    file = adapted.path / "adapter_model.safetensors"
    saved = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file({key.replace("language_model.", ""): tensor for key, tensor in saved.items()}, file)
    assert_same_logits(outputs(request)[0], adapted)

    save_file({key.replace("in_proj_qkv", "in_proj"): tensor for key, tensor in saved.items()}, file)
    with pytest.raises(Failed, match="in_proj"):
        outputs(request)


@pytest.mark.parametrize("scheme", ["fp8_blocks", "w4a16", "awq"])
def test_published_quantization_is_unpacked(other, tmp_path, scheme):
    model = own_copy(other("qwen3_next"), tmp_path)
    file = model.path / "model.safetensors"
    floats = {key: tensor.clone() for key, tensor in load_file(file).items()}
    packed = dict(floats)
    for key in [key for key in floats if key.endswith("_proj.weight")]:
        floats[key], tensors = SCHEMES[scheme](packed.pop(key))
        packed |= {key.removesuffix("weight") + kind: tensor.contiguous() for kind, tensor in tensors.items()}
    assert any(".experts.0." in key for key in packed.keys() - floats.keys())
    save_file({key: tensor.contiguous() for key, tensor in floats.items()}, file)
    expected = tiny.Tiny(model.path, transformers.AutoModelForCausalLM.from_pretrained(model.path))
    expected_logits = expected.logits(IDS)

    save_file(packed, file)
    tiny.edit_json(model.path / "config.json", quantization_config=SCHEMES[scheme].config)
    for by_layer in (False, True):
        np.testing.assert_allclose(reference_logits(model, by_layer=by_layer), expected_logits, atol=1e-4)


@pytest.mark.parametrize("model_type", ["starcoder2", "llama"])
def test_transformers_unpacks_what_our_dequantizer_does_not(tmp_path, model_type):
    """The weights are NVFP4, as the compressed-tensors package itself writes them."""
    compressed_tensors = pytest.importorskip("compressed_tensors")
    quantization = compressed_tensors.quantization
    model = tiny.native(tmp_path / "model", model_type, intermediate_size=96, tie_word_embeddings=False)
    config = quantization.QuantizationConfig(config_groups={"NVFP4A16": ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model.model, config)
    for module in model.model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_global_scale.data.fill_(1)
            module.weight_scale.data.fill_(0.125)
    expected = model.logits(IDS)  # its layers now round their weights as they compute
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model.model)
    compressor.compress_model(model.model)
    model.model.save_pretrained(model.path)
    compressor.update_config(model.path)

    assert evaluation_of(model).parity.transformers_unpacks
    np.testing.assert_allclose(reference_logits(model), expected, atol=1e-4)


def test_a_quantization_that_nothing_here_unpacks_is_skipped(other, tmp_path):
    model = own_copy(other("starcoder2"), tmp_path)
    tiny.edit_json(model.path / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert "NVFP4" in evaluation_of(model).skipped["parity"]


def test_only_a_model_with_independent_layers_is_loaded_a_layer_at_a_time(other, monkeypatch):
    monkeypatch.setattr(memory, "host_memory_bytes", lambda: 8 * GIB)
    monkeypatch.setattr(memory, "_whole_model_host_bytes", lambda *_, **__: 8 * GIB)
    assert evaluation_of(other("qwen3_5")).parity.reference_by_layer
    assert "parity" in evaluation_of(other("gemma4")).skipped


@pytest.mark.parametrize(
    ("activations", "max_kl"),
    [(None, 0.02), ({"type": "int", "num_bits": 8}, 0.05), ({"type": "float", "num_bits": 4}, 0.2)],
    ids=["bfloat16", "int8", "fp4"],
)
def test_published_quantized_weights_are_bounded_by_their_activations(other, tmp_path, activations, max_kl):
    model = publish(other("starcoder2"), tmp_path / "published", "w4a16")
    config = deepcopy(SCHEMES["w4a16"].config)
    (group,) = config["config_groups"].values()
    group["input_activations"] = activations
    tiny.edit_json(model.path / "config.json", dtype="bfloat16", quantization_config=config)
    assert evaluation_of(model).parity.max_kl == max_kl


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen3_5_moe", {"hidden_size": 512, "num_experts": 64, "moe_intermediate_size": 512}),
        ("nemotron_h", {"hidden_size": 2048, "mamba_num_heads": 128, "ssm_state_size": 128, "chunk_size": 128}),
    ],
    ids=["experts", "scan"],
)
def test_the_forecast_covers_the_peak_memory(other, tmp_path, name, shape):
    large = tiny_others.OTHERS[name](tmp_path / "large", **shape)
    large.model.bfloat16().save_pretrained(large.path)
    Path("text.txt").write_text(tiny.CORPUS[0])
    text = ReferenceQuery(np.full(1024, 5, np.int32).tobytes(), [ScoringWindow(0, 1, 1024)], keep_logits=False)
    requests = [request_for(other(name)), replace(request_for(large), queries={"text.npy": text})]
    Path("requests.json").write_bytes(msgspec.json.encode(requests))
    peak = int(subprocess.run([sys.executable, "-c", PEAK], capture_output=True, text=True, check=True).stdout)

    planned = evaluation_of(large, "evaluate.text=text.txt").parity.reference_memory - memory._PROCESS_BYTES
    print(f"peak {peak / MIB:.0f} MiB, planned {planned / MIB:.0f}")
    assert 0.5 * planned < peak < 1.1 * planned
