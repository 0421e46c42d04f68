"""The parts that every decoder is made of, and where a family's files keep each of them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.models.tensors import Shape
from pipeline.spec.model import ModelSpec


class Part(NamedTuple):
    """One tensor of the whole model. A matrix is [out, in]; the gated MLP is proj(act(fc(x)) * gate(x))."""

    layer: int | None
    module: str
    kind: str = "weight"


HEAD = Part(None, "head")
EMBEDDING = Part(None, "embedding")


def part_shapes(model: ModelSpec) -> dict[Part, Shape]:
    hidden, wide = model.hidden_size, model.intermediate_size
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
        "attention_norm": ((hidden,), norm_bias),
        "q": ((queries, hidden), model.qkv_bias),
        "k": ((keys, hidden), model.qkv_bias),
        "v": ((keys, hidden), model.qkv_bias),
        "dense": ((hidden, queries), model.dense_bias),
        "mlp_norm": ((hidden,), norm_bias),
        "fc": ((wide, hidden), model.mlp_bias),
        "proj": ((hidden, wide), model.mlp_bias),
    }
    if model.mlp != "plain":
        inner["gate"] = inner["fc"]
    if model.qk_norm:
        inner["q_norm"] = inner["k_norm"] = ((model.head_size,), False)

    shapes = {}
    for layer in (None, *range(model.num_layers)):
        for module, (shape, bias) in (outer if layer is None else inner).items():
            shapes[Part(layer, module)] = shape
            if bias:
                shapes[Part(layer, module, "bias")] = shape[:1]
    return shapes


@dataclass(frozen=True)
class Naming:
    """A family's tensor names. Each published module holds the parts listed, one below the other."""

    prefix: str  # absent in files that were saved without the head
    layer: str
    outer: Mapping[str, str]
    inner: Mapping[str, str]
    head: str = "lm_head"
    transposed: bool = False  # matrices in layers are [in, out]
    normalised_head: bool = False
    buffers: re.Pattern[str] = re.compile(r".*\.inv_freq")  # saved by some versions, but derived


class TensorSource(NamedTuple):
    """Where a part is found in the published files."""

    name: str
    shape: Shape  # of the published tensor
    rows: slice
    transposed: bool


def tensor_sources(model: ModelSpec, naming: Naming) -> dict[Part, TensorSource]:
    shapes = part_shapes(model)
    found = {}
    for layer, name, modules in _modules(model, naming):
        for kind in ("weight", "bias"):
            parts = [part for module in modules.split() if (part := Part(layer, module, kind)) in shapes]
            rows, start = sum(shapes[part][0] for part in parts), 0
            for part in parts:
                shape = (rows, *shapes[part][1:])
                transposed = naming.transposed and layer is not None and len(shape) == 2
                span = slice(start, start := start + shapes[part][0])
                found[part] = TensorSource(f"{name}.{kind}", shape[::-1] if transposed else shape, span, transposed)
    return found


def _modules(model: ModelSpec, naming: Naming) -> Iterator[tuple[int | None, str, str]]:
    yield None, naming.head, "head"
    for name, modules in naming.outer.items():
        yield None, naming.prefix + name, modules
    for layer in range(model.num_layers):
        for name, modules in naming.inner.items():
            yield layer, f"{naming.prefix}{naming.layer}.{layer}.{name}", modules


def parameters(model: ModelSpec) -> int:
    shapes = part_shapes(model)
    return sum(math.prod(shape) for part, shape in shapes.items() if not (part == HEAD and model.tied_head))
