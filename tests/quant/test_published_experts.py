"""Mixtures of experts that are published already quantized."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import pipeline
from pipeline.backends.tensorrt.dialect import GpuDialect
from pipeline.graph.onnx.ops import write_decoder
from pipeline.models.checkpoint import rank_file
from pipeline.models.tensors import read_safetensors
from pipeline.planning.disk import _checkpoint_bytes
from tests import tiny
from tests.backends.tensorrt.test_tensorrt import gpus as gpus
from tests.models.test_families import CPU_BACKENDS, LONG
from tests.problems import only_problem
from tests.quant.publishers import SCHEMES
from tests.quant.test_published import ON_A_GPU, assert_reference_equal, error, slowly

MXFP4 = {"quant_method": "mxfp4"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """At tp2 a rank has a group and a half of each expert."""

    @cache
    def make(scheme):
        floats = tmp_path_factory.mktemp("floats")
        shape = {"intermediate_size": 96, "num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
        tiny.native(floats, "gpt_oss" if scheme == "mxfp4" else "mixtral", spread=0.1, head_dim=16, **shape)
        path = shutil.copytree(floats, tmp_path_factory.mktemp(scheme) / "model")
        restored, packed = load_file(floats / "model.safetensors"), {}
        for name, weight in restored.items():
            if weight.ndim == 3:
                blocks = torch.randint(256, (4, weight.shape[2], 3, 16), dtype=torch.uint8)
                scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
                restored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
                packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            elif scheme != "mxfp4" and (".experts." in name or "_proj" in name):
                restored[name], tensors = SCHEMES[scheme](weight)
                packed |= {name.removesuffix("weight") + kind: each.contiguous() for kind, each in tensors.items()}
            else:
                packed[name] = weight
        for folder, state in ((floats, restored), (path, packed)):
            save_file(state, folder / "model.safetensors", {"format": "pt"})
        tiny.edit_json(path / "config.json", quantization_config=MXFP4 if scheme == "mxfp4" else SCHEMES[scheme].config)
        return tiny.Tiny(path, transformers.AutoModelForCausalLM.from_pretrained(floats))

    return make


@pytest.mark.parametrize("scheme", ["mxfp4", "awq"])
def test_the_reference_unpacks_them_exactly(published, scheme):
    assert_reference_equal(published(scheme))


@pytest.mark.parametrize(
    ("scheme", "layout", "bound"),
    [
        ("mxfp4", "tp2", 0.04),
        slowly("awq", "tp2", 0.04),
        slowly("w8a8", "tp1", 0.04),
        slowly("gptq_act_order", "tp1", 0.04),
        slowly("fp8_blocks", "tp1", 1e-5),
    ],
)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba")
def test_on_a_cpu(published, scheme, layout, bound, backend):
    """The rounding of activations may change a token's experts."""
    assert error(published(scheme), f"backend={backend}", f"parallel={layout}", over=np.median) < bound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("awq", "tp2"), ("mxfp4", "tp1"), ("w8a16", "tp1"), ("fp8_channels", "tp1"), ("gptq_act_order", "tp1")],
)
@pytest.mark.parametrize("batch", [4, 5], ids=["sparse", "dense"])
def test_tensorrts_graph_is_exact(gpus, published, scheme, layout, batch):
    gpus(int(layout[-1]))
    assert error(published(scheme), *ON_A_GPU, f"parallel={layout}", f"limits.max_batch_size={batch}") < 1e-4


def test_the_disk_forecast_gives_each_mxfp4_value_the_byte_that_it_is_stored_in(published):
    words = [published("mxfp4").override]
    forecast = _checkpoint_bytes(pipeline.plan(words).engine)
    checkpoint = Path(pipeline.run(words, until="convert").stages["convert"].path)
    tensors = [tensor for file in checkpoint.glob("rank*.safetensors") for tensor in load_file(file).values()]

    one_byte_each = sum(tensor.numel() for tensor in tensors)
    assert 0.9 * one_byte_each <= forecast <= sum(tensor.nbytes for tensor in tensors)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [4, 5], ids=["sparse", "dense"])
