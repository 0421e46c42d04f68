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
    if packing.width == 4:
        return Holding(4, sizes, beside)
    # As two halves of 4 bits, unless padding its groups to a block would take as much as widening.
    return Holding(8, sizes, 4 * scale) if (packing.group_size or 0) >= min(sizes) else None


def has_shifts(engine: EngineSpec) -> bool:
    """Whether products have a second, for zero points. The low halves of 8-bit levels always have some."""
    packing, held = engine.checkpoint.packing, holding(engine)
    return bool(packing and held and (not packing.symmetric or (held.bits == 8 and held.block_sizes)))


def gathered_tokens(engine: EngineSpec) -> int:
    """How many of a step's tokens get a copy of their experts. A copy moves the weights three times.

    In int4 none does: a copy is widened to four times the size, and the builder crashes on both ways together.
    """
    in_int4 = held.block_sizes if (held := holding(engine)) else engine.quantization and engine.precision == "int4"
    if not (experts := engine.model.experts) or in_int4:
        return 0
    return max(1, min(engine.limits.slots, experts.count // (3 * experts.chosen)))
