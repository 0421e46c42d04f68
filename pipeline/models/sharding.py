"""Tensor and pipeline parallelism: which slice of the model each rank holds."""

import math
from collections.abc import Iterable

from pipeline.models.parts import mlp_width
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Layout, ModelSpec, Shard, Span
from pipeline.spec.sizes import ModelSizes, Split


def shards(model: ModelSpec | ModelSizes, layout: Layout) -> list[Shard]:
    """Returns every rank's shard, in rank order. Where everything divides evenly, this is TensorRT-LLM's split."""
    heads = _split_heads(model, layout.tp)
    mlp = split_evenly(model.intermediate_size, layout.tp)
    vocab_per_rank = math.ceil(model.vocab_size / layout.tp)
    return [
        Shard(
            rank=stage * layout.tp + tp_rank,
            tp_rank=tp_rank,
            first_stage=stage == 0,
            last_stage=stage == layout.pp - 1,
            layers=layers,
            heads=heads[tp_rank][0],
            kv_heads=heads[tp_rank][1],
            mlp=mlp[tp_rank],
            vocab=Span(tp_rank * vocab_per_rank, (tp_rank + 1) * vocab_per_rank),
        )
        for stage, layers in enumerate(split_evenly(model.num_layers, layout.pp))
        for tp_rank in range(layout.tp)
    ]


def distinct_shards(engine: EngineSpec) -> Iterable[Shard]:
    """Returns one shard of each size, since ranks that hold equal shares of like layers need the same memory."""
    model = engine.model
    has_dense_and_moe_layers = model.experts and model.experts.dense_layers
    layers_differ = model.windows or model.sizes or engine.checkpoint.packing or has_dense_and_moe_layers
    by_size: dict[object, Shard] = {}
    for shard in shards(model, engine.parallel):
        layers = shard.layers if layers_differ else len(shard.layers)
        size = (shard.first_stage, shard.last_stage, layers, len(shard.heads), len(shard.kv_heads), len(shard.mlp))
        by_size.setdefault(size, shard)
    return by_size.values()


def split_evenly(total: int, ways: int) -> list[Span]:
    """Returns `ways` contiguous spans that cover `total` and are as equal as they can be, the longer ones first."""
    length, longer = divmod(total, ways)
    starts = [index * length + min(index, longer) for index in range(ways + 1)]
    return [Span(starts[index], starts[index + 1]) for index in range(ways)]


def _split_heads(model: ModelSpec | ModelSizes, tp: int) -> list[tuple[Span, Span]]:
    """Returns each rank's query heads and KV heads. A rank has whole KV groups, or else a share of one group."""
    group_size = model.num_heads // model.num_kv_heads
    if tp <= model.num_kv_heads:
        return [
            (scaled_span(kv_heads, new=group_size, old=1), kv_heads)
            for kv_heads in split_evenly(model.num_kv_heads, tp)
        ]

    heads = []
    for kv_head, ranks in enumerate(split_evenly(tp, model.num_kv_heads)):
        first = kv_head * group_size
        for share in split_evenly(group_size, len(ranks)):
            heads.append((Span(first + share.start, first + share.stop), Span(kv_head, kv_head + 1)))
    return heads


def scaled_span(span: Span, new: int, old: int) -> Span:
    """Returns the span that is the same share of a width of `new` as `span` is of a width of `old`."""
    return Span(span.start * new // old, span.stop * new // old)


def rank_span(model: ModelSpec | ModelSizes, shard: Shard, split: Split, size: int) -> Span:
    """Returns the rank's span of a dimension of this size, which tensor parallelism divides as `split` says."""
    match split:
        case "replicated":
            return Span(0, size)
        case "heads":
            return scaled_span(shard.heads, size, model.num_heads)
        case "kv_heads":
            return scaled_span(shard.kv_heads, size, model.num_kv_heads)
        case "mlp":
            return scaled_span(shard.mlp, size, model.intermediate_size)
        case "vocab":
            return scaled_span(shard.vocab, size, model.vocab_size)


def mlp_share(model: ModelSpec, shard: Shard, layer: int) -> Span:
    """Returns the rank's channels of the layer's MLP, or of each of its experts."""
    return rank_span(model, shard, "mlp", mlp_width(model, layer))
