"""The formats of weights that each library has kernels for, and on which GPUs."""

from pipeline.backends.tensorrt.library import RTX, library_of
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.quant.packed import Holding
from pipeline.spec.artifacts import EngineSpec

LEAST_SM = {"int4": 80, "fp8": 89}
STANDARD_BLOCKS = (64, 128)
_RTX_BLOCKS = (32, *STANDARD_BLOCKS)


def holding(engine: EngineSpec) -> Holding | None:
    """Only int4 may be in blocks. TensorRT-RTX builds others, but widens those of every layer into its scratch."""
    if not (packing := engine.checkpoint.packing):
        return None
    sm, scale = engine.target.sm if engine.target else 0, FLOAT_BYTES[engine.checkpoint.dtype]
    beside = scale * (1 if packing.symmetric else 2)
    if packing.width == 8 and packing.group_size is None:
        return Holding(8, (), beside) if sm >= LEAST_SM.get(packing.precision, 0) else None
    if packing.number == "float" or sm < LEAST_SM["int4"]:
        return None
    sizes = _RTX_BLOCKS if library_of(engine) is RTX else STANDARD_BLOCKS
    return Holding(4, sizes, beside) if packing.width == 4 else Holding(8, sizes, 4 * scale)  # as two halves
