"""dtype=fp8, and an FP8 KV cache."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pipeline
from pipeline.quant import quantize_fp8
from tests import tiny
from tests.quant.publishers import FP8, publish
from tests.quant.test_published import ON_A_GPU, error, slowly
from tests.trtllm import WIDE


def test_weights_are_rounded_as_torch_rounds_them():
    weight = torch.randn(9, 40) * torch.logspace(-3, 2, 9)[:, None]
    levels, scales, _ = quantize_fp8(weight.numpy(), np.float32)
    np.testing.assert_array_equal(levels[:, 0].astype(np.float32), (weight / torch.tensor(scales)).to(FP8).float())
    assert (np.abs(levels.astype(np.float32)).max(axis=2) == 448).all()
    assert not quantize_fp8(np.zeros((2, 4)), np.float16).dequantized().any()


def round_inputs(_, inputs):
    step = inputs[0].abs().amax(dim=-1, keepdim=True) / 256
    return (inputs[0] / step).to(FP8).float() * step


@pytest.mark.parametrize(
    "where",
    [["backend=numba"], slowly(["backend=onnxruntime"]), slowly(ON_A_GPU)],
    ids=["numba", "onnxruntime", "tensorrt"],
)
def test_weights_and_activations_are_both_rounded(machine, llama, tmp_path, where):
    """A rounding that falls the other way spreads, so the two are near and not equal."""
    gpus = ["l4"] if where == ON_A_GPU else []
    machine(*gpus)
    rounded = publish(llama, tmp_path / "rounded", "fp8_channels", lambda name: "embed" not in name).model
    for module in rounded.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_inputs)
    assert error(tiny.Tiny(llama.path, rounded), "dtype=fp8", *where) < 0.03


@pytest.mark.slow
def test_rtx_builds_it_at_a_byte_a_weight():
    shape = "hidden_size:1024,intermediate_size:2816,num_attention_heads:8,num_hidden_layers:2,vocab_size:64"
    model = ["model=llama7b", f"model.shape={{model_type:llama,max_position_embeddings:128,{shape}}}"]
    run = pipeline.run(
        [*model, "model.weights=random", "hardware=l4", "backend.library=rtx", "dtype=fp8"], until="build"
    )
    built = json.loads(Path(run.stages["build"].path, "manifest.json").read_text())["measured"][0]
    assert built["weights"] == pytest.approx(2 * 1024 * (4 * 1024 + 3 * 2816), rel=0.03)
    assert built["weights"] == pytest.approx(run.plan.ranks[0].memory.weights, rel=0.01)


@pytest.mark.parametrize("backend", ["trtllm", "trtllm_torch"])
def test_an_fp8_cache_is_forecast_at_half(backend):
    words = ["model=llama3_8b", "hardware=h100", f"backend={backend}"]
    usual, narrow = pipeline.plan(words), pipeline.plan([*words, "dtype.kv_cache=fp8"])
    assert 2 * narrow.ranks[0].memory.kv_cache == usual.ranks[0].memory.kv_cache
    assert ("dtype: fp8" in narrow.commands.get("llm.yaml", "")) == (backend == "trtllm_torch")


def test_a_folder_that_asks_for_an_fp8_cache_gets_one_where_it_is_followed(llama, tmp_path):
    model = publish(llama, tmp_path / "fp8", "fp8_tensors", kv_cache_quant_algo="FP8")
    plans = (
        pipeline.plan([model.override, "hardware=h100", f"backend={name}"]) for name in ("trtllm_torch", "tensorrt")
    )
    assert [plan.engine.kv_cache for plan in plans] == ["fp8", "auto"]


def test_the_engine_flow_finds_the_caches_scales_in_its_checkpoint(cli, tmp_path):
    model = tiny.native(tmp_path / "model", "llama", **WIDE)
    outcome = cli("convert", model.override, "backend=trtllm", "hardware=h100", "parallel.pp=3", "dtype.kv_cache=fp8")
    folder = Path(outcome.result["stages"]["convert"]["path"])
    assert json.loads((folder / "config.json").read_text())["quantization"]["kv_cache_quant_algo"] == "FP8"
    assert load_file(folder / "rank1.safetensors")["transformer.layers.0.attention.kv_cache_scaling_factor"] == 1
