"""GLM-4 in transformers' own format. `glm` is ChatGLM under Llama's names; `glm4` adds norms on the blocks' outputs."""

from typing import Any

from msgspec.structs import replace

from pipeline.models.families import chatglm, llama
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec

ARCHITECTURES: tuple[str, ...] = ("GlmForCausalLM", "Glm4ForCausalLM", "GlmModel", "Glm4Model")
VARIANTS: tuple[str, ...] = ()

_OUTPUT_NORMS = {"post_self_attn_layernorm": "attention_output_norm", "post_mlp_layernorm": "mlp_output_norm"}


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    fields.set_defaults(head_dim=128, num_key_value_heads=2, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5)
    model = llama.common_spec(fields, default_max_positions=131_072, partial_rotary=True)
    return replace(
        model,
        mlp="fused",
        rope=replace(model.rope, interleaved=True) if model.rope else None,
        qkv_bias=fields.flag("attention_bias", True),
        norms="both" if model.family == "glm4" else "before",
    )


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return llama.naming_with(llama.FUSED_MLP | _OUTPUT_NORMS)


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    if model.family == "glm4":
        return {"architecture": "Glm4ForCausalLM"}
    return chatglm.checkpoint_config(replace(model, variant="glm4"))
