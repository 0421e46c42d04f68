"""Tiny random models of architectures that our decoder lacks. A docstring says if vLLM has run one on a CPU."""

from copy import deepcopy

import pytest
import torch
import transformers

from tests.tiny import EOS, SHAPE, Tiny, respelt, save_tokenizer

_SHAPE = SHAPE | {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
_HYBRID = _SHAPE | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_QWEN_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    }
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "num_position_embeddings": 4,
    "out_hidden_size": 128,
    "patch_size": 2,
}
_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
_SPREAD = 0.06  # larger weights would amplify the rounding of bfloat16 beyond a trained model's


def _require(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")


def _saved(path, model):
    """Gives the model random matrices and norms. The decay rates and steps of recurrent layers stay as initialised."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "conv1d" in name:
                weight.normal_(0, 0.4)
            elif "lm_head" in name:
                weight.normal_(0, 0.2)
            elif weight.ndim > 1:
                weight.normal_(0, _SPREAD)
            elif "norm" in name:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(path)
    save_tokenizer(path)
    return Tiny(path, model.eval())


def _causal(path, model_type, seed, settings):
    _require(model_type)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(settings))
    return _saved(path, transformers.AutoModelForCausalLM.from_config(config))


def starcoder2(path, seed=0, **changes):
    """A plain dense decoder. vLLM runs it on a CPU in any dtype."""
    return _causal(path, "starcoder2", seed, _SHAPE | {"tie_word_embeddings": False} | changes)


def nemotron_h(path, seed=0, **changes):
    """One layer each of Mamba, attention and an MLP. vLLM runs it on a CPU, unless the pattern has experts (E)."""
    shape = {name: value for name, value in _SHAPE.items() if name != "num_hidden_layers"}
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64}
    settings = shape | mamba | experts | {"head_dim": 32, "hybrid_override_pattern": "M*-"}
    settings |= changes
    model = _causal(path, "nemotron_h", seed, settings)
    pattern = settings["hybrid_override_pattern"]
    return respelt(model, "layers_block_type", hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))


def qwen3_next(path, seed=0, **changes):
    """Qwen3.5's linear attention, with experts and no vision tower. vLLM runs it on a CPU only in bfloat16."""
    return _causal(path, "qwen3_next", seed, _HYBRID | _EXPERTS | {"partial_rotary_factor": 0.5} | changes)


def deepseek_v3(path, seed=0, **changes):
    """A latent cache (MLA), one dense layer and two with experts."""
    latent = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
    return _causal(path, "deepseek_v3", seed, _SHAPE | _ROUTED | latent | {"num_key_value_heads": 4} | changes)


def glm4_moe(path, seed=0, **changes):
    return _causal(path, "glm4_moe", seed, _SHAPE | _ROUTED | changes)


def minimax_m2(path, seed=0, **changes):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return _causal(path, "minimax_m2", seed, _SHAPE | experts | {"head_dim": 32} | changes)


def ministral3(path, seed=0, **changes):
    return _causal(path, "ministral3", seed, _SHAPE | {"head_dim": 32} | changes)


def _multimodal(path, model_type, seed, text, vision):
    _require(model_type)
    torch.manual_seed(seed)
    parts = {"text_config": text, "vision_config": vision}
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(parts), eos_token_id=EOS)
    return _saved(path, transformers.AutoModelForImageTextToText.from_config(config))


def qwen3_5(path, seed=0, **changes):
    """Linear and full attention, in a wrapper with a vision tower. vLLM needs torchvision for it, even for text."""
    return _multimodal(path, "qwen3_5", seed, _HYBRID | _QWEN_ROPE | changes, _QWEN_VISION)


def qwen3_5_moe(path, seed=0, **changes):
    return _multimodal(path, "qwen3_5_moe", seed, _HYBRID | _QWEN_ROPE | _EXPERTS | changes, _QWEN_VISION)


def qwen3_vl(path, seed=0, **changes):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    text = _SHAPE | {"head_dim": 32, "rope_scaling": rope}
    return _multimodal(path, "qwen3_vl", seed, text | changes, _QWEN_VISION | {"deepstack_visual_indexes": []})


def mistral3(path, seed=0, **changes):
    text = _SHAPE | {"model_type": "mistral", "head_dim": 32}
    return _multimodal(path, "mistral3", seed, text | changes, _VISION | {"model_type": "pixtral", "head_dim": 16})


def llama4(path, seed=0, **changes):
    """Chunked attention, and a layer with no rotary positions."""
    text = _SHAPE | {"head_dim": 32, "num_local_experts": 4, "intermediate_size_mlp": 128, "attention_chunk_size": 16}
    projector = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    return _multimodal(path, "llama4", seed, text | {"no_rope_layer_interval": 2} | changes, _VISION | projector)


def gemma4(path, seed=0, **changes):
    """Each layer has an embedding of its own, and the last two use the keys and values of the first two."""
    text = _SHAPE | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 7,
        "head_dim": 32,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": SHAPE["vocab_size"],
    }
    return _multimodal(path, "gemma4", seed, text | changes, None)


_TEXT_ONLY = (starcoder2, nemotron_h, qwen3_next, deepseek_v3, glm4_moe, minimax_m2, ministral3)
_MULTIMODAL = (qwen3_5, qwen3_5_moe, qwen3_vl, mistral3, llama4, gemma4)
OTHERS = {maker.__name__: maker for maker in _TEXT_ONLY + _MULTIMODAL}
