"""SmolLM3: Llama with no rotary embedding in some layers."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("SmolLM3ForCausalLM", "SmolLM3Model")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    fields.set_defaults(num_key_value_heads=4, max_position_embeddings=32_768, rope_theta=2e6, tie_word_embeddings=True)
    model = llama.describe(fields, variant)
    interval = fields.size("no_rope_layer_interval", 4)
    # Despite its name, it has 1 for a layer that rotates.
    rotates = fields.get("no_rope_layers", list[bool | int], [(i + 1) % interval for i in range(model.num_layers)])
    if len(rotates) < model.num_layers:
        raise fields.invalid("no_rope_layers", "one for each layer")
    return replace(
        model,
        ropes=tuple(model.rope if flag else None for flag in rotates[: model.num_layers]),
        windows=layers.by_type(fields, layers.optional_window(fields), model, lambda layer: not rotates[layer]),
    )


def naming(model: ModelSpec) -> Naming:
    return llama.NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    return {"architecture": "SmolLM3ForCausalLM"}
