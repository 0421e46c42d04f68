"""A forecast of a rank's GPU memory. It is worked out from shapes, and has not been measured."""

import math
from typing import Any

from pipeline.config.schema import Settings
from pipeline.models.checkpoint import Recipe, is_product, rank_tensors
from pipeline.models.kv_cache import KvPool, kv_bytes_per_token
from pipeline.models.sizes import RankSizes, RankTensor, rank_sizes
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
    """Returns the least GPU memory that a rank needs: the paged KV cache holds one request, and the others wait."""
    rank = rank_sizes(engine, shard)
    kv_cache = kv_bytes_per_token(engine, shard) * kv_pool(engine).least

    workspace = _PROCESS + _step_bytes(engine, rank) + _unfused_attention_bytes(engine, rank)
    workspace += engine.limits.slots * rank.state_bytes_per_sequence  # state is not paged, so a full batch has it
    left_free = kv_cache * (1 / POOL_SHARE - 1)  # the cache may take only a share of the free memory
    return Memory(_weight_bytes(engine, rank), kv_cache, int(workspace + left_free))


def _weight_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    quantized_bits = weight_bits(Options.of(engine).quant_algo or engine.precision)
    total = 0.0
    for tensor, count in rank.tensor_counts.items():
        if quantized_bits and _is_quantized(rank, tensor):
            total += count * tensor.weights * quantized_bits / 8
        else:
            total += count * tensor.weights * float_bytes
    return int(total)


def _is_quantized(rank: RankSizes, tensor: RankTensor) -> bool:
    """Returns whether a quantized model has this tensor in fewer bits. Unless its config says so, a head does not."""
    if rank.packing:
        return tensor.rows[0].is_packed
    return tensor.kind == "matrix" and tensor.module != "head"


def _step_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of the activations and logits of the largest step."""
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    tokens = token_budget(engine)
    activations = float_bytes * tokens * (8 * rank.model.hidden_size + 3 * rank.widest_mlp)
    if not rank.shard.last_stage:
        return activations

    has_prompt_logits = engine.max_scored_len != 0
    logit_rows = tokens if has_prompt_logits else engine.limits.slots
    bytes_per_logit = float_bytes + FLOAT_BYTES["float32"]  # as the head gives it, and again in float32
    return activations + bytes_per_logit * logit_rows * rank.model.vocab_size


def _unfused_attention_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns what attention without a fused kernel reserves for a full batch of the longest prompts."""
    if engine.checkpoint.dtype != "float32" and fuses_attention(Options.of(engine).flags):  # float32 is never fused
        return 0
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    length = min(engine.limits.max_input_len, engine.limits.max_seq_len)
    scores = len(rank.shard.heads) * length * (float_bytes + FLOAT_BYTES["float32"])  # it copies them to float32
    keys_and_values = rank.widest_kv_values * float_bytes
    return engine.limits.max_batch_size * length * (scores + keys_and_values)


def fuses_attention(flags: dict[str, Any] | None) -> bool:
    return (flags or {}).get("context_fmha") not in (False, "disable")


def weight_bits(scheme: str) -> float | None:
    """Returns the bits of a weight under a quantization scheme, by our name or TensorRT-LLM's. None for floats."""
    if scheme in FLOAT_BYTES:
        return None
    if scheme == "mxfp4":
        return 4.25  # a byte of scale for every 32 weights
    if scheme == "int4" or scheme.startswith("W4") or "FP4" in scheme:
        return 4
    return 8
