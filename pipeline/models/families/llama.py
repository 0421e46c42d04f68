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


def renamed(inner: Mapping[str, str], **changes: Any) -> Naming:
    """Llama's naming, but for these modules of a layer. They replace those that held the same parts."""
    moved = {part for parts in inner.values() for part in parts.split()}
    kept = {name: part for name, part in NAMING.inner.items() if part not in moved}
    return dataclasses.replace(NAMING, inner=kept | dict(inner), **changes)


def common(
    fields: Fields, *, positions: int, activation: str = "hidden_act", partial: bool = False, longrope: bool = False
) -> ModelSpec:
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    head_size, trained = fields.size("head_dim", hidden // heads), fields.size("max_position_embeddings", positions)
    rope, positions = read_rope(fields, head_size, trained, partial=partial, longrope=longrope)
    return ModelSpec(
        family=fields.get("model_type", str),
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=fields.size("intermediate_size"),
        num_layers=fields.layer_count("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=fields.size("num_key_value_heads", heads),
        head_size=head_size,
        max_positions=positions,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        activation=fields.activation(activation, "silu"),
        rope=rope,
        tied_head=fields.flag("tie_word_embeddings", False),
    )


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    bias = fields.flag("attention_bias", False)
    model = common(fields, positions=2048)
    return replace(model, qkv_bias=bias, dense_bias=bias, mlp_bias=fields.flag("mlp_bias", False))


def naming(model: ModelSpec) -> Naming:
    return NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    return {"architecture": "LlamaForCausalLM", "attn_bias": model.qkv_bias, "mlp_bias": model.mlp_bias}
