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
    """Returns the decoder that the config describes."""
    fields.set_defaults(num_key_value_heads=4, max_position_embeddings=32_768, rope_theta=2e6, tie_word_embeddings=True)
    model = llama.describe(fields, variant)
    interval = fields.size("no_rope_layer_interval", 4)
    default_rotates = [(layer + 1) % interval for layer in range(model.num_layers)]
    rotates = fields.get("no_rope_layers", list[bool | int], default_rotates)  # despite its name, 1 means rotary
    if len(rotates) < model.num_layers:
        raise fields.invalid("no_rope_layers", "one for each layer")

    ropes = tuple(model.rope if is_rotary else None for is_rotary in rotates[: model.num_layers])
    window = layers.read_window_if_enabled(fields)
    windows = layers.read_layer_windows(fields, window, model, lambda layer: not rotates[layer])
    return replace(model, ropes=ropes, windows=windows)


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return {"architecture": "SmolLM3ForCausalLM"}
