"""A forecast of a rank's peak memory, from the buffers that the executor allocates."""

import math

from pipeline.backends.torch import formats
from pipeline.backends.torch.sizes import BLOCK_SIZE, MAX_GRAPH_TOKENS, StepSizes
from pipeline.models.kv_cache import KvPool, kv_bytes_per_token
from pipeline.models.sharding import widest_mlp
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB

_CUDA_CONTEXT = 820 * MIB  # on an H100, 754 to 790 MiB lay outside PyTorch's allocator; the rest is for cuBLAS
_ALLOCATOR_SLACK = 1.35  # what PyTorch reserves for activations, over what is alive at once
_GRAPHS_PER_SEQUENCE = MIB // 16  # a larger batch is recorded in more sizes
_NCCL = 500 * MIB  # an allowance, not measured
_SPLIT_ATTENTION = 64 * MIB
_SAMPLER_PER_LOGIT = 0.2  # bytes
_CPU_PROCESS = 520 * MIB  # Python, numpy and a CUDA build of PyTorch; a CPU build takes about 200 MiB less
_TOKENIZER = 700  # for each token, on rank 0


def kv_pool(limits: Limits) -> KvPool:
    blocks = math.ceil(limits.max_seq_len / BLOCK_SIZE)
    if limits.max_beam_width > 1:
        blocks += 1  # a beam copies a shared block before it writes to it
    one_request = limits.max_beam_width * blocks * BLOCK_SIZE
    return KvPool(BLOCK_SIZE, one_request, limits.max_batch_size * one_request)


def gpu_forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns what the process holds on its GPU, with the smallest KV pool."""
    sizes = StepSizes.of(engine.limits, on_gpu=True)
    overhead = _CUDA_CONTEXT
    overhead += _GRAPHS_PER_SEQUENCE * min(engine.limits.slots, MAX_GRAPH_TOKENS)
    if engine.parallel.world_size > 1:
        overhead += _NCCL
    graphs = _activation_bytes(engine, shard, min(sizes.tokens, MAX_GRAPH_TOKENS))  # they have a pool of their own
    return _forecast(engine, shard, sizes, graphs + _SPLIT_ATTENTION, overhead)


def cpu_forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns what the process holds in the host's memory, with the smallest KV pool."""
    sizes = StepSizes.of(engine.limits, on_gpu=False)
    overhead = _CPU_PROCESS
    if engine.tokenizer and shard.rank == 0:
        overhead += _TOKENIZER * engine.model.vocab_size
    # Plain attention holds one sequence's scores and their softmax, in float32.
    scores = 2 * 4 * len(shard.heads) * sizes.tokens * engine.limits.max_seq_len
    return _forecast(engine, shard, sizes, scores, overhead)


def _forecast(engine: EngineSpec, shard: Shard, sizes: StepSizes, own: int, overhead: int) -> Memory:
    """`own` is the workspace that only this kind of device needs."""
    model = engine.model
    per_token = kv_bytes_per_token(engine, shard)
    workspace = overhead + own + _activation_bytes(engine, shard, sizes.tokens)
    workspace += formats.matmul_workspace(engine, shard, sizes.tokens)
    if model.rope:
        workspace += 4 * engine.limits.max_seq_len * model.head_size  # cosines and sines
    if shard.last_stage:
        workspace += _logit_bytes(engine, sizes)
    kv_cache = per_token * kv_pool(engine.limits).least
    return Memory(formats.weight_bytes(engine, shard), kv_cache, workspace, overhead)


def _logit_bytes(engine: EngineSpec, sizes: StepSizes) -> int:
    """Returns the bytes of the head's output, of its copy in float32, and of what the sampler keeps beside them."""
    vocab_size = engine.model.vocab_size
    per_logit = FLOAT_BYTES[engine.checkpoint.dtype] + 4 + _SAMPLER_PER_LOGIT
    if vocab_size % engine.parallel.tp:
        per_logit += 4  # a copy without the padding
    return int(per_logit * sizes.logit_rows * vocab_size)


def _activation_bytes(engine: EngineSpec, shard: Shard, tokens: int) -> int:
    """Returns the bytes that a step's activations take."""
    model = engine.model
    attention = 2 * (len(shard.heads) + len(shard.kv_heads)) * model.head_size
    width = 4 * model.hidden_size + attention + 3 * widest_mlp(model, shard)
    return int(_ALLOCATOR_SLACK * FLOAT_BYTES[engine.checkpoint.dtype] * tokens * width)
