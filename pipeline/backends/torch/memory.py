"""A forecast of a rank's peak memory, from the buffers that the executor allocates."""

from collections.abc import Iterator

import numpy as np

from pipeline.backends.torch.formats import (
    MAX_DEQUANTIZED_WEIGHTS,
    MAX_FUSED_TOKENS,
    SPLIT_K_FLOATS,
    WeightFormat,
    choose_format,
)
from pipeline.backends.torch.sizes import BLOCK_SIZE, MAX_GRAPH_TOKENS, StepSizes
from pipeline.models.kv_cache import KvPool, kv_bytes_per_token
from pipeline.models.quantized_sizes import row_counts_by_bits, typical_column_groups
from pipeline.models.sizes import RankSizes, RankTensor, rank_sizes
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB

_FLOAT32_BYTES = FLOAT_BYTES["float32"]
_CUDA_CONTEXT_BYTES = 820 * MIB  # on an H100, 754 to 790 MiB lay outside PyTorch's allocator; the rest is for cuBLAS
_ALLOCATOR_SLACK = 1.35  # what PyTorch reserves for activations, over what is alive at once
_GRAPH_BYTES_PER_SEQUENCE = MIB // 16  # a larger batch has CUDA graphs of more sizes
_NCCL_BYTES = 500 * MIB  # an allowance, not a measurement
_SPLIT_ATTENTION_BYTES = 64 * MIB
_SAMPLER_BYTES_PER_LOGIT = 0.2
_CPU_PROCESS_BYTES = 520 * MIB  # Python, numpy and a CUDA build of PyTorch; a CPU build takes about 200 MiB less
_TOKENIZER_BYTES_PER_TOKEN = 700


def kv_pool(limits: Limits) -> KvPool:
    """Returns the sizes that the KV cache can have under these limits."""
    return KvPool.of(limits, BLOCK_SIZE)


def gpu_forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns the memory that a rank takes on its GPU, with the smallest KV pool."""
    rank = rank_sizes(engine, shard)
    step = StepSizes.of(engine.limits, on_gpu=True)

    overhead = _CUDA_CONTEXT_BYTES + _GRAPH_BYTES_PER_SEQUENCE * min(engine.limits.slots, MAX_GRAPH_TOKENS)
    if engine.parallel.world_size > 1:
        overhead += _NCCL_BYTES

    # The CUDA graphs' activations have a memory pool of their own.
    graph_activations = _activation_bytes(engine, rank, min(step.tokens, MAX_GRAPH_TOKENS))
    return _forecast(engine, rank, step, graph_activations + _SPLIT_ATTENTION_BYTES, overhead)


def cpu_forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns the host memory that a rank takes on a CPU, with the smallest KV pool."""
    rank = rank_sizes(engine, shard)
    step = StepSizes.of(engine.limits, on_gpu=False)

    overhead = _CPU_PROCESS_BYTES
    if engine.tokenizer and shard.rank == 0:
        overhead += _TOKENIZER_BYTES_PER_TOKEN * rank.model.vocab_size

    # Plain attention holds one sequence's scores and their softmax.
    scores = 2 * _FLOAT32_BYTES * len(shard.heads) * step.tokens * engine.limits.max_seq_len
    return _forecast(engine, rank, step, scores, overhead)


def _forecast(engine: EngineSpec, rank: RankSizes, step: StepSizes, device_workspace: int, overhead: int) -> Memory:
    """Returns a rank's memory, given the workspace and the overhead that depend on the kind of device."""
    workspace = overhead + device_workspace
    workspace += _activation_bytes(engine, rank, step.tokens)
    workspace += _matmul_workspace_bytes(engine, rank, step.tokens)
    if rank.model.rotary_widths:
        workspace += _FLOAT32_BYTES * engine.limits.max_seq_len * rank.model.head_size  # cosines and sines
    if rank.shard.last_stage:
        workspace += _logit_bytes(engine, rank, step)

    kv_cache = kv_bytes_per_token(engine, rank.shard) * kv_pool(engine.limits).least
    kv_cache += engine.limits.slots * rank.state_bytes_per_sequence
    return Memory(weight_bytes(engine, rank.shard), kv_cache, workspace, overhead)


def weight_bytes(engine: EngineSpec, shard: Shard) -> int:
    """Returns the memory that a rank's weights take on its device."""
    rank = rank_sizes(engine, shard)
    total = 0
    for tensor, count in rank.tensor_counts.items():
        float_bytes = _FLOAT32_BYTES if tensor.kind == "router" else FLOAT_BYTES[engine.checkpoint.dtype]
        for rows, row_format in _rows_by_format(engine, tensor):
            total += count * row_format.size_bytes(rows, float_bytes)
    return total


