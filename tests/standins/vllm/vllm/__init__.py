"""A stand-in for vLLM: its `serve` command and its HTTP protocol, over transformers on the CPU.

It keeps the defaults with which vLLM changes an answer, so that a test fails if we leave one unstated.
"""

from importlib.metadata import version

__version__ = version("vllm").partition("+")[0]  # as in vLLM, only the metadata names the build

_CAUSAL = """
DeepseekV3 Gemma2 Gemma3 Glm Glm4 GPTNeoX GptOss Granite Llama Mistral Mixtral NemotronH Olmo2 Phi3 Qwen2 Qwen3 Qwen3Moe
Qwen3Next Qwen3_5 Qwen3_5Moe Starcoder2
"""


class ModelRegistry:
    @staticmethod
    def get_supported_archs():
        others = ["GPT2LMHeadModel", "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"]
        return [f"{name}ForCausalLM" for name in _CAUSAL.split()] + others
