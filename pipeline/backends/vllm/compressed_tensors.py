"""The compressed-tensors format, as we write it: which modules are quantized, their arrays, and the config.

The scheme depends only on the dtype and the model, so that one folder serves every device. The weights are symmetric,
since transformers drops the zero points of experts.
"""

import re
from typing import Any

import numpy as np

from pipeline.models.loaded_weights import is_quantized_in_groups
from pipeline.models.tensors import numpy_dtype
from pipeline.quant import QuantizedMatrix, pack_nibbles, quantize, quantize_fp8, to_signed_levels
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.sizes import DTYPE_BITS

# The modules that stay floats, as patterns that both vLLM's names and transformers' match from their start.
_FLOAT_MODULES = (
    r"(.*\.)?(lm_head|embed_out|output_layer|shared_head\.head|eh_proj)$",
    r".*\.(gate|router|shared_expert_gate)$",
    r"(.*\.)?(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|linear_attn|mtp)\..*",
)
_FLOAT_MODULE = re.compile("|".join(_FLOAT_MODULES))
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|word_embeddings)")
# The projections that have Llama's names. An architecture that no family describes may have no other matrices.
_USUAL_PROJECTION = re.compile(
    r".*\.layers\.\d+\.(self_attn\.(q|k|v|qkv|o)_proj"
    r"|(mlp|block_sparse_moe)\.((experts\.\d+|shared_experts?)\.)?((gate|up|gate_up|down)_proj|w[123]))"
)
_SCALE_DTYPE = "bfloat16"  # every dtype that vLLM computes in holds such a scale, so the levels fit it on any GPU


def is_quantized(module: str) -> bool:
    """Returns whether the matrix of the module with this name is quantized."""
    return not (_FLOAT_MODULE.match(module) or _EMBEDDING.fullmatch(module))


def is_usual_projection(module: str) -> bool:
    """Returns whether the name alone shows that the module is a linear layer of the decoder, stored as [out, in]."""
    return bool(_USUAL_PROJECTION.fullmatch(module))


def uses_groups(engine: EngineSpec) -> bool:
    """Returns whether only the weights are rounded, in groups. If not, they and the activations have a scale a row."""
    return is_quantized_in_groups(engine.precision, engine.model)


def quantize_matrix(weight: Array, engine: EngineSpec) -> QuantizedMatrix:
    """Returns an [out, in] matrix rounded by the engine's scheme."""
    quantization = engine.quantization
    assert quantization
    scale_type = numpy_dtype(_SCALE_DTYPE)
    if quantization.weights == "fp8":
        return quantize_fp8(weight, scale_type)
    group_size = quantization.group_size if uses_groups(engine) else weight.shape[1]
    if quantization.weights == "int8":
        return quantize(weight, 8, group_size, grid="positive", search=False, scale_type=scale_type)
    search = quantization.uses_scale_search(4)
    return quantize(weight, 4, group_size, grid="signed", search=search, scale_type=scale_type)


def module_arrays(module: str, weight: Array, engine: EngineSpec) -> dict[str, Array]:
    """Returns the arrays that store a module's quantized matrix, by name."""
    assert engine.folder
    matrix = quantize_matrix(weight, engine)
    levels = matrix.levels.reshape(weight.shape)
    if not uses_groups(engine):
        return {f"{module}.weight": to_signed_levels(levels, 8), f"{module}.weight_scale": matrix.scales}

    if engine.precision == "int4":
        levels = pack_nibbles(levels)
    return {
        f"{module}.weight_packed": np.ascontiguousarray(levels).view(np.int32),
        # transformers computes an expert in the dtype of its scales.
        f"{module}.weight_scale": matrix.scales.astype(numpy_dtype(engine.folder.dtype)),
        f"{module}.weight_shape": np.array(weight.shape, np.int64),
    }


def quantization_config(engine: EngineSpec) -> dict[str, Any]:
    """Returns `quantization_config` for config.json."""
    assert engine.quantization
    number_type = "float" if engine.precision == "fp8" else "int"
    number = {"type": number_type, "num_bits": int(DTYPE_BITS[engine.precision]), "symmetric": True}
    if uses_groups(engine):
        storage = "pack-quantized"
        weights = number | {"dynamic": False, "strategy": "group", "group_size": engine.quantization.group_size}
        activations = None
    else:
        storage = f"{number_type}-quantized"
        weights = number | {"dynamic": False, "strategy": "channel"}
        activations = number | {"dynamic": True, "strategy": "token"}

    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": storage}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage,
        "config_groups": {"group_0": scheme},
        "ignore": [f"re:{pattern}" for pattern in _FLOAT_MODULES],
    }
