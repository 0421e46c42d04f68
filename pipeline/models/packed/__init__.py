"""Models that are published already quantized: what their configs declare, and how their tensors are packed."""

from functools import lru_cache

import numpy as np

from pipeline.models.parts import Part
from pipeline.models.tensors import FP8, Shape, numpy_dtype
from pipeline.quant.packed import FP4_LEVELS, PackedMatrix
from pipeline.spec.artifacts import Packing
from pipeline.spec.base import Array

ALWAYS_FLOATS = ("embedding", "positions", "router")  # modules that are dequantized if a publisher quantized them
GIVE_UNQUANTIZED = "Give the unquantized model as model.source, and quantize it with dtype=int8 or dtype=int4"
# The headers cannot tell a mixed-up download from a sound folder in a layout that is unknown here.
MISMATCH_ADVICE = (
    "If config.json and the weights are of different models, download both again. If the tool that saved them loads "
    "them, their layout is not supported: give the unquantized model, as transformers saves it."
)


def is_packed(packing: Packing | None, part: Part) -> bool:
    """Returns whether the config says that a part is quantized. Planning trusts this; the converter reads the files."""
    if packing is None or part.kind != "weight":
        return False
    return part.module in packing.modules and f"{part.layer}.{part.module}" not in packing.but


@lru_cache(maxsize=64)
def typical_groups(packing: Packing, module: str, inputs: int) -> Array:
    """Returns a likely quantization group for each of a module's inputs, for use where the weights are not at hand."""
    groups = np.arange(inputs, dtype=np.int32) // (packing.group_size or inputs)
    in_order = not packing.reordered or module == "proj"  # reading sorts the MLP's channels
    return groups if in_order else np.random.default_rng(0).permutation(groups)


def random_matrix(packing: Packing, module: str, shape: Shape, random: np.random.Generator) -> PackedMatrix:
    """Returns a random matrix in this packing, scaled so that a product keeps its input's magnitude."""
    outputs, inputs = shape
    num_levels = 2**packing.width
    groups = typical_groups(packing, module, inputs)
    scales_shape = (outputs, int(groups.max()) + 1)
    levels = random.integers(1, num_levels, shape, np.uint8)
    zero_points = np.full(scales_shape, num_levels // 2, np.uint8)

    if packing.format == "mxfp4":  # its scales are powers of two
        exponents = round(np.log2(0.2 / inputs**0.5)) - random.integers(0, 2, scales_shape)
        scales = np.ldexp(np.float32(1), exponents)
        return PackedMatrix(FP4_LEVELS[levels & 15], scales, zero_points, groups, packing.width)

    if packing.number == "float":
        fp8_values = (np.arange(num_levels) - num_levels // 2).astype(numpy_dtype(FP8))
        levels = fp8_values[levels]
        zero_points = np.zeros_like(zero_points)
    elif not packing.symmetric:
        zero_points += random.integers(0, 3, scales_shape, np.uint8) - 1
    scales = (12 / inputs) ** 0.5 / num_levels * (0.9 + 0.2 * random.random(scales_shape, np.float32))
    return PackedMatrix(levels, scales, zero_points, groups, packing.width)
