"""Loads the reference a layer at a time, for a model that does not fit in memory.

Each layer is loaded by transformers' own loader, into a model of the full depth whose other layers are empty. So a
layer keeps its index, and with it its window, its rotary settings and its share of an adapter.
"""

import gc
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.models import StateDict, load_reference, read_state_dict
from pipeline.evaluation.reference.other_models import load_other_model

_LAYER_LIST_NAMES = ("layers", "h")
_LAYER_KEY = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
_ENCODER_KEY = re.compile(r"vision_tower|vision_model|visual\.")
_DRAFT_PREFIX = "mtp."  # the layers for multi-token prediction, which only speculation runs


class _LayerDone(Exception):
    """Ends a forward pass once the loaded layer has given its output."""


class LayerModel:
    """A model in which only one decoder layer runs. The embedding is real in the first, and the head in the last."""

    def __init__(self, model: Any, layers: Any, index: int) -> None:
        self.model = model
        self.is_last = index == len(layers) - 1
        self._layer = layers[index]
        for other in layers:
            if other is not self._layer:
                other.forward = _skip_forward

    @contextmanager
    def with_input(self, hidden_states: Any) -> Iterator[None]:
        """Replaces the layer's input by `hidden_states` during the block. The first layer takes None."""

        def replace_input(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return args if hidden_states is None else (hidden_states, *args[1:])

        with self._layer.register_forward_pre_hook(replace_input):
            yield

    def forward(self, input_ids: Any, hidden_states: Any) -> Any:
        """Returns the layer's output, given the previous layer's."""
        outputs = []

        def keep_output(_: Any, args: Any, output: Any) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)
            raise _LayerDone

        with self.with_input(hidden_states), self._layer.register_forward_hook(keep_output), suppress(_LayerDone):
            self.model(input_ids=input_ids, use_cache=False)
        return outputs[0]


def layer_models(request: ReferenceRequest) -> Iterator[LayerModel]:
    """Yields a model for each layer in turn. Each is emptied, to free its weights, before the next is loaded."""
    adapted_layers = _find_adapted_layers(request.adapter) if request.adapter else set()
    outer_shapes: dict[str, Any] = {}
    for index in range(request.num_layers):
        layers_to_load = {index}
        if adapted_layers and index not in adapted_layers:
            layers_to_load.add(min(adapted_layers))  # PEFT refuses a model in which it finds nothing to adapt

        if index in (0, request.num_layers - 1):
            outer_state = read_state_dict(request, _is_outside_layers)
            outer_shapes = {key: tensor.shape for key, tensor in outer_state.items()}
        else:  # what the embedding and the head compute here is never used
            outer_state = _lazy_zeros(outer_shapes, getattr(torch, request.dtype))

        layer = _load_layer(request, outer_state, index, layers_to_load)
        del outer_state
        yield layer
        vars(layer).clear()  # the caller's loop variable would keep the weights alive
        gc.collect()


def _load_layer(request: ReferenceRequest, state: StateDict, index: int, layers_to_load: Collection[int]) -> LayerModel:
    """Returns the model that runs layer `index`. `state` has the tensors outside the layers, and gains the layers'."""
    layer_lists = []

    def empty_other_layers(parent: Any, name: str, layers: Any) -> None:
        if not isinstance(parent, PreTrainedModel) or name not in _LAYER_LIST_NAMES:
            return
        layer_lists.append(layers)
        for position, layer in enumerate(layers):
            if position not in layers_to_load:
                for child_name, _ in list(layer.named_children()):
                    delattr(layer, child_name)

    state |= read_state_dict(request, lambda key: _layer_index(key) in layers_to_load)
    with register_module_module_registration_hook(empty_other_layers), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unexpected adapter keys")  # those of the other layers
        load = load_other_model if request.model_class else load_reference
        model = load(request, state)

    if 0 < index < request.num_layers - 1:  # the embedding and the head hold only zeros, which are not worth copying
        model.get_input_embeddings().to_empty(device=request.device)
        model.get_output_embeddings().to_empty(device=request.device)
    return LayerModel(model.to(request.device), layer_lists[-1], index)


def _skip_forward(*_: Any, **__: Any) -> tuple[None]:
    """Returns a placeholder for an empty layer's output. It is a tuple, since some models take the first item."""
    return (None,)


def _layer_index(key: str) -> int | None:
    """Returns the index of the decoder layer that a tensor belongs to, or None if it belongs to none."""
    match = _LAYER_KEY.search(key)
    if not match or _ENCODER_KEY.search(key) or key.startswith(_DRAFT_PREFIX):
        return None
    return int(match[1])


def _is_outside_layers(key: str) -> bool:
    """Returns whether the model needs a tensor that belongs to no decoder layer."""
    return _layer_index(key) is None and not key.startswith(_DRAFT_PREFIX)


def _find_adapted_layers(adapter_dir: str) -> set[int]:
    """Returns the indices of the layers for which an adapter has LoRA weights."""
    import peft

    indices = (_layer_index(key) for key in peft.load_peft_weights(adapter_dir) if ".lora_" in key)
    return {index for index in indices if index is not None}


def _lazy_zeros(shapes: dict[str, Any], dtype: Any) -> StateDict:
    """Returns tensors of zeros that take no memory until written to. numpy's are like that; torch's are not."""
    int_of_same_size = f"int{8 * dtype.itemsize}"
    return {key: torch.from_numpy(np.zeros(shape, int_of_same_size)).view(dtype) for key, shape in shapes.items()}
