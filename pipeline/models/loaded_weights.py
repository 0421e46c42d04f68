"""The memory of a rank's weights in an engine that loads the published folder, and keeps its quantization."""

import math
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec.structs import replace

from pipeline.models.sharding import shards
from pipeline.models.sizes import RankSizes, RankTensor, model_sizes
from pipeline.spec.artifacts import EngineSpec, Packing, Quantization
from pipeline.spec.model import Layout, ModelSpec, Shard, Span
from pipeline.spec.sizes import DTYPE_BITS

_HALF_SCALE_BITS = 16


class _Weights(NamedTuple):
    """The fields of an engine that decide the bytes of its weights. Unlike the engine, they can key a cache."""

    model: ModelSpec
    dtype: str
    packing: Packing | None
    quantization: Quantization | None

    @classmethod
    def of(cls, engine: EngineSpec) -> Self:
        return cls(engine.model, engine.checkpoint.dtype, engine.checkpoint.packing, engine.quantization)


def loaded_weight_bytes(engine: EngineSpec, shard: Shard) -> int:
    """Returns the bytes of a rank's weights, with their scales.

    Each tensor is quantized as its publisher left it, or as `engine.quantization` says. Floats take the engine's dtype.
    With expert parallelism, the rank holds whole experts, as many as the fullest rank does.
    """
    return _rank_bytes(_Weights.of(engine), shard, engine.parallel.ep)


def whole_weight_bytes(engine: EngineSpec) -> int:
    """Returns the bytes of all the model's weights, each counted once whatever the layout."""
    (whole,) = shards(engine.model, Layout())
    return _rank_bytes(_Weights.of(engine), whole, ep=1)


def bytes_per_layer_weight(engine: EngineSpec, *, of_experts: bool) -> float | None:
    """Returns the mean bytes of a matrix's weight in the experts, or else outside them. None if there are no such."""
    return _bytes_per_layer_weight(_Weights.of(engine), of_experts=of_experts)


@lru_cache(maxsize=64)
def _bytes_per_layer_weight(weights: _Weights, *, of_experts: bool) -> float | None:
    (whole,) = shards(weights.model, Layout())
    bits = 0.0
    count = 0
    for tensor, copies in _loaded_tensors(weights, whole, ep=1):
        if tensor.kind == "matrix" and tensor.module != "head" and bool(tensor.num_experts) == of_experts:
            bits += copies * _tensor_bits(tensor, weights)
            count += copies * tensor.weights
    return bits / 8 / count if count else None


@lru_cache(maxsize=1024)  # the search for a layout and for limits asks many times
def _rank_bytes(weights: _Weights, shard: Shard, ep: int) -> int:
    """Returns the bytes of the weights of the rank that holds this shard."""
    bits = 0.0
    for tensor, copies in _loaded_tensors(weights, shard, ep):
        bits += copies * _tensor_bits(tensor, weights)
    return math.ceil(bits / 8)


def _loaded_tensors(weights: _Weights, shard: Shard, ep: int) -> list[tuple[RankTensor, int]]:
    """Returns each distinct tensor that the engine gives the rank, and how many such tensors the rank holds."""
    sizes = model_sizes(weights.model)
    loaded = []
    for tensor, copies in RankSizes(sizes, shard, weights.packing).tensor_counts.items():
        if tensor.module == "head" and sizes.tied_head and shard.first_stage:
            continue  # the embedding serves as the head
        if tensor.num_experts and ep > 1:
            continue
        loaded.append((_split_by_vocabulary(tensor, sizes.vocab_size, shard), copies))
    if ep == 1:
        return loaded

    unsplit = replace(shard, mlp=Span(0, sizes.intermediate_size))
    for tensor, copies in RankSizes(sizes, unsplit, weights.packing).tensor_counts.items():
        if tensor.num_experts:
            loaded.append((tensor._replace(num_experts=math.ceil(tensor.num_experts / ep)), copies))
    return loaded


def _split_by_vocabulary(tensor: RankTensor, vocab_size: int, shard: Shard) -> RankTensor:
    """Returns the rank's rows of an embedding, which our own checkpoint copies whole. Other tensors are unchanged."""
    if tensor.kind != "embedding":
        return tensor
    (rows,) = tensor.rows
    return tensor._replace(rows=(rows._replace(num_rows=rows.num_rows * len(shard.vocab) // vocab_size),))


def _tensor_bits(tensor: RankTensor, weights: _Weights) -> float:
    """Returns the bits of a rank's share of a tensor."""
    if tensor.storage:
        return tensor.weights * tensor.storage.bits
    stays_float = tensor.kind != "matrix" or tensor.module == "head" or tensor.is_recurrent
    if weights.quantization and not stays_float:
        return tensor.weights * _quantized_bits(weights.quantization, weights.model, tensor.whole_columns)

    packed_weights = tensor.num_packed_rows * tensor.num_columns
    bits: float = (tensor.weights - packed_weights) * DTYPE_BITS[weights.dtype]
    if weights.packing:
        bits += packed_weights * _packed_bits(weights.packing, tensor.whole_columns)
    return bits


def is_quantized_in_groups(precision: str, model: ModelSpec) -> bool:
    """Returns whether a folder that we quantize has a scale for each group of weights, and not one for each row.

    An int8 mixture has groups, since transformers loads integer experts only in that layout.
    """
    return precision == "int4" or (precision == "int8" and model_sizes(model).largest_mixture is not None)


def _quantized_bits(quantization: Quantization, model: ModelSpec, columns: int) -> float:
    """Returns the bits of a weight that we quantize, with its share of a scale."""
    group_size = columns
    if is_quantized_in_groups(quantization.weights, model):
        group_size = min(quantization.group_size, columns)
    return DTYPE_BITS[quantization.weights] + _HALF_SCALE_BITS / group_size


def _packed_bits(packing: Packing, columns: int) -> float:
    """Returns the bits of a weight in a publisher's packing, with its share of a scale and of any zero point."""
    group_weights = (packing.group_size or columns) * packing.group_rows
    if packing.format == "mxfp4":
        return DTYPE_BITS["mxfp4"] + 8 / group_weights
    if packing.number == "float":
        return packing.bits + 32 / group_weights

    has_zero_points = not packing.symmetric or packing.format != "compressed-tensors"
    group_bits = _HALF_SCALE_BITS + packing.bits if has_zero_points else _HALF_SCALE_BITS
    return packing.bits + group_bits / group_weights
