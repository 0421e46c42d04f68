"""Phi-3 and Phi-4: Llama with fused projections, and perhaps a window, partial rotary or longrope."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("Phi3ForCausalLM", "Phi3Model")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    fields.require(attention_bias=False, mlp_bias=False, lm_head_bias=False, layer_types=None)
    fields.set_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    fields.ignore("full_attn_mod", "interpolate_factor")  # in Phi-4-mini's config; its own code reads neither
    model = llama.common_spec(fields, default_max_positions=4096, partial_rotary=True, longrope=True)
    return replace(model, mlp="fused", windows=layers.same_window_in_all_layers(layers.read_window(fields), model))


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.naming_with({"self_attn.qkv_proj": "q k v"} | llama.FUSED_MLP)


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    assert model.rope
    config = {
        "architecture": "Phi3ForCausalLM",
        "hidden_act": "swiglu",
        "rotary_pct": model.rope.width / model.head_size,
    }
    scaling = model.rope.scaling
    if not scaling or scaling.kind != "longrope":
        return config
    return config | {
        "position_embedding_type": "long_rope",
        "rotary_scaling": None,
        "original_max_position_embeddings": scaling.original_positions,
        "longrope_scaling_short_factors": scaling.short_factors,
        "longrope_scaling_long_factors": scaling.long_factors,
    }
