"""The checkpoint format: its config's fields and defaults, and each rank's tensors."""

import json
import sys

import ml_dtypes  # noqa: F401  (gives numpy its bfloat16)
import numpy as np
from safetensors.numpy import load_file

from tensorrt_llm import rules

_REQUIRED = ("architecture", "dtype", "hidden_size", "num_hidden_layers", "num_attention_heads")
_MAPPING = {"world_size": 1, "tp_size": 1, "pp_size": 1, "cp_size": 1, "gpus_per_node": 8}
_MAPPING |= {"moe_tp_size": -1, "moe_ep_size": -1}
_QUANTIZATION = {"quant_algo": None, "kv_cache_quant_algo": None, "group_size": 128, "exclude_modules": None}
_ROTARY = {"rotary_base": 10000.0, "rotary_scaling": None}
_BIASES = _ROTARY | {"attn_bias": False, "mlp_bias": False}
_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "output_multiplier_scale")
_LLAMA = _BIASES | dict.fromkeys(_MULTIPLIERS, 1.0) | {"moe": None}
_GEMMA = _BIASES | {"query_pre_attn_scalar": ..., "final_logit_softcapping": None}
_QWEN = _BIASES | {"attn_bias": True, "qwen_type": ..., "seq_length": ...}
_GPT = {"bias": True, "gpt_variant": "gpt2"}
_GLM = _ROTARY | {"chatglm_version": "chatglm3", "rotary_pct": 0.5, "rmsnorm": True, "add_qkv_bias": True}
_GLM |= {"add_bias_linear": False, "apply_query_key_layer_scaling": False}
# Each architecture's own fields. `...` marks one with no default.
MODEL_MAP = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "MixtralForCausalLM": _LLAMA,
    "GraniteForCausalLM": _LLAMA,
    "Gemma2ForCausalLM": _GEMMA | {"attn_logit_softcapping": None},
    "Gemma3ForCausalLM": _GEMMA | {"_sliding_window_pattern": ..., "rope_local_base_freq": ..., "sliding_window": ...},
    "Phi3ForCausalLM": _ROTARY | {"rotary_pct": 1.0},
    "GPTNeoXForCausalLM": _ROTARY | {"rotary_pct": ..., "rotary_emb_base": ..., "bias": True},
    "Qwen3MoeForCausalLM": _QWEN | {"moe": ..., "moe_intermediate_size": ...},
    "Qwen2ForCausalLM": _QWEN,
    "Qwen3ForCausalLM": _QWEN,
    "GPT2LMHeadModel": _GPT,
    "GPTForCausalLM": _GPT,
    "BaichuanForCausalLM": {"model_version": None},
    "ChatGLMModel": _GLM,
    "ChatGLMForCausalLM": _GLM,
}


def warn(message):
    print(f"[TRT-LLM] [W] {message}", file=sys.stderr)


def _strictly(defaults, given, owner):
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"{owner}.__init__() got an unexpected keyword argument {unknown.pop()!r}")
    return defaults | given


