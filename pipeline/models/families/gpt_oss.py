"""gpt-oss: experts with biases and a clipped activation, attention sinks, and a window on every other layer."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("GptOssForCausalLM", "GptOssModel")
VARIANTS: tuple[str, ...] = ()

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    fields.set_defaults(head_dim=64, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=150_000, sliding_window=128)
    fields.set_defaults(num_experts_per_tok=4)
    fields.override(rope_parameters=fields.raw.get("rope_parameters") or _DEFAULT_ROPE)
    fields.ignore("experts_per_token", "initial_context_length")  # other names for fields that are read
    fields.require(norm_topk_prob=True)

    model = llama.common_spec(fields, default_max_positions=131_072)
    model = replace(model, activation="silu")  # whatever hidden_act says
    alpha = fields.number("swiglu_alpha", 1.702)
    limit = fields.number("swiglu_limit", 7.0)
    bias = fields.flag("attention_bias", True)
    windows = layers.read_layer_windows(fields, layers.read_window(fields), model, lambda layer: layer % 2 == 0)
    experts = layers.read_experts(fields, model, default_count=128)
    return replace(
        model,
        qkv_bias=bias,
        dense_bias=bias,
        mlp_bias=True,
        sinks=True,
        windows=windows,
        experts=replace(experts, alpha=alpha, beta=1.0, limit=limit),
    )


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.naming_with(
        {"self_attn.sinks": "sinks", "mlp.router": "router"},
        experts=layers.STACKED_EXPERTS,
        interleaved={"mlp.experts.gate_up_proj": 1},
        transposed_experts=True,
        variations=({"experts": layers.separate_experts("mlp"), "transposed_experts": False},),
    )


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return {"architecture": "GptOssForCausalLM"}
