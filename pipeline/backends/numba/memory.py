"""A forecast of a rank's peak memory. benchmarks/memory.py checks it against real runs."""

from pathlib import Path

import msgspec

from pipeline.backends.cpu_memory import mpi_and_tokenizer_bytes
from pipeline.backends.numba import formats
from pipeline.backends.numba.sizes import BLOCK_SIZE, PANEL_WIDTH, AttentionSizes, StepCapacity, round_up
from pipeline.models.checkpoint_layout import is_router
from pipeline.models.kv_cache import KvPool
from pipeline.models.quantized_sizes import packed_tensor_bytes, row_counts_by_bits
from pipeline.models.sizes import RankSizes, RankTensor, rank_sizes
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Dtype
from pipeline.spec.model import Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB

_FLOAT32_BYTES = FLOAT_BYTES["float32"]  # activations and the KV cache are float32, whatever the checkpoint's dtype
_PROCESS_BYTES = 116 * MIB  # Python, numpy and LLVM
# A step reads only its tokens' rows of the embedding, but the system maps many pages around each. It can drop them
# again when memory is short, so no more than this is counted.
_MAX_EMBEDDING_BYTES = 64 * MIB
_HIDDEN_BUFFERS = 8  # the buffers of the hidden size that a recorded step holds
_MLP_BUFFERS = 3  # the gate, the up projection and their product
_QUANTIZED_INPUT_SHARE = 0.375  # the bytes of an input's int8 copy over its own, with the smallest blocks


def kv_pool(engine: EngineSpec) -> KvPool:
    """Returns the sizes that the KV cache can have under the engine's limits."""
    return KvPool.of(engine.limits, BLOCK_SIZE)


def kv_bytes_per_token(engine: EngineSpec, shard: Shard) -> int:
    """Returns the bytes that one token takes in a rank's KV cache, whose values are padded to whole panels."""
    sizes = AttentionSizes.of(engine, shard)
    return _FLOAT32_BYTES * len(shard.layers) * sizes.num_kv_heads * sizes.head_block_size // BLOCK_SIZE


def float_dtype(engine: EngineSpec) -> Dtype:
    """Returns the type in which the builder is sure to store the matrices that nobody has quantized.

    Most bfloat16 matrices take only 12 bits a weight, but only the build can tell which.
    """
    return engine.lossless_dtype or engine.checkpoint.dtype


def stored_float_dtype(engine: EngineSpec, folder: Path) -> Dtype:
    """Returns the widest type of the float matrices, apart from routers, of the engine that was built in `folder`."""
    if engine.checkpoint.dtype != "float32":
        return engine.checkpoint.dtype
    dtypes: set[str] = set()
    for file in folder.glob(f"*/{formats.INDEX_FILE}"):
        index = msgspec.json.decode(file.read_bytes(), type=formats.WeightIndex)
        dtypes.update(tensor.dtype for tensor in index.tensors.values() if len(tensor.shape) > 1)
        for module, parts in index.matrices.items():
            if not is_router(f"{module}.weight"):
                dtypes.update(part.format.dtype for part in parts)
    if "float32" in dtypes:
        return "float32"
    return "float16" if "float16" in dtypes else "bfloat16"  # bfloat12 holds bfloat16 values


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    """Returns the peak memory of the process that runs this rank, with the smallest KV cache."""
    rank = rank_sizes(engine, shard)
    weights = sum(count * _resident_bytes(engine, rank, tensor) for tensor, count in rank.tensor_counts.items())
    kv_cache = kv_bytes_per_token(engine, shard) * kv_pool(engine).least

    # A draft model shares the process.
    process = _PROCESS_BYTES + mpi_and_tokenizer_bytes(engine, shard)
    floats = _activation_floats(engine, rank) + _attention_floats(engine, rank) + _logit_floats(engine, shard)
    workspace = process + _mapped_embedding_bytes(engine, rank) + _FLOAT32_BYTES * floats
    return Memory(weights, kv_cache, workspace, overhead=process)


