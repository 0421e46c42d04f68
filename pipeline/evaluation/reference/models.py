"""Loads each family into transformers' own classes, with no remote code.

Nothing here comes from `pipeline.models`: a mistake shared with the converter would cancel out.
"""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.dequantize import Dequantizer, is_renamed_expert, standardize_experts

StateDict = dict[str, Any]

_WRAPPER_NAME = re.compile(r"module|_orig_mod|_\w+_module")  # what DDP, torch.compile and FSDP add to a tensor's name
# The replacements that turn ChatGLM's tensor names into GLM's, in the order in which they are applied.
_CHATGLM_TO_GLM_NAMES = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.output_layer": "lm_head",
    "transformer.encoder": "model",
    "self_attention.dense": "self_attn.o_proj",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}


def load_reference(request: ReferenceRequest, state: StateDict | None = None) -> Any:
    """Returns the model with its adapter. `state` is from `read_state_dict`, and is the whole folder's by default."""
    config, dequantizer = read_config(request)
    model_type = config["model_type"]
    dtype = getattr(torch, request.dtype)

    # These two are published as remote code, so their weights are loaded into the class of a similar family.
    load_as_similar_family = {"baichuan": _load_baichuan, "chatglm": _load_chatglm}.get(model_type)
    if load_as_similar_family:
        state = state or read_state_dict(request)
        if request.adapter:
            state = _merge_adapter(state, request.adapter)
        return load_as_similar_family(config, state, request.variant, dtype)

    hf_config = transformers.AutoConfig.for_model(**adjust_config(config))
    if state or dequantizer or _needs_renaming(request, model_type):
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)]
        state = state or read_state_dict(request)
        model = _from_state_dict(model_class, hf_config, state, dtype, allow_unused=not dequantizer)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            request.folder, config=hf_config, dtype=dtype, trust_remote_code=False
        )

    if model_type == "gpt_oss":
        _set_swiglu_constants(model, config)
    if request.adapter:
        model, _ = attach_adapter(model, request.adapter, read_adapter(request.adapter))
    return model


def read_state_dict(request: ReferenceRequest, is_wanted: Callable[[str], bool] = lambda _: True) -> StateDict:
    """Returns the folder's wanted tensors, dequantized and cast to the request's dtype. The others are not read.

    Wrappers' names are stripped, experts are laid out as transformers publishes them, and `inv_freq` is left out.
    """
    config, dequantizer = read_config(request)
    stored: StateDict = {}
    for name in request.weight_files:
        stored |= _read_tensors(Path(request.folder, name), lambda key: is_wanted(key) and not key.endswith("inv_freq"))

    dtype = getattr(torch, request.dtype)
    tensors = dequantizer.dequantize(stored) if dequantizer else stored.items()
    state = {key: tensor.to(dtype) for key, tensor in tensors}
    if dequantizer and config["model_type"] == "gpt2":  # its layers keep their matrices as [in, out]
        for key in dequantizer.dequantized_keys:
            if ".h." in key:
                state[key] = state[key].T
    return standardize_experts(config["model_type"], state)


def read_config(request: ReferenceRequest) -> tuple[dict[str, Any], Dequantizer | None]:
    """Returns config.json without its quantization settings, and a dequantizer if the folder is quantized."""
    config = json.loads(Path(request.folder, "config.json").read_bytes())
    quantization_config = config.pop("quantization_config", None)
    quantization_config = quantization_config or (config.get("text_config") or {}).get("quantization_config")
    return config, Dequantizer.for_folder(Path(request.folder), quantization_config)


