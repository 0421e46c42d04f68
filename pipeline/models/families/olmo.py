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
    fields.require(mlp_bias=False)
    fields.set_defaults(rms_norm_eps=1e-5)
    return replace(llama.describe(fields, variant), norms="after", qk_norm=True, qk_norm_across_heads=True)


def naming(model: ModelSpec) -> Naming:
    return llama.renamed(
        {"post_attention_layernorm": "attention_output_norm", "post_feedforward_layernorm": "mlp_output_norm"}
    )


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    return {"architecture": "Olmo2ForCausalLM"}
