"""Llama 2 and 3, and the shape that several other families start from."""

import math
from typing import Any

from msgspec.structs import replace

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec, Rope, RopeScaling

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
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


def common(fields: Fields, *, positions: int, kv_heads: int | None = None, head_size: int | None = None) -> ModelSpec:
    """The keyword arguments are the family's defaults in transformers, for fields that are absent."""
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    head_size = fields.size("head_dim", head_size or hidden // heads)
    rope, positions = read_rope(fields, head_size, fields.size("max_position_embeddings", positions))
    if "num_key_value_heads" in fields.raw:
        kv_heads = None  # an explicit null means one for each head
    return ModelSpec(
        family=fields.get("model_type", str),
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=fields.size("intermediate_size"),
        num_layers=fields.layers("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=fields.size("num_key_value_heads", kv_heads or heads),
        head_size=head_size,
        max_positions=positions,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        activation=fields.activation("hidden_act", "silu"),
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


def read_rope(fields: Fields, head_size: int, trained: int) -> tuple[Rope, int]:
    """The rotary embedding, from either generation of config files, and how many positions it gives the model."""
    # transformers 4 writes rope_theta and rope_scaling; 5 writes both into rope_parameters.
    older, newer = (fields.get(name, dict[str, Any], {}) for name in ("rope_scaling", "rope_parameters"))
    rope = Fields(older or newer, f"{'rope_scaling' if older else 'rope_parameters'} of {fields.where}")
    theta = rope.number("rope_theta", fields.number("rope_theta", 10_000.0))
    if newer.get("rope_theta", theta) != theta:
        raise Refused(f"{fields.where} has both rope_scaling and rope_parameters. Merge them into the second.")
    rope.require(partial_rotary_factor=1)
    rope.ignore("finetuned")
    original = fields.size("original_max_position_embeddings", 0) or rope.size(
        "original_max_position_embeddings", trained
    )
    rope.ignore("original_max_position_embeddings")

    scaling, positions = None, trained
    match rope.get("rope_type", str, rope.get("type", str, "default")):
        case "default":
            pass
        case "dynamic":
            # It changes nothing within the trained length. Beyond it, cached keys would go stale.
            rope.ignore("factor")
            fields.notes.append(f"Dynamic rope scaling is used up to the trained {trained:,} positions only.")
        case "linear":
            scaling = RopeScaling("linear", rope.number("factor"))
            positions = int(trained * scaling.factor)
        case "llama3":
            turns = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            scaling = RopeScaling("llama3", rope.number("factor"), original, *turns)
        case "yarn":
            scaling = _yarn(rope, rope.number("factor", trained / original), original)
            positions = int(original * scaling.factor)
        case _:
            raise rope.unsupported("rope_type" if "rope_type" in rope.raw else "type", ", ".join(_KINDS))
    if unread := rope.unread():
        raise rope.unsupported(unread[0], "leaving it out")
    return Rope(theta, head_size, scaling=scaling), max(positions, trained)


def _yarn(rope: Fields, factor: float, original: int) -> RopeScaling:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0

    mscale, all_dims = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    attention = gain(mscale) / gain(all_dims) if mscale and all_dims else gain(1.0)
    return RopeScaling(
        "yarn",
        factor,
        original,
        slow_turns=rope.number("beta_slow", 1),
        fast_turns=rope.number("beta_fast", 32),
        attention_factor=rope.number("attention_factor", attention),
        truncate=rope.flag("truncate", True),
    )
