"""Mixtral: Mistral with a mixture of experts for each MLP."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import layers, llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("MixtralForCausalLM", "MixtralModel")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    fields.require(attention_bias=False, mlp_bias=False, layer_types=None, norm_topk_prob=True)
    fields.set_defaults(num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2)
    model = llama.common_spec(fields, default_max_positions=131_072)
    windows = layers.same_window_in_all_layers(layers.read_window(fields), model)
    return replace(model, windows=windows, experts=layers.read_experts(fields, model, default_count=8))


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    # transformers 5 renames the block and the experts' matrices on loading. A quantizer may save either renamed.
    numbered = ("w1", "w3", "w2")
    renamed_block = llama.naming_with({"mlp.gate": "router"}).inner
    variations = (
        {"inner": renamed_block, "experts": layers.STACKED_EXPERTS},
        {"inner": renamed_block, "experts": layers.separate_experts("mlp")},
        {"inner": renamed_block, "experts": layers.separate_experts("mlp", numbered)},
        {"experts": layers.separate_experts("block_sparse_moe")},
    )
    experts = layers.separate_experts("block_sparse_moe", numbered)
    return llama.naming_with({"block_sparse_moe.gate": "router"}, experts=experts, variations=variations)


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return llama.checkpoint_config(model) | {"architecture": "MixtralForCausalLM", "hidden_act": "swiglu"}
