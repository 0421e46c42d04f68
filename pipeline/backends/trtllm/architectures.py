"""Which models TensorRT-LLM's engine flow computes as they were published."""

import math
from collections.abc import Iterator

from pipeline.errors import Fix, Problem
from pipeline.models.families.gemma import window_period
from pipeline.models.families.rotary import longrope_gain
from pipeline.spec.model import ModelSpec

GEMMA = ("gemma2", "gemma3", "gemma3_text")
# These neither send nor receive between stages in the engine flow.
WITHOUT_PIPELINE_PARALLELISM = ("baichuan", "chatglm", "glm", "gpt_neox", "phi3")
_FAMILIES = (
    *("llama", "mistral", "mixtral", "granite", "qwen2", "qwen3", "qwen3_moe"),
    *("gpt2", "gpt_neox", "phi3", "baichuan", "chatglm", "glm", *GEMMA),
)
_OTHERS: list[Fix] = [{"backend": "tensorrt"}, {"backend": "trtllm_torch"}]


def model_problems(model: ModelSpec) -> Iterator[Problem]:
    if model.family not in _FAMILIES:
        yield Problem(f"TensorRT-LLM's engine flow has no {model.family} model", _OTHERS)
        return
    for what, present in _beyond_its_config(model).items():
        if present:
            yield Problem(f"TensorRT-LLM's checkpoint cannot describe this model: {what}", _OTHERS)


def _beyond_its_config(model: ModelSpec) -> dict[str, object]:
    """Upstream's class would build without these, and say nothing."""
    scaling = model.rope.scaling if model.rope else None
    lacking: dict[str, object] = {"YaRN with truncate=false": scaling and not scaling.truncate}
    match model.family:
        case "gpt2":
            lacking["attention that is scaled by layer, or not at all"] = model.attention_scales
        case "qwen3" | "qwen3_moe":
            lacking["Qwen3 with attention_bias"] = model.dense_bias
            lacking["dense layers among those with experts"] = model.experts and model.experts.dense_layers
        case "gemma3" | "gemma3_text":
            scaled = any(rope and rope.scaling for rope in (model.rope, *model.ropes))
            lacking["Gemma 3 with rope scaling, which it would apply to the layers with a window too"] = scaled
            lacking["Gemma 3 with irregular layer_types"] = not window_period(model)
            lacking["Gemma 3 with final_logit_softcapping"] = model.logit_cap
        case "glm":
            lacking["GLM with another activation than silu"] = model.activation != "silu"
        case "phi3":
            lacking["Phi-3 with another activation than silu"] = model.activation != "silu"
            lacking["Phi-3 with a head_dim of its own"] = model.head_size * model.num_heads != model.hidden_size
            lacking["Phi-3 with other rope scaling than longrope at its usual attention_factor"] = scaling and not (
                scaling.kind == "longrope"
                and math.isclose(
                    scaling.attention_factor,
                    longrope_gain(model.max_positions / scaling.original_positions, scaling.original_positions),
                )
            )
        case "gpt_neox":
            lacking["GPT-NeoX without use_parallel_residual"] = not model.parallel_residual
            lacking["GPT-NeoX without attention_bias"] = not model.qkv_bias
            lacking["GPT-NeoX with rope scaling"] = scaling
            lacking["GPT-NeoX with another layer_norm_eps than 1e-5"] = model.norm_eps != 1e-5
            lacking["GPT-NeoX with an MLP that is not 4 times as wide"] = (
                model.intermediate_size != 4 * model.hidden_size
            )
    return lacking
