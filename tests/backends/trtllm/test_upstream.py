"""What we write for TensorRT-LLM, judged by its own Python in place of our reading of it.

TRTLLM_SOURCE names a checkout of NVIDIA/TensorRT-LLM. docs/internals/testing.md says which revision has been tried.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pipeline
from pipeline.backends.trtllm.arguments import load_arguments
from pipeline.backends.trtllm_torch.arguments import request_arguments
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.work import GenerateRequest, Generation
from tests import tiny
from tests.models.test_transformers4 import BESIDE_TRTLLM, pip_install
from tests.trtllm import VARIED, WIDE

SOURCE = os.environ.get("TRTLLM_SOURCE") and Path(os.environ["TRTLLM_SOURCE"]).absolute()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="needs TensorRT-LLM's source in TRTLLM_SOURCE")]


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """The command that runs upstream.py, beside the packages that TensorRT-LLM imports."""
    folder = tmp_path_factory.mktemp("upstream")
    pip_install("--no-deps", "--target", folder, *BESIDE_TRTLLM, "StrEnum", "aenum")
    return ["env", f"PYTHONPATH={folder}", sys.executable, str(Path(__file__).with_name("upstream.py")), str(SOURCE)]


@pytest.fixture
def builder(toolchain, upstream):
    """Puts upstream's trtllm-build in place of the stand-in's."""
    (toolchain.bin / "trtllm-build").write_text(f'#!/bin/sh\nexec {shlex.join(upstream)} build "$@"\n')
    toolchain.install((SOURCE / "tensorrt_llm/version.py").read_text().split('"')[-2])


def build(cli, model, *overrides):
    """It fails unless the builder's config.json has the planned layout, dtype and limits."""
    folder = Path(cli("build", model.override, "backend=trtllm", *overrides).result["stages"]["build"]["path"])
    assert "Provided but not" not in (folder / "build.log").read_text()  # it only warns of tensors that it ignores
    return folder


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *VARIED])
def test_its_builder_takes_our_command_and_loads_every_family(cli, builder, family, name):
    later = {"qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "granite": "Granite", "gemma3_text": "GEMMA3"}.get(name, "")
    if later not in (SOURCE / "tensorrt_llm/models/__init__.py").read_text():
        pytest.skip(f"this revision is older than {later}")
    if name == "gemma2" and "share_embedding_table" in (SOURCE / "tensorrt_llm/models/gemma/model.py").read_text():
        pytest.skip("this revision's Gemma demands a setting that was later removed")
    assert len(list(build(cli, family(name), "parallel=tp2").glob("rank*.engine"))) == 2


def test_its_builder_keeps_our_limits_and_options(cli, builder, tmp_path):
    scaling = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 16.0}
    scaling["original_max_position_embeddings"] = 64
    model = tiny.native(tmp_path / "model", "llama", **WIDE, num_hidden_layers=4, rope_scaling=dict(scaling))
    limits = ["limits.max_batch_size=3", "limits.max_seq_len=200", "limits.max_input_len=40", "generation.num_beams=2"]
    options = "backend.options={gemm_plugin:auto,use_fused_mlp:false,tokens_per_block:32,fast_build:true}"
    folder = build(cli, model, "parallel=tp2pp2", "dtype=bfloat16", *limits, options)
    config = json.loads((folder / "config.json").read_text())
    assert config["pretrained_config"]["rotary_scaling"].items() >= scaling.items()
    plugins = {"gemm_plugin": "auto", "use_fused_mlp": False, "tokens_per_block": 32, "manage_weights": True}
    assert config["build_config"]["plugin_config"].items() >= plugins.items()
    assert (config["build_config"]["max_seq_len"], config["build_config"]["max_beam_width"]) == (200, 2)


@pytest.mark.parametrize(
    ("name", "has_biases", "said"), [("llama", True, "Required but not"), ("llama_tied", False, "Provided but not")]
)
def test_its_builder_notices_a_missing_tensor_or_a_spare_one(builder, family, capfd, name, has_biases, said):
    """So the tests above can fail."""
    converted = pipeline.run([family(name).override, "backend=trtllm"], until="convert").stages["convert"].path
    tiny.edit_json(Path(converted, "config.json"), attn_bias=has_biases)
    subprocess.run(["trtllm-build", "--checkpoint_dir", converted])
    assert said in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("name", "tp", "pp"), [("llama", 2, 1), ("llama", 1, 3), ("mistral", 2, 1), ("qwen2", 2, 1), ("mixtral", 2, 1)]
)
def test_our_checkpoint_equals_its_converters(upstream, family, name, tp, pp):
    model, theirs = family(name), Path("theirs")
    theirs.mkdir()
    subprocess.run([*upstream, "convert", model.path, theirs, "float16", str(tp), str(pp)], check=True)
    asked = [model.override, "backend=trtllm", "dtype=float16", f"parallel.tp={tp}", f"parallel.pp={pp}"]
    ours = Path(pipeline.run(asked, until="convert").stages["convert"].path)
    for rank in range(tp * pp):
        got, expected = (load_file(folder / f"rank{rank}.safetensors") for folder in (ours, theirs))
        expected = {key: value for key, value in expected.items() if key.endswith((".weight", ".bias"))}  # no tables
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    got, expected = (json.loads((folder / "config.json").read_text()) for folder in (ours, theirs))
    for key in {"mapping", "quantization", "moe"} & got.keys():
        assert got.pop(key).items() <= expected[key].items()
    assert {key: (got[key], value) for key, value in expected.items() if got.get(key, value) != value} == {}


def test_its_runner_and_its_sampling_params_take_our_arguments(upstream, family):
    plan = pipeline.plan([family("mistral").override, "backend=trtllm", "hardware=l4"])
    engine = plan.engine
    calls = [("tensorrt_llm.runtime:ModelRunnerCpp.from_dir", load_arguments(plan))]
    for settings in ({}, {"num_beams": 2}, {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}):
        generation = Generation(4, **settings)
        keywords = request_arguments(generation, StopChecker(GenerateRequest((), generation), (2, 3), None), engine)
        calls.append(("tensorrt_llm.llmapi.utils:SamplingParams", keywords))
    subprocess.run([*upstream, "arguments", json.dumps(calls)], check=True)
