"""How much memory the reference needs, and so how it is loaded."""

import math
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.errors import Refused
from pipeline.evaluation.reference import HIDDEN_STATE_BYTES
from pipeline.models.parts import expert_count, parameters, part_shapes
from pipeline.models.resolve import Model
from pipeline.spec.base import Dtype
from pipeline.spec.model import ModelSpec
from pipeline.system.host import host_memory
from pipeline.text import GIB, size

_TORCH = GIB  # the reference's process before any weights
# While a layer loads, there are its mapped file, its tensors in the reference's dtype, and the loader's copy of them.
_LOADING_COPIES = 2.5


class ReferenceSize(NamedTuple):
    dtype: Dtype
    memory: int
    by_layer: bool


def reference_size(model: Model, tokens: int, window: int, *, untied: bool) -> ReferenceSize:
    """Returns the first that fits: the whole model in float32, a layer in float32, a layer in the published dtype.

    Rounding the weights unties the head from the embedding.
    """
    spec = replace(model.spec, tied_head=False) if untied else model.spec
    working = _TORCH + _activation_bytes(spec, tokens, window)
    choices = [
        ReferenceSize("float32", working + int(1.1 * 4 * parameters(spec)), by_layer=False),
        ReferenceSize("float32", working + _layer_bytes(spec, 4), by_layer=True),
    ]
    if model.published_dtype in ("float16", "bfloat16"):
        half: Dtype = "float16" if model.published_dtype == "float16" else "bfloat16"
        choices.append(ReferenceSize(half, working + _layer_bytes(spec, 2), by_layer=True))
    available = host_memory()
    for choice in choices:
        if choice.memory <= available:
            return choice
    least = min(choice.memory for choice in choices)
    raise Refused(f"The reference needs {size(least)} and this machine has {size(available)}. Try evaluate=speed.")


def _layer_bytes(model: ModelSpec, itemsize: int) -> int:
    """Returns the peak for the largest layer, with the embedding, the head and the hidden states between layers."""
    by_layer: Counter[int | None] = Counter()
    for part, shape in part_shapes(model).items():
        by_layer[part.layer] += math.prod(shape) * (expert_count(model, part) or 1)
    outside_layers = by_layer.pop(None)
    weights = (itemsize + 2) * outside_layers + int(_LOADING_COPIES * itemsize * max(by_layer.values()))
    return weights + HIDDEN_STATE_BYTES


def _activation_bytes(model: ModelSpec, tokens: int, window: int) -> int:
    tokens, logits = max(tokens, window), window * model.vocab_size
    activations = tokens * (8 * model.hidden_size + 4 * model.intermediate_size)
    mask = 3 * model.num_heads * tokens**2 if model.positions == "alibi" else 2 * tokens**2 * bool(model.windows)
    return 4 * (activations + mask + logits)
