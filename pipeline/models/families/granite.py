"""Granite: Llama with four multipliers."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("GraniteForCausalLM", "GraniteModel")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    model = llama.describe(fields, variant)
    return replace(
        model,
        attention_scales=(fields.number("attention_multiplier", 1),) * model.num_layers,
        embedding_scale=fields.number("embedding_multiplier", 1),
        residual_scale=fields.number("residual_multiplier", 1),
        logit_scale=1 / fields.number("logits_scaling", 1),
    )


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.NAMING


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return llama.checkpoint_config(model) | {
        "architecture": "GraniteForCausalLM",
        "attention_multiplier": model.attention_scales[0] * model.head_size**0.5,  # relative to the usual scale
        "embedding_multiplier": model.embedding_scale,
        "residual_multiplier": model.residual_scale,
        "output_multiplier_scale": model.logit_scale,
    }
