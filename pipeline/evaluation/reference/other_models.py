"""Loads a model that no family here describes into transformers' own class for it, with no remote code.

Nothing else has checked such a folder's tensors. So a weight that is missing, which transformers would leave random,
and an adapter's tensor that fits no module, which PEFT would drop, are both failures.
"""

import re
from typing import Any

import torch
import transformers

from pipeline.errors import Failed
from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.models import (
    StateDict,
    adjust_config,
    attach_adapter,
    read_adapter,
    read_config,
    read_state_dict,
)
from pipeline.text import join_first

_ADVICE = "Skip agreement with evaluate.parity=false"
# Text never goes through these modules, and some fine-tunes are published without them.
_ENCODER_KEY = re.compile(r"vision|visual|audio|multi_modal_projector")
_LAYER_PATH = re.compile(r".*?\.layers\.\d+")
# These may name a kernel that is not installed, or one on the hub, which is remote code.
_KERNEL_FIELDS = ("attn_implementation", "_attn_implementation", "experts_implementation", "_experts_implementation")


def load_other_model(request: ReferenceRequest, state: StateDict | None = None) -> Any:
    """Returns `request.model_class` with the folder's weights, or else those in `state`, and with its adapter."""
    model_class = getattr(transformers, str(request.model_class))
    config = _make_config(request, model_class)
    _, dequantizer = read_config(request)
    if dequantizer and not request.transformers_unpacks:
        state = state or read_state_dict(request)

    model, report = model_class.from_pretrained(
        None if state else request.folder,
        config=config,
        state_dict=state,
        dtype=getattr(torch, request.dtype),
        trust_remote_code=False,
        output_loading_info=True,
    )
    missing = sorted(key for key in report["missing_keys"] if not _ENCODER_KEY.search(key))
    if missing:
        raise Failed(f"{request.model_class} needs {join_first(missing)}, which the weights lack. {_ADVICE}.")

    if request.adapter:
        return _attach_whole_adapter(model, request.adapter)
    return model


def _make_config(request: ReferenceRequest, model_class: Any) -> Any:
    """Returns the folder's config as the class takes it. It is quantized only if transformers unpacks the weights."""
    fields, _ = transformers.PretrainedConfig.get_config_dict(request.folder)
    text_fields = fields.get("text_config") or {}
    quantization_config = fields.pop("quantization_config", None)
    quantization_config = text_fields.pop("quantization_config", None) or quantization_config
    for name in _KERNEL_FIELDS:
        fields.pop(name, None)
        text_fields.pop(name, None)

    config_class = model_class.config_class
    if text_fields and "text_config" in config_class.sub_configs:
        fields["text_config"] = adjust_config(text_fields)
    elif text_fields:  # the class is only the wrapper's language model
        fields = text_fields
    fields.pop("model_type", None)  # a publisher may have its own for a known class, as Kimi K2 does
    config = config_class(**adjust_config(fields))
    if request.transformers_unpacks:
        config.quantization_config = quantization_config | {"dequantize": True}
    return config


def _attach_whole_adapter(model: Any, adapter_dir: str) -> Any:
    """Returns the model wrapped by PEFT. Raises Failed if any of the adapter's tensors fits no module."""
    saved = read_adapter(adapter_dir)
    is_wrapper = hasattr(model.base_model, "language_model")
    if is_wrapper and not any("language_model" in key for key in saved):  # trained on the language model alone
        saved = {re.sub(r"(?<=^base_model\.model\.model\.)", "language_model.", key): saved[key] for key in saved}

    adapted, unused = attach_adapter(model, adapter_dir, saved)
    emptied_layers = {name for name, module in adapted.named_modules() if not any(True for _ in module.children())}
    misfits = sorted(key for key in unused if _layer_path(key) not in emptied_layers)
    if misfits:
        raise Failed(f"The adapter has {join_first(misfits)}, for no module of {type(model).__name__}. {_ADVICE}.")
    return adapted


def _layer_path(key: str) -> str | None:
    """Returns the name of the decoder layer that a tensor belongs to, or None if it belongs to none."""
    match = _LAYER_PATH.match(key)
    return match[0] if match else None
