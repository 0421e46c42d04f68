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
    """Returns the decoder that the config describes."""
    fields.set_defaults(num_key_value_heads=32, sliding_window=4096)
    if fields.get("model_type", str) == "qwen2":
        model = replace(llama.common_spec(fields, default_max_positions=32_768), qkv_bias=True)
    else:
        fields.set_defaults(head_dim=128)
        model = qwen3_spec(fields)

    first_sliding_layer = fields.get("max_window_layers", int, 28)
    window = layers.read_window_if_enabled(fields)
    windows = layers.read_layer_windows(fields, window, model, lambda layer: layer >= first_sliding_layer)
    return replace(model, windows=windows)


def qwen3_spec(fields: Fields) -> ModelSpec:
    """Returns a Qwen3 decoder without windows or experts, which the caller adds."""
    bias = fields.flag("attention_bias", False)
    model = llama.common_spec(fields, default_max_positions=32_768)
    return replace(model, qk_norm=True, qkv_bias=bias, dense_bias=bias)


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return llama.checkpoint_config(model) | {
        "architecture": f"{model.family.title()}ForCausalLM",
        "qwen_type": model.family,
        "seq_length": model.max_positions,
    }
