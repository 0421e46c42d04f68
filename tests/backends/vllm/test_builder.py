"""The folders that the build stage writes for vLLM, as transformers and the real compressed-tensors load them."""

from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import pipeline
from tests import tiny
from tests.models.test_adapters import IDS

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]

VLLM = ("backend=vllm", "backend.command=/no/such/vllm")
DTYPES = ("fp8", "int8", "int4")
# The relative error that each type leaves in a matrix of normal weights lies between these.
ERRORS = {"fp8": (0.01, 0.04), "int8": (0.002, 0.012), "int4": (0.05, 0.12)}
OWN_CODE = ("baichuan2_7b", "chatglm3")
TRANSPOSED = ("gpt2", "gpt_oss")
NATIVE = [name for name in tiny.EVERY_FAMILY if not name.startswith(("baichuan", "chatglm", *TRANSPOSED))]


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    """even(name) is a tiny model whose widths are whole groups of 32. A name of no family is a model_type."""

    @cache
    def make(name):
        path = tmp_path_factory.mktemp(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny.SHAPE, "intermediate_size", 128)
            if name == "qwen3_moe":
                return tiny.VARIED[name](path, moe_intermediate_size=32)
            if name == "qwen2_moe":
                sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
                return tiny.native(path, name, num_experts=4, num_experts_per_tok=2, **sizes)
            if name == "qwen3":
                return tiny.native(path, name, head_dim=32)
            if name in tiny.EVERY_FAMILY:
                return tiny.EVERY_FAMILY[name](path)
            return tiny.native(path, name)

    return make


@pytest.fixture
def build(cli):
    """build(*overrides) runs `pipeline build` without vLLM, and returns the built folder."""

    def call(*overrides):
        return Path(cli("build", *VLLM, *overrides).result["stages"]["build"]["path"])

    return call


def load(folder):
    """Returns transformers' model of the folder, having checked that each tensor found its place."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    loaded = tiny.Tiny(folder, model)
    loaded.logits(IDS)  # the first pass decompresses the weights
    return loaded


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_rounded(weight, original, dtype):
    least, most = ERRORS[dtype]
    assert least < (weight - original).norm() / original.norm() < most


def assert_only_projections_are_rounded(loaded, original, dtype):
    state = loaded.state_dict()
    for name, weight in original.state_dict().items():
        is_in_decoder = ".layers." in name and "vision_tower" not in name
        is_router = name.endswith("gate.weight")
        if is_in_decoder and weight.ndim > 1 and not is_router:
            assert_rounded(state[name], weight, dtype)
        else:
            assert torch.equal(state[name], weight), name


def build_key(*overrides):
    return pipeline.plan([*VLLM, "hardware=h100", *overrides]).stages["build"].key


CASES = [(name, DTYPES[index % 3]) for index, name in enumerate(NATIVE)]
CASES += [(name, dtype) for name in ("llama", "mixtral", "qwen3_moe") for dtype in DTYPES]


@pytest.mark.parametrize(("name", "dtype"), dict.fromkeys(CASES))
def test_transformers_loads_the_rounded_projections(even, build, name, dtype):
    base = even(name)
    assert_only_projections_are_rounded(load(build(base.override, f"dtype={dtype}")).model, base.model, dtype)