def _read_tensors(path: Path, is_wanted: Callable[[str], bool]) -> StateDict:
    """Returns the wanted tensors of a safetensors or pickle file, under their names without wrappers."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            keys = [key for key in file.keys() if is_wanted(_strip_wrappers(key))]  # noqa: SIM118
            return {_strip_wrappers(key): file.get_tensor(key) for key in keys}

    loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))  # older files cannot be mapped
    return {_strip_wrappers(key): tensor for key, tensor in loaded.items() if is_wanted(_strip_wrappers(key))}


def _strip_wrappers(key: str) -> str:
    """Returns a tensor's name without the levels that PyTorch's wrappers add."""
    return ".".join(level for level in key.split(".") if not _WRAPPER_NAME.fullmatch(level))


def _needs_renaming(request: ReferenceRequest, model_type: str) -> bool:
    """Returns whether a tensor has a wrapper's or a quantizer's name, which transformers would not load."""
    # transformers would silently leave random weights in the place of such tensors.
    for name in request.weight_files:
        path = Path(request.folder, name)
        file = safe_open(path, "pt") if path.suffix == ".safetensors" else torch.load(path, "meta", weights_only=True)
        if any(key != _strip_wrappers(key) or is_renamed_expert(model_type, key) for key in file.keys()):  # noqa: SIM118
            return True
    return False


def adjust_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config in a form that the installed transformers honours. TensorRT-LLM pins version 4."""
    config = dict(config)
    if (config.get("text_config") or config).get("attn_logit_softcapping"):
        config["attn_implementation"] = "eager"  # some releases pick a fused attention, and drop the cap
    if not transformers.__version__.startswith("4."):
        config["experts_implementation"] = "eager"  # the grouped products of version 5 fail on some widths
        return config

    rope = dict(config.get("rope_parameters") or {})  # as version 5 saves them
    if rope:
        config["rope_theta"] = rope.pop("rope_theta", config.get("rope_theta", 10_000.0))
        config["rope_scaling"] = config.get("rope_scaling") or rope or None
    if config.get("scale_attn_by_inverse_layer_idx") or config.get("scale_attn_weights") is False:
        config["attn_implementation"] = "eager"  # GPT-2's fused attention has only the usual scale
    return config


def _set_swiglu_constants(model: Any, config: dict[str, Any]) -> None:
    """Gives gpt-oss's experts the config's alpha and limit. Some releases hard-code those of the published models."""
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.alpha = config.get("swiglu_alpha", 1.702)
            module.limit = config.get("swiglu_limit", 7.0)


def read_adapter(adapter_dir: str) -> StateDict:
    """Returns an adapter's tensors, under their names without wrappers."""
    import peft

    return {_strip_wrappers(key): tensor for key, tensor in peft.load_peft_weights(adapter_dir).items()}


def attach_adapter(model: Any, adapter_dir: str, saved: StateDict) -> tuple[Any, list[str]]:
    """Returns the model wrapped by PEFT with the `saved` tensors, and the names of those that fit no module.

    The vocabulary is resized if the adapter brings an embedding.
    """
    import peft

    embedding_name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    embedding_keys = (f"{embedding_name}.weight", f"{embedding_name}.base_layer.weight")
    for key, tensor in saved.items():
        if key.replace(".token_adapter.", ".").endswith(embedding_keys):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)

    adapted = peft.PeftModel.from_pretrained(model, adapter_dir)
    report = peft.set_peft_model_state_dict(adapted, saved)  # loading skips the tensors that have a wrapper's names
    return adapted.eval(), report.unexpected_keys


def _merge_adapter(state: StateDict, adapter_dir: str) -> StateDict:
    """Returns the weights with the adapter merged by PEFT, into bare modules that have the published model's names."""
    import peft

    saved = {key.removeprefix("base_model.model."): value for key, value in peft.load_peft_weights(adapter_dir).items()}
    root = torch.nn.Module()
    for key, weight in state.items():
        *parent_names, name, kind = key.split(".")
        if kind != "weight":
            continue
        path = key.removesuffix(".weight")
        for saved_key in saved.keys() & {key, f"{path}.base_layer.weight"}:  # the vocabulary may have grown
            weight = saved[saved_key].to(weight.dtype)
        module = _make_bare_module(name, weight, state.get(f"{path}.bias"))
        _ensure_submodule(root, parent_names).add_module(name, module)

    config = peft.PeftConfig.from_pretrained(adapter_dir)
    config.task_type = None
    merged = peft.PeftModel.from_pretrained(root, adapter_dir, config=config).merge_and_unload()
    return dict(merged.state_dict())


def _make_bare_module(name: str, weight: Any, bias: Any) -> Any:
    """Returns a module that holds the weight, of a type that PEFT can adapt if the weight is a matrix."""
    if weight.ndim == 1:
        module = torch.nn.Module()
    elif "embed" in name:
        module = torch.nn.Embedding(*weight.shape, device="meta")
    else:
        module = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight)
    if bias is not None:
        module.bias = torch.nn.Parameter(bias)
    return module


def _ensure_submodule(root: Any, names: list[str]) -> Any:
    """Returns the module at a path of names under `root`, adding empty modules where the path has none yet."""
    module = root
    for name in names:
        if not hasattr(module, name):
            module.add_module(name, torch.nn.Module())
        module = getattr(module, name)
    return module


