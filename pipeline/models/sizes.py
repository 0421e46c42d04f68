"""A model's sizes, and one rank's share of them. The memory and speed forecasts read a model only through these."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from pipeline.models.checkpoint_layout import (
    FusedTensor,
    first_stage_tensors,
    is_product,
    is_router,
    last_stage_tensors,
    layer_tensors,
)
from pipeline.models.packed import is_packed
from pipeline.models.parts import EMBEDDING, Part, expert_count, mlp_width, part_shapes
from pipeline.models.sharding import rank_span
from pipeline.spec.artifacts import EngineSpec, Packing
from pipeline.spec.model import Attention, ModelSpec, Shard, Span
from pipeline.spec.sizes import DTYPE_BITS, LayerSizes, ModelSizes, ModuleRows, Split, Storage, TensorKind, TensorSizes


def has_experts(model: ModelSpec) -> bool:
    """Returns whether the model is a mixture of experts, whether or not a family here describes it."""
    return model_sizes(model).largest_mixture is not None


@lru_cache(maxsize=64)
def model_sizes(model: ModelSpec) -> ModelSizes:
    """Returns `model.sizes` if that is set, or else the sizes that follow from the decoder's dimensions."""
    if model.sizes is not UNSET:
        return model.sizes

    ropes = set(model.ropes or [model.rope])
    return ModelSizes.of(
        vocab_size=model.vocab_size,
        intermediate_size=model.intermediate_size,
        num_heads=model.num_heads,
        num_kv_heads=model.num_kv_heads,
        hidden_size=model.hidden_size,
        head_size=model.head_size,
        layers=_all_layer_sizes(model),
        first_stage=tuple(_tensor_sizes(model, tensor) for tensor in first_stage_tensors(model)),
        last_stage=tuple(_tensor_sizes(model, tensor) for tensor in last_stage_tensors(model)),
        tied_head=model.tied_head,
        rotary_widths=tuple(rope.width for rope in ropes if rope),
        gated_mlp=model.mlp != "plain",
        has_alibi=model.positions == "alibi",
        has_sinks=model.sinks,
        qk_norm_across_heads=model.qk_norm_across_heads,
    )


def _all_layer_sizes(model: ModelSpec) -> Iterator[LayerSizes]:
    """Yields each layer's sizes. A decoder's layers differ only in their window and in whether they have experts."""
    by_experts = {}
    for layer in range(model.num_layers):
        experts = model.experts_at(layer)
        if experts not in by_experts:
            by_experts[experts] = LayerSizes(
                tensors=tuple(_tensor_sizes(model, tensor) for tensor in layer_tensors(model, layer)),
                mlp_width=mlp_width(model, layer),
                num_experts=experts.count if experts else 0,
                experts_per_token=experts.chosen if experts else 0,
                attention_width=model.num_heads * model.head_size,
                kv_values=2 * model.num_kv_heads * model.head_size,
            )
        yield replace(by_experts[experts], window=Attention.at(model, layer).window)


def _tensor_sizes(model: ModelSpec, tensor: FusedTensor) -> TensorSizes:
    """Returns the sizes of one tensor of a checkpoint."""
    shapes = part_shapes(model)
    first_part = next(iter(tensor.splits))
    first_shape = shapes[first_part]

    kind: TensorKind = "other"
    if is_product(tensor.name, first_shape):
        kind = "matrix"
    elif is_router(tensor.name):
        kind = "router"
    elif first_part == EMBEDDING:
        kind = "embedding"

    column_split: Split = "replicated"
    if tensor.axis == 1:
        column_split = tensor.splits[first_part]
        rows = [ModuleRows(first_part.module, first_shape[0])]
    else:
        rows = [ModuleRows(part.module, shapes[part][0], split) for part, split in tensor.splits.items()]

    columns = first_shape[1] if len(first_shape) > 1 else 1
    return TensorSizes(kind, tuple(rows), columns, column_split, per_expert=expert_count(model, first_part) > 0)


class RankRows(NamedTuple):
    """The rows of one module that a rank holds."""

    module: str
    num_rows: int
    is_packed: bool  # the model's publisher quantized the module


class RankTensor(NamedTuple):
    """A rank's share of one tensor of weights."""

    kind: TensorKind
    rows: tuple[RankRows, ...]  # each fused module's rows. In a stack of experts, those of one expert
    column_span: Span  # the columns that the rank holds
    whole_columns: int  # the number of columns before ranks divide them
    splits_columns: bool  # tensor parallelism divides its inputs, not its outputs
    num_experts: int  # 0 unless the tensor is a stack of experts
    storage: Storage | None = None  # as in TensorSizes
    is_recurrent: bool = False  # as in TensorSizes

    @property
    def module(self) -> str:
        """Returns the name of the first module, which stands for a fused tensor."""
        return self.rows[0].module

    @property
    def num_rows(self) -> int:
        """Returns the number of rows, over all experts."""
        return sum(rows.num_rows for rows in self.rows) * max(1, self.num_experts)

    @property
    def num_packed_rows(self) -> int:
        """Returns the number of rows that the model's publisher quantized, over all experts."""
        return sum(rows.num_rows for rows in self.rows if rows.is_packed) * max(1, self.num_experts)

    @property
    def num_columns(self) -> int:
        return len(self.column_span)

    @property
    def weights(self) -> int:
        """Returns the number of weights, over all experts."""
        return self.num_rows * self.num_columns


