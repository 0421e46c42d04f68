"""Which models TensorRT-LLM's engine flow computes as they were published."""

import math
from collections.abc import Iterator

from pipeline.errors import Fix, Problem
from pipeline.models.families.gemma import window_period
from pipeline.models.families.rotary import longrope_gain
from pipeline.spec.model import ModelSpec, RopeScaling

GEMMA = ("gemma2", "gemma3", "gemma3_text")
# These families neither send nor receive between stages in the engine flow.
WITHOUT_PIPELINE_PARALLELISM = ("baichuan", "chatglm", "glm", "gpt_neox", "phi3")
_FAMILIES = (
    *("llama", "mistral", "mixtral", "granite", "qwen2", "qwen3", "qwen3_moe"),
    *("gpt2", "gpt_neox", "phi3", "baichuan", "chatglm", "glm", *GEMMA),
)
_OTHER_BACKENDS: list[Fix] = [{"backend": "tensorrt"}, {"backend": "trtllm_torch"}]


def model_problems(model: ModelSpec) -> Iterator[Problem]:
    """Yields a problem if the engine flow lacks the model's family, or else for each feature that it lacks."""
    if model.family not in _FAMILIES:
        yield Problem(f"TensorRT-LLM's engine flow has no {model.family} model", _OTHER_BACKENDS)
        return
    for feature, is_present in _unsupported_features(model).items():
        if is_present:
            yield Problem(f"TensorRT-LLM's checkpoint cannot describe this model: {feature}", _OTHER_BACKENDS)


def _unsupported_features(model: ModelSpec) -> dict[str, object]:
    """Returns the features that TensorRT-LLM silently drops for this family, each truthy if the model has it."""
    scaling = model.rope.scaling if model.rope else None
    features: dict[str, object] = {"YaRN with truncate=false": scaling and not scaling.truncate}
    match model.family:
        case "gpt2":
            features["attention that is scaled by layer, or not at all"] = model.attention_scales
        case "qwen3" | "qwen3_moe":
            features["Qwen3 with attention_bias"] = model.dense_bias
            features["dense layers among those with experts"] = model.experts and model.experts.dense_layers
        case "gemma3" | "gemma3_text":
            is_scaled = any(rope and rope.scaling for rope in (model.rope, *model.ropes))
            features["Gemma 3 with rope scaling, which it would apply to the layers with a window too"] = is_scaled
            features["Gemma 3 with irregular layer_types"] = not window_period(model)
            features["Gemma 3 with final_logit_softcapping"] = model.logit_cap
        case "glm":
            features["GLM with another activation than silu"] = model.activation != "silu"
        case "phi3":
            has_other_scaling = scaling and not _is_default_longrope(scaling, model.max_positions)
            features["Phi-3 with another activation than silu"] = model.activation != "silu"
            features["Phi-3 with a head_dim of its own"] = model.head_size * model.num_heads != model.hidden_size
            features["Phi-3 with other rope scaling than longrope at its usual attention_factor"] = has_other_scaling
        case "gpt_neox":
            has_other_mlp_width = model.intermediate_size != 4 * model.hidden_size
            features["GPT-NeoX without use_parallel_residual"] = not model.parallel_residual
            features["GPT-NeoX without attention_bias"] = not model.qkv_bias
            features["GPT-NeoX with rope scaling"] = scaling
            features["GPT-NeoX with another layer_norm_eps than 1e-5"] = model.norm_eps != 1e-5
            features["GPT-NeoX with an MLP that is not 4 times as wide"] = has_other_mlp_width
    return features


def _is_default_longrope(scaling: RopeScaling, max_positions: int) -> bool:
    """Returns whether the scaling is longrope, with the attention factor that follows from its lengths."""
    if scaling.kind != "longrope":
        return False
    default_factor = longrope_gain(max_positions / scaling.original_positions, scaling.original_positions)
    return math.isclose(scaling.attention_factor, default_factor)
