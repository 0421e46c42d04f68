"""A forecast of the GPU memory that a rank takes."""

import math
from functools import lru_cache

from pipeline.backends.tensorrt.profiles import cache_length, is_sliced, prefill_chunk, writes_scores
from pipeline.models.checkpoint import rank_tensors
from pipeline.models.sharding import shards
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.quant import rows_by_bits
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.model import ModelSpec, Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB

_CONTEXT = 768 * MIB  # what the driver reserves, a CUDA context and TensorRT's kernels
_NCCL = 384 * MIB
_SLACK = 12 * MIB


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    model, limits, width = engine.model, engine.limits, FLOAT_BYTES[engine.checkpoint.dtype]
    length, chunk, heads = cache_length(limits), prefill_chunk(engine), len(shard.heads)
    per_head = 2 * length * model.head_size * width  # keys and values, of one layer of one sequence
    layer_cache = limits.slots * len(shard.kv_heads) * per_head
    rotary = limits.max_seq_len * model.rope.width * width if model.rope else 0
    weights = _weights(model, shard, width, engine.quantization) + rotary

    # Layers share one scratch, as large as the costliest moment of a step. The terms follow TensorRT-RTX's build logs.
    tokens, logits = max(chunk, limits.slots), max(limits.picked, limits.slots) * len(shard.vocab) * shard.last_stage
    hidden, queries = tokens * model.hidden_size * width, tokens * heads * model.head_size * width
    mask = chunk * length * width
    mlp = 3 * tokens * len(shard.mlp) * width + 2 * hidden + queries + max(queries, mask * (len(shard.layers) > 1))
    attention = (len(shard.kv_heads) if is_sliced(limits) else heads) * per_head + mask + 2 * queries + hidden
    decode = layer_cache * is_sliced(limits)
    if writes_scores(engine):
        attention += heads * (2 * 4 * chunk * length + per_head)
        expanded = per_head * (is_sliced(limits) or model.head_size % 8 > 0)
        decode = 2 * decode + limits.slots * heads * (32 * length + expanded)
    scratch = max(mlp, attention, decode, (4 + width) * logits) + _SLACK

    overhead = _CONTEXT + _NCCL * (engine.parallel.tp > 1) + 4 * logits + 2 * hidden * (engine.parallel.pp > 1)
    return Memory(weights, len(shard.layers) * layer_cache, scratch + overhead, overhead)


def build_memory(engine: EngineSpec) -> int:
    weights = max(forecast(engine, shard).weights for shard in shards(engine.model, engine.parallel))
    return 512 * MIB + 3 * weights


@lru_cache(maxsize=64)  # the search for limits that fit asks many times
def _weights(model: ModelSpec, shard: Shard, width: int, quantization: Quantization | None) -> int:
    total = 0.0
    for name, recipe in rank_tensors(model, shard).items():
        if not quantization or len(recipe.shape) == 1 or "embedding" in name:
            total += math.prod(recipe.shape) * width
            continue
        for rows, bits in rows_by_bits(quantization, model, shard, name, recipe.shape[0]):
            total += len(rows) * recipe.shape[1] * (1 if bits == 8 else 0.5 + width / quantization.group_size)
    return int(total)