def test_the_graph_for_tensorrt_rtx_keeps_mxfp4_exactly(published, tmp_path, batch):
    """The stand-in is standard TensorRT, which widens it. So this graph is executed directly."""
    model, ids = published("mxfp4"), LONG[:48]
    words = [model.override, *ON_A_GPU, "hardware=l4", "backend.library=rtx", f"limits.max_batch_size={batch}"]
    run = pipeline.run([*words, "limits.max_seq_len=127"], until="convert")
    tensors = read_safetensors(rank_file(Path(run.stages["convert"].path), 0))
    graph = write_decoder(GpuDialect, run.plan.engine, run.plan.ranks[0].shard, tensors, tmp_path / "w", lambda: None)
    assert onnx.TensorProto.INT4 in {tensor.data_type for tensor in graph.graph.initializer}
    onnx.save(graph, tmp_path / "graph.onnx")
    feeds = {"input_ids": [ids], "position_ids": [range(48)], "logit_positions": range(48), "key_positions": range(128)}
    session = onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    caches = {each.name: np.zeros([1, *each.shape[1:]], "f") for each in session.get_inputs() if "past" in each.name}
    (logits,) = session.run(["logits"], {name: np.array(value) for name, value in feeds.items()} | caches)
    np.testing.assert_allclose(logits[0, :, : tiny.VOCAB], model.logits(ids), atol=1e-3)


@pytest.mark.parametrize(
    ("where", "said", "gib"),
    [
        ("hardware=h100 backend=trtllm_torch", "loaded as they are", 12.8),  # the published files' size
        ("hardware=l4 backend.library=rtx", "scales are kept.", 13.4),
        ("hardware=rtx_pro_6000 backend.library=rtx limits.max_batch_size=17", "kept, in 8 bits", 25.6),
        ("hardware=h100 backend=tensorrt", "widened to bfloat16", 39.0),
    ],
)
def test_gpt_oss_is_counted_as_it_is_held(where, said, gib):
    plan = pipeline.plan(["model=gpt_oss_20b", "model.weights=random", *where.split()])
    assert said in (notes := " ".join(plan.notes))
    assert ("widened" in notes) == ("widened" in said)
    assert plan.ranks[0].memory.weights == pytest.approx(gib * 2**30, rel=0.01)


def test_where_widened_weights_do_not_fit_the_refusal_names_the_backend_that_keeps_them(refused):
    words = ["model=gpt_oss_20b", "model.weights=random", "hardware=h100", "hardware.memory_gib=30"]
    words.append("backend=tensorrt")
    assert only_problem(refused("plan", *words)).fixes[0] == {"backend": "trtllm_torch"}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scheme"), [("gpt_oss", MXFP4), ("mixtral", SCHEMES["awq"].config)])
@pytest.mark.parametrize("batch", [8, 17], ids=["sparse", "dense"])
def test_rtx_builds_them_as_small_as_is_forecast(tmp_path, family, scheme, batch):
    config = {"model_type": family, "vocab_size": 64, "hidden_size": 512, "intermediate_size": 480}
    config |= {
        "num_attention_heads": 8,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "num_local_experts": 16,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    words = [f"model={tmp_path}", "model.weights=random", "hardware=l4", "backend.library=rtx", "parallel=tp2"]
    run = pipeline.run([*words, "limits.max_seq_len=128", f"limits.max_batch_size={batch}"], until="build")
    built = json.loads(Path(run.stages["build"].path, "manifest.json").read_text())["measured"][0]
    memory = run.plan.ranks[0].memory
    assert built["weights"] == pytest.approx(memory.weights, rel=0.08)
    assert max(built["scratch"].values()) <= memory.workspace - memory.overhead
