"""A forecast of the memory that a rank of vLLM needs, and the sizes that its KV cache can have."""

from pipeline.models.kv_cache import KvPool, kv_bytes_per_token
from pipeline.models.sizes import rank_sizes
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory, Plan
from pipeline.text import GIB

_BLOCK_SIZE = 128


def kv_pool(engine: EngineSpec) -> KvPool:
    """Returns the sizes that vLLM's KV cache can have."""
    return KvPool.of(engine.limits, _BLOCK_SIZE)


def forecast(engine: EngineSpec, shard: Shard, device: Device) -> Memory:
    """Returns the least memory that a rank needs: its KV cache holds one request, and the others wait."""
    counts = rank_sizes(engine, shard).tensor_counts
    weights = sum(count * tensor.weights for tensor, count in counts.items()) * FLOAT_BYTES[engine.checkpoint.dtype]
    return Memory(weights, kv_bytes_per_token(engine, shard) * kv_pool(engine).least, GIB)


def kv_cache_bytes(plan: Plan) -> int | None:
    """Returns the bytes to give each rank's KV cache, or None to let vLLM take what a GPU has free."""
    if plan.device.is_gpu and not plan.kv_cache_tokens:
        return None
    tokens = (plan.kv_cache_tokens or kv_pool(plan.engine).most) + _BLOCK_SIZE  # vLLM keeps one block empty
    return tokens * max(kv_bytes_per_token(plan.engine, rank.shard) for rank in plan.ranks)
