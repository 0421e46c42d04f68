"""How weights are rounded and held on the device, and the memory that they and their products take. No torch."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from pipeline.models.checkpoint_layout import TensorRecipe, is_product, rank_tensors
from pipeline.models.packed import is_packed
from pipeline.models.packed.sizes import packed_rows
from pipeline.models.tensors import FLOAT_BYTES, numpy_dtype
from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8, rows_by_bits
from pipeline.quant.packed import PackedLayout, groups_align_with_blocks, num_padded_columns
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype
from pipeline.spec.model import Shard

Kind = Literal["float", "int8", "fp8", "int4", "fp4"]

LEVELS_PER_WORD = {"float": 1, "int8": 2, "fp8": 2, "int4": 4, "fp4": 4}
MAX_FUSED_TOKENS = 256  # with more, it is faster to dequantize a matrix once and hand it to cuBLAS
MAX_DEQUANTIZED_WEIGHTS = 2**27  # weights that are held as floats at one time
SPLIT_K_FLOATS = 2**22  # the scratch for partial sums, which all products share
_GROUP_SIZES = (256, 128, 64, 32, 16)
_ALIGNMENT = 512  # of PyTorch's allocations


class WeightFormat(NamedTuple):
    """How the rows of one matrix are held. `pipeline.kernels.dequantize` describes the layout."""

    kind: Kind
    group_size: int  # 0 where each row has one scale, or none
    columns: int  # with padding
    gathers: bool = False  # the inputs must be sorted into their groups first

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group_size)

    def size_bytes(self, rows: int, itemsize: int) -> int:
        """Returns the memory that so many rows take, where a float has `itemsize` bytes."""
        if self.kind == "float":
            return _allocated(rows * self.columns * itemsize)
        words = 2 * self.columns // LEVELS_PER_WORD[self.kind]
        scales = 2 * itemsize * self.groups if self.group_size else 4
        order = 4 * self.columns if self.gathers else 0
        return _allocated(rows * words) + _allocated(rows * scales) + _allocated(order)


def quantize_weight(weight: Array, bits: int, how: Quantization, dtype: Dtype) -> QuantizedMatrix:
    """Returns 8 bits with a scale for each row, or 4 bits with a scale and a zero point for each group."""
    if how.weights == "fp8":
        return quantize_fp8(weight, np.float32)
    if bits == 8:
        return quantize(weight, bits, weight.shape[1], grid="positive", search=False)
    search = how.uses_scale_search(bits)
    return quantize(weight, bits, how.group_size, grid="offset", search=search, scale_type=numpy_dtype(dtype))


def packed_layout(engine: EngineSpec) -> PackedLayout | None:
    """Returns how a publisher's levels are held. Every format is kept at its own width."""
    packing = engine.checkpoint.packing
    if packing is None:
        return None
    if packing.width == 8 and packing.group_size is None and packing.symmetric:
        return PackedLayout(8, (), 4)
    return _in_groups(engine, 4 if packing.format == "mxfp4" else packing.width)


def _in_groups(engine: EngineSpec, bits: int) -> PackedLayout:
    return PackedLayout(bits, _GROUP_SIZES, 2 * FLOAT_BYTES[engine.checkpoint.dtype])


def choose_format(engine: EngineSpec, bits: int, groups: Array) -> WeightFormat:
    """Returns the format for levels that are stored in `bits`, given the group of each input."""
    kind: Kind = "int4" if bits == 4 else "int8"
    if engine.precision == "fp8":
        kind = "fp8"
    elif engine.precision == "mxfp4":
        kind, bits = "fp4", 4
    held = packed_layout(engine)
    if bits == 8 and not (held and held.block_sizes):
        return WeightFormat(kind, 0, _round_up(len(groups), 32))
    # Gathering the inputs costs a kernel, which is worth more than the scales of any but the smallest groups.
    in_place = [size for size in _GROUP_SIZES[:-1] if groups_align_with_blocks(groups, size)]
    size = in_place[0] if in_place else _in_groups(engine, bits).block_size(groups)
    gathers = not groups_align_with_blocks(groups, size)
    columns = num_padded_columns(groups, size) if gathers else len(groups)
    # No tile of the kernels, which are at most 64 words wide, may straddle two groups.
    return WeightFormat(kind, size, _round_up(columns, LEVELS_PER_WORD[kind] * min(size, 64)), gathers)


