"""Baichuan: Llama with packed Q, K and V. The 13B models use ALiBi; version 2 normalises the head's rows."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("BaichuanForCausalLM",)
VARIANTS: tuple[str, ...] = ("v1_7b", "v1_13b", "v2_7b", "v2_13b")

_V1_VOCAB, _V2_VOCAB = 64_000, 125_696
_IS_ROTARY = {4096: True, 5120: False}  # by the hidden sizes of 7B and 13B


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    # Its published code reads none of Llama's later fields.
    heads = fields.size("num_attention_heads")
    fields.require(rope_theta=10_000, rope_scaling=None, rope_parameters=None, num_key_value_heads=heads)
    fields.ignore("z_loss_weight")
    model = llama.common(fields, positions=fields.size("model_max_length", 4096))
    model = replace(model, variant=variant or _deduce(fields, model.vocab_size))
    return replace(model, positions="alibi", rope=None) if model.variant.endswith("13b") else model


def _deduce(fields: Fields, vocab: int) -> str:
    """Returns the variant, which no field names."""
    if "class " in (code := fields.sibling_text("modeling_baichuan.py")) and "lm_head" in code:
        return f"{'v2' if 'NormHead' in code else 'v1'}_{'13b' if 'alibi' in code.lower() else '7b'}"
    second = vocab >= _V2_VOCAB or "z_loss_weight" in fields.raw
    # Only the rotary models are published with max_position_embeddings, but a fine-tune of any may have gained it.
    hidden = fields.size("hidden_size")
    rotary = _IS_ROTARY.get(hidden, "max_position_embeddings" in fields.raw)
    variant = f"{'v2' if second else 'v1'}_{'7b' if rotary else '13b'}"
    if vocab not in (_V1_VOCAB, _V2_VOCAB) or hidden not in _IS_ROTARY:
        fields.notes.append(
            f"This Baichuan has no published shape, and was taken for {variant} from its vocabulary and "
            f"position fields. If it is another of {', '.join(VARIANTS)}, set model.variant."
        )
    return variant


def naming(model: ModelSpec) -> Naming:
    return llama.renamed({"self_attn.W_pack": "q k v"}, normalised_head=model.variant.startswith("v2"))


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    return {"architecture": "BaichuanForCausalLM", "model_version": model.variant}
