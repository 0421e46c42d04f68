"""The options of both TensorRT-LLM backends, and the sizes that follow from them: the token budget and the KV pool."""

import math
from typing import Any

from pipeline.config.schema import Settings
from pipeline.models.kv_cache import KvPool
from pipeline.spec.artifacts import BackendOptions, EngineSpec, Limits

POOL_SHARE = 0.9  # the most that the KV cache takes of the memory that is free once the weights are loaded
TOKEN_BUDGET = "max_num_tokens"
_DEFAULT_TOKENS_PER_BLOCK = 32
_MAX_POOL_TOKENS = 2**31 - 1


class TrtllmOptions(BackendOptions, frozen=True):
    """The contents of `EngineSpec.options` for backend=trtllm and backend=trtllm_torch."""

    flags: dict[str, Any] | None = None  # the user's flags for trtllm-build
    gpus_per_node: int | None = None
    max_num_tokens: int | None = None  # the token budget of an engine that another tool built
    quant_algo: str | None = None  # the scheme of a model that was published quantized
    outlined: str | None = None  # the architecture of a model that no family here describes
    llm: dict[str, Any] | None = None  # the user's arguments for `LLM`


def flag_name(option: str) -> str:
    """Returns an option's name with no leading dashes and with underscores: `gemm_plugin` for `--gemm-plugin`."""
    return option.lstrip("-").replace("-", "_")


def fuses_attention(flags: dict[str, Any] | None) -> bool:
    """Returns whether these flags of trtllm-build leave its fused attention for prompts on."""
    return (flags or {}).get("context_fmha") not in (False, "disable")


def weight_bits(scheme: str) -> float | None:
    """Returns the bits for each weight in a quantization scheme, by our name or TensorRT-LLM's. None for floats."""
    if scheme.startswith(("float", "bfloat")):
        return None
    if scheme == "mxfp4":
        return 4.25  # a byte of scale for 32 weights
    if scheme == "int4" or scheme.startswith("W4") or "FP4" in scheme:
        return 4
    return 8


def min_token_budget(engine: EngineSpec) -> int:
    """Returns the tokens in a step that holds the longest prompt beside a full batch of decoding requests.

    With fewer, the scheduler keeps a long prompt, and all that are behind it, waiting until the batch drains.
    """
    limits = engine.limits
    tokens_per_sequence = 1 + _num_draft_tokens(engine)
    return min(limits.max_seq_len + limits.slots * tokens_per_sequence, _max_token_budget(limits))


def token_budget(engine: EngineSpec) -> int:
    """Returns max_num_tokens, the most tokens in one step.

    That is a foreign engine's own, or else the one in `backend.options` as trtllm-build caps it, or else the minimum.
    """
    options = TrtllmOptions.of(engine)
    if options.max_num_tokens:
        return options.max_num_tokens
    requested = (options.flags or options.llm or {}).get(TOKEN_BUDGET)
    if type(requested) is not int:
        return min_token_budget(engine)
    return min(requested, _max_token_budget(engine.limits))


def _max_token_budget(limits: Limits) -> int:
    """Returns the value to which trtllm-build lowers a larger max_num_tokens."""
    return limits.max_batch_size * limits.max_seq_len


def _num_draft_tokens(engine: EngineSpec) -> int:
    """Returns how many tokens TensorRT-LLM's own speculation adds to each decoding request's step."""
    speculation = (TrtllmOptions.of(engine).llm or {}).get("speculative_config")
    if not isinstance(speculation, dict):
        return 0
    lengths = (speculation.get(name) for name in ("max_draft_len", "num_nextn_predict_layers"))
    return max((length for length in lengths if type(length) is int), default=0)


def kv_pool(engine: EngineSpec) -> KvPool:
    """Returns the sizes that the KV cache can have: from one request of full length to a batch of them."""
    limits = engine.limits
    flags = TrtllmOptions.of(engine).flags or {}
    block_size = int(flags.get("tokens_per_block", _DEFAULT_TOKENS_PER_BLOCK))
    request_tokens = limits.max_beam_width * math.ceil(limits.max_seq_len / block_size) * block_size
    batch_tokens = min(limits.max_batch_size * request_tokens, _MAX_POOL_TOKENS)
    return KvPool(block_size, request_tokens, batch_tokens, POOL_SHARE)


def pool_tokens(engine: EngineSpec, settings: Settings) -> int:
    """Returns the KV cache's cap in tokens: `limits.kv_cache_tokens` in whole blocks, or all that a full batch can use.

    Without a cap, TensorRT-LLM takes nearly all of the GPU.
    """
    pool = kv_pool(engine)
    if settings.limits.kv_cache_tokens == "auto":
        return pool.most
    return pool.in_whole_blocks(settings.limits.kv_cache_tokens)
