"""Baichuan: Llama with packed Q, K and V. The 13B models use ALiBi; version 2 normalises the head's rows."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("BaichuanForCausalLM",)
VARIANTS: tuple[str, ...] = ("v1_7b", "v1_13b", "v2_7b", "v2_13b")

_V1_VOCAB_SIZE = 64_000
_V2_VOCAB_SIZE = 125_696
_IS_ROTARY = {4096: True, 5120: False}  # whether a model is rotary, by its hidden size: 7B is, and 13B is not


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    # Baichuan's published code reads none of Llama's later fields.
    num_heads = fields.size("num_attention_heads")
    fields.require(rope_theta=10_000, rope_scaling=None, rope_parameters=None, num_key_value_heads=num_heads)
    fields.ignore("z_loss_weight")
    model = llama.common_spec(fields, default_max_positions=fields.size("model_max_length", 4096))

    variant = variant or _variant_from_code(fields) or _variant_from_shape(fields, model.vocab_size)
    if variant.endswith("13b"):
        return replace(model, variant=variant, positions="alibi", rope=None)
    return replace(model, variant=variant)


def _variant_name(*, is_v2: bool, is_rotary: bool) -> str:
    """Returns the entry of VARIANTS for a version and a kind of positions. Only the 7B models are rotary."""
    version = "v2" if is_v2 else "v1"
    size = "7b" if is_rotary else "13b"
    return f"{version}_{size}"


def _variant_from_code(fields: Fields) -> str | None:
    """Returns the variant that the folder's modeling_baichuan.py implements, or None if the folder lacks that code."""
    code = fields.sibling_text("modeling_baichuan.py")
    if "class " not in code or "lm_head" not in code:
        return None
    return _variant_name(is_v2="NormHead" in code, is_rotary="alibi" not in code.lower())


def _variant_from_shape(fields: Fields, vocab_size: int) -> str:
    """Returns the variant that the config's sizes suggest, and adds a note if they are no published model's."""
    hidden_size = fields.size("hidden_size")
    is_v2 = vocab_size >= _V2_VOCAB_SIZE or "z_loss_weight" in fields.raw
    # Only the rotary models are published with max_position_embeddings, but a fine-tune of any may have gained it.
    is_rotary = _IS_ROTARY.get(hidden_size, "max_position_embeddings" in fields.raw)
    variant = _variant_name(is_v2=is_v2, is_rotary=is_rotary)

    if vocab_size not in (_V1_VOCAB_SIZE, _V2_VOCAB_SIZE) or hidden_size not in _IS_ROTARY:
        fields.notes.append(
            f"This Baichuan has no published shape, and was taken for {variant} from its vocabulary and "
            f"position fields. If it is another of {', '.join(VARIANTS)}, set model.variant."
        )
    return variant


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.naming_with({"self_attn.W_pack": "q k v"}, normalised_head=model.variant.startswith("v2"))


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return {"architecture": "BaichuanForCausalLM", "model_version": model.variant}
