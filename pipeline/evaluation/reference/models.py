"""Each family in transformers' own classes, with no remote code.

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

State = dict[str, Any]
_WRAPPER = re.compile(r"_\w+_module")


def load_reference(request: ReferenceRequest, state: State | None = None) -> Any:
    """Returns the model with its adapter. `state` is from `published_state`, and is the whole folder's by default."""
    config, scheme = _config_and_scheme(request)
    dtype = getattr(torch, request.dtype)
    if rename := {"baichuan": _baichuan, "chatglm": _chatglm}.get(config["model_type"]):
        state = state or published_state(request)
        return rename(config, _merged(state, request.adapter) if request.adapter else state, request.variant, dtype)
    settings = transformers.AutoConfig.for_model(**_for_this_release(config))
    if state or scheme or _needs_renaming(request, config["model_type"]):
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
        model = _filled(model_class, settings, state or published_state(request), dtype, allow_unused=not scheme)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            request.folder, config=settings, dtype=dtype, trust_remote_code=False
        )
    if config["model_type"] == "gpt_oss":  # some releases have the published models' two numbers built in
        for name, experts in model.named_modules():
            if name.endswith(".experts"):
                experts.alpha, experts.limit = config.get("swiglu_alpha", 1.702), config.get("swiglu_limit", 7.0)
    return _adapted(model, request.adapter).eval() if request.adapter else model


def published_state(request: ReferenceRequest, wanted: Callable[[str], bool] = lambda _: True) -> State:
    """Returns the folder's tensors whose names are wanted, as floats. The others are not read."""
    config, scheme = _config_and_scheme(request)
    dtype = getattr(torch, request.dtype)
    stored: State = {}
    for name in request.weight_files:
        stored |= _read(Path(request.folder, name), lambda key: wanted(key) and not key.endswith("inv_freq"))
    state = {key: tensor.to(dtype) for key, tensor in (scheme.dequantized(stored) if scheme else stored.items())}
    if scheme and config["model_type"] == "gpt2":  # its layers keep their matrices as [in, out]
        state = {key: t.T if key in scheme.restored and ".h." in key else t for key, t in state.items()}
    return standardize_experts(config["model_type"], state)


def _config_and_scheme(request: ReferenceRequest) -> tuple[dict[str, Any], Dequantizer | None]:
    config = json.loads(Path(request.folder, "config.json").read_bytes())
    return config, Dequantizer.of(Path(request.folder), config.pop("quantization_config", None))


def _read(path: Path, wanted: Callable[[str], bool]) -> State:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {_bare(key): file.get_tensor(key) for key in file.keys() if wanted(_bare(key))}  # noqa: SIM118
    loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))  # older files cannot be mapped
    return {_bare(key): tensor for key, tensor in loaded.items() if wanted(_bare(key))}


def _bare(key: str) -> str:
    """Without the levels that PyTorch's wrappers add."""
    levels = key.split(".")
    return ".".join(name for name in levels if name not in ("module", "_orig_mod") and not _WRAPPER.fullmatch(name))


def _needs_renaming(request: ReferenceRequest, model_type: str) -> bool:
    """Whether tensors have a wrapper's names or a quantizer's. transformers would leave random ones in their place."""
    for path in (Path(request.folder, name) for name in request.weight_files):
        held = safe_open(path, "pt") if path.suffix == ".safetensors" else torch.load(path, "meta", weights_only=True)
        if any(key != _bare(key) or is_renamed_expert(model_type, key) for key in held.keys()):  # noqa: SIM118
            return True
    return False


def _for_this_release(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config in a form that this release of transformers honours. TensorRT-LLM pins version 4."""
    if config.get("attn_logit_softcapping"):
        config = config | {"attn_implementation": "eager"}  # some releases pick a fused one, and drop the cap
    if not transformers.__version__.startswith("4."):
        return config | {"experts_implementation": "eager"}  # its grouped products fail on some widths
    if rope := dict(config.get("rope_parameters") or {}):  # as version 5 saves them
        theta = rope.pop("rope_theta", config.get("rope_theta", 10_000.0))
        config = config | {"rope_theta": theta, "rope_scaling": config.get("rope_scaling") or rope or None}
    if config.get("scale_attn_by_inverse_layer_idx") or config.get("scale_attn_weights") is False:
        config = config | {"attn_implementation": "eager"}  # GPT-2's fused attention has only the usual scale
    return config


def _adapted(model: Any, adapter: str) -> Any:
    import peft

    saved = {_bare(key): tensor for key, tensor in peft.load_peft_weights(adapter).items()}
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for key, tensor in saved.items():
        if key.replace(".token_adapter.", ".").endswith((f"{name}.weight", f"{name}.base_layer.weight")):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(model, adapter)
    peft.set_peft_model_state_dict(adapted, saved)  # for those that it has passed over, under a wrapper's names
    return adapted


def _merged(state: State, adapter: str) -> State:
    """PEFT's own merge, on bare modules that stand where the published model has them."""
    import peft

    saved = {key.removeprefix("base_model.model."): t for key, t in peft.load_peft_weights(adapter).items()}
    root = torch.nn.Module()
    for key, weight in state.items():
        *parents, name, kind = key.split(".")
        if kind != "weight":
            continue
        holder = root
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, torch.nn.Module())
            holder = getattr(holder, parent)
        path = key.removesuffix(".weight")
        for resaved in saved.keys() & {key, f"{path}.base_layer.weight"}:  # the vocabulary may have grown
            weight = saved[resaved].to(weight.dtype)
        if weight.ndim == 1:
            module = torch.nn.Module()
        elif "embed" in name:
            module = torch.nn.Embedding(*weight.shape, device="meta")
        else:
            module = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        module.weight = torch.nn.Parameter(weight)
        if (bias := state.get(f"{path}.bias")) is not None:
            module.bias = torch.nn.Parameter(bias)
        holder.add_module(name, module)
    config = peft.PeftConfig.from_pretrained(adapter)
    config.task_type = None
    return dict(peft.PeftModel.from_pretrained(root, adapter, config=config).merge_and_unload().state_dict())


