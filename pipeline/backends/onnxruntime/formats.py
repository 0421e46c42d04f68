"""How a CPU engine stores its tensors. Planning reads this module, so it does not import ONNX Runtime."""

import numpy as np

from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8
from pipeline.quant.packed import PackedLayout
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype

EMBEDDING_FILE = "embedding.bin"  # holds the embedding's rows with no header, in the checkpoint's dtype
# The names of a residual that waits for an all-reduce. Each piece of the graph reads one and writes the other.
CARRIED = ("carried_0", "carried_1")
# The bytes beside each group of quantized weights: its scale as stored and as packed, its sum, and its zero point.
GROUP_OVERHEAD_BYTES = 13
# The accuracy level of MatMulNBits and QMoE that has fast kernels. MatMulNBits' exact level is 40 times slower.
INT8_ACCURACY_LEVEL = 4
_BLOCK_SIZES = (128, 64, 32, 16)


def fused_head_size(engine: EngineSpec) -> int:
    """Returns the head size, padded to what GroupQueryAttention takes: a multiple of 8, or of 16 with rotary."""
    multiple = 16 if engine.model.rope else 8
    return -(-engine.model.head_size // multiple) * multiple


def packed_layout(engine: EngineSpec) -> PackedLayout | None:
    """Returns how weights that were published as integers are stored, or None for floats and for FP8.

    FP8 is dequantized, since MatMulNBits has no kernel for it.
    """
    packing = engine.checkpoint.packing
    if not packing or packing.number != "int":
        return None
    return PackedLayout(packing.width, _BLOCK_SIZES, GROUP_OVERHEAD_BYTES)


def quantize_weight(weight: Array, bits: int, quantization: Quantization, dtype: Dtype) -> QuantizedMatrix:
    """Returns the matrix rounded in groups, or to FP8. The scales are float32, so `dtype` is unused."""
    if quantization.weights == "fp8":
        return quantize_fp8(weight, np.float32)
    search = quantization.uses_scale_search(bits)
    return quantize(weight, bits, quantization.group_size, grid="offset" if search else "signed", search=search)