def quantizes_activations(engine: EngineSpec) -> bool:
    """Returns whether a step of many tokens rounds them to FP8, on a GPU that multiplies in it."""
    held = packed_layout(engine)
    by_row = not (held and held.block_sizes)
    return engine.precision == "fp8" and by_row and engine.checkpoint.dtype != "float32"


def weight_bytes(engine: EngineSpec, shard: Shard) -> int:
    """Returns the memory that a rank's weights take on its device."""
    itemsize = FLOAT_BYTES[engine.checkpoint.dtype]
    total = sum(count * held.size_bytes(rows, itemsize) for count, _, rows, held in _matrices(engine, shard))
    for name, recipe in rank_tensors(engine.model, shard).items():
        if not is_product(name, recipe.shape):
            total += _allocated(math.prod(recipe.shape) * (4 if ".router." in name else itemsize))
    return total


def matmul_workspace(engine: EngineSpec, shard: Shard, tokens: int) -> int:
    """Returns the most bytes that a product of so many tokens needs, beside its input and its output."""
    model, itemsize = engine.model, FLOAT_BYTES[engine.checkpoint.dtype]
    most = 0
    for _, experts, rows, held in _matrices(engine, shard):
        if experts and model.experts:
            inputs = tokens * model.experts.chosen
            # For each choice: fc's two halves, their product, and proj's output. Then the router's numbers.
            needed = itemsize * inputs * (3 * len(shard.mlp) + model.hidden_size)
            needed += 4 * tokens * (model.hidden_size + 2 * experts)
            needed += _widening_bytes(engine, held, rows // experts, 0)
        else:
            inputs, needed = tokens, _widening_bytes(engine, held, rows, tokens)
        if held.gathers:
            needed += itemsize * inputs * held.columns
        most = max(most, needed)
    return most + 4 * SPLIT_K_FLOATS


def _widening_bytes(engine: EngineSpec, held: WeightFormat, rows: int, tokens: int) -> int:
    """Returns the bytes of a matrix's weights as floats, where a product of so many tokens makes them."""
    if held.kind == "float":
        return 0
    weights = min(rows * held.columns, MAX_DEQUANTIZED_WEIGHTS)
    if engine.checkpoint.dtype == "float32":
        return 12 * weights  # plain operators keep intermediate results
    return 2 * weights if tokens > MAX_FUSED_TOKENS else 0


def _matrices(engine: EngineSpec, shard: Shard) -> Iterator[tuple[int, int, int, WeightFormat]]:
    """Yields each distinct matrix on the device: how many there are, its number of experts, its rows and format."""
    alike = defaultdict(list)
    for name, recipe in rank_tensors(engine.model, shard).items():
        if is_product(name, recipe.shape):
            modules = tuple((part.module, is_packed(engine.checkpoint.packing, part)) for part, _ in recipe.cuts)
            alike[modules, recipe.shape].append((name, recipe))
    for matrices in alike.values():
        name, recipe = matrices[0]
        for rows, held in _parts(engine, shard, name, recipe):
            yield len(matrices), recipe.experts, rows, held


def _parts(engine: EngineSpec, shard: Shard, name: str, recipe: TensorRecipe) -> Iterator[tuple[int, WeightFormat]]:
    """Yields the number of rows that a matrix has in each format."""
    rows, inputs = math.prod(recipe.shape[:-1]), recipe.shape[-1]
    if how := engine.quantization:
        for span, bits in rows_by_bits(how, engine.model, shard, name, rows):
            yield len(span), choose_format(engine, bits, np.arange(inputs) // how.group_size)
        return
    packing = engine.checkpoint.packing
    # Experts that each order their inputs their own way are widened in the checkpoint. Their last projections never do.
    if packing and not (recipe.experts and packing.reordered and not recipe.axis):
        packed, groups = packed_rows(engine.model, packing, recipe)
        if packed:
            yield packed, choose_format(engine, packing.width, groups)
        rows -= packed
    yield rows, WeightFormat("float", 0, inputs)


def _allocated(size: int) -> int:
    return _round_up(size, _ALIGNMENT)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
