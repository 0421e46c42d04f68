"""Qwen2 adds biases to Llama's Q, K and V. Qwen3 normalises each head's queries and keys instead."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen2Model", "Qwen3Model")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    fields.set_defaults(num_key_value_heads=32, sliding_window=4096)
    if fields.get("model_type", str) == "qwen2":
        model = replace(llama.common(fields, positions=32_768), qkv_bias=True)
    else:
        fields.set_defaults(head_dim=128)
        model = third(fields)
    first = fields.get("max_window_layers", int, 28)
    return replace(model, windows=layers.by_type(fields, layers.optional_window(fields), model, lambda i: i >= first))


def third(fields: Fields) -> ModelSpec:
    bias = fields.flag("attention_bias", False)
    return replace(llama.common(fields, positions=32_768), qk_norm=True, qkv_bias=bias, dense_bias=bias)


def naming(model: ModelSpec) -> Naming:
    return llama.NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    return llama.checkpoint_config(model) | {
        "architecture": f"{model.family.title()}ForCausalLM",
        "qwen_type": model.family,
        "seq_length": model.max_positions,
    }
