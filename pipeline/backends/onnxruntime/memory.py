"""A forecast of a CPU rank's peak memory. benchmarks/memory.py checks it against real runs."""

from pipeline.backends.cpu_memory import mpi_and_tokenizer_bytes
from pipeline.backends.onnxruntime.formats import GROUP_OVERHEAD_BYTES, fused_head_size, packed_layout
from pipeline.models.quantized_sizes import packed_tensor_bytes, row_counts_by_bits
from pipeline.models.sizes import RankSizes, RankTensor, rank_sizes
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB

_FLOAT32_BYTES = FLOAT_BYTES["float32"]  # a CPU computes in float32, whatever the checkpoint's dtype
_PROCESS_BYTES = 90 * MIB  # Python, numpy and ONNX Runtime
_GRAPH_BYTES_PER_LAYER = MIB // 4
_ALLOCATOR_SLACK = 0.03  # the memory that the allocator wastes, as a share of the weights
_TILED_ATTENTION_VERSION = (1, 32)  # the oldest release known to hold only a tile of scores at a time


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns the peak memory of the process that runs this rank."""
    rank = rank_sizes(engine, shard)
    weights = sum(count * _resident_bytes(engine, rank, tensor) for tensor, count in rank.tensor_counts.items())
    kv_cache = _kv_cache_bytes(engine, rank)

    process = _PROCESS_BYTES + mpi_and_tokenizer_bytes(engine, shard)  # a draft model shares the process

    graph = _GRAPH_BYTES_PER_LAYER * len(shard.layers)
    if engine.parallel.tp > 1:  # the graph is cut at each all-reduce
        graph *= 2

    # While the weights load, the KV cache is still untouched.
    working = max(_repacking_bytes(engine, rank) - kv_cache, _step_bytes(engine, rank))
    workspace = process + graph + working + int(_ALLOCATOR_SLACK * weights)
    return Memory(weights, kv_cache, workspace, overhead=process)


def _resident_bytes(engine: EngineSpec, rank: RankSizes, tensor: RankTensor) -> int:
    """Returns the memory that one tensor takes once it is loaded."""
    if tensor.kind == "embedding":  # its rows are read from the file as they are needed
        return 0
    quantization = engine.quantization
    if tensor.kind != "matrix" or not quantization or quantization.weights == "fp8":
        return packed_tensor_bytes(rank, tensor, packed_layout(engine), _FLOAT32_BYTES)

    total = 0.0
    for bits, rows in row_counts_by_bits(quantization, tensor).items():
        total += rows * tensor.num_columns * (bits / 8 + GROUP_OVERHEAD_BYTES / quantization.group_size)
    return int(total)


def _kv_cache_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of every slot's keys, values and state."""
    padded_values = rank.kv_values_per_token * fused_head_size(engine) // rank.model.head_size
    per_slot = _FLOAT32_BYTES * padded_values * engine.limits.max_seq_len + rank.state_bytes_per_sequence
    return engine.limits.slots * per_slot


def _repacking_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of the extra copies of the largest matrix, while it is repacked for the kernels."""
    largest = max(_resident_bytes(engine, rank, tensor) for tensor in rank.tensor_counts)

    # The MLP's two input projections are one matrix in the graph.
    first_layer = rank.layer_tensors(rank.shard.layers.start)
    mlp_input = sum(_resident_bytes(engine, rank, tensor) for tensor in first_layer if tensor.module in ("fc", "gate"))
    largest = max(largest, mlp_input)

    if not engine.quantization and engine.checkpoint.dtype != "float32":
        largest += largest // 2  # the matrix as it was stored, in 16 bits
    return largest


def _step_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the bytes of the activations, attention scores and logits of the largest step."""
    limits = engine.limits
    tokens = max(limits.chunk, limits.slots)
    activations = tokens * (8 * rank.model.hidden_size + 4 * rank.widest_mlp)

    score_buffers = 0
    if rank.model.has_alibi:  # its bias is as large as the scores
        score_buffers += 1
    if not _tiles_attention(engine):
        score_buffers += 1
    # The arena keeps as much again from shorter prompts.
    scores = 2 * score_buffers * tokens * len(rank.shard.heads) * limits.max_seq_len

    logits = max(limits.num_logits, limits.slots) * _logits_per_row(engine, rank)
    return _FLOAT32_BYTES * (activations + scores + logits)


def _tiles_attention(engine: EngineSpec) -> bool:
    """Returns whether the engine's release of ONNX Runtime holds only a tile of attention scores at a time."""
    major, minor = engine.versions["onnxruntime"].split(".")[:2]
    return (int(major), int(minor)) >= _TILED_ATTENTION_VERSION


def _logits_per_row(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns how many logits the rank holds at once for one position."""
    if rank.shard.rank != 0:
        return len(rank.shard.vocab) if rank.shard.last_stage else 0
    copies = 3  # the logits, and two copies that sampling works on
    if engine.parallel.world_size > 1:
        copies += 1  # the ranks' slices, before they are joined
    return copies * rank.model.vocab_size
