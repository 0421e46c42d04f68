"""Llama 2 and 3, and the shape that several other families start from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from pipeline.models.families.rotary import read_rope
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("LlamaForCausalLM", "LlamaModel")
VARIANTS: tuple[str, ...] = ()

NAMING = Naming(
    prefix="model.",
    layer="layers",
    outer={"embed_tokens": "embedding", "norm": "final_norm"},
    inner={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "q",
        "self_attn.k_proj": "k",
        "self_attn.v_proj": "v",
        "self_attn.q_norm": "q_norm",
        "self_attn.k_norm": "k_norm",
        "self_attn.o_proj": "dense",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "fc",  # TensorRT-LLM's "gate" is the projection that is not activated
        "mlp.up_proj": "gate",
        "mlp.down_proj": "proj",
    },
)
FUSED_MLP = {"mlp.gate_up_proj": "fc gate"}


def naming_with(inner: Mapping[str, str], **changes: Any) -> Naming:
    """Returns Llama's naming with these modules of a layer, which replace those that held the same parts.

    `changes` replace other fields of the Naming.
    """
    moved_parts = {part for parts in inner.values() for part in parts.split()}
    kept = {name: part for name, part in NAMING.inner.items() if part not in moved_parts}
    return dataclasses.replace(NAMING, inner=kept | dict(inner), **changes)


def common_spec(
    fields: Fields,
    *,
    default_max_positions: int,
    activation_field: str = "hidden_act",
    partial_rotary: bool = False,
    longrope: bool = False,
) -> ModelSpec:
    """Returns a decoder from the fields that all Llama-like families share. The flags are those of `read_rope`."""
    hidden_size = fields.size("hidden_size")
    num_heads = fields.size("num_attention_heads")
    head_size = fields.size("head_dim", hidden_size // num_heads)
    trained_positions = fields.size("max_position_embeddings", default_max_positions)
    rope, max_positions = read_rope(
        fields, head_size, trained_positions, partial_rotary=partial_rotary, longrope=longrope
    )
    return ModelSpec(
        family=fields.get("model_type", str),
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.size("intermediate_size"),
        num_layers=fields.layer_count("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=fields.size("num_key_value_heads", num_heads),
        head_size=head_size,
        max_positions=max_positions,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        activation=fields.activation(activation_field, "silu"),
        rope=rope,
        tied_head=fields.flag("tie_word_embeddings", False),
    )


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    bias = fields.flag("attention_bias", False)
    model = common_spec(fields, default_max_positions=2048)
    return replace(model, qkv_bias=bias, dense_bias=bias, mlp_bias=fields.flag("mlp_bias", False))


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return {"architecture": "LlamaForCausalLM", "attn_bias": model.qkv_bias, "mlp_bias": model.mlp_bias}
