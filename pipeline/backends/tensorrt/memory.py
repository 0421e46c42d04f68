"""A forecast of the GPU memory that a rank takes."""

import math
from functools import lru_cache

from pipeline.backends.tensorrt.profiles import cache_length
from pipeline.models.checkpoint import rank_tensors
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.quant import rows_by_bits
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.model import ModelSpec, Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB

_CONTEXT = 768 * MIB  # what the driver reserves, a CUDA context and TensorRT's kernels
_NCCL = 384 * MIB


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    model, limits, width = engine.model, engine.limits, FLOAT_BYTES[engine.checkpoint.dtype]
    length, tokens = cache_length(limits), max(limits.chunk, limits.slots)
    kv_cache = 2 * len(shard.layers) * limits.slots * len(shard.kv_heads) * length * model.head_size * width

    activations = 4 * tokens * (8 * model.hidden_size + 4 * len(shard.mlp))
    # Where TensorRT has no fused kernel, one layer's scores, and its keys and values for every head, are written out.
    attention = len(shard.heads) * length * (2 * 4 * tokens + 2 * width * limits.slots * model.head_size)
    logits = (4 + width) * max(limits.picked, limits.slots) * len(shard.vocab) * shard.last_stage
    workspace = _CONTEXT + _NCCL * (engine.parallel.tp > 1) + activations + attention + logits
    return Memory(_weights(model, shard, width, engine.quantization), kv_cache, workspace)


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
