"""How an engine stores its weights. Planning reads this module, so it imports no compiler.

A matrix is cut into panels of `PANEL_WIDTH` outputs, and a panel is stored in the order that a tile reads it:

    float32, float16   [inputs, 32 outputs]
    bfloat16           [inputs, 16, 2]: word j has output j in its low half, and output 16 + j in its high half
    bfloat12           [inputs / 4, 3, 16, 2]: the same weights in 12 bits, as `bfloat12` describes
    int8               [inputs / 4, 32 outputs, 4 inputs]
    int4               [inputs / 4, 16, 4 inputs]: a byte has output j in its low nibble, and 16 + j in its high one

The scales of integers are stored as a float panel with an input for each group, and zero points as [groups, 32].
The layout is the same for every processor.
"""

from typing import Literal

import numpy as np

from pipeline.backends.numba.sizes import PANEL_WIDTH
from pipeline.models.tensors import numpy_dtype
from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8
from pipeline.quant.packed import PackedLayout
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype, Frozen
from pipeline.spec.sizes import DTYPE_BITS

WEIGHTS_FILE = "weights.bin"
INDEX_FILE = "weights.json"
INPUTS_PER_DOT = 4  # the processors' integer dot products sum four bytes into each lane
MAX_BLOCK_SIZE = 32  # activations have a scale for this many inputs, even where a group of weights has more
SCALE_DTYPE: Dtype = "bfloat16"  # for the weights that we round. float16 has too little range for small weights
GROUP_SIZES = (256, 128, 64, 32, 16)
_PUBLISHED_GROUP_BYTES = 3  # a scale of 16 bits, as publishers nearly always have, and a zero point

IntegerDtype = Literal["int8", "int4"]


class PanelFormat(Frozen, frozen=True):
    """How a panel's numbers are stored. Each format has a product function of its own."""

    dtype: Dtype | Literal["bfloat12"] | IntegerDtype
    block_size: int = 1  # the inputs that a tile takes at a time. Integers' products are scaled after each block
    scale_dtype: Dtype | None = None
    has_zero_points: bool = False  # without them, the middle level is zero

    @property
    def bits(self) -> int:
        return 12 if self.dtype == "bfloat12" else DTYPE_BITS[self.dtype]

    @property
    def is_integer(self) -> bool:
        return self.dtype in ("int8", "int4")

    def panel_bytes(self, num_inputs: int) -> int:
        """Returns the bytes of a panel's weights or levels for so many inputs."""
        return PANEL_WIDTH * num_inputs * self.bits // 8


BFLOAT12 = PanelFormat("bfloat12", block_size=4, scale_dtype="bfloat16")


class StoredArray(Frozen, frozen=True):
    """Where an array is in the weights' file."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


class StoredRows(Frozen, frozen=True):
    """Neighbouring rows of a matrix that have one format. The arrays have a row for each panel of each expert."""

    format: PanelFormat
    num_rows: int  # of each expert, without the last panel's padding
    depth: int  # the inputs, with the last block's padding
    weights: StoredArray
    bias: StoredArray | None = None
    group_size: int = 1
    scales: StoredArray | None = None
    zero_points: StoredArray | None = None
    order: StoredArray | None = None  # the input of each column, if the publisher's groups are not adjacent
    # These two are for bfloat12. Panel p has the outliers from outlier_starts[p] up to outlier_starts[p + 1].
    outliers: StoredArray | None = None
    outlier_starts: StoredArray | None = None


class WeightIndex(Frozen, frozen=True):
    """The contents of a rank's weights' file, by the checkpoint's names."""

    matrices: dict[str, list[StoredRows]]  # by module. A gated MLP's `fc` has the gate's rows before its own
    tensors: dict[str, StoredArray]  # norms, sinks and embeddings


def quantize_weight(weight: Array, bits: int, quantization: Quantization, dtype: Dtype) -> QuantizedMatrix:
    """Returns the matrix rounded in groups, or to FP8. The scales' type does not depend on `dtype`."""
    if quantization.weights == "fp8":
        return quantize_fp8(weight, np.float32)
    search = quantization.uses_scale_search(bits)
    grid: Literal["offset", "signed"] = "offset" if search else "signed"
    scale_type = numpy_dtype(SCALE_DTYPE)
    return quantize(weight, bits, quantization.group_size, grid=grid, search=search, scale_type=scale_type)


def rounded_format(quantization: Quantization, bits: int) -> PanelFormat:
    """Returns the format of a matrix that `quantize_weight` rounded to integers of `bits` bits."""
    return integer_format(bits, quantization.group_size, SCALE_DTYPE, quantization.uses_scale_search(bits))


def integer_format(bits: int, group_size: int, scale_dtype: Dtype, has_zero_points: bool) -> PanelFormat:
    """Returns the format of levels that have `bits` bits, in groups of this size."""
    dtype: IntegerDtype = "int4" if bits == 4 else "int8"
    return PanelFormat(dtype, min(group_size, MAX_BLOCK_SIZE), scale_dtype, has_zero_points)


def packed_layout(engine: EngineSpec) -> PackedLayout | None:
    """Returns how weights that were published as integers are stored, or None for floats and for FP8."""
    packing = engine.checkpoint.packing
    if not packing or packing.number != "int":
        return None
    return PackedLayout(packing.width, GROUP_SIZES, _PUBLISHED_GROUP_BYTES)
