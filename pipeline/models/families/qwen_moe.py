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
    fields.require(layer_types=None)
    fields.set_defaults(num_key_value_heads=4, sliding_window=4096, num_experts_per_tok=8, intermediate_size=6144)
    model = qwen.third(fields)
    listed, step = set(fields.get("mlp_only_layers", list[int], [])), fields.size("decoder_sparse_step", 1)
    dense = tuple(layer for layer in range(model.num_layers) if layer in listed or (layer + 1) % step)
    experts = replace(
        layers.experts(fields, model, 128),
        normalised=fields.flag("norm_topk_prob", False),
        dense_layers=dense,
        dense_size=model.intermediate_size if dense else 0,
    )
    windows = layers.everywhere(layers.optional_window(fields), model)
    return replace(model, intermediate_size=fields.size("moe_intermediate_size", 768), windows=windows, experts=experts)


def naming(model: ModelSpec) -> Naming:
    experts = layers.separate_experts("mlp")
    return llama.renamed({"mlp.gate": "router"}, experts=experts, variations=({"experts": layers.STACKED_EXPERTS},))


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    own = {"architecture": "Qwen3MoeForCausalLM", "hidden_act": "swiglu"}
    return qwen.checkpoint_config(model) | own | {"moe_intermediate_size": model.intermediate_size}
