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
    fields.require(attention_bias=False, mlp_bias=False, layer_types=None)
    fields.set_defaults(num_key_value_heads=8, sliding_window=4096)
    model = llama.common(fields, positions=131_072)
    return replace(model, windows=layers.everywhere(layers.window(fields), model))


def naming(model: ModelSpec) -> Naming:
    return llama.NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    return llama.checkpoint_config(model) | {"architecture": "MistralForCausalLM"}
