"""The memory that a rank's matrices take where the publisher's levels are kept."""

import math

from pipeline.models.checkpoint import Recipe
from pipeline.models.packed import is_packed, typical_groups
from pipeline.quant.packed import Holding
from pipeline.spec.artifacts import Packing
from pipeline.spec.model import ModelSpec


def held_bytes(
    model: ModelSpec, packing: Packing | None, recipe: Recipe, holding: Holding | None, itemsize: int
) -> int:
    """`itemsize` is of whatever was left as floats, or has to be widened."""
    packed = [(part, span) for part, span in recipe.cuts if is_packed(packing, part)]
    if not (packing and holding and packed) or recipe.experts:
        return itemsize * math.prod(recipe.shape)
    (part, span), inputs = packed[0], recipe.shape[-1]
    rows = math.prod(recipe.shape[:-1]) if recipe.axis else sum(len(span) for _, span in packed if span)
    if recipe.axis and span:
        groups = typical_groups(packing, part.module, _inputs(model, part.module))[span.start : span.stop]
    else:
        groups = typical_groups(packing, part.module, inputs)
    return rows * holding.row_bytes(groups) + itemsize * (math.prod(recipe.shape) - rows * inputs)


def _inputs(model: ModelSpec, module: str) -> int:
    return model.num_heads * model.head_size if module == "dense" else model.intermediate_size