def _filled(model_class: Any, config: Any, state: State, dtype: Any, *, allow_unused: bool = False) -> Any:
    """Returns the model with these weights. A float folder may hold more, such as attention masks."""
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    # AutoGPTQ saved a bias of zeros where there is none.
    unused = [key for key in report["unexpected_keys"] if key not in state or state[key].any()]
    if report["missing_keys"] or (unused and not allow_unused):
        raise ValueError(f"the weights do not fit {model_class.__name__}: {report}")
    return model


def _baichuan(config: dict[str, Any], state: State, variant: str, dtype: Any) -> Any:
    for key in [key for key in state if "W_pack" in key]:
        for letter, third in zip("qkv", state.pop(key).chunk(3), strict=True):
            state[key.replace("W_pack", f"{letter}_proj")] = third
    head = state["lm_head.weight" if "lm_head.weight" in state else "model.embed_tokens.weight"]
    state["lm_head.weight"] = torch.nn.functional.normalize(head) if variant.startswith("v2") else head
    shared = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    settings = transformers.LlamaConfig(
        vocab_size=len(head),
        hidden_act=config.get("hidden_act", "silu"),
        rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        tie_word_embeddings=False,
        **{name: config[name] for name in shared},
    )
    model = _filled(transformers.LlamaForCausalLM, settings, state, dtype)
    if variant.endswith("13b"):
        model.register_forward_pre_hook(_alibi_for_rotary, with_kwargs=True)
    return model


def _alibi_for_rotary(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """At position 0 rotary does nothing, and BLOOM's ALiBi bias goes in with the causal mask."""
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    ids = kwargs["input_ids"]
    length = ids.shape[1]
    bias = build_alibi_tensor(torch.ones(1, length), model.config.num_attention_heads, torch.float32)
    mask = bias - bias.transpose(1, 2) + torch.full((length, length), -torch.inf).triu(1)
    mask = mask[None].to(ids.device, model.dtype)
    return args, kwargs | {"position_ids": torch.zeros_like(ids), "attention_mask": mask}


def _chatglm(config: dict[str, Any], state: State, variant: str, dtype: Any) -> Any:
    heads, size = config["num_attention_heads"], config.get("kv_channels", 128)
    groups = config.get("multi_query_group_num", 1) if config.get("multi_query_attention") else heads
    spellings = {
        "transformer.embedding.word_embeddings": "model.embed_tokens",
        "transformer.encoder.final_layernorm": "model.norm",
        "transformer.output_layer": "lm_head",
        "transformer.encoder": "model",
        "self_attention.dense": "self_attn.o_proj",
        "dense_h_to_4h": "gate_up_proj",
        "dense_4h_to_h": "down_proj",
    }
    renamed: State = {}
    for key, tensor in state.items():
        for theirs, ours in spellings.items():
            key = key.replace(theirs, ours)
        if "query_key_value" in key:
            for letter, rows in zip("qkv", tensor.split([heads * size, groups * size, groups * size]), strict=True):
                renamed[key.replace("self_attention.query_key_value", f"self_attn.{letter}_proj")] = rows
        else:
            renamed[key] = tensor
    ratio = float(config.get("rope_ratio", 1))
    stretched = {"rope_scaling": {"rope_type": "linear", "factor": ratio}} if ratio != 1 else {}
    settings = transformers.GlmConfig(
        vocab_size=len(renamed["lm_head.weight"]),
        hidden_size=config["hidden_size"],
        intermediate_size=config["ffn_hidden_size"],
        num_hidden_layers=config["num_layers"],
        num_attention_heads=heads,
        num_key_value_heads=groups,
        head_dim=size,
        rms_norm_eps=config.get("layernorm_epsilon", 1e-5),
        attention_bias=config.get("add_qkv_bias", False),
        pad_token_id=None,
        eos_token_id=None,
        **({"rope_theta": 10_000 * ratio} if variant != "chatglm2" else stretched),
    )
    return _filled(transformers.GlmForCausalLM, settings, renamed, dtype)
