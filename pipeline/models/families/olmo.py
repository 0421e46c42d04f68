"""OLMo 2: norms on each block's output instead of its input, and on the queries and keys of all heads together."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("Olmo2ForCausalLM", "Olmo2Model")
VARIANTS: tuple[str, ...] = ()


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    fields.require(mlp_bias=False)
    fields.set_defaults(rms_norm_eps=1e-5)
    return replace(llama.describe(fields, variant), norms="after", qk_norm=True, qk_norm_across_heads=True)


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.naming_with(
        {"post_attention_layernorm": "attention_output_norm", "post_feedforward_layernorm": "mlp_output_norm"}
    )


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return {"architecture": "Olmo2ForCausalLM"}
