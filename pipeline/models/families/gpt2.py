"""GPT-2: learned positions, layer norm, biases everywhere, and matrices stored transposed."""

import re
from typing import Any

from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("GPT2LMHeadModel", "GPT2Model")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    hidden_size = fields.size("n_embd")
    num_heads = fields.size("n_head")
    num_layers = fields.layer_count("n_layer")
    if hidden_size % num_heads:
        raise fields.invalid("n_head", f"a divisor of n_embd={hidden_size}")
    head_size = hidden_size // num_heads
    fields.ignore("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    return ModelSpec(
        family="gpt2",
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.size("n_inner", 4 * hidden_size),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        max_positions=fields.size("n_positions", 1024),
        norm="layer",
        norm_eps=fields.number("layer_norm_epsilon", 1e-5),
        activation=fields.activation("activation_function", "gelu_new"),
        mlp="plain",
        positions="learned",
        qkv_bias=True,
        dense_bias=True,
        mlp_bias=True,
        tied_head=fields.flag("tie_word_embeddings", True),
        attention_scales=_attention_scales(fields, head_size, num_layers),
    )


def _attention_scales(fields: Fields, head_size: int, num_layers: int) -> tuple[float, ...]:
    """Returns what each layer multiplies its attention scores by, or () if that is the usual 1/sqrt(head_size)."""
    is_scaled = fields.flag("scale_attn_weights", True)
    scale = head_size**-0.5 if is_scaled else 1.0
    if fields.flag("scale_attn_by_inverse_layer_idx", False):
        return tuple(scale / (layer + 1) for layer in range(num_layers))
    return () if is_scaled else (scale,) * num_layers


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return Naming(
        prefix="transformer.",
        layer="h",
        outer={"wte": "embedding", "wpe": "positions", "ln_f": "final_norm"},
        inner={
            "ln_1": "attention_norm",
            "attn.c_attn": "q k v",
            "attn.c_proj": "dense",
            "ln_2": "mlp_norm",
            "mlp.c_fc": "fc",
            "mlp.c_proj": "proj",
        },
        transposed=True,
        buffers=re.compile(r".*\.attn\.(masked_)?bias"),
    )


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return {"architecture": "GPT2LMHeadModel", "gpt_variant": "gpt2", "bias": True}
