"""A forecast of a rank's peak memory. benchmarks/memory.py checks it against real runs."""

from pipeline.backends.numba.sizes import BLOCK_SIZE
from pipeline.backends.onnxruntime.memory import forecast  # noqa: F401
from pipeline.models.kv_cache import KvPool
from pipeline.spec.artifacts import EngineSpec


def kv_pool(engine: EngineSpec) -> KvPool:
    """Returns the sizes that the KV cache can have under the engine's limits."""
    return KvPool.of(engine.limits, BLOCK_SIZE)
