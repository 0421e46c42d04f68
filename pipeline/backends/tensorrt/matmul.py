"""A publisher's levels as TensorRT takes them: in blocks only at 4 bits, with positive scales and no zero points."""

import numpy as np
import onnx

from pipeline.graph.onnx.builder import OnnxGraph
from pipeline.graph.onnx.dialect import Dialect
from pipeline.models.tensors import numpy_dtype
from pipeline.quant import QuantizedMatrix, pack_nibbles, split_into_nibbles, with_positive_scales
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array


def as_held(weight: QuantizedMatrix, engine: EngineSpec, for_a_product: bool = True) -> tuple[QuantizedMatrix, int]:
    """With the bits that its levels then have."""
    packing = engine.checkpoint.packing
    assert packing, "only a publisher's levels come here"
    bits = packing.width
    if bits == 8 and packing.group_size and for_a_product:
        weight, bits = split_into_nibbles(weight), 4
    return with_positive_scales(weight, bits, numpy_dtype(engine.checkpoint.dtype)), bits


def shifts_of(weight: QuantizedMatrix, bits: int) -> Array | None:
    """What the zero points take from a product, for each block's mean input. None if they are the middle level."""
    offsets = weight.zero_points.astype(np.float32) - 2 ** (bits - 1)
    if weight.levels.dtype != np.uint8 or not offsets.any():
        return None
    shifts: Array = (weight.levels.shape[2] * offsets * weight.scales).astype(weight.scales.dtype)
    return shifts


def int4_levels(graph: OnnxGraph, name: str, signed: Array, shape: tuple[int, ...]) -> str:
    return graph.packed(f"{name}.levels", pack_nibbles(signed.view(np.uint8) & 15), onnx.TensorProto.INT4, shape)


def block_means(graph: OnnxGraph, x: str, blocks: int, size: int) -> str:
    """A sum could overflow float16."""
    return graph.op("ReduceMean", graph.reshape(x, 0, 0, blocks, size), graph.constant([3]), keepdims=0)


def dot_in_place(dialect: Dialect, left: str, right: str, axis: int) -> str:
    """In float32, keeping the axis. It shares no reads among tokens, so it suits only a few.

    TensorRT copies a MatMul's operand if it is gathered, or is the KV cache. It fuses this into one kernel with
    whatever gathers and dequantizes the operand.
    """
    graph = dialect.graph
    return graph.op(
        "ReduceSum", graph.op("Mul", dialect.to_float32(left), dialect.to_float32(right)), graph.constant([axis])
    )
