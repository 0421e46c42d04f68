"""The parts that every decoder is made of, and where a family's files keep each of them."""

import math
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
    """One tensor of the whole model. A matrix is [out, in]; the gated MLP is proj(act(fc(x)) * gate(x))."""

    layer: int | None
    module: str
    kind: str = "weight"
    expert: int | None = None


HEAD = Part(None, "head")
EMBEDDING = Part(None, "embedding")
_MLP = ("fc", "gate", "proj")  # the modules that each expert has


def part_shapes(model: ModelSpec) -> dict[Part, Shape]:
    """A layer's experts are alike, so their parts are listed once, with no expert's number."""
    hidden = model.hidden_size
    queries, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
    norm_bias = model.norm == "layer"
    # Each module's shape, and whether it has a bias.
    outer: dict[str, tuple[Shape, bool]] = {
        "embedding": ((model.vocab_size, hidden), False),
        "final_norm": ((hidden,), norm_bias),
        "head": ((model.vocab_size, hidden), False),
    }
    if model.positions == "learned":
        outer["positions"] = ((model.max_positions, hidden), False)
    inner: dict[str, tuple[Shape, bool]] = {
        "q": ((queries, hidden), model.qkv_bias),
        "k": ((keys, hidden), model.qkv_bias),
        "v": ((keys, hidden), model.qkv_bias),
        "dense": ((hidden, queries), model.dense_bias),
    }
    inner |= dict.fromkeys(norm_names(model), ((hidden,), norm_bias))
    if model.qk_norm:
        for module, width in (("q_norm", queries), ("k_norm", keys)):
            inner[module] = ((width if model.qk_norm_across_heads else model.head_size,), False)
    if model.sinks:
        inner["sinks"] = ((model.num_heads,), False)

    shapes = {}
    for layer in (None, *range(model.num_layers)):
        for module, (shape, bias) in (outer if layer is None else inner | _mlp_shapes(model, layer)).items():
            shapes[Part(layer, module)] = shape
            if bias:
                shapes[Part(layer, module, "bias")] = shape[:1]
    return shapes


def _mlp_shapes(model: ModelSpec, layer: int) -> dict[str, tuple[Shape, bool]]:
    hidden, wide, experts = model.hidden_size, mlp_width(model, layer), model.experts_at(layer)
    shapes = {"fc": (wide, hidden), "proj": (hidden, wide)}
    if model.mlp != "plain":
        shapes["gate"] = shapes["fc"]
    if experts:
        shapes["router"] = (experts.count, hidden)
    return {module: (shape, model.mlp_bias) for module, shape in shapes.items()}


def mlp_width(model: ModelSpec, layer: int) -> int:
    return model.experts.dense_size if model.experts and not model.experts_at(layer) else model.intermediate_size


