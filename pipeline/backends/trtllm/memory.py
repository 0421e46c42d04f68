"""A forecast of a rank's GPU memory. It is worked out from shapes, and has not been measured."""

from pipeline.backends.activations import activation_bytes
from pipeline.backends.trtllm.options import (
    POOL_SHARE,
    TrtllmOptions,
    fuses_attention,
    kv_pool,
    token_budget,
    weight_bits,
)
from pipeline.models.kv_cache import kv_bytes_per_token
from pipeline.models.sizes import RankSizes, RankTensor, rank_sizes
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory
from pipeline.text import GIB

_PROCESS_BYTES = GIB  # the CUDA context, kernels, cuBLAS and NCCL


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns the least GPU memory that a rank needs: the paged KV cache holds one request, and the others wait."""
    rank = rank_sizes(engine, shard)
    kv_cache = kv_bytes_per_token(engine, shard) * kv_pool(engine).least

    workspace = _PROCESS_BYTES + _step_bytes(engine, rank) + _unfused_attention_bytes(engine, rank)
    workspace += engine.limits.slots * rank.state_bytes_per_sequence  # state is not paged, so a full batch has it
    left_free = kv_cache * (1 / POOL_SHARE - 1)  # the cache may take only a share of the free memory
    return Memory(_weight_bytes(engine, rank), kv_cache, int(workspace + left_free))


def _weight_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of a rank's weights, without the scales of those that are quantized."""
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    quantized_bits = weight_bits(TrtllmOptions.of(engine).quant_algo or engine.precision)
    total = 0.0
    for tensor, count in rank.tensor_counts.items():
        if quantized_bits and _is_quantized(rank, tensor):
            total += count * tensor.weights * quantized_bits / 8
        else:
            total += count * tensor.weights * float_bytes
    return int(total)


def _is_quantized(rank: RankSizes, tensor: RankTensor) -> bool:
    """Returns whether a quantized model has this tensor in fewer bits. The LM head does only if published that way."""
    if rank.packing:
        return tensor.rows[0].is_packed
    return tensor.kind == "matrix" and tensor.module != "head"


def _step_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of the activations and logits of the largest step."""
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    tokens = token_budget(engine)
    activations = activation_bytes(engine, rank, tokens)
    if not rank.shard.last_stage:
        return activations

    has_prompt_logits = engine.max_scored_len != 0
    logit_rows = tokens if has_prompt_logits else engine.limits.slots
    bytes_per_logit = float_bytes + FLOAT_BYTES["float32"]  # as the head gives it, and again in float32
    return activations + bytes_per_logit * logit_rows * rank.model.vocab_size


def _unfused_attention_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes that unfused attention reserves for a full batch of the longest prompts, or 0 if fused."""
    can_fuse = engine.checkpoint.dtype != "float32"
    if can_fuse and fuses_attention(TrtllmOptions.of(engine).flags):
        return 0
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    length = min(engine.limits.max_input_len, engine.limits.max_seq_len)
    scores = len(rank.shard.heads) * length * (float_bytes + FLOAT_BYTES["float32"])  # it copies them to float32
    keys_and_values = rank.widest_kv_values * float_bytes
    return engine.limits.max_batch_size * length * (scores + keys_and_values)
