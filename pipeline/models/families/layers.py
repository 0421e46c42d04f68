"""What a config says of its layers: which have a sliding window, and which have experts."""

from collections.abc import Callable
from typing import Literal

from pipeline.errors import Refused
from pipeline.models.fields import MAX_EXPERTS, RESTORE_ADVICE, Fields
from pipeline.spec.base import Positive
from pipeline.spec.model import Experts, ModelSpec

# How transformers 5 holds experts, and saves them with save_original_format=False.
STACKED_EXPERTS = {"mlp.experts.gate_up_proj": "fc gate", "mlp.experts.down_proj": "proj"}


def separate_experts(block: str, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
    """Returns `Naming.experts` for experts that each have three modules of their own, as quantizers save them.

    `block` is the published name of the MLP. `names` are those of our fc, gate and proj.
    """
    return {f"{block}.experts.{{}}.{name}": part for name, part in zip(names, ("fc", "gate", "proj"), strict=True)}


def read_window(fields: Fields) -> int | None:
    """Returns the config's sliding window in tokens, or None if it has none."""
    window: int | None = fields.get("sliding_window", Positive, None)
    return window


def read_window_if_enabled(fields: Fields) -> int | None:
    """Returns the sliding window of a family in which `use_sliding_window` turns it on, or None if it is off."""
    fields.ignore("sliding_window", "max_window_layers")
    return read_window(fields) if fields.flag("use_sliding_window", False) else None


def same_window_in_all_layers(window: int | None, model: ModelSpec) -> tuple[int | None, ...]:
    """Returns `ModelSpec.windows` for a model whose layers all have this window, or () if there is no window."""
    return (window,) * model.num_layers if window else ()


def read_layer_windows(
    fields: Fields, window: int | None, model: ModelSpec, slides_by_default: Callable[[int], bool]
) -> tuple[int | None, ...]:
    """Returns each layer's window from `layer_types`, or () if no layer has one.

    Without that field, `slides_by_default` says whether the layer with a given index has the window.
    """
    default_types = [
        "sliding_attention" if window and slides_by_default(layer) else "full_attention"
        for layer in range(model.num_layers)
    ]
    layer_types = fields.get("layer_types", list[Literal["full_attention", "sliding_attention"]], default_types)
    if len(layer_types) != model.num_layers or ("sliding_attention" in layer_types and not window):
        raise fields.invalid("layer_types", "one for each layer, and sliding only with a sliding_window in use")

    windows = tuple(window if layer_type == "sliding_attention" else None for layer_type in layer_types)
    return windows if any(windows) else ()


def read_experts(fields: Fields, model: ModelSpec, default_count: int) -> Experts:
    """Returns how many experts a layer has, and how many of them a token chooses.

    Raises Refused if either number is too large, and Unconvertible unless the activation is silu.
    """
    count = fields.size("num_local_experts", fields.size("num_experts", default_count))  # transformers takes either
    fields.require(num_experts=count)
    if count * model.num_layers > MAX_EXPERTS:  # planning lists every tensor
        raise Refused(
            f"{fields.where} gives {count:,} experts in each of {model.num_layers:,} layers, and the limit is "
            f"{MAX_EXPERTS:,} in all. {RESTORE_ADVICE}."
        )

    chosen = fields.size("num_experts_per_tok")
    if chosen > count:
        raise fields.invalid("num_experts_per_tok", f"at most the {count} experts")
    if model.activation != "silu":
        raise fields.unsupported("hidden_act", "silu, in a mixture of experts")
    return Experts(count, chosen)
