"""The memory that a rank's matrices take where the publisher's levels are kept."""

from pipeline.models.checkpoint_layout import TensorRecipe
from pipeline.models.packed import is_packed, typical_groups
from pipeline.models.parts import mlp_width
from pipeline.spec.artifacts import Packing
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec


def packed_rows(model: ModelSpec, packing: Packing, recipe: TensorRecipe) -> tuple[int, Array]:
    """Returns how many of a matrix's rows are quantized, over all its experts, and the likely group of each input."""
    part, span = recipe.cuts[0]
    assert span, "every matrix is cut"
    rows = sum(len(cut) for each, cut in recipe.cuts if cut and is_packed(packing, each))
    if rows and recipe.axis:
        whole = model.num_heads * model.head_size if part.module == "dense" else mlp_width(model, part.layer or 0)
        rows, groups = recipe.shape[-2], typical_groups(packing, part.module, whole)[span.start : span.stop]
    else:
        groups = typical_groups(packing, part.module, recipe.shape[-1])
    return rows * (recipe.experts or 1), groups