def _rows_by_format(engine: EngineSpec, tensor: RankTensor) -> Iterator[tuple[int, WeightFormat]]:
    """Yields the number of rows that a tensor has in each format, and that format."""
    quantization = engine.quantization
    if quantization and tensor.kind == "matrix":
        groups = np.arange(tensor.num_columns) // quantization.group_size
        for bits, rows in row_counts_by_bits(quantization, tensor).items():
            yield rows, choose_format(engine, bits, groups)
        return

    float_rows = tensor.num_rows
    packing = engine.checkpoint.packing
    if packing and tensor.num_packed_rows:
        # The checkpoint dequantizes experts that each order their inputs differently. A last projection never does.
        is_dequantized = tensor.num_experts and packing.reordered and not tensor.splits_columns
        if not is_dequantized:
            yield tensor.num_packed_rows, choose_format(engine, packing.width, typical_column_groups(packing, tensor))
            float_rows -= tensor.num_packed_rows
    yield float_rows, WeightFormat("float", 0, tensor.num_columns)


def _matmul_workspace_bytes(engine: EngineSpec, rank: RankSizes, tokens: int) -> int:
    """Returns the most bytes that any matmul of `tokens` tokens needs, beside its input and its output."""
    largest = 0
    for tensor in rank.tensor_counts:
        if tensor.kind == "matrix":
            for rows, row_format in _rows_by_format(engine, tensor):
                largest = max(largest, _product_bytes(engine, rank, tensor, rows, row_format, tokens))
    return largest + _FLOAT32_BYTES * SPLIT_K_FLOATS


def _product_bytes(
    engine: EngineSpec, rank: RankSizes, matrix: RankTensor, rows: int, row_format: WeightFormat, tokens: int
) -> int:
    """Returns the scratch bytes for multiplying `tokens` tokens by those rows of a matrix that have one format."""
    float_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    hidden_size = rank.model.hidden_size
    mixture = rank.model.largest_mixture

    if matrix.num_experts and mixture:
        input_rows = tokens * mixture.experts_per_token
        # For each chosen expert: the two halves of fc's output, their product, and proj's output.
        scratch = float_bytes * input_rows * (3 * len(rank.shard.mlp) + hidden_size)
        scratch += _FLOAT32_BYTES * tokens * (hidden_size + 2 * matrix.num_experts)  # the router's input and output
        scratch += _dequantized_bytes(engine, row_format, rows // matrix.num_experts, tokens=0)
    else:
        input_rows = tokens
        scratch = _dequantized_bytes(engine, row_format, rows, tokens)

    if row_format.gathers:
        scratch += float_bytes * input_rows * row_format.columns
    return scratch


def _dequantized_bytes(engine: EngineSpec, row_format: WeightFormat, rows: int, tokens: int) -> int:
    """Returns the bytes that these rows take when a matmul of `tokens` tokens dequantizes them, or 0 if it does not."""
    if row_format.kind == "float":
        return 0
    weights = min(rows * row_format.columns, MAX_DEQUANTIZED_WEIGHTS)
    if engine.checkpoint.dtype == "float32":
        return 3 * _FLOAT32_BYTES * weights  # plain operators keep intermediate results
    if tokens > MAX_FUSED_TOKENS:
        return FLOAT_BYTES[engine.checkpoint.dtype] * weights
    return 0


def _logit_bytes(engine: EngineSpec, rank: RankSizes, step: StepSizes) -> int:
    """Returns the bytes of the head's output, of its copy in float32, and of what the sampler keeps beside them."""
    vocab_size = rank.model.vocab_size
    per_logit = FLOAT_BYTES[engine.checkpoint.dtype] + _FLOAT32_BYTES + _SAMPLER_BYTES_PER_LOGIT
    if vocab_size % engine.parallel.tp:
        per_logit += _FLOAT32_BYTES  # a copy without the padding
    return int(per_logit * step.logit_rows * vocab_size)


def _activation_bytes(engine: EngineSpec, rank: RankSizes, tokens: int) -> int:
    """Returns the bytes that PyTorch reserves for the activations of a step of `tokens` tokens."""
    attention = 2 * len(rank.shard.heads) * rank.model.head_size + rank.widest_kv_values
    width = 4 * rank.model.hidden_size + attention + 3 * rank.widest_mlp
    return int(_ALLOCATOR_SLACK * FLOAT_BYTES[engine.checkpoint.dtype] * tokens * width)
