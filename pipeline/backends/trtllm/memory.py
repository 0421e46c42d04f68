"""A forecast of a rank's GPU memory. It is worked out from shapes, and has not been measured."""

import math
from typing import Any

from pipeline.config.schema import Settings
from pipeline.models.checkpoint import Recipe, is_product, rank_tensors
from pipeline.models.kv_cache import KvPool, kv_bytes_per_token
from pipeline.models.packed import is_packed
from pipeline.models.sharding import widest_mlp
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import BackendOptions, EngineSpec, Limits
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory
from pipeline.text import GIB

POOL_SHARE = 0.9  # of the memory that is free once the weights are in, the most that the KV cache takes
TOKEN_BUDGET = "max_num_tokens"
_BLOCK = 32  # tokens
_PROCESS = GIB  # the CUDA context, kernels, cuBLAS and NCCL


class Options(BackendOptions, frozen=True):
    """Of both backends, which share this forecast."""

    flags: dict[str, Any] | None = None  # the user's, for trtllm-build
    gpus_per_node: int | None = None
    max_num_tokens: int | None = None  # of an engine that was built elsewhere
    quant_algo: str | None = None  # of a model that was published quantized
    outlined: str | None = None  # the architecture of a model of which only the size is known
    llm: dict[str, Any] | None = None  # the user's arguments for LLM


def least_token_budget(engine: EngineSpec) -> int:
    """Returns the tokens in a step that holds the longest prompt beside a full batch of decoding requests.

    With fewer, the scheduler keeps a long prompt, and all that are behind it, waiting until the batch drains.
    """
    limits = engine.limits
    tokens_per_row = 1 + _draft_tokens(engine)
    return min(limits.max_seq_len + limits.slots * tokens_per_row, _most_tokens(limits))


def token_budget(engine: EngineSpec) -> int:
    """Returns max_num_tokens, the most tokens in one step. `backend.options` may raise it."""
    options = Options.of(engine)
    if options.max_num_tokens:
        return options.max_num_tokens
    asked = (options.flags or options.llm or {}).get(TOKEN_BUDGET)
    if type(asked) is not int:
        return least_token_budget(engine)
    return min(asked, _most_tokens(engine.limits))


def _most_tokens(limits: Limits) -> int:
    """trtllm-build lowers a larger budget to this."""
    return limits.max_batch_size * limits.max_seq_len


def _draft_tokens(engine: EngineSpec) -> int:
    """Returns how many tokens upstream's own speculation adds to each decoding request's step."""
    speculation = (Options.of(engine).llm or {}).get("speculative_config")
    if not isinstance(speculation, dict):
        return 0
    lengths = (speculation.get(name) for name in ("max_draft_len", "num_nextn_predict_layers"))
    return max((length for length in lengths if type(length) is int), default=0)


def kv_pool(engine: EngineSpec) -> KvPool:
    block = int((Options.of(engine).flags or {}).get("tokens_per_block", _BLOCK))
    one_request = engine.limits.max_beam_width * math.ceil(engine.limits.max_seq_len / block) * block
    return KvPool(block, one_request, min(engine.limits.max_batch_size * one_request, 2**31 - 1), POOL_SHARE)


def pool_tokens(engine: EngineSpec, settings: Settings) -> int:
    """Returns the cap on the cache: as stated, or all that it can use. Without one it takes nearly all of the GPU."""
    pool, stated = kv_pool(engine), settings.limits.kv_cache_tokens
    return pool.most if stated == "auto" else pool.in_whole_blocks(stated)


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """The least that it needs. A paged cache must hold one request; others wait until there is room."""
    model, itemsize = engine.model, FLOAT_BYTES[engine.checkpoint.dtype]
    narrow = weight_bits(Options.of(engine).quant_algo or engine.precision)
    weights = sum(
        math.prod(recipe.shape) * (narrow / 8 if narrow and _is_narrow(engine, name, recipe) else itemsize)
        for name, recipe in rank_tensors(model, shard).items()
    )
    kv_cache = kv_bytes_per_token(engine, shard) * kv_pool(engine).least

    tokens = token_budget(engine)
    activations = itemsize * tokens * (8 * model.hidden_size + 3 * widest_mlp(model, shard))
    # In float32, and once more as the head gives them.
    rows = engine.limits.slots if engine.max_scored_len == 0 else tokens
    logits = (4 + itemsize) * rows * model.vocab_size * shard.last_stage
    activations += _unfused_attention(engine, shard)
    return Memory(int(weights), kv_cache, int(_PROCESS + activations + logits + kv_cache * (1 / POOL_SHARE - 1)))


def _is_narrow(engine: EngineSpec, name: str, recipe: Recipe) -> bool:
    if packing := engine.checkpoint.packing:
        return is_packed(packing, recipe.cuts[0][0])
    return ".layers." in name and is_product(name, recipe.shape)


def fuses_attention(flags: dict[str, Any] | None) -> bool:
    return (flags or {}).get("context_fmha") not in (False, "disable")


def _unfused_attention(engine: EngineSpec, shard: Shard) -> int:
    """Reserved for a full batch of the longest prompts: the scores, again in float32, and the keys and values."""
    limits, itemsize = engine.limits, FLOAT_BYTES[engine.checkpoint.dtype]
    if itemsize == 2 and fuses_attention(Options.of(engine).flags):  # float32 has no fused kernel
        return 0
    length = min(limits.max_input_len, limits.max_seq_len)
    scores = len(shard.heads) * length * (itemsize + 4)
    return limits.max_batch_size * length * (scores + 2 * len(shard.kv_heads) * engine.model.head_size * itemsize)


def weight_bits(scheme: str) -> float | None:
    """Of a quantization scheme, by our name or TensorRT-LLM's. None for a float type."""
    if scheme.startswith(("float", "bfloat")):
        return None
    if scheme == "mxfp4":
        return 4.25  # a byte of scale for 32 weights
    return 4 if scheme == "int4" or scheme.startswith("W4") or "FP4" in scheme else 8