def _from_state_dict(model_class: Any, config: Any, state: StateDict, dtype: Any, *, allow_unused: bool = False) -> Any:
    """Returns the model with these weights. Raises ValueError if one is missing, or a nonzero one is left over.

    `allow_unused` accepts any left over. It is for a float folder, which may also hold such things as attention masks.
    """
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    # AutoGPTQ saved a bias of zeros where there is none.
    unused = [key for key in report["unexpected_keys"] if key not in state or state[key].any()]
    if report["missing_keys"] or (unused and not allow_unused):
        raise ValueError(f"the weights do not fit {model_class.__name__}: {report}")
    return model


def _load_baichuan(config: dict[str, Any], state: StateDict, variant: str, dtype: Any) -> Any:
    """Returns a Baichuan model as transformers' Llama. It changes `state` in place to Llama's tensors."""
    fused_keys = [key for key in state if "W_pack" in key]
    for key in fused_keys:
        for letter, rows in zip("qkv", state.pop(key).chunk(3), strict=True):
            state[key.replace("W_pack", f"{letter}_proj")] = rows

    head_key = "lm_head.weight" if "lm_head.weight" in state else "model.embed_tokens.weight"
    head = state[head_key]
    if variant.startswith("v2"):
        head = torch.nn.functional.normalize(head)
    state["lm_head.weight"] = head

    llama_config = transformers.LlamaConfig(
        vocab_size=len(head),
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_hidden_layers=config["num_hidden_layers"],
        num_attention_heads=config["num_attention_heads"],
        hidden_act=config.get("hidden_act", "silu"),
        rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        tie_word_embeddings=False,
    )
    model = _from_state_dict(transformers.LlamaForCausalLM, llama_config, state, dtype)
    if variant.endswith("13b"):
        model.register_forward_pre_hook(_replace_rotary_with_alibi, with_kwargs=True)
    return model


def _replace_rotary_with_alibi(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns a Llama's forward arguments, changed so that it uses ALiBi.

    Every position becomes 0, where rotary does nothing, and BLOOM's ALiBi bias is added to the causal mask.
    """
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    input_ids = kwargs["input_ids"]
    seq_len = input_ids.shape[1]
    bias = build_alibi_tensor(torch.ones(1, seq_len), model.config.num_attention_heads, torch.float32)
    causal_mask = torch.full((seq_len, seq_len), -torch.inf).triu(1)
    mask = bias - bias.transpose(1, 2) + causal_mask
    mask = mask[None].to(input_ids.device, model.dtype)
    return args, kwargs | {"position_ids": torch.zeros_like(input_ids), "attention_mask": mask}


def _load_chatglm(config: dict[str, Any], state: StateDict, variant: str, dtype: Any) -> Any:
    """Returns a ChatGLM model as transformers' GLM."""
    num_heads = config["num_attention_heads"]
    num_kv_heads = config.get("multi_query_group_num", 1) if config.get("multi_query_attention") else num_heads
    head_size = config.get("kv_channels", 128)
    qkv_sizes = [num_heads * head_size, num_kv_heads * head_size, num_kv_heads * head_size]

    renamed: StateDict = {}
    for key, tensor in state.items():
        for chatglm_name, glm_name in _CHATGLM_TO_GLM_NAMES.items():
            key = key.replace(chatglm_name, glm_name)
        if "query_key_value" in key:
            for letter, rows in zip("qkv", tensor.split(qkv_sizes), strict=True):
                renamed[key.replace("self_attention.query_key_value", f"self_attn.{letter}_proj")] = rows
        else:
            renamed[key] = tensor

    # ChatGLM2 divides the positions by the ratio. Later versions multiply the base.
    rope_ratio = float(config.get("rope_ratio", 1))
    rope: dict[str, Any] = {}
    if variant != "chatglm2":
        rope["rope_theta"] = 10_000 * rope_ratio
    elif rope_ratio != 1:
        rope["rope_scaling"] = {"rope_type": "linear", "factor": rope_ratio}

    glm_config = transformers.GlmConfig(
        vocab_size=len(renamed["lm_head.weight"]),
        hidden_size=config["hidden_size"],
        intermediate_size=config["ffn_hidden_size"],
        num_hidden_layers=config["num_layers"],
        num_attention_heads=num_heads,
        num_key_value_heads=num_kv_heads,
        head_dim=head_size,
        rms_norm_eps=config.get("layernorm_epsilon", 1e-5),
        attention_bias=config.get("add_qkv_bias", False),
        pad_token_id=None,
        eos_token_id=None,
        **rope,
    )
    return _from_state_dict(transformers.GlmForCausalLM, glm_config, renamed, dtype)
