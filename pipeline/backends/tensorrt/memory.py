"""A forecast of the GPU memory that a rank takes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest

from pipeline.backends.tensorrt.formats import (
    corrects_zero_points,
    dequantizes_experts,
    has_sparse_experts,
    max_sparse_batch,
    num_gathered_tokens,
    packed_layout,
)
from pipeline.backends.tensorrt.profiles import (
    MAX_FUSED_HEAD_SIZE,
    cache_length,
    head_padding,
    is_unfused,
    materializes_scores,
    prefill_chunk,
    slices_kv_cache,
)
from pipeline.models.checkpoint import is_product, rank_tensors
from pipeline.models.packed.sizes import held_bytes
from pipeline.models.sharding import shards
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.quant import rows_by_bits
from pipeline.quant.packed import PackedLayout
from pipeline.spec.artifacts import EngineSpec, Packing, Quantization
from pipeline.spec.model import ModelSpec, Shard
from pipeline.spec.plan import Memory
from pipeline.text import MIB, format_bytes, pluralize

_CONTEXT = 768 * MIB  # a CUDA context and TensorRT's kernels, which no build log counts
_NCCL = 384 * MIB
_SLACK = 12 * MIB
_KERNELS = 8 * MIB  # of products with int4, a publisher's levels or experts, at any width


def forecast(engine: EngineSpec, shard: Shard) -> Memory:
    model, limits, width = engine.model, engine.limits, FLOAT_BYTES[engine.checkpoint.dtype]
    rows = limits.max_seq_len + (engine.rope_switch or 0)
    rotary = sum(rows * rope.width * width for rope in {*model.ropes} or {model.rope} if rope)
    weights = (
        _weights(model, engine.checkpoint.packing, shard, width, engine.quantization, packed_layout(engine)) + rotary
    )
    per_position = 2 * len(shard.layers) * len(shard.kv_heads) * model.head_size * width
    tokens = max(prefill_chunk(engine), limits.slots)
    logits = max(limits.num_logits, limits.slots) * len(shard.vocab) * shard.last_stage
    buffers = 4 * logits + 2 * tokens * model.hidden_size * width * (engine.parallel.pp > 1)
    if engine.parallel.tp > 1:  # sampling gathers the ranks' slices, and then joins them into rows
        buffers += 2 * 4 * logits * engine.parallel.tp
    overhead = _CONTEXT + _NCCL * (engine.parallel.tp > 1) + buffers
    scratch = max(*_moments(engine, shard, tokens, width), (4 + width) * logits)
    scratch += _SLACK + _KERNELS * bool(engine.precision == "int4" or packed_layout(engine) or model.experts)
    return Memory(weights, limits.slots * cache_length(engine) * per_position, scratch + overhead, overhead)


def _moments(engine: EngineSpec, shard: Shard, tokens: int, width: int) -> tuple[int, ...]:
    """The scratch of prefill's MLP, of its attention, of both in turn, and of decoding's.

    All layers share one scratch, as large as the costliest moment. The terms follow TensorRT-RTX's build logs.
    """
    model, limits, heads, kv_heads = engine.model, engine.limits, len(shard.heads), len(shard.kv_heads)
    length, chunk, head_size = cache_length(engine), prefill_chunk(engine), model.head_size + head_padding(model)
    per_head = 2 * length * head_size * width  # keys and values, of one layer of one sequence
    hidden, queries = tokens * model.hidden_size * width, tokens * heads * head_size * width
    mask = chunk * length * width
    copied = slices_kv_cache(limits) or head_size != model.head_size

    channels, keys = tokens * len(shard.mlp) * width, (kv_heads if slices_kv_cache(limits) else heads) * per_head // 2
    in_mlp = [(1 if model.mlp == "plain" else 2) * channels, channels, *[hidden] * (2 + 2 * model.qk_norm_across_heads)]
    in_mlp += [queries, max(queries, mask * (len(shard.layers) > 1))]
    in_attention = [keys, keys, mask, queries, queries, hidden, heads * mask * model.sinks]
    shifted = corrects_zero_points(engine)  # their product is one more output
    mlp, attention = sum(in_mlp) + shifted * channels, sum(in_attention)
    biases = heads * length * width * model.sinks * (1 + slices_kv_cache(limits))  # that profile has two tokens
    decode = limits.slots * (kv_heads * per_head * copied + biases)
    mlp += limits.slots * biases  # a large batch's have a place of their own
    if (experts := model.experts) and dequantizes_experts(engine):  # their outputs take the place of a widened matrix
        thirds = (_widened_experts(engine, shard) // 3, experts.count * channels)
        in_mlp = [hidden, hidden, *thirds, *(2 * each for each in thirds)]
        copies = num_gathered_tokens(engine) * experts.chosen * (engine.checkpoint.dtype == "float32")  # it fuses less
        mlp = sum(in_mlp) + 5 * copies * thirds[0] // experts.count
    elif experts:
        in_mlp += (outputs := [experts.count * channels, experts.count * max(2 * channels, hidden)])
        mlp += sum(outputs)
        mlp += bool(packed_layout(engine)) * experts.count * channels  # seen with packed experts
        mlp += shifted * experts.count * 2 * (channels + hidden)
    if is_unfused(model):
        attention = heads * chunk * length * 2 * width + mask + 2 * queries + hidden
        attention += kv_heads * per_head * (1 + copied) // 2
        decode += limits.slots * (heads * length * 12 + copied * per_head // 2)
    elif materializes_scores(engine):
        attention += heads * (2 * 4 * chunk * length + per_head)
        expanded = per_head * (copied or head_size > MAX_FUSED_HEAD_SIZE)
        decode = 2 * decode + limits.slots * heads * (32 * length + expanded)
    return mlp, attention, _in_turn(in_mlp, in_attention), decode


def _in_turn(*moments: list[int]) -> int:
    """A buffer's place passes whole to another, so each place is as large as the largest that it ever holds."""
    return sum(map(max, zip_longest(*(sorted(buffers, reverse=True) for buffers in moments), fillvalue=0)))


