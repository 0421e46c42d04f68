"""Builds transformers' own model with no weights, in a child process. Only classes of the library itself are used."""

import copy
import json
import re
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from pipeline.models.inventory.listing import ListedTensor, stack_experts
from pipeline.models.inventory.meta_device import MetaModel

_SIZE_FIELD = re.compile(r"(?!ep_size).*_(size|dim|rank|experts)")  # DeepSeek's ep_size only places the experts
_CLASS_NAMES_BY_TYPE = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)


def build(config_json: str, connection: object = None) -> MetaModel:
    """Returns the tensors of the config's model, or else of its language model, or else an empty MetaModel."""
    whole = json.loads(config_json, object_hook=_decode_float)
    for config in (whole, whole.get("text_config") or {}):
        model_class = _model_class(config, is_nested=config is not whole)
        if model_class is None:
            continue
        fields = {name: value for name, value in config.items() if name != "model_type"}
        parsed = model_class.config_class.from_dict(copy.deepcopy(fields))
        with torch.device("meta"):
            model = model_class(parsed)
        tensors = stack_experts(ListedTensor(name, tuple(tensor.shape)) for name, tensor in model.named_parameters())
        text_config = json.dumps(parsed.get_text_config().to_dict(), default=str)
        return MetaModel(tuple(tensors), text_config, is_text_only=config is not whole)
    return MetaModel()


def _decode_float(fields: dict[str, Any]) -> Any:
    """Returns the float that transformers 5 saves as {"__float__": "Infinity"}, or any other object unchanged."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _model_class(config: dict[str, Any], *, is_nested: bool) -> Any:
    """Returns the library's class for the config, or None if it has none that can be trusted.

    A class that matches only `architectures`, or only `model_type`, may be another model than the publisher's. So may
    the language model that is nested in an unknown model. Such a class is trusted if it knows every size in the config.
    """
    model_type = config.get("model_type")
    named = [_library_class(name) for name in config.get("architectures") or ()]
    by_type = [_library_class(names.get(model_type)) for names in _CLASS_NAMES_BY_TYPE]
    for model_class in filter(None, named + by_type):
        matches_name = model_class in named or not named
        matches_type = model_class.config_class.model_type == model_type
        is_same_model = matches_name and matches_type and not is_nested
        if is_same_model or _knows_every_size(model_class, config):
            return model_class
    return None


def _library_class(name: object) -> Any:
    """Returns transformers' model class of this name, or None."""
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _knows_every_size(model_class: Any, config: dict[str, Any]) -> bool:
    """Returns whether the class's own config has each field of `config` that states a size."""
    defaults = model_class.config_class()
    known = defaults.to_dict().keys() | defaults.attribute_map.keys()
    return all(name in known for name, value in config.items() if value and _SIZE_FIELD.fullmatch(name))
