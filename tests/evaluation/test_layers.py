"""The reference loaded a layer at a time, against transformers' whole model."""

import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

import pipeline
from pipeline.evaluation.checks.agreement import memory
from pipeline.evaluation.reference import HIDDEN_STATE_BYTES, ReferenceQuery, ReferenceRequest, ScoringWindow
from pipeline.evaluation.reference.forward import run_reference
from pipeline.models.hub import open_folder
from pipeline.models.weights import weight_files
from pipeline.text import GIB, MIB
from tests import tiny
from tests.models.test_adapters import adapt
from tests.quant.publishers import publish

IDS = list(range(5, 45))  # longer than the tiny models' sliding windows
LOGITS = ReferenceQuery(np.array([*IDS, 0], np.int32).tobytes(), [ScoringWindow(0, 1, len(IDS) + 1)], keep_logits=True)


def request_for(model, questions, *overrides):
    plan = pipeline.plan([model.override, *overrides])
    spec, files = plan.engine.model, weight_files(open_folder(str(model.path)))
    request = ReferenceRequest(str(model.path), files, plan.source.adapter, spec.variant, "float32", questions)
    return replace(request, engine=plan.engine, num_layers=spec.num_layers, max_batch_tokens=1000)


def outputs(request):
    run_reference(request, None)
    return [np.load(file) for file in request.queries]


def layered_logits(model, *overrides):
    return outputs(request_for(model, {"logits.npy": LOGITS}, *overrides))[0]


@pytest.mark.parametrize("name", tiny.EVERY_FAMILY)
@pytest.mark.sample("qwen2|gpt2|gpt_oss")
def test_every_family_gives_the_whole_models_logits(family, name):
    np.testing.assert_allclose(layered_logits(family(name)), family(name).logits(IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"], "grow": 5}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "grow": 3}),
        ("llama_tied", {"target_modules": ["embed_tokens", "k_proj"], "bias": "all"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
    ids=str,
)
@pytest.mark.sample("layers_to_transform")
def test_an_adapter_gives_pefts_logits(family, tmp_path, name, settings):
    adapted = adapt(family(name), tmp_path / "adapter", **settings)
    ours = layered_logits(family(name), f"model.adapter={adapted.path}")
    np.testing.assert_allclose(ours, adapted.logits(IDS), atol=1e-4)


@pytest.mark.parametrize("scheme", ["gptq_act_order", "awq", "w4a16", "fp8_blocks"])
@pytest.mark.sample("awq")
def test_published_quantization_is_unpacked(tmp_path, scheme):
    model = publish(tiny.native(tmp_path / "base", "llama", intermediate_size=160), tmp_path / "published", scheme)
    np.testing.assert_allclose(layered_logits(model), model.logits(IDS), atol=1e-4)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights(own_llama, zipped):
    state = load_file(own_llama.path / "model.safetensors")
    torch.save(state, own_llama.path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (own_llama.path / "model.safetensors").unlink()
    np.testing.assert_allclose(layered_logits(own_llama), own_llama.logits(IDS), atol=1e-4)


@pytest.mark.parametrize("name", ["llama_tied", "gpt_neox", "mixtral"])
@pytest.mark.sample("llama_tied")
def test_rounded_weights_and_a_text_in_several_batches(family, name):
    text = ReferenceQuery(
        LOGITS.token_ids,
        [ScoringWindow(0, 1, 20), ScoringWindow(10, 20, 30), ScoringWindow(20, 30, 40)],
        keep_logits=False,
    )
    questions = {"rounded.npy": replace(LOGITS, rounded=True), "text.npy": text, "plain.npy": LOGITS}
    request = request_for(family(name), questions, "dtype=int4")
    whole = outputs(replace(request, num_layers=0))
    assert np.abs(whole[0] - whole[2]).max() > 0.1
    for held_tokens in (40, 1000):
        for ours, expected in zip(outputs(replace(request, max_batch_tokens=held_tokens)), whole, strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_a_run_is_checked_by_layer_where_the_whole_model_does_not_fit(cli, llama, monkeypatch):
    monkeypatch.setattr(memory, "_whole_model_host_bytes", lambda *_, **__: 10**13)
    outcome = cli(llama.override, "generation.max_new_tokens=4", "evaluate.speed=false")
    assert "a layer at a time" in outcome.out
    assert (outcome.result["status"], outcome.result["metrics"]["top1_agreement"]) == ("ok", 1)
    assert outcome.result["metrics"]["max_logit_error"] < 1e-3


@pytest.mark.parametrize(
    ("gib", "loading"), [(512, ("float32", False)), (32, ("float32", True)), (16, ("bfloat16", True))]
)
def test_a_70b_model_is_checked_on_an_ordinary_host(llama, monkeypatch, gib, loading):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_layers": 80, "vocab_size": 128256}
    spec = replace(pipeline.plan([llama.override]).engine.model, **shape, num_heads=64, num_kv_heads=8, head_size=128)
    model = type("Model", (), {"spec": spec, "published_dtype": "bfloat16", "scheme": None})
    monkeypatch.setattr(memory, "host_memory_bytes", lambda: gib * GIB)
    chosen = memory.place_reference(model, 200, 0, untied=False)
    assert (chosen.dtype, chosen.by_layer) == loading


PEAK = """
import re, sys, msgspec, transformers
from pathlib import Path
from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.forward import run_reference

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

small, large = msgspec.json.decode(Path("requests.json").read_bytes(), type=list[ReferenceRequest])
run_reference(small, None)  # which imports all that is needed
before = peak()
run_reference(large, None)
print(peak() - before)
"""


@pytest.mark.slow
def test_the_peak_memory_is_near_one_layers(llama, tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 12, "vocab_size": 8000}
    large = tiny.native(tmp_path / "large", "llama", spread=0.02, **shape)
    large.model.bfloat16().save_pretrained(large.path)
    large = tiny.Tiny(large.path, transformers.AutoModelForCausalLM.from_pretrained(large.path, dtype=torch.float32))
    requests = [request_for(model, {"logits.npy": LOGITS}) for model in (llama, large)]
    Path("requests.json").write_bytes(msgspec.json.encode(requests))
    peak = int(subprocess.run([sys.executable, "-c", PEAK], capture_output=True, text=True, check=True).stdout)

    np.testing.assert_allclose(np.load("logits.npy"), large.logits(IDS), atol=1e-3)
    whole = 4 * large.model.num_parameters()
    planned = memory._by_layer_host_bytes(requests[1].engine.model, 4) - HIDDEN_STATE_BYTES
    print(f"peak {peak / MIB:.0f} MiB, planned {planned / MIB:.0f}, whole model {whole / MIB:.0f}")
    assert peak < 1.25 * planned < whole / 2
