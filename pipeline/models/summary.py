"""The sizes of an engine's whole model, as a plan states them."""

from pipeline.models.loaded_weights import whole_weight_bytes
from pipeline.models.sharding import shards
from pipeline.models.sizes import kv_value_bytes, rank_sizes
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Layout
from pipeline.spec.plan import SizeSummary


def summarize_sizes(engine: EngineSpec) -> SizeSummary:
    """Returns the sizes that one rank would have if it held the whole model."""
    (whole,) = shards(engine.model, Layout())
    rank = rank_sizes(engine, whole)
    windowed_values = rank.kv_values_per_token - rank.kv_values_by_window.get(None, 0)
    return SizeSummary(
        parameters=rank.model.total_weights,
        active_parameters=rank.model.active_weights,
        weight_bytes=whole_weight_bytes(engine),
        kv_bytes_per_token=rank.kv_values_per_token * kv_value_bytes(engine),
        windowed_kv_bytes_per_token=windowed_values * kv_value_bytes(engine),
        state_bytes_per_sequence=rank.state_bytes_per_sequence,
        is_guess=rank.model.is_guess,
    )
