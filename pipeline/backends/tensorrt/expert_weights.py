"""Stores one projection of all of a layer's experts in the graph, with the nodes that dequantize it."""

from typing import NamedTuple

import numpy as np

from pipeline.backends.tensorrt.formats import dequantizes_experts, quantize_weight
from pipeline.backends.tensorrt.matmul import add_int4_levels, to_tensorrt_levels, zero_point_shifts
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.quant import QuantizedMatrix, to_signed_levels
from pipeline.quant.packed import FP4_LEVELS
from pipeline.spec.base import Array

_INT8_STEP = 2.0**-7
# Maps a signed level to its index among the 15 FP4 values, from -7 to 7. TensorRT has FP4 itself only from sm120.
_FP4_INDICES = np.roll(np.searchsorted(np.unique(FP4_LEVELS), np.arange(256)) - 7, 128).astype(np.int8)


class ExpertProjection(NamedTuple):
    """The names of one projection's values in the graph, and what its input needs before the matmul."""

    matrices: str  # [experts, in, out]
    bias: str | None  # [experts, 1, out]
    scales: str | None = None  # the outputs' scales, in the same shape as the bias
    padding: int = 0  # rows of zeros at the end of each matrix
    shifts: str | None = None  # what the zero points subtract for each block's mean input: [experts, blocks, out]
    block_shape: tuple[int, ...] = ()  # the number of blocks, and their size
    repeats_input: bool = False  # the input is taken once for each half of 8-bit levels


def add_projection(dialect: Dialect, experts: ExpertWeights) -> ExpertProjection:
    """Adds the projection's weights to the graph, quantized as the engine asks, and returns their names."""
    graph = dialect.graph
    engine = dialect.engine
    name = experts.name
    num_experts, num_outputs, num_inputs = experts.shape
    bias = None if experts.bias is None else graph.weight(f"{name}.bias", experts.bias[:, None])

    def by_expert(rows: Array) -> Array:
        """Returns the stacked rows of all the experts as [experts, in, out]."""
        return rows.reshape(num_experts, num_outputs, -1).swapaxes(1, 2)

    padding = 0
    shifts = None
    if isinstance(experts.weight, QuantizedMatrix):
        stacked = (array.reshape(num_experts * num_outputs, *array.shape[2:]) for array in experts.weight)
        weight, bits = to_tensorrt_levels(QuantizedMatrix(*stacked), engine, for_matmul=not dequantizes_experts(engine))
        shifts = zero_point_shifts(weight, bits)
    elif engine.quantization:
        bits = 4 if engine.quantization.weights == "int4" else 8
        floats = experts.weight.reshape(-1, num_inputs)
        weight = quantize_weight(floats, bits, engine.quantization, engine.checkpoint.dtype)
        padding = weight.levels[0].size - num_inputs
    else:
        return ExpertProjection(graph.weight(f"{name}.weight", experts.weight.swapaxes(1, 2)), bias)

    levels = by_expert(to_signed_levels(weight.levels, bits))
    scales = by_expert(weight.scales)
    block_shape = weight.levels.shape[1:]
    block_size = block_shape[1]
    if dequantizes_experts(engine):
        blocks = _dequantize_blocks(dialect, name, levels, scales, bits)
        if shifts is not None:
            offsets = (by_expert(shifts)[:, :, None] / block_size).astype(dialect.dtype)
            blocks = graph.op("Sub", blocks, graph.weight(f"{name}.offsets", offsets))
        return ExpertProjection(graph.reshape(blocks, *levels.shape), bias, padding=padding)

    output_scales = None
    if bits == 8:
        stored_levels = graph.weight(f"{name}.levels", levels)
        matrices = graph.op("DequantizeLinear", stored_levels, graph.constant(_INT8_STEP, dialect.dtype))
        output_scales = graph.weight(f"{name}.scales", (scales / _INT8_STEP).astype(dialect.dtype))
    else:
        stored_levels = add_int4_levels(graph, name, levels, levels.shape)
        block_scales = graph.weight(f"{name}.scales", scales)
        matrices = graph.op("DequantizeLinear", stored_levels, block_scales, axis=1, block_size=block_size)
    stored_shifts = None if shifts is None else graph.weight(f"{name}.shifts", by_expert(shifts))
    repeats_input = levels.shape[1] > num_inputs + padding
    return ExpertProjection(matrices, bias, output_scales, padding, stored_shifts, block_shape, repeats_input)


def _dequantize_blocks(dialect: Dialect, name: str, levels: Array, scales: Array, bits: int) -> str:
    """Stores the signed levels as one tall matrix, and returns its floats as [experts, blocks, block size, out].

    TensorRT's int4 matmul lays its weights out anew, and the builder crashes if a Gather reads them as well.
    TensorRT does not recognize this form as such a matmul, and dequantizes it instead.
    """
    graph = dialect.graph
    num_experts, num_blocks, num_outputs = scales.shape
    block_size = levels.shape[1] // num_blocks
    tall_shape = (num_experts * levels.shape[1], num_outputs)
    shape = (num_experts, num_blocks, block_size, num_outputs)
    if bits == 4:
        stored_levels = add_int4_levels(graph, name, levels, tall_shape)
        stored_scales = graph.weight(f"{name}.scales", scales.reshape(-1, num_outputs))
        floats = graph.op("DequantizeLinear", stored_levels, stored_scales, axis=0, block_size=block_size)
        return graph.reshape(floats, *shape)

    is_fp4 = dialect.engine.precision == "mxfp4"
    if is_fp4:
        stored_levels = add_int4_levels(graph, name, _FP4_INDICES[levels], tall_shape)
    else:
        stored_levels = graph.weight(f"{name}.levels", levels.reshape(tall_shape))
    floats = graph.op("DequantizeLinear", stored_levels, graph.constant(1, dialect.dtype))
    unscaled = graph.reshape(floats, *shape)
    stored_scales = graph.weight(f"{name}.scales", scales[:, :, None])
    if is_fp4:
        unscaled = _fp4_values(dialect, unscaled)
    return graph.op("Mul", unscaled, stored_scales)


def _fp4_values(dialect: Dialect, indices: str) -> str:
    """Returns twice the FP4 value of each index. Those are 1 apart up to index 4, 2 apart up to 6, and then 4."""
    graph = dialect.graph
    values = graph.op("Sub", dialect.scaled(indices, 4), _clamp(dialect, indices, 4))
    return graph.op("Sub", values, dialect.scaled(_clamp(dialect, indices, 6), 2))


def _clamp(dialect: Dialect, x: str, bound: int) -> str:
    """Returns x clamped between -bound and bound."""
    graph = dialect.graph
    low = graph.constant(-bound, dialect.dtype)
    high = graph.constant(bound, dialect.dtype)
    return graph.op("Max", graph.op("Min", x, high), low)
