"""The architectures that TensorRT-LLM's PyTorch backend generates text with."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# Those of our families that `LLM` has, by model_type. A release that is installed may have more.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gemma3", "gemma3_text", "phi3", "gpt_oss")
# The families whose sliding window `LLM` is known to apply.
WITH_WINDOWS = ("mistral", "mixtral", "gemma3", "gemma3_text", "gpt_oss")

# The architectures in _torch/models/__init__.py at 015fb89, and docs/source/models/supported-models.md at 00458fc.
_CAUSAL = """
Afmoe Cohere2 DeciLM DeepseekV3 DeepseekV32 DeepseekV4 DeepseekV41 Exaone4 ExaoneMoe Gemma3 Glm4Moe GlmMoeDsa GptOss
KimiLinear Llama Mistral Mixtral Nemotron NemotronH NemotronNAS Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3Next Qwen3_5Moe
Qwen4Exp
"""
_MULTIMODAL = """
DeepseekV41 Gemma3 Gemma4 Gemma4Unified Glm5Next KimiK25 KimiK3 KimiK31 Llama4 MiniCPMV4_6 MiniMaxM3Sparse Mistral3
Mllama Qwen4Exp Step3p7
"""
_KNOWN_ARCHITECTURES = {f"{name}ForCausalLM" for name in _CAUSAL.split()} | {
    f"{name}ForConditionalGeneration" for name in _MULTIMODAL.split()
}
_REGISTERED = re.compile(r"""register_auto_model\(\s*["'](\w+For(?:CausalLM|ConditionalGeneration))["']""")


def supports_model(family: str, architecture: str | None) -> bool:
    """Returns whether `LLM` has a model of this architecture, or of this family if no architecture is given."""
    if architecture:
        return architecture in _available_architectures()
    class_name = f"{family.replace('_', '')}ForCausalLM".lower()
    return family in FAMILIES or class_name in map(str.lower, _available_architectures())


def _available_architectures() -> set[str]:
    """Returns the architectures of the installed TensorRT-LLM, or the known ones if none can be found."""
    package = find_spec("tensorrt_llm")
    if not package or not package.origin:
        return _KNOWN_ARCHITECTURES
    return _registered_architectures(Path(package.origin).parent) or _KNOWN_ARCHITECTURES


@cache
def _registered_architectures(package: Path) -> set[str]:
    """Returns the architectures that the package's source registers. Importing it takes long and needs a GPU."""
    files = package.glob("_torch/models/modeling_*.py")
    return {name for file in files for name in _REGISTERED.findall(file.read_text(encoding="utf-8"))}
