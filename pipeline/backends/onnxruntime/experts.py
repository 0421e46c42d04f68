"""A mixture of experts in ONNX Runtime's MoE and QMoE operators, which read only the experts that are chosen."""

from typing import Any

import numpy as np

from pipeline.backends.onnxruntime.formats import quantize_weight
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.quant import QuantizedMatrix, pack_nibbles
from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Experts

_INT8_ACTIVATIONS = 4  # the accuracy level with fast kernels


def mixture(dialect: Dialect, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
    graph, quantization, packing = dialect.graph, dialect.engine.quantization, dialect.engine.checkpoint.packing
    _, hidden, width = proj.shape
    woven = np.arange(2 * width).reshape(2, width)[::-1].T.ravel()  # the activated row, then its partner
    fc, bits = fc.map(lambda rows: rows[:, woven]), packing.width if packing else 8
    if quantization:
        bits = 4 if quantization.weights == "int4" else 8
        # QMoE takes only whole groups. Channels of zeros add nothing to an expert's output.
        size = 1 if quantization.weights == "fp8" else quantization.group_size
        fc = _rounded(dialect, _lengthened(fc, 2 * (-width % size)), bits, quantization)
        proj = _rounded(dialect, proj, bits, quantization)
        if -hidden % size:
            x = graph.op("Pad", x, graph.constant([0] * 5 + [-hidden % size]))
    more_hidden = fc.shape[2] - hidden
    proj = _lengthened(proj, more_hidden)

    attributes: dict[str, Any] = {
        "k": how.chosen,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": how.alpha,
        "activation_beta": how.beta,
        "swiglu_limit": how.limit,
    }
    inputs = [x, graph.reshape(scores, -1, how.count)]
    if not (isinstance(fc.weight, QuantizedMatrix) and isinstance(proj.weight, QuantizedMatrix)):
        for each in (fc, proj):
            inputs += [_float(dialect, f"{each.name}.weight", np.asarray(each.weight)), _bias(dialect, each)]
        return graph.op("com.microsoft.MoE", *inputs, **attributes)

    *first, first_zeros = _stored(dialect, fc, fc.weight, bits)
    *second, second_zeros = _stored(dialect, proj, proj.weight, bits)
    inputs += [*first, *second, "", "", "", first_zeros, second_zeros]
    attributes |= {"expert_weight_bits": bits, "block_size": fc.weight.levels.shape[3]}
    x = graph.op("com.microsoft.QMoE", *inputs, accuracy_level=_INT8_ACTIVATIONS, out=None, **attributes)
    return graph.slice(x, 0, hidden, axis=2) if more_hidden else x


def _lengthened(experts: ExpertWeights, more: int) -> ExpertWeights:
    """With outputs that are zero."""
    return (
        experts.map(lambda rows: np.pad(rows, [(0, more * (axis == 1)) for axis in range(rows.ndim)]))
        if more
        else experts
    )


def _float(dialect: Dialect, name: str, array: Array) -> str:
    stored = dialect.graph.weight(name, array)
    return stored if array.dtype == dialect.dtype else dialect.graph.cast(stored, dialect.dtype)


def _bias(dialect: Dialect, experts: ExpertWeights) -> str:
    return "" if experts.bias is None else _float(dialect, f"{experts.name}.bias", experts.bias)


def _rounded(dialect: Dialect, experts: ExpertWeights, bits: int, how: Quantization) -> ExpertWeights:
    count, rows, columns = experts.shape
    rounded = quantize_weight(np.reshape(experts.weight, (-1, columns)), bits, how, dialect.engine.checkpoint.dtype)
    if how.weights == "fp8":  # a rehearsal, in float32
        return experts._replace(weight=rounded.dequantized().reshape(experts.shape))
    return experts._replace(weight=QuantizedMatrix(*(each.reshape(count, rows, *each.shape[1:]) for each in rounded)))


def _stored(dialect: Dialect, experts: ExpertWeights, weight: QuantizedMatrix, bits: int) -> list[str]:
    """The levels, scales, bias and zero points."""
    graph, (levels, scales, zeros), stored = dialect.graph, weight, pack_nibbles if bits == 4 else np.asarray
    offset = ((zeros != 2 ** (bits - 1)) & (scales != 0)).any()
    return [
        graph.weight(f"{experts.name}.levels", stored(levels.reshape(experts.shape))),
        graph.weight(f"{experts.name}.scales", scales),
        _bias(dialect, experts),
        graph.weight(f"{experts.name}.zero_points", stored(zeros)) if offset else "",
    ]
