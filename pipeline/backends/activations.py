"""The memory of a step's activations, in an engine that we do not build ourselves and so cannot count exactly."""

from pipeline.models.sizes import RankSizes
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec


def activation_bytes(engine: EngineSpec, rank: RankSizes, num_tokens: int) -> int:
    """Returns the bytes that a rank's widest layer holds at once, in a step of so many tokens."""
    return FLOAT_BYTES[engine.checkpoint.dtype] * num_tokens * (8 * rank.model.hidden_size + 3 * rank.widest_mlp)