def complete(given):
    """With every default filled in. A field that the architecture does not know has no effect."""
    required = {name: given[name] for name in _REQUIRED}
    assert given["architecture"] in MODEL_MAP, f"Unsupported model architecture: {given['architecture']}"
    assert given["dtype"] in ("float16", "bfloat16", "float32")
    hidden, heads = given["hidden_size"], given["num_attention_heads"]
    head_size = given.get("head_size", hidden // heads)
    own = MODEL_MAP[given["architecture"]]
    defaults = own | {
        "vocab_size": None,
        "max_position_embeddings": None,
        "num_key_value_heads": heads,
        "head_size": head_size,
        "intermediate_size": 4 * hidden,
        "hidden_act": "gelu",
        "norm_epsilon": 1e-5,
        "logits_dtype": "float32",
        "position_embedding_type": "learned_absolute",
        "rotary_embedding_dim": int(head_size * given.get("rotary_pct", 1)),
    }
    config = required | {name: given.get(name, default) for name, default in defaults.items()}
    if absent := [name for name, value in config.items() if value is ...]:
        raise AttributeError(f"the config has no attribute {absent[0]!r}")
    config["mapping"] = mapping = _strictly(_MAPPING, given.get("mapping", {}), "Mapping")
    config["quantization"] = _strictly(_QUANTIZATION, given.get("quantization", {}), "QuantConfig")
    for name in given.keys() - config.keys():
        warn(f"Implicitly setting PretrainedConfig.{name}")

    tp, pp, kv = mapping["tp_size"], mapping["pp_size"], config["num_key_value_heads"]
    if mapping["world_size"] != tp * pp * mapping["cp_size"]:
        raise ValueError("world_size must equal to tp_size * pp_size * cp_size")
    assert heads % tp == 0, "num_attention_heads must be divisible by tp_size"
    assert config["intermediate_size"] % tp == 0
    assert kv % tp == 0 or tp % kv == 0
    assert config["num_hidden_layers"] % pp == 0
    assert pp == 1 or not {"model_version", "rotary_pct"} & own.keys(), "this model has no pipeline stages"
    return config


def read_config(folder):
    return complete(json.loads((folder / "config.json").read_text()))


def shapes(config, rank):
    tp, pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
    hidden, vocab, d = config["hidden_size"], config["vocab_size"], config["head_size"]
    q, k = config["num_attention_heads"] // tp, -(-config["num_key_value_heads"] // tp)
    wide, gpt, qwen = config["intermediate_size"] // tp, config.get("bias", False), config.get("qwen_type")
    mlp_bias = gpt or config.get("mlp_bias")
    layer = {
        "input_layernorm": ((hidden,), gpt),
        "post_layernorm": ((hidden,), gpt),
        "attention.qkv": (((q + 2 * k) * d, hidden), gpt or config.get("attn_bias") or config.get("add_qkv_bias")),
        "attention.dense": ((hidden, q * d), gpt or (config.get("attn_bias") and not qwen)),
        "mlp.fc": ((2 * wide if config["hidden_act"] == "swiglu" else wide, hidden), mlp_bias),
        "mlp.proj": ((hidden, wide), mlp_bias),
    }
    gemma = "query_pre_attn_scalar" in config
    if moe := config.get("moe"):
        count, wide = moe["num_experts"], config.get("moe_intermediate_size", config["intermediate_size"]) // tp
        assert (config["mapping"]["moe_tp_size"], config["hidden_act"]) == (tp, "swiglu")
        experts = {
            "mlp.router": (count, hidden),
            "mlp.fc": (count, 2 * wide, hidden),
            "mlp.proj": (count, hidden, wide),
        }
        layer |= {name: (shape, False) for name, shape in experts.items()}
    elif not {"gpt_variant", "rotary_pct"} & config.keys():
        layer["mlp.gate"] = layer["mlp.fc"]
    if gemma:
        layer["pre_feedforward_layernorm"] = layer["post_feedforward_layernorm"] = layer["post_layernorm"]
    if "rotary_emb_base" in config:
        layer["post_attention_layernorm"] = layer.pop("post_layernorm")
    if qwen in ("qwen3", "qwen3_moe") or "sliding_window" in config:
        layer["attention.q_layernorm"] = layer["attention.k_layernorm"] = ((d,), False)
    count = config["num_hidden_layers"] // pp
    modules = {f"transformer.layers.{i}.{name}": module for i in range(count) for name, module in layer.items()}
    if rank // tp == 0:
        modules["transformer.vocab_embedding"] = ((-(-vocab // tp) if gemma else vocab, hidden), False)
        if config["position_embedding_type"] == "learned_absolute":
            modules["transformer.position_embedding"] = ((config["max_position_embeddings"], hidden), False)
    if rank // tp == pp - 1:
        modules |= {"transformer.ln_f": ((hidden,), gpt), "lm_head": ((-(-vocab // tp), hidden), False)}
    weights = {f"{name}.weight": shape for name, (shape, _) in modules.items()}
    if config["quantization"]["kv_cache_quant_algo"]:  # kv_cache_quantize in quantization/quantize.py, 0.16
        weights |= {f"transformer.layers.{i}.attention.kv_cache_scaling_factor": (1,) for i in range(count)}
    return weights | {f"{name}.bias": shape[:1] for name, (shape, bias) in modules.items() if bias}


def load_rank(folder, config, rank):
    """In float32. Weight-only quantization happens here: symmetric, with a scale for each output channel."""
    stored, expected = load_file(folder / f"rank{rank}.safetensors"), shapes(config, rank)
    if absent := expected.keys() - stored.keys():
        raise RuntimeError(f"Required but not provided tensors:{absent}")
    if extra := stored.keys() - expected.keys():
        warn(f"Provided but not required tensors: {extra}")
    bits = {None: None, "W8A16": 8, "W4A16": 4}[config["quantization"]["quant_algo"]]
    tensors = {}
    for name, shape in expected.items():
        assert stored[name].shape == shape, f"{name}: the value updated is not the same shape as the original"
        if stored[name].dtype.name != ("float32" if ".router." in name else config["dtype"]):
            warn(f"Parameter {name} was initialized as {config['dtype']} but set to {stored[name].dtype}")
        tensors[name] = tensor = stored[name].astype(np.float32)
        if bits and tensor.ndim > 1 and ".layers." in name and ".router." not in name:
            rules.check_weight_only(shape[-2:])
            most = 2 ** (bits - 1)
            scale = np.abs(tensor).max(axis=-1, keepdims=True) / most
            tensors[name] = np.clip(np.round(tensor / scale), -most, most - 1) * scale
    return tensors
