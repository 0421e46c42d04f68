"""The formats of weights that each library has kernels for, and on which GPUs."""

from pipeline.backends.tensorrt.library import RTX, library_of
from pipeline.backends.tensorrt.profiles import decode_tokens
from pipeline.models.tensors import FLOAT_BYTES, numpy_dtype
from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8
from pipeline.quant.packed import PackedLayout
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype
from pipeline.spec.model import Experts

MIN_SM = {"int4": 80, "fp8": 89}
FLOAT32_MIN_SM = 80  # before it, TensorRT-RTX has no matrix product in float32
STANDARD_BLOCKS = (64, 128)
_RTX_BLOCKS = (32, *STANDARD_BLOCKS)


def quantize_weight(weight: Array, bits: int, quantization: Quantization, dtype: Dtype) -> QuantizedMatrix:
    """Returns the matrix in FP8, in int8 by channel, or in int4 in blocks, with no zero points.

    Other integer formats would not make the engine smaller.
    """
    if quantization.weights == "fp8":
        return quantize_fp8(weight, numpy_dtype(dtype))
    group_size = quantization.group_size if bits == 4 else weight.shape[1]
    search = quantization.uses_scale_search(bits)
    return quantize(weight, bits, group_size, grid="positive", search=search, scale_type=numpy_dtype(dtype))


def packed_layout(engine: EngineSpec) -> PackedLayout | None:
    """A product takes only int4 in blocks. TensorRT-RTX builds others, but widens every layer's into scratch."""
    if not (packing := engine.checkpoint.packing):
        return None
    sm, scale = engine.target.sm if engine.target else 0, FLOAT_BYTES[engine.checkpoint.dtype]
    beside = scale * (1 if packing.symmetric else 2)
    if packing.width == 8 and packing.group_size is None:
        return PackedLayout(8, (), beside) if sm >= MIN_SM.get(packing.precision, 0) else None
    if packing.number == "float" or sm < MIN_SM["int4"]:
        return None
    sizes = _RTX_BLOCKS if library_of(engine) is RTX else STANDARD_BLOCKS
    if packing.width == 4:
        return PackedLayout(4, sizes, beside)
    if packing.format == "mxfp4" and library_of(engine) is RTX and has_sparse_experts(engine):
        return PackedLayout(4, (32,), scale)
    # As two halves of 4 bits, unless padding its groups to a block would take as much as widening.
    return PackedLayout(8, sizes, 4 * scale) if (packing.group_size or 0) >= min(sizes) else None


def corrects_zero_points(engine: EngineSpec) -> bool:
    """Whether products have a second, for zero points. The low halves of 8-bit levels always have some."""
    packing, held = engine.checkpoint.packing, packed_layout(engine)
    return bool(packing and held and (not packing.symmetric or (held.bits == 8 and held.block_sizes)))


def max_sparse_batch(experts: Experts) -> int:
    """The most sequences that each read their own experts. That is twice the bytes of all, as taking both ways is."""
    return 2 * experts.count // experts.chosen


def has_sparse_experts(engine: EngineSpec) -> bool:
    """Whether every decode step reads only the chosen experts."""
    experts = engine.model.experts
    return bool(experts and experts.chosen < experts.count and engine.limits.slots <= max_sparse_batch(experts))


def dequantizes_experts(engine: EngineSpec) -> bool:
    """Whether a prompt's tokens go through floats of a layer's experts, in scratch memory."""
    return has_sparse_experts(engine) and uses_int4_blocks(engine)


def min_dense_moe_batch(engine: EngineSpec) -> int | None:
    """The first that widens no experts."""
    if not (engine.model.experts and dequantizes_experts(engine)):
        return None
    return max_sparse_batch(engine.model.experts) // engine.limits.max_beam_width + 1


def num_gathered_tokens(engine: EngineSpec) -> int:
    """How many of a step's tokens read only the experts that they chose.

    In int4 it is all of a decode step's or none, since the experts would be widened for the others.
    """
    if has_sparse_experts(engine):
        return decode_tokens(engine)
    experts = engine.model.experts
    return experts.count // experts.chosen if experts and not uses_int4_blocks(engine) else 0


def uses_int4_blocks(engine: EngineSpec) -> bool:
    held = packed_layout(engine)
    return bool(held.block_sizes if held else engine.quantization and engine.precision == "int4")
