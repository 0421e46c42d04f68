"""The architectures that TensorRT-LLM's PyTorch backend generates text with."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# Those of our families that `LLM` has, by model_type. A release that is installed may have more.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gemma3", "gemma3_text", "phi3", "gpt_oss")
# The families whose sliding window `LLM` is known to apply.
WITH_WINDOWS = ("mistral", "mixtral", "gemma3", "gemma3_text", "gpt_oss")

STORED_RELEASE = "1.2"
_REGISTERED = re.compile(r"""register_auto_model\(\s*["'](\w+For(?:CausalLM|ConditionalGeneration))["']""")


def _class_names(*, causal: str, multimodal: str) -> frozenset[str]:
    names = [f"{name}ForCausalLM" for name in causal.split()]
    names += [f"{name}ForConditionalGeneration" for name in multimodal.split()]
    return frozenset(names)


# NVIDIA's table of supported models for 1.2.0, and Qwen2Moe, which only _torch/models/__init__.py lists.
IN_STORED_RELEASE = _class_names(
    causal="""
        DeciLM DeepseekV3 DeepseekV32 Exaone4 Gemma3 GptOss HCXVision Llama MiniMaxM2 Mistral Mixtral Nemotron NemotronH
        NemotronNAS Phi3 Phi4MM Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3Next
    """,
    multimodal="Gemma3 Llama4 LlavaNext Mistral3 Mllama Qwen2VL Qwen2_5_VL",
)
# What docs/source/models/supported-models.md at 00458fc, and the models that later sources register, add to that.
IN_LATER_RELEASES = _class_names(
    causal="""
        Afmoe Cohere2 DeepseekV4 DeepseekV41 ExaoneMoe Glm4Moe GlmMoeDsa KimiLinear Laguna Qwen3_5 Qwen3_5Moe Qwen4Exp
    """,
    multimodal="""
        DeepseekV41 Gemma4 Gemma4Unified Glm5Next KimiK25 KimiK3 KimiK31 MiniCPMV4_6 MiniMaxM3Sparse Qwen3VL Qwen3VLMoe
        Qwen3_5 Qwen3_5Moe Qwen4Exp Step3p7
    """,
)


def supports_model(family: str, architecture: str | None) -> bool:
    """Returns whether the installed TensorRT-LLM has the model. With none installed, either stored list will do."""
    return is_among(installed_architectures() or IN_STORED_RELEASE | IN_LATER_RELEASES, family, architecture)


def is_among(architectures: frozenset[str], family: str, architecture: str | None) -> bool:
    """Returns whether a list has this architecture, or one of this family if no architecture is given."""
    if architecture:
        return architecture in architectures
    class_name = f"{family.replace('_', '')}ForCausalLM".lower()
    return family in FAMILIES or class_name in map(str.lower, architectures)


def installed_architectures() -> frozenset[str]:
    """Returns the architectures of the installed TensorRT-LLM, or an empty set if none can be found."""
    package = find_spec("tensorrt_llm")
    if not package or not package.origin:
        return frozenset()
    return _registered_architectures(Path(package.origin).parent)


@cache
def _registered_architectures(package: Path) -> frozenset[str]:
    """Returns the architectures that the package's source registers. Importing it takes long and needs a GPU."""
    files = package.glob("_torch/models/modeling_*.py")
    return frozenset(name for file in files for name in _REGISTERED.findall(file.read_text(encoding="utf-8")))


def is_missing_from_stored_release(family: str, architecture: str | None) -> bool:
    """Returns whether no installed release can be asked, and the stored release's list lacks the model."""
    return not installed_architectures() and not is_among(IN_STORED_RELEASE, family, architecture)