def _widened_experts(engine: EngineSpec, shard: Shard) -> int:
    """One layer's, in the type of the activations."""
    model = engine.model
    if not (model.experts and dequantizes_experts(engine)):
        return 0
    return model.experts.count * 3 * len(shard.mlp) * model.hidden_size * FLOAT_BYTES[engine.checkpoint.dtype]


def step_notes(engine: EngineSpec) -> Iterator[str]:
    """What a step moves beyond the weights that it uses and the cache where it lies."""
    model, limits, ranks = engine.model, engine.limits, shards(engine.model, engine.parallel)
    if (experts := model.experts) and experts.chosen < experts.count and not has_sparse_experts(engine):
        few = num_gathered_tokens(engine)
        when = f"a step of more than {pluralize(few, 'sequence')}" if few else "every step"
        yield (
            f"With room for over {pluralize(max_sparse_batch(experts), 'sequence')}, which choose most experts between "
            f"them, {when} reads all {experts.count}, not only the chosen ones."
        )
    if widened := max(_widened_experts(engine, shard) for shard in ranks):
        yield (
            f"To read a prompt, the experts are expanded a layer at a time. The workspace counts {format_bytes(widened)}, "
            "but the forecast of the first token does not count the time."
        )
    if head_padding(model) and not slices_kv_cache(limits):
        per_head = 2 * cache_length(engine) * model.head_size * FLOAT_BYTES[engine.checkpoint.dtype]
        cache = limits.slots * max(len(shard.kv_heads) for shard in ranks) * per_head
        yield (
            f"TensorRT's attention does not take heads of size {model.head_size}, so a decode step copies the KV "
            f"cache, a layer at a time: {format_bytes(cache)} for a full batch. The workspace counts that."
        )


def build_memory(engine: EngineSpec) -> int:
    """Of the host, for one rank. TensorRT holds a little over three copies of its weights, and each layer's graph."""
    return 512 * MIB + max(
        max(int(3.1 * forecast(engine, shard).weights), _packing_experts(engine, shard)) + 8 * MIB * len(shard.layers)
        for shard in shards(engine.model, engine.parallel)
    )


def _packing_experts(engine: EngineSpec, shard: Shard) -> int:
    """A layer's experts are rounded or repacked all at once. The bytes that each weight takes then are measured."""
    model = engine.model
    each = 7 if engine.checkpoint.packing else FLOAT_BYTES[engine.checkpoint.dtype] + 1.25 if engine.quantization else 0
    return int(each * 3 * model.experts.count * model.hidden_size * len(shard.mlp)) if model.experts else 0


@lru_cache(maxsize=64)  # the search for limits that fit asks many times
def _weights(
    model: ModelSpec,
    packing: Packing | None,
    shard: Shard,
    width: int,
    quantization: Quantization | None,
    held: PackedLayout | None,
) -> int:
    total = 0.0
    for name, recipe in rank_tensors(model, shard).items():
        if not quantization or not is_product(name, recipe.shape):
            total += held_bytes(model, packing, recipe, held, 4 if ".router." in name else width)
            continue
        for rows, bits in rows_by_bits(quantization, model, shard, name, math.prod(recipe.shape[:-1])):
            total += len(rows) * recipe.shape[-1] * (1 if bits == 8 else 0.5 + width / quantization.group_size)
    return int(total)
