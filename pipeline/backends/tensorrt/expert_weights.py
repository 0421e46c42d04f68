"""How one projection of all of a layer's experts is stored, and restored to floats in the graph."""

from typing import NamedTuple

import numpy as np

from pipeline.backends.tensorrt.formats import dequantizes_experts, quantize_weight
from pipeline.backends.tensorrt.matmul import as_held, int4_levels, shifts_of
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.quant import QuantizedMatrix, to_signed_levels
from pipeline.quant.packed import FP4_LEVELS
from pipeline.spec.base import Array

_INT8_STEP = 2.0**-7
# TensorRT has FP4 only from sm120, so a value is stored as its place among the 15, from -7 to 7. By signed level:
_FP4_PLACES = np.roll(np.searchsorted(np.unique(FP4_LEVELS), np.arange(256)) - 7, 128).astype(np.int8)


class Projection(NamedTuple):
    matrices: str  # [experts, in, out]
    bias: str | None  # [experts, 1, out]
    scales: str | None = None  # of the outputs, in the same shape
    padding: int = 0  # rows of zeros at the end of each matrix
    shifts: str | None = None  # what zero points come to, for each block's mean input: [experts, blocks, out]
    blocks: tuple[int, ...] = ()  # their number and size
    twice: bool = False  # the input is taken once for each half of 8-bit levels


def stored(dialect: Dialect, experts: ExpertWeights) -> Projection:
    graph, engine, name, (count, outputs, inputs) = dialect.graph, dialect.engine, experts.name, experts.shape
    bias = None if experts.bias is None else graph.weight(f"{name}.bias", experts.bias[:, None])

    def by_expert(rows: Array) -> Array:
        return rows.reshape(count, outputs, -1).swapaxes(1, 2)

    if isinstance(experts.weight, QuantizedMatrix):
        rows = QuantizedMatrix(*(each.reshape(count * outputs, *each.shape[2:]) for each in experts.weight))
        weight, bits = as_held(rows, engine, for_a_product=not dequantizes_experts(engine))
        padding, shifts = 0, shifts_of(weight, bits)
    elif how := engine.quantization:
        bits = 4 if how.weights == "int4" else 8
        weight = quantize_weight(experts.weight.reshape(-1, inputs), bits, how, engine.checkpoint.dtype)
        padding, shifts = weight.levels[0].size - inputs, None
    else:
        return Projection(graph.weight(f"{name}.weight", experts.weight.swapaxes(1, 2)), bias)

    signed, scales = by_expert(to_signed_levels(weight.levels, bits)), by_expert(weight.scales)
    blocks = weight.levels.shape[1:]
    if dequantizes_experts(engine):
        restored = _in_blocks(dialect, name, signed, scales, bits)
        if shifts is not None:
            offsets = graph.weight(f"{name}.offsets", (by_expert(shifts)[:, :, None] / blocks[1]).astype(dialect.dtype))
            restored = graph.op("Sub", restored, offsets)
        return Projection(graph.reshape(restored, *signed.shape), bias, padding=padding)
    if bits == 8:
        levels = graph.weight(f"{name}.levels", signed)
        matrices = graph.op("DequantizeLinear", levels, graph.constant(_INT8_STEP, dialect.dtype))
        by_output = graph.weight(f"{name}.scales", (scales / _INT8_STEP).astype(dialect.dtype))
    else:
        levels, by_block = int4_levels(graph, name, signed, signed.shape), graph.weight(f"{name}.scales", scales)
        matrices, by_output = graph.op("DequantizeLinear", levels, by_block, axis=1, block_size=blocks[1]), None
    shifted = None if shifts is None else graph.weight(f"{name}.shifts", by_expert(shifts))
    return Projection(matrices, bias, by_output, padding, shifted, blocks, twice=signed.shape[1] > inputs + padding)


def _in_blocks(dialect: Dialect, name: str, signed: Array, scales: Array, bits: int) -> str:
    """[experts, blocks, size, out], from levels that are stored as one tall matrix.

    TensorRT's int4 product lays its weights out anew, and the builder crashes if a Gather reads them as well.
    It does not take this form for one, and widens it instead.
    """
    graph, (count, blocks, outputs) = dialect.graph, scales.shape
    tall, shape = (count * signed.shape[1], outputs), (count, blocks, signed.shape[1] // blocks, outputs)
    if bits == 4:
        levels = int4_levels(graph, name, signed, tall)
        by_block = graph.weight(f"{name}.scales", scales.reshape(-1, outputs))
        return graph.reshape(graph.op("DequantizeLinear", levels, by_block, axis=0, block_size=shape[2]), *shape)
    if fp4 := dialect.engine.precision == "mxfp4":
        levels = int4_levels(graph, name, _FP4_PLACES[signed], tall)
    else:
        levels = graph.weight(f"{name}.levels", signed.reshape(tall))
    values = graph.reshape(graph.op("DequantizeLinear", levels, graph.constant(1, dialect.dtype)), *shape)
    by_block = graph.weight(f"{name}.scales", scales[:, :, None])
    return graph.op("Mul", _fp4_values(dialect, values) if fp4 else values, by_block)


def _fp4_values(dialect: Dialect, places: str) -> str:
    """Twice the values, which are then 1 apart up to place 4, 2 apart up to place 6, and then 4."""
    graph = dialect.graph

    def within(bound: int) -> str:
        low, high = (graph.constant(each, dialect.dtype) for each in (-bound, bound))
        return graph.op("Max", graph.op("Min", places, high), low)

    return graph.op("Sub", graph.op("Sub", dialect.scaled(places, 4), within(4)), dialect.scaled(within(6), 2))
