"""A mixture of experts in ONNX Runtime's MoE and QMoE operators, which read only the experts that are chosen."""

from typing import Any

import numpy as np

from pipeline.backends.onnxruntime import quantized
from pipeline.graph.dialect import Dialect, ExpertWeights
from pipeline.quant import pack_nibbles
from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Experts

_INT8_ACTIVATIONS = 4  # the accuracy level with fast kernels


def mixture(dialect: Dialect, x: str, scores: str, how: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
    graph, quantization = dialect.graph, dialect.engine.quantization
    _, hidden, width = proj.weight.shape
    # QMoE takes only whole groups. Channels of zeros add nothing to an expert's output.
    more_hidden, more_width = (-size % quantization.group_size if quantization else 0 for size in (hidden, width))
    woven = np.arange(2 * width).reshape(2, width)[::-1].T.ravel()  # the activated row, then its partner
    fc = _arranged(fc, woven, 2 * more_width, more_hidden)
    proj = _arranged(proj, slice(None), more_hidden, more_width)
    if more_hidden:
        x = graph.op("Pad", x, graph.constant([0] * 5 + [more_hidden]))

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
    if not quantization:
        for each in (fc, proj):
            inputs += [_float(dialect, f"{each.name}.weight", each.weight), _bias(dialect, each)]
        return graph.op("com.microsoft.MoE", *inputs, **attributes)

    bits = 8 if quantization.weights == "int8" else 4
    (*first, first_zeros), (*second, second_zeros) = (
        _rounded(dialect, each, bits, quantization) for each in (fc, proj)
    )
    inputs += [*first, *second, "", "", "", first_zeros, second_zeros]
    attributes |= {"expert_weight_bits": bits, "block_size": quantization.group_size}
    x = graph.op("com.microsoft.QMoE", *inputs, accuracy_level=_INT8_ACTIVATIONS, out=None, **attributes)
    return graph.slice(x, 0, hidden, axis=2) if more_hidden else x


def _arranged(experts: ExpertWeights, rows: slice | Array, more_rows: int, more_columns: int) -> ExpertWeights:
    padding = ((0, 0), (0, more_rows), (0, more_columns))
    weight, bias = experts.weight[:, rows], experts.bias
    return experts._replace(
        weight=np.pad(weight, padding) if more_rows or more_columns else weight,
        bias=None if bias is None else np.pad(bias[:, rows], padding[:2]),
    )


def _float(dialect: Dialect, name: str, array: Array) -> str:
    stored = dialect.graph.weight(name, array)
    return stored if array.dtype == dialect.dtype else dialect.graph.cast(stored, dialect.dtype)


def _bias(dialect: Dialect, experts: ExpertWeights) -> str:
    return "" if experts.bias is None else _float(dialect, f"{experts.name}.bias", experts.bias)


def _rounded(dialect: Dialect, experts: ExpertWeights, bits: int, how: Quantization) -> list[str]:
    """The levels, scales, bias and zero points."""
    graph, (count, rows, columns) = dialect.graph, experts.weight.shape
    rounded = quantized(experts.weight.reshape(-1, columns), bits, how, dialect.engine.checkpoint.dtype)
    levels, scales, zeros = (each.reshape(count, rows, -1) for each in rounded)
    return [
        graph.weight(f"{experts.name}.levels", pack_nibbles(levels) if bits == 4 else levels),
        graph.weight(f"{experts.name}.scales", scales),
        _bias(dialect, experts),
        graph.weight(f"{experts.name}.zero_points", pack_nibbles(zeros)) if how.searches(bits) else "",
    ]
