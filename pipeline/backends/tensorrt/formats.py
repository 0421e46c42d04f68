"""The formats of weights that each library has kernels for, and on which GPUs."""

from pipeline.backends.tensorrt.library import RTX, library_of
from pipeline.backends.tensorrt.profiles import max_decode_tokens
from pipeline.models.tensors import FLOAT_BYTES, numpy_dtype
from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8
from pipeline.quant.packed import PackedLayout
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype
from pipeline.spec.model import Experts

MIN_SM = {"int4": 80, "fp8": 89}  # the oldest architecture with kernels for each precision
FLOAT32_MIN_SM = 80  # on an older GPU, TensorRT-RTX has no matrix product in float32
STANDARD_BLOCKS = (64, 128)  # the int4 block sizes that standard TensorRT takes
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
    """Returns how weights that were published quantized are stored, or None if they are dequantized.

    A matmul takes blocks only in int4. TensorRT-RTX builds other formats, but dequantizes every layer's into scratch.
    """
    packing = engine.checkpoint.packing
    if not packing:
        return None
    sm = engine.target.sm if engine.target else 0
    scale_bytes = FLOAT_BYTES[engine.checkpoint.dtype]
    group_bytes = scale_bytes if packing.symmetric else 2 * scale_bytes
    if packing.width == 8 and packing.group_size is None:
        return PackedLayout(8, (), group_bytes) if sm >= MIN_SM.get(packing.precision, 0) else None
    if packing.number == "float" or sm < MIN_SM["int4"]:
        return None

    is_rtx = library_of(engine) is RTX
    block_sizes = _RTX_BLOCKS if is_rtx else STANDARD_BLOCKS
    if packing.width == 4:
        return PackedLayout(4, block_sizes, group_bytes)
    if packing.format == "mxfp4" and is_rtx and has_sparse_experts(engine):
        return PackedLayout(4, (32,), scale_bytes)
    if (packing.group_size or 0) < min(block_sizes):  # padding its groups would take as much as dequantizing
        return None
    return PackedLayout(8, block_sizes, 4 * scale_bytes)  # as two halves of 4 bits


def corrects_zero_points(engine: EngineSpec) -> bool:
    """Returns whether a quantized matmul is followed by a second one, which corrects for the zero points.

    8-bit levels that are split into two 4-bit halves need that even if symmetric: the low half's zero is then 0.
    """
    packing = engine.checkpoint.packing
    layout = packed_layout(engine)
    if not (packing and layout):
        return False
    is_split_in_halves = layout.bits == 8 and bool(layout.block_sizes)
    return not packing.symmetric or is_split_in_halves


def max_sparse_batch(experts: Experts) -> int:
    """Returns the largest batch in which each sequence reads only its chosen experts.

    Such a batch reads twice the bytes of all the experts, as does a step that takes both the sparse and the dense path.
    """
    return 2 * experts.count // experts.chosen


def has_sparse_experts(engine: EngineSpec) -> bool:
    """Returns whether every decode step reads only the chosen experts."""
    experts = engine.model.experts
    return bool(experts and experts.chosen < experts.count and engine.limits.slots <= max_sparse_batch(experts))


def dequantizes_experts(engine: EngineSpec) -> bool:
    """Returns whether a prefill dequantizes a layer's experts into scratch memory."""
    return has_sparse_experts(engine) and uses_int4_blocks(engine)


def min_dense_moe_batch(engine: EngineSpec) -> int | None:
    """Returns the smallest batch size at which no experts are dequantized, or None if this engine dequantizes none."""
    if not (engine.model.experts and dequantizes_experts(engine)):
        return None
    return max_sparse_batch(engine.model.experts) // engine.limits.max_beam_width + 1


def num_gathered_tokens(engine: EngineSpec) -> int:
    """Returns how many of a step's tokens read only the experts that they chose.

    In int4 it is all of a decode step's or none, since the experts would be dequantized for the others.
    """
    if has_sparse_experts(engine):
        return max_decode_tokens(engine)
    experts = engine.model.experts
    if not experts or uses_int4_blocks(engine):
        return 0
    return experts.count // experts.chosen


def uses_int4_blocks(engine: EngineSpec) -> bool:
    """Returns whether the weights are stored as blocks of 4-bit levels."""
    layout = packed_layout(engine)
    if layout:
        return bool(layout.block_sizes)
    return bool(engine.quantization and engine.precision == "int4")
