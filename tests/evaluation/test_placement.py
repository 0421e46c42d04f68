"""Where the plan puts the reference, on stand-ins for machines with GPUs."""

import pytest
from msgspec.structs import replace

import pipeline
from pipeline.evaluation.checks.agreement import memory
from pipeline.text import GIB

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_layers": 32, "vocab_size": 128256}


@pytest.fixture(autouse=True)
def torch_for_cuda(monkeypatch):
    monkeypatch.setattr(memory, "torch_cuda_version", lambda: (13, 0))


@pytest.mark.parametrize(
    ("words", "gpu"),
    [
        ("", 0),
        ("launch.devices=[1]", 1),
        ("evaluate.reference_device=cpu", None),
        ("hardware=cpu", None),
    ],
)
def test_it_takes_the_runs_own_gpu(machine, llama, words, gpu):
    machine("l4", "l4")
    assert pipeline.plan([llama.override, *words.split()]).evaluation.parity.reference_gpu == gpu


@pytest.mark.parametrize(("built_for", "driver_runs"), [(None, 13000), ((13, 0), 12080)])
def test_it_stays_on_the_cpu_if_torch_cannot_use_the_gpu(machine, llama, monkeypatch, built_for, driver_runs):
    machine("l4", cuda=driver_runs)
    monkeypatch.setattr(memory, "torch_cuda_version", lambda: built_for)
    assert pipeline.plan([llama.override, "hardware=l4"]).evaluation.parity.reference_gpu is None


@pytest.mark.parametrize(
    ("card", "host_gib", "tokens", "expected"),
    [
        ("h100", 128, 200, (0, False)),
        ("l4", 128, 200, (0, True)),
        ("h100", 24, 200, (0, True)),
        ("l4", 128, 30_000, (None, False)),  # its attention scores alone would fill the GPU
    ],
)
def test_an_8b_model_is_loaded_as_both_memories_allow(machine, llama, monkeypatch, card, host_gib, tokens, expected):
    machine(card)
    spec = pipeline.plan([llama.override]).engine.model
    spec = replace(spec, **LLAMA_8B, num_heads=32, num_kv_heads=8, head_size=128)
    model = type("Model", (), {"spec": spec, "published_dtype": "bfloat16", "scheme": None})
    monkeypatch.setattr(memory, "host_memory_bytes", lambda: host_gib * GIB)
    chosen = memory.place_reference(model, tokens, 0, untied=False, gpu=0)
    assert (chosen.dtype, chosen.gpu, chosen.by_layer) == ("float32", *expected)


@pytest.mark.long
def test_a_gpu_that_fails_the_reference_is_named_with_a_fix(machine, cli, llama):
    """The stand-in's GPU is one that the real torch cannot open."""
    machine("l4")
    asked = [llama.override, "dtype=float32", "generation.max_new_tokens=2", "evaluate.speed=false"]
    assert "evaluate.reference_device=cpu" in cli(*asked, code=1).err
    assert cli(*asked, "evaluate.reference_device=cpu").result["status"] == "ok"
