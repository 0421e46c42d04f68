"""How a CPU rank stores its tensors, and a forecast of its peak memory that benchmarks/memory.py checks."""

import math

from pipeline.models.checkpoint import Recipe, is_product, rank_tensors
from pipeline.models.packed.sizes import held_bytes
from pipeline.models.sharding import widest_mlp
from pipeline.quant import rows_by_bits
from pipeline.quant.packed import PackedLayout
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import ModelSpec, Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB

EMBEDDING = "embedding.bin"  # bare rows, in the checkpoint's dtype
CARRIED = ("carried_0", "carried_1")  # a residual that waits for an all-reduce. A piece reads one and writes the other
_PROCESS = 90 * MIB  # Python, numpy and ONNX Runtime
_MPI = 18 * MIB
_TILED_ATTENTION = (1, 32)  # the oldest release known to hold only a tile of scores at a time
_TOKENIZER = 700  # for each token, on rank 0
_LAYER = MIB // 4  # its nodes; twice that where it is cut into pieces
_GROUP = 13  # quantized weights' scale as stored and as packed, their sum, and a zero point
_SLACK = 0.03  # the allocator's
_FIRST_WIDENING = ("transformer.layers.0.mlp.fc", "transformer.layers.0.mlp.gate")  # one matrix in the graph


def fused_head_size(model: ModelSpec) -> int:
    """GroupQueryAttention takes multiples of 8, or of 16 with rotary. Other heads are padded with zeros."""
    multiple = 16 if model.rope else 8
    return -(-model.head_size // multiple) * multiple


def holding(engine: EngineSpec) -> PackedLayout | None:
    """MatMulNBits takes any integers. It has no kernel for FP8."""
    packing = engine.checkpoint.packing
    return PackedLayout(packing.width, (128, 64, 32, 16), _GROUP) if packing and packing.number == "int" else None


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    model, limits, layout = engine.model, engine.limits, engine.parallel
    sizes = {name: _resident(engine, shard, name, recipe) for name, recipe in rank_tensors(model, shard).items()}
    per_token = 2 * len(shard.layers) * len(shard.kv_heads) * fused_head_size(model) * 4
    kv_cache = per_token * limits.slots * limits.max_seq_len

    tokenizer = _TOKENIZER * model.vocab_size if engine.tokenizer and shard.rank == 0 else 0
    process = _PROCESS + _MPI * (layout.world_size > 1) + tokenizer  # which a draft shares
    graph = _LAYER * len(shard.layers) * min(2, layout.tp)
    tokens = max(limits.chunk, limits.slots)
    activations = 4 * tokens * (8 * model.hidden_size + 4 * widest_mlp(model, shard))
    # ALiBi's bias, and the scores of an older runtime. The arena keeps as much again from shorter prompts.
    tiled = tuple(map(int, engine.versions["onnxruntime"].split(".")[:2])) >= _TILED_ATTENTION
    scores = 2 * 4 * tokens * len(shard.heads) * limits.max_seq_len * ((model.positions == "alibi") + (not tiled))
    # Rank 0 holds every slice of the vocabulary, then the slices joined, and works on two copies.
    width = model.vocab_size * (3 + (layout.world_size > 1)) if shard.rank == 0 else len(shard.vocab) * shard.last_stage
    logits = 4 * max(limits.num_logits, limits.slots) * width
    # While a matrix is repacked for the kernels it is in memory twice, but the cache is still untouched.
    largest = max(*sizes.values(), sum(size for name, size in sizes.items() if name.startswith(_FIRST_WIDENING)))
    if not engine.quantization and engine.checkpoint.dtype != "float32":
        largest += largest // 2  # and once more as it was stored
    working, weights = max(largest - kv_cache, activations + scores + logits), sum(sizes.values())
    return Memory(weights, kv_cache, process + graph + working + int(_SLACK * weights), process)


def _resident(engine: EngineSpec, shard: Shard, name: str, recipe: Recipe) -> int:
    if "vocab_embedding" in name:  # its rows are read from the file as they are needed
        return 0
    shape, quantization = recipe.shape, engine.quantization
    if not is_product(name, shape) or not quantization or quantization.weights == "fp8":
        return held_bytes(engine.model, engine.checkpoint.packing, recipe, holding(engine), 4)
    parts = rows_by_bits(quantization, engine.model, shard, name, math.prod(shape[:-1]))
    return int(sum(len(rows) * shape[-1] * (bits / 8 + _GROUP / quantization.group_size) for rows, bits in parts))