@dataclass(frozen=True)
class RankSizes:
    """One rank's share of a model's sizes."""

    model: ModelSizes
    shard: Shard
    packing: Packing | None = None

    @property
    def layers(self) -> tuple[LayerSizes, ...]:
        return self.model.layers[self.shard.layers.start : self.shard.layers.stop]

    def share(self, size: int, split: Split) -> int:
        """Returns how much of `size` the rank holds, when tensor parallelism divides that size as `split` says."""
        return len(rank_span(self.model, self.shard, split, size))

    def kv_values(self, layer: LayerSizes) -> int:
        """Returns the rank's share of a layer's `kv_values`. A rank holds at least one whole KV head."""
        share = self.share(layer.kv_values, layer.kv_split)
        if layer.num_kv_heads:
            return max(share, layer.kv_values // layer.num_kv_heads)
        return share

    @cached_property
    def kv_values_by_window(self) -> dict[int | None, int]:
        """Returns how many values a token adds to the rank's KV cache, by sliding window. None is full attention."""
        values = Counter[int | None]()
        for layer in self.layers:
            values[layer.window] += self.kv_values(layer)
            if layer.extra_kv_values:
                values[None] += layer.extra_kv_values
        return dict(values)

    @property
    def kv_values_per_token(self) -> int:
        """Returns how many values a token adds to the rank's KV cache, over all its layers and ignoring windows."""
        return sum(self.kv_values_by_window.values())

    @cached_property
    def widest_kv_values(self) -> int:
        """Returns the most values that a token adds to the KV cache of any one of the rank's layers."""
        return max(self.kv_values(layer) for layer in self.layers)

    @cached_property
    def state_bytes_per_sequence(self) -> int:
        """Returns the bytes of recurrent state, such as Mamba's, that the rank keeps for each sequence."""
        return sum(self.share(layer.state_bytes, layer.state_split) for layer in self.layers)

    @cached_property
    def widest_mlp(self) -> int:
        """Returns the rank's share of the model's widest MLP, in channels. A token's chosen experts count together."""
        return max(
            self.share(layer.mlp_width, "mlp") * max(1, layer.experts_per_token) for layer in self.model.distinct_layers
        )

    @cached_property
    def tensor_counts(self) -> dict[RankTensor, int]:
        """Returns each distinct tensor that the rank holds, and how many such tensors it holds."""
        counts = Counter[RankTensor]()
        if self.shard.first_stage:
            counts.update(self._rank_tensor(tensor) for tensor in self.model.first_stage)
        if self.shard.last_stage:
            counts.update(self._rank_tensor(tensor) for tensor in self.model.last_stage)

        # A publisher may leave some modules unquantized, and then layers of equal sizes still differ.
        layers_differ = bool(self.packing and self.packing.but)
        tensors_of: dict[LayerSizes, list[RankTensor]] = {}
        for index, layer in enumerate(self.layers, self.shard.layers.start):
            if layers_differ or layer not in tensors_of:
                tensors_of[layer] = self.layer_tensors(index)
            counts.update(tensors_of[layer])
        return dict(counts)

    def layer_tensors(self, index: int) -> list[RankTensor]:
        """Returns the rank's share of the tensors of the model's layer with this index."""
        return [self._rank_tensor(tensor, index) for tensor in self.model.layers[index].tensors]

    def _rank_tensor(self, tensor: TensorSizes, layer: int | None = None) -> RankTensor:
        """Returns the rank's share of a tensor. `layer` is None for a tensor outside the layers."""
        rank_rows = []
        for rows in tensor.rows:
            packed = tensor.kind == "matrix" and is_packed(self.packing, Part(layer, rows.module))
            rank_rows.append(RankRows(rows.module, self.share(rows.count, rows.split), packed))

        num_experts = 0
        if tensor.per_expert and layer is not None:
            num_experts = self.model.layers[layer].num_experts

        return RankTensor(
            kind=tensor.kind,
            rows=tuple(rank_rows),
            column_span=rank_span(self.model, self.shard, tensor.column_split, tensor.columns),
            whole_columns=tensor.columns,
            splits_columns=tensor.column_split != "replicated",
            num_experts=num_experts,
            storage=tensor.storage,
            is_recurrent=tensor.is_recurrent,
        )


def rank_sizes(engine: EngineSpec, shard: Shard) -> RankSizes:
    """Returns the sizes of the part of an engine's model that a rank holds."""
    return _cached_rank_sizes(engine.model, shard, engine.checkpoint.packing)


@lru_cache(maxsize=256)  # the search for limits that fit asks many times
def _cached_rank_sizes(model: ModelSpec, shard: Shard, packing: Packing | None) -> RankSizes:
    return RankSizes(model_sizes(model), shard, packing)


def kv_value_bytes(engine: EngineSpec) -> int:
    """Returns the bytes of one value in the engine's KV cache."""
    dtype = engine.checkpoint.dtype if engine.kv_cache == "auto" else engine.kv_cache
    return DTYPE_BITS[dtype] // 8
