"""A forecast of the memory that a rank of vLLM needs, and of the KV cache that the rest of a GPU gives it.

The figures for a GPU are worked out from shapes and from vLLM's source, and have not been measured.
"""

from collections.abc import Iterator

from pipeline.backends.activations import activation_bytes
from pipeline.backends.vllm import kv_cache
from pipeline.backends.vllm.options import read_amount, stated_flag
from pipeline.backends.vllm.paging import BlockLayout
from pipeline.models.loaded_weights import loaded_weight_bytes
from pipeline.models.sharding import distinct_shards
from pipeline.models.sizes import RankSizes, rank_sizes
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory, Plan
from pipeline.text import GIB, MIB

_CUDA_BYTES = 768 * MIB  # the CUDA context, kernels and the workspaces of attention
_NCCL_BYTES = GIB
_GRAPH_BYTES_PER_LAYER = 20 * MIB
_ENCODER_BYTES = GIB  # the trial pass also encodes the largest image
_SAMPLER_BYTES_PER_LOGIT = 36  # sorting for top-p takes several float32 copies, and int64 indices
_CPU_PROCESS_BYTES = 800 * MIB  # each process imports torch and vLLM
_FRONT_PROCESSES = 2  # the API server and the engine's core, beside the ranks


def forecast(engine: EngineSpec, shard: Shard, device: Device) -> Memory:
    """Returns the least memory that a rank needs: its KV cache holds one request, and the others wait."""
    rank = rank_sizes(engine, shard)
    layout = kv_cache.blocks_of(engine, shard)
    weights = max(0, loaded_weight_bytes(engine, shard) - offloaded_bytes(engine))
    cache = layout.block_bytes * kv_cache.pool_blocks(engine, layout, device)
    overhead = _gpu_overhead_bytes(engine, rank) if device.is_gpu else _cpu_overhead_bytes(shard)
    workspace = overhead + _trial_pass_bytes(engine, rank, device)
    left_free = (weights + cache + workspace) * (1 / kv_cache.memory_utilization(engine) - 1)
    return Memory(weights, cache, int(workspace + left_free), overhead)


def offloaded_bytes(engine: EngineSpec) -> int:
    """Returns the bytes of each GPU's weights that `--cpu-offload-gb` keeps in the host's memory."""
    if not engine.target:
        return 0
    return int(GIB * (read_amount(stated_flag(engine, "cpu-offload-gb")) or 0))


def _trial_pass_bytes(engine: EngineSpec, rank: RankSizes, device: Device) -> int:
    """Returns the peak of the pass by which vLLM measures its needs: a step of the most tokens, then the sampler."""
    forward = activation_bytes(engine, rank, kv_cache.token_budget(engine, device))
    sampler = 0
    if rank.shard.last_stage:
        sampler = _SAMPLER_BYTES_PER_LOGIT * engine.limits.slots * rank.model.vocab_size
    encoder = 0
    if rank.shard.first_stage and any(tensor.kind == "encoder" for tensor in rank.model.first_stage):
        encoder = _ENCODER_BYTES
    return max(forward, sampler, encoder)


def _gpu_overhead_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns what a rank holds on its GPU beside tensors: CUDA's context, its graphs, and NCCL's buffers."""
    total = _CUDA_BYTES + _GRAPH_BYTES_PER_LAYER * len(rank.shard.layers)
    if engine.parallel.world_size > 1 or engine.parallel.ep > 1:
        total += _NCCL_BYTES
    return total


def _cpu_overhead_bytes(shard: Shard) -> int:
    """Returns the memory of a rank's process, and for rank 0 also of the processes in front of the ranks."""
    num_processes = 1 + _FRONT_PROCESSES if shard.rank == 0 else 1
    return num_processes * _CPU_PROCESS_BYTES


def _blocks_by_rank(engine: EngineSpec, device: Device, pool_tokens: int | None) -> Iterator[tuple[BlockLayout, int]]:
    """Yields the layout and the number of blocks for each size of rank. Yields nothing if the memory is not known.

    Without `pool_tokens`, the cache takes what the rank leaves of vLLM's share of the GPU.
    """
    stated_bytes = kv_cache.pool_bytes(engine, device, pool_tokens) if pool_tokens else None
    for shard in distinct_shards(engine):
        layout = kv_cache.blocks_of(engine, shard)
        if not layout.block_bytes:  # a stage may have no layer that caches anything
            continue
        if stated_bytes:
            yield layout, stated_bytes // layout.block_bytes
        elif device.memory:
            least = forecast(engine, shard, device)
            spare_bytes = (device.memory - least.total) * kv_cache.memory_utilization(engine)
            yield layout, max(0, int(least.kv_cache + spare_bytes) // layout.block_bytes)


def sequences_in_cache(engine: EngineSpec, device: Device, pool_tokens: int | None, length: int) -> float | None:
    """Returns how many sequences of this length can decode at once, or None if the memory is not known."""
    by_rank = [
        (num_blocks - kv_cache.NULL_BLOCKS) / kv_cache.running_sequence_blocks(layout, length)
        for layout, num_blocks in _blocks_by_rank(engine, device, pool_tokens)
    ]
    return min(by_rank, default=None)


def kv_capacity_tokens(plan: Plan) -> int | None:
    """Returns the "KV cache size" that vLLM is expected to log for a replica, or None if the memory is not known.

    That is the number of sequences of full length that the blocks hold, times that length.
    """
    engine = plan.engine
    by_rank = [
        num_blocks / kv_cache.full_sequence_blocks(engine, layout, plan.device, prefix_reuse=plan.prefix_reuse)
        for layout, num_blocks in _blocks_by_rank(engine, plan.device, plan.kv_cache_tokens)
    ]
    if not by_rank:
        return None
    return int(min(by_rank) * engine.limits.max_seq_len)
