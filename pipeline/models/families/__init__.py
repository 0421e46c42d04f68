"""Model families. Each module maps config fields and tensor names onto the common decoder."""

from collections.abc import Mapping
from typing import Any, Protocol

from pipeline.errors import Refused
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
from pipeline.models.fields import Fields, Unconvertible
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec
from pipeline.text import join_first


class Family(Protocol):
    ARCHITECTURES: tuple[str, ...]
    VARIANTS: tuple[str, ...]  # versions that config.json does not tell apart

    def describe(self, fields: Fields, variant: str | None) -> ModelSpec: ...

    def naming(self, model: ModelSpec) -> Naming: ...

    def checkpoint_config(self, model: ModelSpec) -> dict[str, Any]:
        """The family's own fields in a TensorRT-LLM checkpoint's config.json."""


# By config.json's model_type.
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
    family = _family_of(fields)
    if variant != "auto" and variant not in family.VARIANTS:
        choices = " or ".join(("auto", *family.VARIANTS))
        raise Refused(f"model.variant={variant} is not valid for this family. It takes {choices}.")
    for name in ("dtype", "torch_dtype"):
        fields.get(name, str, None)
    model = family.describe(fields, None if variant == "auto" else variant)
    if model.num_heads % model.num_kv_heads or model.head_size < 1 or (model.rope and model.rope.width % 2):
        raise Refused(
            f"{fields.where} gives {model.num_heads} heads of size {model.head_size} in "
            f"{model.num_kv_heads} KV groups, which do not fit together. Restore the published file."
        )
    if unknown := fields.unknown_names():
        if not family.VARIANTS and "AutoModelForCausalLM" in fields.get("auto_map", dict[str, Any], {}):
            raise Unconvertible(
                f"{fields.where} names model code of its own, and fields that only it knows: {join_first(unknown)}. "
                f"If the model is a plain {model.family}, remove them.",
                field=f"{join_first(unknown)} in {fields.where}",
            )
        fields.notes.append(f"{join_first(unknown)} in config.json: no part of a {model.family} model, so unused.")
    return model


def _family_of(fields: Fields) -> Family:
    family = FAMILIES.get(fields.get("model_type", str))
    if family is None:
        raise Unconvertible(f"{fields.cite('model_type')} is not supported. The families are {', '.join(FAMILIES)}.")
    declared = fields.get("architectures", list[str], [])
    if declared and not {name.lower() for name in declared} & {name.lower() for name in family.ARCHITECTURES}:
        raise Unconvertible(
            f"{fields.cite('architectures')} is not supported. "
            f"Give a text generation model, such as a {family.ARCHITECTURES[0]}."
        )
    return family
