"""What a config says of its layers: which have a sliding window, and which have experts."""

from collections.abc import Callable
from typing import Literal

from pipeline.errors import Refused
from pipeline.models.fields import MAX_EXPERTS, Fields
from pipeline.spec.base import Positive
from pipeline.spec.model import Experts, ModelSpec

# How transformers 5 holds experts, and saves them with save_original_format=False.
STACKED_EXPERTS = {"mlp.experts.gate_up_proj": "fc gate", "mlp.experts.down_proj": "proj"}


def separate_experts(block: str, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
    """Returns the naming of experts that each have three modules of their own, as quantizers need them to."""
    return {f"{block}.experts.{{}}.{name}": part for name, part in zip(names, ("fc", "gate", "proj"), strict=True)}


def window(fields: Fields) -> int | None:
    size: int | None = fields.get("sliding_window", Positive, None)
    return size


def optional_window(fields: Fields) -> int | None:
    fields.ignore("sliding_window", "max_window_layers")
    return window(fields) if fields.flag("use_sliding_window", False) else None


def everywhere(size: int | None, model: ModelSpec) -> tuple[int | None, ...]:
    return (size,) * model.num_layers if size else ()


def by_type(
    fields: Fields, size: int | None, model: ModelSpec, slides: Callable[[int], bool]
) -> tuple[int | None, ...]:
    """Each layer's window. `slides` is the family's pattern, for a config without layer_types."""
    implied = ["sliding_attention" if size and slides(i) else "full_attention" for i in range(model.num_layers)]
    kinds = fields.get("layer_types", list[Literal["full_attention", "sliding_attention"]], implied)
    if len(kinds) != model.num_layers or ("sliding_attention" in kinds and not size):
        raise fields.invalid("layer_types", "one for each layer, and sliding only with a sliding_window in use")
    windows = tuple(size if kind == "sliding_attention" else None for kind in kinds)
    return windows if any(windows) else ()


def experts(fields: Fields, model: ModelSpec, usual_count: int) -> Experts:
    """transformers takes either name for their number."""
    count = fields.size("num_local_experts", fields.size("num_experts", usual_count))
    fields.require(num_experts=count)
    if count * model.num_layers > MAX_EXPERTS:  # planning lists every tensor
        raise Refused(
            f"{fields.where} gives {count:,} experts in each of {model.num_layers:,} layers, and the limit is "
            f"{MAX_EXPERTS:,} in all. Restore the published file."
        )
    if (chosen := fields.size("num_experts_per_tok")) > count:
        raise fields.invalid("num_experts_per_tok", f"at most the {count} experts")
    if model.activation != "silu":
        raise fields.unsupported("hidden_act", "silu, in a mixture of experts")
    return Experts(count, chosen)
