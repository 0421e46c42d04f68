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
    fields.require(attention_bias=False, mlp_bias=False, layer_types=None, norm_topk_prob=True)
    fields.assume(num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2)
    model = llama.common(fields, positions=131_072)
    windows = layers.everywhere(layers.window(fields), model)
    return replace(model, windows=windows, experts=layers.experts(fields, model, 8))


def naming(model: ModelSpec) -> Naming:
    stacked = {"inner": llama.renamed({"mlp.gate": "router"}).inner, "experts": layers.STACKED_EXPERTS}
    matrices = {"w1": "fc", "w3": "gate", "w2": "proj"}
    experts = {f"block_sparse_moe.experts.{{}}.{name}": part for name, part in matrices.items()}
    return llama.renamed({"block_sparse_moe.gate": "router"}, experts=experts, others=(stacked,))


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    return llama.checkpoint_config(model) | {"architecture": "MixtralForCausalLM", "hidden_act": "swiglu"}
