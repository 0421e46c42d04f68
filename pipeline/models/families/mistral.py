"""Mistral: Llama with a sliding window."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("MistralForCausalLM", "MistralModel")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    fields.require(attention_bias=False, mlp_bias=False, layer_types=None)
    fields.set_defaults(num_key_value_heads=8, sliding_window=4096)
    model = llama.common_spec(fields, default_max_positions=131_072)
    return replace(model, windows=layers.same_window_in_all_layers(layers.read_window(fields), model))


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return llama.checkpoint_config(model) | {"architecture": "MistralForCausalLM"}
