"""Tensor and pipeline parallelism: which slice of the model each rank holds."""

from pipeline.models.parts import mlp_width
from pipeline.spec.model import Layout, ModelSpec, Shard, Span


def split(total: int, ways: int) -> list[Span]:
    """Contiguous spans, as equal as can be, with the longer ones first."""
    base, extra = divmod(total, ways)
    return [Span(i * base + min(i, extra), (i + 1) * base + min(i + 1, extra)) for i in range(ways)]


def _split_heads(model: ModelSpec, tp: int) -> list[tuple[Span, Span]]:
    """Each rank's query heads and KV heads: whole KV groups, or else a share of one group."""
    group = model.num_heads // model.num_kv_heads
    if tp <= model.num_kv_heads:
        return [(Span(kv.start * group, kv.stop * group), kv) for kv in split(model.num_kv_heads, tp)]
    return [
        (Span(kv * group + share.start, kv * group + share.stop), Span(kv, kv + 1))
        for kv, ranks in enumerate(split(tp, model.num_kv_heads))
        for share in split(group, len(ranks))
    ]


def scaled_span(span: Span, new: int, old: int) -> Span:
    """The same share of another width."""
    return Span(span.start * new // old, span.stop * new // old)


def mlp_share(model: ModelSpec, shard: Shard, layer: int) -> Span:
    """`shard.mlp` is the rank's share of every expert. A dense layer among them is split in the same proportions."""
    return scaled_span(shard.mlp, mlp_width(model, layer), model.intermediate_size)


def widest_mlp(model: ModelSpec, shard: Shard) -> int:
    """The most channels that a token has in any of the rank's MLPs, counting all the experts that it chooses."""
    if not (experts := model.experts):
        return len(shard.mlp)
    dense = scaled_span(shard.mlp, experts.dense_size, model.intermediate_size)
    return max(experts.chosen * len(shard.mlp), len(dense))


def shards(model: ModelSpec, layout: Layout) -> list[Shard]:
    """In rank order. Where everything divides evenly, this is TensorRT-LLM's split."""
    heads = _split_heads(model, layout.tp)
    mlp = split(model.intermediate_size, layout.tp)
    vocab = -(-model.vocab_size // layout.tp)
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
            vocab=Span(tp_rank * vocab, (tp_rank + 1) * vocab),
        )
        for stage, layers in enumerate(split(model.num_layers, layout.pp))
        for tp_rank in range(layout.tp)
    ]