def _resident_bytes(engine: EngineSpec, rank: RankSizes, tensor: RankTensor) -> int:
    """Returns the bytes of one tensor's part of the mapped file that steps read again and again."""
    if tensor.kind == "embedding":
        return 0
    if tensor.kind != "matrix":
        return _FLOAT32_BYTES * tensor.weights

    quantization = engine.quantization
    if quantization and quantization.weights != "fp8":
        row_counts = row_counts_by_bits(quantization, tensor)
        unpadded = sum(rows * _row_bytes(quantization, bits, tensor.num_columns) for bits, rows in row_counts.items())
    elif quantization or tensor.num_packed_rows:  # dequantized weights need all of float32's bits
        unpadded = packed_tensor_bytes(rank, tensor, formats.packed_layout(engine), _FLOAT32_BYTES)
    else:
        unpadded = FLOAT_BYTES[float_dtype(engine)] * tensor.weights

    rows_per_expert = tensor.num_rows // max(1, tensor.num_experts)
    return unpadded * round_up(rows_per_expert, PANEL_WIDTH) // rows_per_expert


def _mapped_embedding_bytes(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the allowance for the embedding's pages, which is 0 after the first pipeline stage."""
    num_weights = sum(tensor.weights for tensor in rank.tensor_counts if tensor.kind == "embedding")
    return min(FLOAT_BYTES[float_dtype(engine)] * num_weights, _MAX_EMBEDDING_BYTES)


def _row_bytes(quantization: Quantization, bits: int, num_inputs: int) -> int:
    """Returns the bytes of one row that the builder rounds to `bits` bits, with its scales and zero points."""
    weight_format = formats.rounded_format(quantization, bits)
    num_groups = -(-num_inputs // quantization.group_size)
    group_bytes = FLOAT_BYTES[formats.SCALE_DTYPE]
    if weight_format.has_zero_points:
        group_bytes += 1
    return round_up(num_inputs, weight_format.block_size) * bits // 8 + num_groups * group_bytes


def _max_step_tokens(engine: EngineSpec) -> int:
    """Returns the most tokens that a step can have. A buffer's further rows are never written, and take no memory."""
    return min(StepCapacity.of(engine).tokens, engine.limits.slots * engine.limits.max_seq_len)


def _activation_floats(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the floats in the buffers that the kernels pass to one another. Layers of one shape share theirs."""
    model = engine.model
    shard = rank.shard
    qkv_heads = len(shard.heads) + 2 * len(shard.kv_heads)
    if model.qk_norm_across_heads:
        qkv_heads = model.num_heads + 2 * model.num_kv_heads
    width = _HIDDEN_BUFFERS * model.hidden_size + (qkv_heads + len(shard.heads)) * model.head_size

    for mlp_width, experts_per_token in {(layer.mlp_width, layer.experts_per_token) for layer in rank.layers}:
        width += _MLP_BUFFERS * rank.share(mlp_width, "mlp") * max(1, experts_per_token)
        width += 2 * model.hidden_size * experts_per_token  # each chosen expert has its own input and output

    if engine.quantization or engine.checkpoint.packing:
        inputs = model.hidden_size + len(shard.heads) * model.head_size + rank.widest_mlp
        has_float_copies = engine.precision == "fp8" or (rank.packing and rank.packing.reordered)
        width += int(inputs * _QUANTIZED_INPUT_SHARE)
        if has_float_copies:
            width += inputs
    if engine.parallel.tp > 1:
        width += (1 + engine.parallel.tp) * model.hidden_size  # what an all-reduce sends and gathers
    return _max_step_tokens(engine) * width


def _attention_floats(engine: EngineSpec, rank: RankSizes) -> int:
    """Returns the floats in attention's queries and partial results, and in the tables of cosines and sines."""
    sizes = AttentionSizes.of(engine, rank.shard)
    per_head = _max_step_tokens(engine) * sizes.head_size + sizes.max_partials * sizes.partial_size
    positions = engine.limits.max_seq_len + (engine.rope_switch or 0)
    return len(rank.shard.heads) * per_head + positions * sum(rank.model.rotary_widths)


def _logit_floats(engine: EngineSpec, shard: Shard) -> int:
    """Returns the most logits that the rank holds at once."""
    copies = 0
    if shard.rank == 0:
        copies = 3  # the rows that a step returns, and log_softmax's two copies
    elif shard.last_stage:
        copies = 2  # the ranks' slices before and after they are joined, or the returned rows and their message
    per_row = copies * engine.model.vocab_size
    if shard.last_stage:
        per_row += len(shard.vocab)  # the head's output
    return min(StepCapacity.of(engine).logit_rows, _max_step_tokens(engine)) * per_row
