"""The tensors of a checkpoint: TensorRT-LLM's names, the parts that each is made of, and how ranks divide them."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from pipeline.models.parts import Part, expert_count, norm_names, part_shapes
from pipeline.models.sharding import rank_span
from pipeline.models.tensors import Shape
from pipeline.spec.model import ModelSpec, Shard, Span
from pipeline.spec.sizes import Split


class FusedTensor(NamedTuple):
    """One tensor of a checkpoint before it is split over ranks. Its parts are stacked by rows."""

    name: str  # the checkpoint's name for the tensor, without the layer's prefix
    splits: Mapping[Part, Split]  # how ranks divide each part
    axis: int  # the axis that ranks divide: 0 for rows, 1 for columns


class TensorRecipe(NamedTuple):
    """One tensor of a rank's file: a span of rows or columns from each part, stacked."""

    cuts: tuple[tuple[Part, Span | None], ...]  # each part and its span, or None for the whole part
    axis: int  # the axis that the spans run along
    shape: Shape
    experts: int = 0  # the number of experts, all cut alike. If there are any, they are the first axis of `shape`


class _FusedModule(NamedTuple):
    """A module of TensorRT-LLM's, and how ranks divide each of our modules that it fuses."""

    name: str
    splits: Mapping[str, Split]
    axis: int = 0


def is_product(name: str, shape: Shape) -> bool:
    """Returns whether a checkpoint's tensor is a matrix that can be quantized, or a stack of experts' matrices."""
    return len(shape) > 1 and name.endswith(".weight") and "embedding" not in name and not is_router(name)


def is_router(name: str) -> bool:
    """Returns whether a checkpoint's tensor is the weight or the bias of the experts' router."""
    return "mlp.router." in name


def first_stage_tensors(model: ModelSpec, *, split_embedding: bool = False) -> list[FusedTensor]:
    """Returns the embeddings, which the first pipeline stage holds."""
    modules = [
        _FusedModule("transformer.vocab_embedding", {"embedding": "vocab" if split_embedding else "replicated"}),
        _FusedModule("transformer.position_embedding", {"positions": "replicated"}),
    ]
    return list(_weights_and_biases(model, None, modules))


def last_stage_tensors(model: ModelSpec) -> list[FusedTensor]:
    """Returns the final norm and the head. A tied head is stored too, since TensorRT-LLM needs it under tp."""
    modules = [
        _FusedModule("transformer.ln_f", {"final_norm": "replicated"}),
        _FusedModule("lm_head", {"head": "vocab"}),
    ]
    return list(_weights_and_biases(model, None, modules))


def layer_tensors(model: ModelSpec, layer: int) -> list[FusedTensor]:
    """Returns one layer's tensors, in the order that they are written."""
    qkv: dict[str, Split] = {"q": "heads", "k": "kv_heads", "v": "kv_heads"}
    if model.qk_norm_across_heads:  # every rank computes all queries and keys, which saves an all-reduce a layer
        qkv |= {"q": "replicated", "k": "replicated"}
    modules = [
        _FusedModule("input_layernorm", {"attention_norm": "replicated"}),
        _FusedModule("attention.qkv", qkv),
        _FusedModule("attention.sinks", {"sinks": "heads"}),
        _FusedModule("attention.q_layernorm", {"q_norm": "replicated"}),
        _FusedModule("attention.k_layernorm", {"k_norm": "replicated"}),
        _FusedModule("attention.dense", {"dense": "heads"}, axis=1),
    ]

    for module, name in sorted(norm_names(model).items()):
        if module != "attention_norm":
            modules.append(_FusedModule(name, {module: "replicated"}))

    modules.append(_FusedModule("mlp.router", {"router": "replicated"}))
    if model.mlp == "fused" or model.experts_at(layer):
        # TensorRT-LLM's swiglu activates the second half.
        modules.append(_FusedModule("mlp.fc", {"gate": "mlp", "fc": "mlp"}))
    else:
        modules.append(_FusedModule("mlp.fc", {"fc": "mlp"}))
        modules.append(_FusedModule("mlp.gate", {"gate": "mlp"}))
    modules.append(_FusedModule("mlp.proj", {"proj": "mlp"}, axis=1))
    return list(_weights_and_biases(model, layer, modules))


def _weights_and_biases(model: ModelSpec, layer: int | None, modules: list[_FusedModule]) -> Iterator[FusedTensor]:
    """Yields the weight and the bias of each of these modules, where the model has them."""
    shapes = part_shapes(model)
    for module in modules:
        for kind in ("weight", "bias"):
            splits = {Part(layer, name, kind): split for name, split in module.splits.items()}
            if next(iter(splits)) not in shapes:
                continue
            if kind == "bias" and module.axis == 1:  # the bias after a split by columns is whole on every rank
                splits = dict.fromkeys(splits, "replicated")
            yield FusedTensor(f"{module.name}.{kind}", splits, module.axis)


@lru_cache(maxsize=256)  # a build asks several times for each rank, and a sweep for each point
def rank_tensors(model: ModelSpec, shard: Shard, *, split_embedding: bool = False) -> Mapping[str, TensorRecipe]:
    """Returns the recipe of each tensor in a rank's file, by its name there. A stage's layers count from 0."""
    tensors = {}
    if shard.first_stage:
        for tensor in first_stage_tensors(model, split_embedding=split_embedding):
            tensors[tensor.name] = tensor
    for local_index, layer in enumerate(range(shard.layers.start, shard.layers.stop)):
        for tensor in layer_tensors(model, layer):
            tensors[f"transformer.layers.{local_index}.{tensor.name}"] = tensor
    if shard.last_stage:
        for tensor in last_stage_tensors(model):
            tensors[tensor.name] = tensor

    shapes = part_shapes(model)
    return {name: _rank_recipe(model, shapes, shard, tensor) for name, tensor in tensors.items()}


def _rank_recipe(model: ModelSpec, shapes: Mapping[Part, Shape], shard: Shard, tensor: FusedTensor) -> TensorRecipe:
    """Returns the recipe for the rank's share of a tensor."""
    first_part = next(iter(tensor.splits))
    shape = list(shapes[first_part])

    cuts: list[tuple[Part, Span | None]] = []
    if set(tensor.splits.values()) == {"replicated"}:
        cuts.append((first_part, None))
    else:
        shape[tensor.axis] = 0
        for part, split in tensor.splits.items():
            span = rank_span(model, shard, split, shapes[part][tensor.axis])
            cuts.append((part, span))
            shape[tensor.axis] += len(span)

    experts = expert_count(model, first_part)
    if experts:
        shape.insert(0, experts)
    return TensorRecipe(tuple(cuts), tensor.axis, tuple(shape), experts)
