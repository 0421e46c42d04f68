"""The sizes that vLLM's KV cache can have, and the bytes that a plan gives it."""

import math

from pipeline.backends.vllm.options import read_count, read_share, read_tokens, stated_flag
from pipeline.backends.vllm.paging import BlockLayout, block_layout
from pipeline.models.kv_cache import KvPool
from pipeline.models.sharding import shards
from pipeline.models.sizes import kv_value_bytes, model_sizes
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Plan
from pipeline.text import GIB

NULL_BLOCKS = 1  # vLLM keeps one block empty
_CPU_BLOCK_SIZE = 128
_GPU_BLOCK_SIZE = 64  # vLLM 0.36's. Earlier releases take 16, which wastes less
_GPU_MEMORY_UTILIZATION = 0.92  # vLLM 0.32's. From 0.36 the cache takes all that is free after the warm-up
_STATE_COPIES_WITH_REUSE = 2  # prefix caching keeps a sequence's state at the end of its last whole block too
# Mamba and other mixers also keep a checkpoint within a prompt. These families' gated delta networks do not.
_FAMILIES_WITHOUT_CHECKPOINTS = ("qwen3_next", "qwen3_5")


def memory_utilization(engine: EngineSpec) -> float:
    """Returns the share of a GPU's memory that vLLM takes, or 1 on a CPU, where the cache's size is always stated."""
    if not engine.target:
        return 1.0
    return read_share(stated_flag(engine, "gpu-memory-utilization")) or _GPU_MEMORY_UTILIZATION


def token_budget(engine: EngineSpec, device: Device | None) -> int:
    """Returns `max-num-batched-tokens`: the stated number, or else vLLM's default, raised to the batch's size."""
    stated = read_tokens(stated_flag(engine, "max-num-batched-tokens"))
    return stated or max(default_token_budget(engine, device), engine.limits.slots)


def default_token_budget(engine: EngineSpec, device: Device | None) -> int:
    """Returns vLLM's default for `max-num-batched-tokens`. An unknown GPU has the largest."""
    memory = device.memory if device else None
    if not engine.target:
        default = 2048 * engine.parallel.world_size
    elif not memory or memory >= 160 * GIB:
        default = 16384
    elif memory >= 70 * GIB and "a100" not in engine.target.name.lower():
        default = 8192
    else:
        default = 2048
    return min(default, engine.limits.slots * engine.limits.max_seq_len)


def blocks_of(engine: EngineSpec, shard: Shard) -> BlockLayout:
    """Returns the blocks of a rank's KV cache."""
    default_size = _GPU_BLOCK_SIZE if engine.target else _CPU_BLOCK_SIZE
    block_size = read_count(stated_flag(engine, "block-size")) or default_size
    # On some processors vLLM widens 16-bit state to float32, and a cache that is a block short does not start.
    state_scale = 2 if not engine.target and engine.checkpoint.dtype != "float32" else 1
    return block_layout(model_sizes(engine.model), shard, kv_value_bytes(engine), block_size, state_scale)


def full_sequence_blocks(
    engine: EngineSpec, layout: BlockLayout, device: Device | None, *, prefix_reuse: bool = True
) -> int:
    """Returns the blocks that vLLM reckons for a sequence of full length. It does not start with fewer."""
    steps_in_flight = engine.parallel.pp + 1 if engine.target else engine.parallel.pp  # a GPU's host runs a step ahead
    state_copies = _STATE_COPIES_WITH_REUSE if prefix_reuse else 1
    if prefix_reuse and not engine.model.family.startswith(_FAMILIES_WITHOUT_CHECKPOINTS):
        state_copies += 1
    return layout.blocks_for(engine.limits.max_seq_len, steps_in_flight * token_budget(engine, device), state_copies)


def running_sequence_blocks(layout: BlockLayout, length: int) -> int:
    """Returns the blocks that a sequence of this length holds while it decodes."""
    return layout.blocks_for(length, in_flight_tokens=1, state_copies=_STATE_COPIES_WITH_REUSE)


def kv_pool(engine: EngineSpec) -> KvPool:
    """Returns the sizes that the KV cache can have. So many tokens are room for as many sequences as they make up."""
    layout = blocks_of(engine, shards(engine.model, engine.parallel)[0])
    pool = KvPool.of(engine.limits, layout.block_size)._replace(memory_share=memory_utilization(engine))
    if not layout.has_state:
        return pool
    sequences = (_graph_blocks(engine, layout) - NULL_BLOCKS) / full_sequence_blocks(engine, layout, None)
    reserved_blocks = max(0, int(sequences * _sequence_tokens(engine, layout)) // layout.block_size)
    # vLLM may keep the state in a wider type than is forecast, and must still hold a request.
    return pool._replace(most=pool.most + pool.least, reserved=reserved_blocks * layout.block_size)


def pool_blocks(engine: EngineSpec, layout: BlockLayout, device: Device | None, num_tokens: int | None = None) -> int:
    """Returns the blocks of a pool of so many tokens, or else of the smallest pool, with the empty block."""
    sequence_tokens = _sequence_tokens(engine, layout)
    num_tokens = num_tokens or KvPool.of(engine.limits, layout.block_size).least
    blocks = NULL_BLOCKS + math.ceil(num_tokens * full_sequence_blocks(engine, layout, device) / sequence_tokens)
    return max(blocks, _graph_blocks(engine, layout))


def _graph_blocks(engine: EngineSpec, layout: BlockLayout) -> int:
    """Returns the blocks that capturing a CUDA graph takes: with state, one for each sequence of the batch."""
    return engine.limits.slots if layout.has_state and engine.target else 0


def kv_bytes_per_token(engine: EngineSpec, shard: Shard) -> int:
    """Returns the bytes of a rank's cache for a sequence of full length, divided by its tokens."""
    layout = blocks_of(engine, shard)
    sequence_bytes = layout.block_bytes * full_sequence_blocks(engine, layout, None)
    return math.ceil(sequence_bytes / _sequence_tokens(engine, layout))


def _sequence_tokens(engine: EngineSpec, layout: BlockLayout) -> int:
    """Returns `limits.max_seq_len`, rounded up to whole blocks."""
    return math.ceil(engine.limits.max_seq_len / layout.block_size) * layout.block_size


def pool_bytes(engine: EngineSpec, device: Device, num_tokens: int) -> int:
    """Returns the bytes that give every rank a pool of so many tokens. One flag sizes the caches of all ranks."""
    layouts = {blocks_of(engine, shard) for shard in shards(engine.model, engine.parallel)}
    return max(layout.block_bytes * pool_blocks(engine, layout, device, num_tokens) for layout in layouts)


def kv_cache_bytes(plan: Plan) -> int | None:
    """Returns the bytes to give each rank's KV cache, or None to let vLLM take what a GPU has free."""
    if not plan.kv_cache_tokens:
        return None
    return pool_bytes(plan.engine, plan.device, plan.kv_cache_tokens)
