"""A real vLLM runs the folders that the build stage writes, and agrees with transformers."""

from pathlib import Path

import pytest

from tests import tiny
from tests.models.test_adapters import adapt
from tests.trtllm import assert_tokens_equal
from tests.vllm import vllm_run

pytestmark = pytest.mark.vllm
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
SETTINGS = ("hardware=cpu", "evaluate.speed=false", "limits.max_seq_len=128", "generation.max_new_tokens=16")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.native(tmp_path_factory.mktemp("llama"), "llama", spread=0.08, **SHAPE)


@pytest.fixture
def run(cli, real_vllm, model):
    return lambda *words: cli(model.override, "backend=vllm", f"backend.command={real_vllm}", *SETTINGS, *words)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_8_bits_are_near_the_float_model(run, dtype):
    assert 1e-6 < run(f"dtype={dtype}").result["metrics"]["kl"] < 0.01


def test_int4_on_two_ranks_is_the_rounded_reference(run):
    metrics = run("dtype=int4", "parallel=tp2").result["metrics"]
    assert metrics["rounded_kl"] < metrics["kl"] / 20


def test_random_weights_run_from_the_config_alone(run):
    outcome = run("dtype=int4", "model.weights=random", "evaluate=none")
    assert not list(Path(outcome.result["stages"]["build"]["path"]).glob("*.safetensors"))
    assert outcome.rows


def test_an_adapter_gives_the_tokens_of_peft(cli, real_vllm, model, tmp_path):
    adapted = adapt(model, tmp_path / "adapter", target_modules="all-linear")
    outcome = cli(*vllm_run(model, real_vllm), f"model.adapter={adapted.path}", "evaluate=none")
    assert_tokens_equal(outcome.rows, tiny.Tiny(adapted.path, adapted.model.merge_and_unload()))
