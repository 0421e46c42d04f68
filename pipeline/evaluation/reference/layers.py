"""The reference a layer at a time, for a model that does not fit in memory.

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
from pipeline.evaluation.reference.models import State, load_reference, published_state

_LAYER_LISTS = ("layers", "h")
_LAYER_KEY = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


class _LayerDone(Exception):
    """Ends a forward pass once the loaded layer has given its output."""


class LayerModel:
    """A model in which only one decoder layer has weights. The embedding is real in the first, the head in the last."""

    def __init__(self, model: Any, layers: Any, index: int) -> None:
        self.model, self.index = model, index
        self.is_last = index == len(layers) - 1
        self._layer = layers[index]
        for other in layers:
            if other is not self._layer:
                other.forward = _skipped

    @contextmanager
    def reading(self, hidden_states: Any) -> Iterator[None]:
        """Gives the layer this input, which the layer before it made. The first layer takes None."""

        def replace_input(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return args if hidden_states is None else (hidden_states, *args[1:])

        with self._layer.register_forward_pre_hook(replace_input):
            yield

    def hidden_states(self, input_ids: Any, layer_input: Any) -> Any:
        """Returns the layer's output."""
        outputs = []

        def keep_output(_: Any, args: Any, output: Any) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)
            raise _LayerDone

        with self.reading(layer_input), self._layer.register_forward_hook(keep_output), suppress(_LayerDone):
            self.model(input_ids=input_ids, use_cache=False)
        return outputs[0]


def layer_models(request: ReferenceRequest) -> Iterator[LayerModel]:
    """Yields each layer in turn, and frees its weights before it loads the next."""
    adapted = _adapted_layers(request.adapter) if request.adapter else set()
    shapes: dict[str, Any] = {}
    for index in range(request.layers):
        # PEFT refuses a model in which it finds nothing to adapt.
        loaded = {index} if index in adapted or not adapted else {index, min(adapted)}
        if index in (0, request.layers - 1):
            state = published_state(request, lambda key: _layer_of(key) is None)
            shapes = {key: tensor.shape for key, tensor in state.items()}
        else:  # what the embedding and the head compute here is never used
            state = _untouched_zeros(shapes, getattr(torch, request.dtype))
        layer = _load(request, state, index, loaded)
        del state
        yield layer
        vars(layer).clear()  # the caller's loop variable would keep the weights alive
        gc.collect()


def _load(request: ReferenceRequest, outer: State, index: int, loaded: Collection[int]) -> LayerModel:
    found = []

    def empty_other_layers(parent: Any, name: str, layers: Any) -> None:
        if isinstance(parent, PreTrainedModel) and name in _LAYER_LISTS:
            found.append(layers)
            for position, layer in enumerate(layers):
                if position not in loaded:
                    for child, _ in list(layer.named_children()):
                        delattr(layer, child)

    outer |= published_state(request, lambda key: _layer_of(key) in loaded)
    with register_module_module_registration_hook(empty_other_layers), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unexpected adapter keys")  # those of the other layers
        model = load_reference(request, outer)
    if 0 < index < request.layers - 1:  # they hold only zeros, which are not worth copying
        model.get_input_embeddings().to_empty(device=request.device)
        model.get_output_embeddings().to_empty(device=request.device)
    return LayerModel(model.to(request.device), found[-1], index)


def _skipped(*_: Any, **__: Any) -> tuple[None]:
    """Stands for an empty layer's forward pass. Some models take the first item of what a layer returns."""
    return (None,)


def _layer_of(key: str) -> int | None:
    """Returns the decoder layer that a tensor belongs to, if any."""
    match = _LAYER_KEY.search(key)
    return int(match[1]) if match and "vision_tower" not in key else None


def _adapted_layers(adapter: str) -> set[int]:
    import peft

    layers = (_layer_of(key) for key in peft.load_peft_weights(adapter) if ".lora_" in key)
    return {layer for layer in layers if layer is not None}


def _untouched_zeros(shapes: dict[str, Any], dtype: Any) -> State:
    """numpy's zeros take no memory until they are written to, as torch's do."""
    same_size = f"int{8 * dtype.itemsize}"
    return {key: torch.from_numpy(np.zeros(shape, same_size)).view(dtype) for key, shape in shapes.items()}
