"""The parts that every decoder is made of, and where a family's published files keep each part."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pipeline.models.tensors import Shape
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec


class Part(NamedTuple):
    """One tensor of the whole model. A matrix is [out, in], and the gated MLP is proj(act(fc(x)) * gate(x))."""

    layer: int | None  # None outside the layers
    module: str  # our name for the module, such as "q", "fc" or "head"
    kind: str = "weight"  # "weight" or "bias"
    expert: int | None = None


HEAD = Part(None, "head")
EMBEDDING = Part(None, "embedding")
_EXPERT_MODULES = ("fc", "gate", "proj")


class _ModuleShape(NamedTuple):
    """The shape of a module's weight, and whether the module has a bias."""

    weight: Shape
    has_bias: bool = False


@lru_cache(maxsize=16)
def part_shapes(model: ModelSpec) -> Mapping[Part, Shape]:
    """Returns the shape of every part. A layer's experts are alike, so they are listed once, with no expert number."""
    modules_by_layer: dict[int | None, dict[str, _ModuleShape]] = {None: _outer_shapes(model)}
    attention_and_norms = _attention_and_norm_shapes(model)
    for index in range(model.num_layers):
        modules_by_layer[index] = attention_and_norms | _mlp_shapes(model, index)

    shapes = {}
    for layer, modules in modules_by_layer.items():
        for module, (shape, has_bias) in modules.items():
            shapes[Part(layer, module)] = shape
            if has_bias:
                shapes[Part(layer, module, "bias")] = shape[:1]
    return shapes


def _outer_shapes(model: ModelSpec) -> dict[str, _ModuleShape]:
    """Returns the shapes of the modules outside the layers."""
    shapes = {
        "embedding": _ModuleShape((model.vocab_size, model.hidden_size)),
        "final_norm": _norm_shape(model),
        "head": _ModuleShape((model.vocab_size, model.hidden_size)),
    }
    if model.positions == "learned":
        shapes["positions"] = _ModuleShape((model.max_positions, model.hidden_size))
    return shapes


def _norm_shape(model: ModelSpec) -> _ModuleShape:
    return _ModuleShape((model.hidden_size,), has_bias=model.norm == "layer")


def _attention_and_norm_shapes(model: ModelSpec) -> dict[str, _ModuleShape]:
    """Returns the shapes of a layer's modules outside its MLP, which are the same in every layer."""
    hidden = model.hidden_size
    query_width = model.num_heads * model.head_size
    kv_width = model.num_kv_heads * model.head_size
    shapes = {
        "q": _ModuleShape((query_width, hidden), model.qkv_bias),
        "k": _ModuleShape((kv_width, hidden), model.qkv_bias),
        "v": _ModuleShape((kv_width, hidden), model.qkv_bias),
        "dense": _ModuleShape((hidden, query_width), model.dense_bias),
    }
    shapes |= dict.fromkeys(norm_names(model), _norm_shape(model))
    if model.qk_norm:
        shapes["q_norm"] = _ModuleShape((query_width if model.qk_norm_across_heads else model.head_size,))
        shapes["k_norm"] = _ModuleShape((kv_width if model.qk_norm_across_heads else model.head_size,))
    if model.sinks:
        shapes["sinks"] = _ModuleShape((model.num_heads,))
    return shapes


def _mlp_shapes(model: ModelSpec, layer: int) -> dict[str, _ModuleShape]:
    """Returns the shapes of a layer's MLP, or of its router and one of its experts."""
    width = mlp_width(model, layer)
    shapes = {"fc": (width, model.hidden_size), "proj": (model.hidden_size, width)}
    if model.mlp != "plain":
        shapes["gate"] = shapes["fc"]
    experts = model.experts_at(layer)
    if experts:
        shapes["router"] = (experts.count, model.hidden_size)
    return {module: _ModuleShape(shape, model.mlp_bias) for module, shape in shapes.items()}


def mlp_width(model: ModelSpec, layer: int) -> int:
    """Returns the number of channels in the layer's MLP, or in each of its experts."""
    if model.experts and layer in model.experts.dense_layers:
        return model.experts.dense_size
    return model.intermediate_size


