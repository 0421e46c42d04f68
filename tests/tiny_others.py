"""Tiny random models of architectures that our decoder lacks. Their shapes suit vLLM's CPU kernels."""

import pytest
import torch
import transformers

from tests.tiny import EOS, SHAPE, Tiny, save_tokenizer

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
    config = transformers.AutoConfig.for_model(model_type, **settings)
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
    return _causal(path, "nemotron_h", seed, settings | changes)


def qwen3_next(path, seed=0, **changes):
    """Qwen3.5's linear attention, with experts and no vision tower. vLLM runs it on a CPU only in bfloat16."""
    return _causal(path, "qwen3_next", seed, _HYBRID | _EXPERTS | {"partial_rotary_factor": 0.5} | changes)


def qwen3_5(path, seed=0, model_type="qwen3_5", **changes):
    """Linear and full attention, in a wrapper with a vision tower. vLLM needs torchvision for it, even for text."""
    _require(model_type)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    rope |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=_HYBRID | {"rope_parameters": rope} | changes,
        vision_config=vision | {"out_hidden_size": 128, "patch_size": 2},
        eos_token_id=EOS,
    )
    torch.manual_seed(seed)
    return _saved(path, transformers.AutoModelForImageTextToText.from_config(config))


def qwen3_5_moe(path, seed=0, **changes):
    return qwen3_5(path, seed, "qwen3_5_moe", **_EXPERTS | changes)


OTHERS = {maker.__name__: maker for maker in (starcoder2, nemotron_h, qwen3_next, qwen3_5, qwen3_5_moe)}
