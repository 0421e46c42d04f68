"""A mixture of experts in ONNX Runtime's MoE and QMoE operators, which read only the experts that are chosen."""

from typing import Any

import numpy as np

from pipeline.backends.onnxruntime.formats import INT8_ACCURACY_LEVEL, quantize_weight
from pipeline.graph.onnx.dialect import Dialect, ExpertWeights
from pipeline.quant import QuantizedMatrix, pack_nibbles
from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Experts


def moe_layer(dialect: Dialect, x: str, scores: str, spec: Experts, fc: ExpertWeights, proj: ExpertWeights) -> str:
    """Returns the weighted sum of each token's experts, from a MoE node, or a QMoE node if they are quantized."""
    graph = dialect.graph
    quantization = dialect.engine.quantization
    packing = dialect.engine.checkpoint.packing
    _, hidden_size, intermediate_size = proj.shape

    # The operators take fc's rows interleaved: each activated row, then its gate.
    interleaved = np.arange(2 * intermediate_size).reshape(2, intermediate_size)[::-1].T.ravel()
    fc = fc.map(lambda rows: rows[:, interleaved])

    bits = packing.width if packing else 8
    if quantization:
        bits = 4 if quantization.weights == "int4" else 8
        # QMoE takes only whole groups. Channels of zeros add nothing to an expert's output.
        group_size = 1 if quantization.weights == "fp8" else quantization.group_size
        fc = _pad_outputs(fc, 2 * (-intermediate_size % group_size))
        fc = _quantize(dialect, fc, bits, quantization)
        proj = _quantize(dialect, proj, bits, quantization)
        input_padding = -hidden_size % group_size
        if input_padding:
            x = graph.op("Pad", x, graph.constant([0] * 5 + [input_padding]))
    hidden_padding = fc.shape[2] - hidden_size
    proj = _pad_outputs(proj, hidden_padding)

    attributes: dict[str, Any] = {
        "k": spec.chosen,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": spec.alpha,
        "activation_beta": spec.beta,
        "swiglu_limit": spec.limit,
    }
    inputs = [x, graph.reshape(scores, -1, spec.count)]
    if not (isinstance(fc.weight, QuantizedMatrix) and isinstance(proj.weight, QuantizedMatrix)):
        for experts in (fc, proj):
            inputs.append(_add_floats(dialect, f"{experts.name}.weight", np.asarray(experts.weight)))
            inputs.append(_add_bias(dialect, experts))
        return graph.op("com.microsoft.MoE", *inputs, **attributes)

    *fc_inputs, fc_zero_points = _add_quantized(dialect, fc, fc.weight, bits)
    *proj_inputs, proj_zero_points = _add_quantized(dialect, proj, proj.weight, bits)
    inputs += [*fc_inputs, *proj_inputs, "", "", "", fc_zero_points, proj_zero_points]
    attributes |= {"expert_weight_bits": bits, "block_size": fc.weight.levels.shape[3]}
    output = graph.op("com.microsoft.QMoE", *inputs, accuracy_level=INT8_ACCURACY_LEVEL, out=None, **attributes)
    return graph.slice(output, 0, hidden_size, axis=2) if hidden_padding else output


def _pad_outputs(experts: ExpertWeights, num_zeros: int) -> ExpertWeights:
    """Returns the projection with `num_zeros` more outputs for each expert, all zero."""
    if not num_zeros:
        return experts

    def pad(rows: Array) -> Array:
        """Returns the array with zeros appended along its second axis."""
        widths = [(0, 0)] * rows.ndim
        widths[1] = (0, num_zeros)
        return np.pad(rows, widths)

    return experts.map(pad)


def _add_floats(dialect: Dialect, name: str, array: Array) -> str:
    """Adds the array to the graph as a weight, and returns it cast to the graph's dtype."""
    stored = dialect.graph.weight(name, array)
    return stored if array.dtype == dialect.dtype else dialect.graph.cast(stored, dialect.dtype)


def _add_bias(dialect: Dialect, experts: ExpertWeights) -> str:
    """Adds the experts' bias to the graph and returns its name. With no bias, returns "", ONNX's omitted input."""
    if experts.bias is None:
        return ""
    return _add_floats(dialect, f"{experts.name}.bias", experts.bias)


def _quantize(dialect: Dialect, experts: ExpertWeights, bits: int, quantization: Quantization) -> ExpertWeights:
    """Returns the projection with its weights rounded. FP8 is only simulated, so its weights stay in float32."""
    num_experts, num_rows, num_columns = experts.shape
    stacked = np.reshape(experts.weight, (-1, num_columns))
    rounded = quantize_weight(stacked, bits, quantization, dialect.engine.checkpoint.dtype)
    if quantization.weights == "fp8":
        return experts._replace(weight=rounded.dequantized().reshape(experts.shape))
    by_expert = (array.reshape(num_experts, num_rows, *array.shape[1:]) for array in rounded)
    return experts._replace(weight=QuantizedMatrix(*by_expert))


def _add_quantized(dialect: Dialect, experts: ExpertWeights, weight: QuantizedMatrix, bits: int) -> list[str]:
    """Adds a quantized projection to the graph, and returns QMoE's inputs: levels, scales, bias and zero points."""
    graph = dialect.graph
    levels, scales, zero_points = weight
    pack = pack_nibbles if bits == 4 else np.asarray
    is_asymmetric = ((zero_points != 2 ** (bits - 1)) & (scales != 0)).any()
    return [
        graph.weight(f"{experts.name}.levels", pack(levels.reshape(experts.shape))),
        graph.weight(f"{experts.name}.scales", scales),
        _add_bias(dialect, experts),
        graph.weight(f"{experts.name}.zero_points", pack(zero_points)) if is_asymmetric else "",
    ]
