"""Parts of matmuls, in the forms that TensorRT needs.

TensorRT takes quantized weights in blocks only at 4 bits, and only with positive scales and no zero points.
"""

import numpy as np
import onnx

from pipeline.graph.onnx.builder import OnnxGraph
from pipeline.graph.onnx.dialect import Dialect
from pipeline.models.tensors import numpy_dtype
from pipeline.quant import QuantizedMatrix, pack_nibbles, split_into_nibbles, with_positive_scales
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array


def to_tensorrt_levels(
    weight: QuantizedMatrix, engine: EngineSpec, *, for_matmul: bool = True
) -> tuple[QuantizedMatrix, int]:
    """Returns a published weight with positive scales, and the bits that its levels then have.

    For a matmul, 8-bit levels in groups are split into two 4-bit halves.
    """
    packing = engine.checkpoint.packing
    assert packing, "only weights that were published quantized come here"
    bits = packing.width
    if bits == 8 and packing.group_size and for_matmul:
        weight = split_into_nibbles(weight)
        bits = 4
    return with_positive_scales(weight, bits, numpy_dtype(engine.checkpoint.dtype)), bits


def zero_point_shifts(weight: QuantizedMatrix, bits: int) -> Array | None:
    """Returns what the zero points subtract for each block's mean input, or None for FP8 or symmetric levels."""
    offsets = weight.zero_points.astype(np.float32) - 2 ** (bits - 1)
    if weight.levels.dtype != np.uint8 or not offsets.any():
        return None
    shifts: Array = (weight.levels.shape[2] * offsets * weight.scales).astype(weight.scales.dtype)
    return shifts


def add_int4_levels(graph: OnnxGraph, name: str, signed_levels: Array, shape: tuple[int, ...]) -> str:
    """Adds the levels to the graph as an INT4 weight of this shape, and returns its name."""
    nibbles = pack_nibbles(signed_levels.view(np.uint8) & 15)
    return graph.packed(f"{name}.levels", nibbles, onnx.TensorProto.INT4, shape)


def block_means(graph: OnnxGraph, x: str, num_blocks: int, block_size: int) -> str:
    """Returns the mean of each block of x's channels. A sum could overflow float16."""
    blocks = graph.reshape(x, 0, 0, num_blocks, block_size)
    return graph.op("ReduceMean", blocks, graph.constant([3]), keepdims=0)


def dot_in_place(dialect: Dialect, left: str, right: str, axis: int) -> str:
    """Returns the float32 dot product along `axis`, which stays with size 1. Neither operand is copied.

    TensorRT copies a MatMul's operand if it is gathered, or is the KV cache. It fuses this form into one kernel with
    whatever gathers and dequantizes the operand. Tokens share no reads, so this suits only a few.
    """
    graph = dialect.graph
    products = graph.op("Mul", dialect.to_float32(left), dialect.to_float32(right))
    return graph.op("ReduceSum", products, graph.constant([axis]))
