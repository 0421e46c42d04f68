"""GPT-NeoX and Pythia: layer norm, partial rotary, and attention and the MLP side by side."""

import re
from typing import Any

from pipeline.models.families.rotary import read_rope
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("GPTNeoXForCausalLM", "GPTNeoXModel")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    hidden_size = fields.size("hidden_size")
    num_heads = fields.size("num_attention_heads")
    if hidden_size % num_heads:
        raise fields.invalid("num_attention_heads", f"a divisor of hidden_size={hidden_size}")
    head_size = hidden_size // num_heads
    fields.require(num_key_value_heads=num_heads, head_dim=head_size)
    fields.ignore("is_decoder")

    # Later releases of transformers 4 save these under both names, and read the older.
    fields.override(
        rope_theta=fields.number("rotary_emb_base", 10_000), partial_rotary_factor=fields.number("rotary_pct", 0.25)
    )
    trained_positions = fields.size("max_position_embeddings", 2048)
    rope, max_positions = read_rope(fields, head_size, trained_positions, partial_rotary=True)

    bias = fields.flag("attention_bias", True)
    return ModelSpec(
        family="gpt_neox",
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.size("intermediate_size"),
        num_layers=fields.layer_count("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        max_positions=max_positions,
        norm="layer",
        norm_eps=fields.number("layer_norm_eps", 1e-5),
        activation=fields.activation("hidden_act", "gelu"),
        mlp="plain",
        rope=rope,
        qkv_bias=bias,
        dense_bias=bias,
        mlp_bias=True,
        tied_head=fields.flag("tie_word_embeddings", False),
        parallel_residual=fields.flag("use_parallel_residual", True),
    )


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return Naming(
        prefix="gpt_neox.",
        layer="layers",
        outer={"embed_in": "embedding", "final_layer_norm": "final_norm"},
        inner={
            "input_layernorm": "attention_norm",
            "attention.query_key_value": "q k v",
            "attention.dense": "dense",
            "post_attention_layernorm": "mlp_norm",
            "mlp.dense_h_to_4h": "fc",
            "mlp.dense_4h_to_h": "proj",
        },
        head="embed_out",
        interleaved={"attention.query_key_value": model.head_size},
        buffers=re.compile(r".*\.inv_freq|.*\.attention\.(masked_)?bias"),
        variations=({"head": "lm_head"},),
    )


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    assert model.rope
    rotary_pct = model.rope.width / model.head_size
    return {"architecture": "GPTNeoXForCausalLM", "rotary_pct": rotary_pct, "rotary_emb_base": model.rope.theta}