def norm_names(model: ModelSpec) -> dict[str, str]:
    """Returns the checkpoint's name for each norm in a layer, by our name, such as "mlp_norm".

    TensorRT-LLM's names differ with the kind of layer.
    """
    if model.norms == "before":
        mlp_norm = "post_attention_layernorm" if model.parallel_residual else "post_layernorm"
        return {"attention_norm": "input_layernorm", "mlp_norm": mlp_norm}
    before = {"attention_norm": "input_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
    after = {"attention_output_norm": "post_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
    return before | after if model.norms == "both" else after


def expert_count(model: ModelSpec, part: Part) -> int:
    """Returns how many experts have such a part, or 0 if the part belongs to no expert."""
    if part.layer is None or part.module not in _EXPERT_MODULES:
        return 0
    experts = model.experts_at(part.layer)
    return experts.count if experts else 0


@dataclass(frozen=True)
class Naming:
    """A family's published tensor names.

    `outer`, `inner` and `experts` map a published module's name to ours. "q k v" stands for three of our modules,
    which the published one holds one below the other.
    """

    prefix: str  # begins each name but the head's. Files that were saved without the head lack this prefix
    layer: str  # the name of the list of layers
    outer: Mapping[str, str]  # the modules outside the layers
    inner: Mapping[str, str]  # the modules in each layer
    head: str = "lm_head"
    # {} stands for an expert's number. A name without {} is one tensor that holds all experts.
    experts: Mapping[str, str] = field(default_factory=dict)
    # The published modules whose parts alternate, and how many rows each part has at a time.
    interleaved: Mapping[str, int] = field(default_factory=dict)
    transposed: bool = False  # the matrices in layers are [in, out]
    transposed_experts: bool = False  # the experts' matrices are [in, out]
    normalised_head: bool = False  # each row of the head must be scaled to length 1
    zero_centered_norms: bool = False  # a norm scales by 1 + weight
    # Tensors that some files have, but that are derived or are not the text model's.
    buffers: re.Pattern[str] = re.compile(r".*\.inv_freq")
    variations: tuple[Mapping[str, Any], ...] = ()  # the fields that differ in each other way of saving the model

    def alternatives(self) -> list["Naming"]:
        """Returns every way of saving the model, the usual way first."""
        return [self, *(replace(self, **changes) for changes in self.variations)]

    def best_match(self, model: ModelSpec, names: Collection[str]) -> "Naming":
        """Returns the way of saving the model that accounts for most of these tensor names."""
        # A quantized module has no `.weight`, so modules are counted. A stack of experts is a tensor of its own.
        saved = set(names) | {name.rpartition(".")[0] for name in names}

        def count_saved_modules(naming: Naming) -> int:
            return sum(module.prefix + module.name.format(0) in saved for module in _published_modules(model, naming))

        return max(self.alternatives(), key=count_saved_modules)


class TensorSource(NamedTuple):
    """Where a part is found in the published files."""

    name: str
    shape: Shape  # the shape of the whole published tensor
    rows: slice | Array  # the part's rows in `matrix`
    transposed: bool  # the published matrix is [in, out]
    expert: int | None = None  # the index along the first axis, where one tensor holds all the experts
    zero_centered: bool = False  # 1 must be added to the published values

    @property
    def matrix_shape(self) -> Shape:
        """Returns the shape of a published matrix as [out, in], or of a stack of experts as [experts, out, in]."""
        if self.transposed:
            return (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return self.shape

    def matrix(self, published: Array) -> Array:
        """Returns a view, as [out, in], of the module that holds the part. `rows` picks the part from that view."""
        array: Array = published if self.expert is None else published[self.expert]
        return array.T if self.transposed else array


class _PublishedModule(NamedTuple):
    """A module in a family's published files. Its full name is `prefix` + `name`."""

    layer: int | None
    prefix: str
    name: str
    modules: str  # our names for the modules that this one holds, separated by spaces


def tensor_sources(model: ModelSpec, naming: Naming) -> dict[Part, TensorSource]:
    """Returns where each part of the model is found in files that follow this naming."""
    shapes = part_shapes(model)
    sources: dict[Part, TensorSource] = {}
    for published in _published_modules(model, naming):
        for kind in ("weight", "bias"):
            parts = [Part(published.layer, module, kind) for module in published.modules.split()]
            part_shape = {part: shapes[part] for part in parts if part in shapes}
            if part_shape:
                sources.update(_sources_in_tensor(model, naming, published, part_shape))
    return sources


def _sources_in_tensor(
    model: ModelSpec, naming: Naming, published: _PublishedModule, shapes: Mapping[Part, Shape]
) -> Iterator[tuple[Part, TensorSource]]:
    """Yields the source of each part that a published module's weight, or its bias, holds."""
    first_part = next(iter(shapes))
    num_experts = expert_count(model, first_part)
    if (num_experts > 0) != (published.name in naming.experts):
        return  # a dense MLP's name in a layer of experts, or the reverse

    heights = [shape[0] for shape in shapes.values()]
    shape = (sum(heights), *shapes[first_part][1:])
    if num_experts:
        transposed = naming.transposed_experts and len(shape) == 2
    else:
        transposed = naming.transposed and published.layer is not None and len(shape) == 2
    if transposed:
        shape = shape[::-1]

    is_stack = num_experts > 0 and "{}" not in published.name
    suffix = f".{first_part.kind}"
    if is_stack or published.modules == "sinks":  # a parameter that has no module of its own has no ".weight"
        suffix = "_bias" if first_part.kind == "bias" else ""
    name = published.prefix + published.name + suffix

    for part, rows in zip(shapes, _part_rows(heights, naming.interleaved.get(published.name)), strict=True):
        zero_centered = naming.zero_centered_norms and part.module.endswith("norm")
        source = TensorSource(name, shape, rows, transposed, zero_centered=zero_centered)
        if not num_experts:
            yield part, source
        for expert in range(num_experts):
            if is_stack:
                yield part._replace(expert=expert), source._replace(shape=(num_experts, *shape), expert=expert)
            else:
                yield part._replace(expert=expert), source._replace(name=name.format(expert))


def _part_rows(heights: list[int], interleave: int | None) -> list[slice | Array]:
    """Returns the rows of each part in a fused tensor, where the parts are stacked or alternate `interleave` rows."""
    if interleave:
        turns = np.arange(sum(heights)).reshape(-1, len(heights), interleave)
        return [turns[:, index].ravel() for index in range(len(heights))]
    return [slice(stop - height, stop) for height, stop in zip(heights, accumulate(heights), strict=True)]


def _published_modules(model: ModelSpec, naming: Naming) -> Iterator[_PublishedModule]:
    """Yields every module that the naming lists, for each of the model's layers."""
    yield _PublishedModule(None, "", naming.head, "head")
    for name, modules in naming.outer.items():
        yield _PublishedModule(None, naming.prefix, name, modules)
    for layer in range(model.num_layers):
        prefix = f"{naming.prefix}{naming.layer}.{layer}."
        for name, modules in (*naming.inner.items(), *naming.experts.items()):
            yield _PublishedModule(layer, prefix, name, modules)
