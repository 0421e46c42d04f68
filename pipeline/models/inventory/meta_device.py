"""A model's tensors, from transformers' own model on the meta device. A child process builds it, and is remembered."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import Failed
from pipeline.models.inventory.listing import ListedTensor
from pipeline.spec.base import Frozen
from pipeline.store import memo
from pipeline.system.host import installed_version
from pipeline.system.processes import SubprocessCall

_VERSION = 1  # raise it when the same config and transformers would give another MetaModel
_BUILD = "pipeline.models.inventory.meta_child:build"
_TIMEOUT_S = 180
# These change no shape, and would make transformers look for the model's own code, for kernels or for a quantizer.
_DROPPED_FIELDS = ("auto_map", "quantization_config", "_attn_implementation", "attn_implementation", "_name_or_path")


class MetaModel(Frozen, frozen=True):
    """What transformers makes of a config. It has no tensors if transformers has no such model."""

    tensors: tuple[ListedTensor, ...] = ()
    text_config: str = "{}"  # the language model's config as JSON, with transformers' defaults filled in
    is_text_only: bool = False  # transformers has the language model, but not the multimodal one around it


def meta_model(config: Mapping[str, Any]) -> MetaModel:
    """Returns transformers' model for the config. Raises Failed, with the reason, if there is none to be had."""
    version = installed_version("transformers")
    if not version or not installed_version("torch"):
        raise Failed("torch and transformers are not both installed")

    config_json = json.dumps(_without_dropped_fields(config), sort_keys=True)
    key = (_VERSION, version, config_json)
    model = memo.recall("meta-models", key, MetaModel)
    if model is None:
        model = build_in_child(config_json)
        memo.remember("meta-models", key, model)
    if not model.tensors:
        raise Failed(f"transformers {version} has no such model")
    return model


def build_in_child(config_json: str) -> MetaModel:
    """Returns what a child process finds, since planning imports no torch. Raises Failed if it fails or hangs."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "meta.log")
        with SubprocessCall(_BUILD, config_json, "transformers", log, {"HF_HUB_OFFLINE": "1"}) as call:
            if not call.connection.poll(_TIMEOUT_S):
                raise Failed(f"transformers did not build the model in {_TIMEOUT_S} s")
            model: MetaModel = call.recv()
            return model


def _without_dropped_fields(value: Any) -> Any:
    """Returns a copy of a config, or of a value in one, that has none of the dropped fields at any depth."""
    if not isinstance(value, Mapping):
        return value
    return {name: _without_dropped_fields(each) for name, each in value.items() if name not in _DROPPED_FIELDS}
