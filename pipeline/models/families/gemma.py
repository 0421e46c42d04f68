"""Gemma 2 and 3: norms on both sides of each block, and a window on most layers. Version 3 has two rotary tables."""

import dataclasses
import re
from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama
from pipeline.models.families.rotary import read_rope
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import Attention, ModelSpec
from pipeline.text import join_first

ARCHITECTURES: tuple[str, ...] = (
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "Gemma2Model",
    "Gemma3TextModel",
)
VARIANTS: tuple[str, ...] = ()

# The text_config of a model with a vision tower leaves most fields to these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_NORMS = {
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    match fields.get("model_type", str):
        case "gemma2":
            return _second(fields)
        case "gemma3_text":
            return _third(fields)
    return _text_model(fields)


def _common(fields: Fields, positions: int, period: int) -> ModelSpec:
    """The last layer of each period has no window."""
    fields.set_defaults(**_DEFAULTS)
    fields.get("hidden_activation", str)  # a null one must not fall back on Llama's
    fields.ignore("hidden_act", "sliding_window_size")
    model = llama.common(fields, positions=positions, activation="hidden_activation")
    bias = fields.flag("attention_bias", False)
    return replace(
        model,
        norms="both",
        qkv_bias=bias,
        dense_bias=bias,
        windows=layers.by_type(fields, layers.window(fields), model, lambda layer: (layer + 1) % period > 0),
        attention_scales=(fields.number("query_pre_attn_scalar", 256) ** -0.5,) * model.num_layers,
        embedding_scale=model.hidden_size**0.5,
        logit_cap=fields.optional_number("final_logit_softcapping"),
    )


def _second(fields: Fields) -> ModelSpec:
    fields.set_defaults(vocab_size=256_000, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return replace(_common(fields, 8192, 2), score_cap=fields.optional_number("attn_logit_softcapping"))


def _third(fields: Fields) -> ModelSpec:
    # transformers 5 writes rope_parameters for each type of layer. Those of full attention are read as Llama's are.
    by_type = fields.section("rope_parameters")
    full, sliding = (by_type.section(kind).raw for kind in ("full_attention", "sliding_attention"))
    if by_type.unread_names():
        raise fields.unsupported("rope_parameters", "one set for full_attention and one for sliding_attention")
    fields.raw = {**fields.raw, "rope_parameters": full}
    if full:  # transformers then reads this only from there
        fields.raw = {**fields.raw, "original_max_position_embeddings": None}
    fields.set_defaults(vocab_size=262_208, rope_theta=1e6)
    fields.ignore("attn_logit_softcapping")  # version 3 never applies it
    model = _common(fields, 131_072, fields.size("sliding_window_pattern", 6))
    local = {"rope_theta": fields.number("rope_local_base_freq", 10_000), "rope_parameters": sliding}
    rope, _ = read_rope(Fields(local, fields.where), model.head_size, model.max_positions)
    return replace(
        model,
        qk_norm=True,
        ropes=tuple(rope if window else model.rope for window in model.windows),
        max_positions=fields.size("max_position_embeddings", 131_072),  # its scaling is counted already
    )


def _text_model(fields: Fields) -> ModelSpec:
    fields.ignore("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")
    fields.get("text_config", dict[str, Any])
    text = fields.section("text_config")
    text.set_defaults(model_type="gemma3_text")
    text.require(model_type="gemma3_text", final_logit_softcapping=None)
    model = _third(text)
    if unknown := text.unknown_names():
        fields.notes.append(f"{join_first(unknown)} in text_config: no part of a gemma3 model, so unused.")
    fields.notes.append("Only the text model is used, not the vision tower.")
    return replace(model, family="gemma3", tied_head=fields.flag("tie_word_embeddings", model.tied_head))


def naming(model: ModelSpec) -> Naming:
    text = llama.renamed(_NORMS, zero_centered_norms=True)
    if model.family != "gemma3":
        return text
    return dataclasses.replace(
        text,
        prefix="language_model.model.",
        head="language_model.lm_head",
        buffers=re.compile(r".*\.inv_freq|(model\.)?(vision_tower|multi_modal_projector)\..*"),
        variations=({"prefix": "model.language_model.", "head": "lm_head"},),
    )


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    config = llama.checkpoint_config(model) | {
        "query_pre_attn_scalar": round(model.attention_scales[0] ** -2, 6),
        "final_logit_softcapping": model.logit_cap,
    }
    if model.family == "gemma2":
        return config | {"architecture": "Gemma2ForCausalLM", "attn_logit_softcapping": model.score_cap}
    first = Attention.at(model, 0)
    return config | {
        "architecture": "Gemma3ForCausalLM",
        "_sliding_window_pattern": window_period(model),
        "rope_local_base_freq": first.rope and first.rope.theta,
        "sliding_window": first.window,
    }


def window_period(model: ModelSpec) -> int | None:
    """n, if just every nth layer has no window."""
    full = [layer + 1 for layer in range(model.num_layers) if not Attention.at(model, layer).window]
    period = full[0] if full else model.num_layers + 1
    return period if full == list(range(period, model.num_layers + 1, period)) else None
