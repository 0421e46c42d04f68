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

# transformers' defaults. The text_config of a model with a vision tower leaves out most fields.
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
    """Returns the decoder that the config describes."""
    match fields.get("model_type", str):
        case "gemma2":
            return _describe_gemma2(fields)
        case "gemma3_text":
            return _describe_gemma3_text(fields)
    return _describe_gemma3_with_vision(fields)


def _common_spec(fields: Fields, default_max_positions: int, period: int) -> ModelSpec:
    """Returns the decoder that Gemma 2 and 3 start from, after adding Gemma's defaults to `fields`.

    Unless the config has `layer_types`, the last layer in each `period` of layers has no window.
    """
    fields.set_defaults(**_DEFAULTS)
    fields.get("hidden_activation", str)  # a null one must not fall back on Llama's
    fields.ignore("hidden_act", "sliding_window_size")
    model = llama.common_spec(fields, default_max_positions=default_max_positions, activation_field="hidden_activation")
    bias = fields.flag("attention_bias", False)
    window = layers.read_window(fields)
    return replace(
        model,
        norms="both",
        qkv_bias=bias,
        dense_bias=bias,
        windows=layers.read_layer_windows(fields, window, model, lambda layer: (layer + 1) % period > 0),
        attention_scales=(fields.number("query_pre_attn_scalar", 256) ** -0.5,) * model.num_layers,
        embedding_scale=model.hidden_size**0.5,
        logit_cap=fields.optional_number("final_logit_softcapping"),
    )


def _describe_gemma2(fields: Fields) -> ModelSpec:
    """Returns a Gemma 2 decoder, which caps its attention scores and its logits."""
    fields.set_defaults(vocab_size=256_000, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    model = _common_spec(fields, default_max_positions=8192, period=2)
    return replace(model, score_cap=fields.optional_number("attn_logit_softcapping"))


def _describe_gemma3_text(fields: Fields) -> ModelSpec:
    """Returns a Gemma 3 decoder, whose windowed layers have a rotary embedding of their own."""
    # transformers 5 writes rope_parameters for each type of layer. Those of full attention are read as Llama's are.
    by_layer_type = fields.section("rope_parameters")
    full_parameters = by_layer_type.section("full_attention").raw
    sliding_parameters = by_layer_type.section("sliding_attention").raw
    if by_layer_type.unread_names():
        raise fields.unsupported("rope_parameters", "one set for full_attention and one for sliding_attention")
    fields.override(rope_parameters=full_parameters)
    if full_parameters:  # transformers then reads this field only from among those
        fields.override(original_max_position_embeddings=None)

    fields.set_defaults(vocab_size=262_208, rope_theta=1e6)
    fields.ignore("attn_logit_softcapping")  # version 3 never applies it
    model = _common_spec(fields, default_max_positions=131_072, period=fields.size("sliding_window_pattern", 6))

    sliding_config = {
        "rope_theta": fields.number("rope_local_base_freq", 10_000),
        "rope_parameters": sliding_parameters,
    }
    sliding_rope, _ = read_rope(Fields(sliding_config, fields.where), model.head_size, model.max_positions)
    return replace(
        model,
        qk_norm=True,
        ropes=tuple(sliding_rope if window else model.rope for window in model.windows),
        max_positions=fields.size("max_position_embeddings", 131_072),  # this field includes the rope scaling
    )


def _describe_gemma3_with_vision(fields: Fields) -> ModelSpec:
    """Returns the text model of a Gemma 3 that also has a vision tower, and adds a note that the tower is unused."""
    fields.ignore("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")
    fields.get("text_config", dict[str, Any])  # refuses a config without one
    text = fields.section("text_config")
    text.set_defaults(model_type="gemma3_text")
    text.require(model_type="gemma3_text", final_logit_softcapping=None)
    model = _describe_gemma3_text(text)

    unknown = text.unknown_names()
    if unknown:
        fields.notes.append(f"{join_first(unknown)} in text_config: no part of a gemma3 model, so unused.")
    fields.notes.append("Only the text model is used, not the vision tower.")
    return replace(model, family="gemma3", tied_head=fields.flag("tie_word_embeddings", model.tied_head))


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    text = llama.naming_with(_NORMS, zero_centered_norms=True)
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
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    config = llama.checkpoint_config(model) | {
        "query_pre_attn_scalar": round(model.attention_scales[0] ** -2, 6),
        "final_logit_softcapping": model.logit_cap,
    }
    if model.family == "gemma2":
        return config | {"architecture": "Gemma2ForCausalLM", "attn_logit_softcapping": model.score_cap}
    first_layer = Attention.at(model, 0)
    return config | {
        "architecture": "Gemma3ForCausalLM",
        "_sliding_window_pattern": window_period(model),
        "rope_local_base_freq": first_layer.rope.theta if first_layer.rope else None,
        "sliding_window": first_layer.window,
    }


def window_period(model: ModelSpec) -> int | None:
    """Returns n if exactly every nth layer has full attention, or None if the windows follow no such pattern."""
    full_layers = [layer + 1 for layer in range(model.num_layers) if not Attention.at(model, layer).window]
    period = full_layers[0] if full_layers else model.num_layers + 1
    if full_layers != list(range(period, model.num_layers + 1, period)):
        return None
    return period
