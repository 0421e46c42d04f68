"""Qwen3's mixtures of experts. Some layers may keep a dense MLP."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama, qwen
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("Qwen3MoeForCausalLM", "Qwen3MoeModel")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    fields.require(layer_types=None)
    fields.set_defaults(num_key_value_heads=4, sliding_window=4096, num_experts_per_tok=8, intermediate_size=6144)
    model = qwen.qwen3_spec(fields)

    mlp_only_layers = set(fields.get("mlp_only_layers", list[int], []))
    sparse_step = fields.size("decoder_sparse_step", 1)
    dense_layers = tuple(
        layer for layer in range(model.num_layers) if layer in mlp_only_layers or (layer + 1) % sparse_step
    )
    experts = replace(
        layers.read_experts(fields, model, default_count=128),
        normalised=fields.flag("norm_topk_prob", False),
        dense_layers=dense_layers,
        dense_size=model.intermediate_size if dense_layers else 0,
    )
    windows = layers.same_window_in_all_layers(layers.read_window_if_enabled(fields), model)
    return replace(model, intermediate_size=fields.size("moe_intermediate_size", 768), windows=windows, experts=experts)


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    experts = layers.separate_experts("mlp")
    return llama.naming_with({"mlp.gate": "router"}, experts=experts, variations=({"experts": layers.STACKED_EXPERTS},))


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return qwen.checkpoint_config(model) | {
        "architecture": "Qwen3MoeForCausalLM",
        "hidden_act": "swiglu",
        "moe_intermediate_size": model.intermediate_size,
    }
