"""GPT-2: learned positions, layer norm, biases everywhere, and matrices stored transposed."""

import re
from typing import Any

from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("GPT2LMHeadModel", "GPT2Model")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    hidden, heads, layers = fields.size("n_embd"), fields.size("n_head"), fields.layer_count("n_layer")
    if hidden % heads:
        raise fields.invalid("n_head", f"a divisor of n_embd={hidden}")
    scaled = fields.flag("scale_attn_weights", True)
    by_layer = fields.flag("scale_attn_by_inverse_layer_idx", False)
    scale = (hidden // heads) ** -0.5 if scaled else 1.0
    scales = tuple(scale / (layer + 1 if by_layer else 1) for layer in range(layers))
    fields.ignore("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    return ModelSpec(
        family="gpt2",
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=fields.size("n_inner", 4 * hidden),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=hidden // heads,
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
        attention_scales=scales if by_layer or not scaled else (),
    )


def naming(model: ModelSpec) -> Naming:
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
    return {"architecture": "GPT2LMHeadModel", "gpt_variant": "gpt2", "bias": True}
