"""Model families. Each module maps config fields and tensor names onto the common decoder."""

from collections.abc import Mapping
from typing import Any, Protocol

from pipeline.errors import Problem, Refused
from pipeline.models.families import (
    baichuan,
    chatglm,
    gemma,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    olmo,
    phi,
    qwen,
    qwen_moe,
    smollm,
)
from pipeline.models.fields import RESTORE_ADVICE, Fields, Unconvertible
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec
from pipeline.text import join_first


class Family(Protocol):
    """What each module in this package defines."""

    ARCHITECTURES: tuple[str, ...]  # transformers' class names, the usual one first
    VARIANTS: tuple[str, ...]  # versions that config.json does not tell apart

    def describe(self, fields: Fields, variant: str | None) -> ModelSpec:
        """Returns the decoder that a config.json describes. `variant` is the one that the user stated, if any."""

    def naming(self, model: ModelSpec) -> Naming:
        """Returns the names of the model's tensors in its published files."""

    def checkpoint_config(self, model: ModelSpec) -> dict[str, Any]:
        """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""


# The family of each model_type that config.json may give.
FAMILIES: Mapping[str, Family] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen,
    "qwen3": qwen,
    "gpt2": gpt2,
    "baichuan": baichuan,
    "chatglm": chatglm,
    "glm": glm,
    "glm4": glm,
    "gemma2": gemma,
    "gemma3": gemma,
    "gemma3_text": gemma,
    "phi3": phi,
    "gpt_neox": gpt_neox,
    "granite": granite,
    "olmo2": olmo,
    "smollm3": smollm,
    "mixtral": mixtral,
    "qwen3_moe": qwen_moe,
    "gpt_oss": gpt_oss,
}


def describe(fields: Fields, variant: str = "auto") -> ModelSpec:
    """Returns the decoder that a config.json describes.

    Raises Unconvertible for a sound model that no family covers, and Refused for a damaged config.
    """
    family = _family_of(fields)
    if variant != "auto" and variant not in family.VARIANTS:
        advice = f"It takes {' or '.join(('auto', *family.VARIANTS))}"
        raise Refused(Problem("is not valid for this family", advice=advice, key="model.variant", value=variant))
    for name in ("dtype", "torch_dtype"):
        fields.get(name, str, None)  # only to check its type

    model = family.describe(fields, None if variant == "auto" else variant)
    _check_heads(fields, model)
    _check_unknown_fields(fields, family, model)
    return model


def _family_of(fields: Fields) -> Family:
    """Returns the family of the config's model_type.

    Raises Unconvertible if no family has that type, or if the config's architectures are not for text generation.
    """
    family = FAMILIES.get(fields.get("model_type", str))
    if family is None:
        raise Unconvertible(f"{fields.cite('model_type')} is not supported. The families are {', '.join(FAMILIES)}.")

    declared = {name.lower() for name in fields.get("architectures", list[str], [])}
    if declared and declared.isdisjoint(name.lower() for name in family.ARCHITECTURES):
        raise Unconvertible(
            f"{fields.cite('architectures')} is not supported. "
            f"Give a text generation model, such as a {family.ARCHITECTURES[0]}."
        )
    return family


def _check_heads(fields: Fields, model: ModelSpec) -> None:
    """Raises Refused unless the heads divide into KV groups, and each head has whole pairs of channels to rotate."""
    has_odd_rope = model.rope and model.rope.width % 2
    if model.num_heads % model.num_kv_heads or model.head_size < 1 or has_odd_rope:
        raise Refused(
            f"{fields.where} gives {model.num_heads} heads of size {model.head_size} in "
            f"{model.num_kv_heads} KV groups, which do not fit together. {RESTORE_ADVICE}."
        )


def _check_unknown_fields(fields: Fields, family: Family, model: ModelSpec) -> None:
    """Adds a note that names the fields that the family did not read.

    Raises Unconvertible if one is known to change the arithmetic, or if the model's own code may read them.
    """
    unknown = fields.unknown_names()
    if not unknown:
        return
    names = join_first(unknown)
    is_always_remote_code = bool(family.VARIANTS)  # such a family describes the published code itself
    if not is_always_remote_code and "AutoModelForCausalLM" in fields.get("auto_map", dict[str, Any], {}):
        raise Unconvertible(
            f"{fields.where} names model code of its own, and fields that only it knows: {names}. "
            f"If the model is a plain {model.family}, remove them.",
            field=f"{names} in {fields.where}",
        )
    fields.notes.append(f"{names} in config.json: no part of a {model.family} model, so unused.")