def norm_names(model: ModelSpec) -> dict[str, str]:
    """The norms that a layer has, and their names in a checkpoint. TensorRT-LLM's differ with the kind of layer."""
    if model.norms == "before":
        second = "post_attention_layernorm" if model.parallel_residual else "post_layernorm"
        return {"attention_norm": "input_layernorm", "mlp_norm": second}
    before = {"attention_norm": "input_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
    after = {"attention_output_norm": "post_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
    return before | after if model.norms == "both" else after


def expert_count(model: ModelSpec, part: Part) -> int:
    """How many experts have such a part. 0 if it is no expert's."""
    experts = model.experts_at(part.layer) if part.layer is not None and part.module in _MLP else None
    return experts.count if experts else 0


@dataclass(frozen=True)
class Naming:
    """A family's tensor names. Each published module holds the parts listed, one below the other."""

    prefix: str  # absent in files that were saved without the head
    layer: str
    outer: Mapping[str, str]
    inner: Mapping[str, str]
    head: str = "lm_head"
    # {} stands for an expert's number. A name without it is one tensor that holds them all.
    experts: Mapping[str, str] = field(default_factory=dict)
    woven: Mapping[str, int] = field(default_factory=dict)  # modules whose parts take turns, so many rows at a time
    transposed: bool = False  # matrices in layers are [in, out]
    transposed_experts: bool = False
    normalised_head: bool = False
    norms_less_one: bool = False  # a norm scales by 1 + weight
    buffers: re.Pattern[str] = re.compile(r".*\.inv_freq")  # in some files, but derived or not the text model's
    others: tuple[Mapping[str, Any], ...] = ()  # the fields that differ in each other way of saving the model

    def alternatives(self) -> list["Naming"]:
        """Returns every way of saving the model, the usual one first."""
        return [self, *(replace(self, **other) for other in self.others)]

    def as_saved(self, model: ModelSpec, names: Collection[str]) -> "Naming":
        """Returns the way of saving that accounts for most of these tensors."""
        # A quantized module has no `.weight`, so modules are counted. A stack of experts is a tensor of its own.
        saved = {*names, *(name.rpartition(".")[0] for name in names)}

        def found(naming: Naming) -> int:
            return sum(prefix + name.format(0) in saved for _, prefix, name, _ in _modules(model, naming))

        return max(self.alternatives(), key=found)


class TensorSource(NamedTuple):
    """Where a part is found in the published files."""

    name: str
    shape: Shape  # of the published tensor
    rows: slice | Array
    transposed: bool
    expert: int | None = None  # its place along the first axis, where one tensor holds all the experts
    less_one: bool = False

    def matrix(self, published: Array) -> Array:
        """Returns a view, as [out, in], of the module that holds the part. `rows` picks the part from that."""
        array: Array = published if self.expert is None else published[self.expert]
        return array.T if self.transposed else array


def tensor_sources(model: ModelSpec, naming: Naming) -> dict[Part, TensorSource]:
    shapes = part_shapes(model)
    found = {}
    for layer, prefix, name, modules in _modules(model, naming):
        for kind in ("weight", "bias"):
            parts = [part for module in modules.split() if (part := Part(layer, module, kind)) in shapes]
            if not parts or bool(experts := expert_count(model, parts[0])) != (name in naming.experts):
                continue
            heights = [shapes[part][0] for part in parts]
            shape = (sum(heights), *shapes[parts[0]][1:])
            flipped = naming.transposed_experts if experts else naming.transposed and layer is not None
            if transposed := flipped and len(shape) == 2:
                shape = shape[::-1]
            stacked = experts and "{}" not in name
            # A parameter that has no module of its own has no ".weight".
            suffix = {"weight": "", "bias": "_bias"}[kind] if stacked or modules == "sinks" else f".{kind}"
            for part, rows in zip(parts, _rows(heights, naming.woven.get(name)), strict=True):
                less_one = naming.norms_less_one and part.module.endswith("norm")
                source = TensorSource(prefix + name + suffix, shape, rows, transposed, less_one=less_one)
                if not experts:
                    found[part] = source
                for expert in range(experts):
                    found[part._replace(expert=expert)] = (
                        source._replace(shape=(experts, *shape), expert=expert)
                        if stacked
                        else source._replace(name=source.name.format(expert))
                    )
    return found


def _rows(heights: list[int], run: int | None) -> list[slice | Array]:
    if run:
        return [turn.ravel() for turn in np.arange(sum(heights)).reshape(-1, len(heights), run).swapaxes(0, 1)]
    return [slice(stop - height, stop) for height, stop in zip(heights, accumulate(heights), strict=True)]


def _modules(model: ModelSpec, naming: Naming) -> Iterator[tuple[int | None, str, str, str]]:
    yield None, "", naming.head, "head"
    for name, modules in naming.outer.items():
        yield None, naming.prefix, name, modules
    for layer in range(model.num_layers):
        for name, modules in (*naming.inner.items(), *naming.experts.items()):
            yield layer, f"{naming.prefix}{naming.layer}.{layer}.", name, modules


@lru_cache(maxsize=16)
def parameters(model: ModelSpec, *, active: bool = False) -> int:
    """The active ones are all but the experts that a token does not choose."""
    used = 1 if not model.experts else model.experts.chosen if active else model.experts.count
    return sum(
        math.prod(shape) * (used if expert_count(model, part) else 1)
        for part, shape in part_shapes(model).items()
        if not (part == HEAD and model.tied_head)
    )
