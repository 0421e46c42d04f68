"""How much memory the reference needs, and so where it computes and how it is loaded."""

import math
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.errors import Refused
from pipeline.evaluation.reference import HIDDEN_STATE_BYTES
from pipeline.models.parts import expert_count, part_shapes
from pipeline.models.resolve import Model
from pipeline.models.sizes import model_sizes
from pipeline.spec.base import Dtype
from pipeline.spec.model import ModelSpec
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import host_memory_bytes
from pipeline.system.pytorch import torch_cuda_version
from pipeline.text import GIB, format_bytes

_TORCH = GIB  # the reference's process before any weights
# While a layer loads, there are its mapped file, its tensors in the reference's dtype, and the loader's copy of them.
_LOADING_COPIES = 2.5
_CUDA = GIB  # torch's context on a GPU, with cuBLAS's workspace
_SCORE_COPIES = 3  # of a layer's attention scores, which only a CPU's float32 kernel does without


class ReferencePlacement(NamedTuple):
    dtype: Dtype
    memory: int
    by_layer: bool
    gpu: int | None = None


def place_reference(
    model: Model, tokens: int, window: int, *, untied: bool, gpu: int | None = None
) -> ReferencePlacement:
    """Returns the first that fits: the whole model in float32, a layer in float32, a layer in the published dtype.

    Those that fit on `gpu` too come first, though never at the price of float32. Weights reach it through the host.
    Rounding the weights unties the head from the embedding.
    """
    spec = replace(model.spec, tied_head=False) if untied else model.spec
    working = _TORCH + _activation_bytes(spec, tokens, window)
    choices = [
        ReferencePlacement("float32", working + int(1.1 * 4 * model_sizes(spec).total_weights), by_layer=False),
        ReferencePlacement("float32", working + _layer_bytes(spec, 4), by_layer=True),
    ]
    if model.published_dtype in ("float16", "bfloat16"):
        half: Dtype = "float16" if model.published_dtype == "float16" else "bfloat16"
        choices.append(ReferencePlacement(half, working + _layer_bytes(spec, 2), by_layer=True))
    available = host_memory_bytes()
    if fitting := [choice for choice in choices if choice.memory <= available]:
        widest = [choice for choice in fitting if choice.dtype == fitting[0].dtype]
        room = _room_on(gpu)
        for choice in widest:
            if _gpu_bytes(spec, choice, tokens, window) <= room:
                return choice._replace(gpu=gpu)
        return widest[0]
    least = min(choice.memory for choice in choices)
    raise Refused(
        f"The reference needs {format_bytes(least)} and this machine has {format_bytes(available)}. Try evaluate=speed."
    )


def _room_on(index: int | None) -> int:
    """Returns the bytes that are free on this GPU, or 0 if there is none or the installed torch cannot use it."""
    if index is None or not (built_for := torch_cuda_version()):
        return 0
    here = survey_gpus()
    if index >= len(here.gpus) or built_for[0] > here.cuda[0]:
        return 0
    return here.free_bytes(here.gpus[index])


def _gpu_bytes(model: ModelSpec, choice: ReferencePlacement, tokens: int, window: int) -> int:
    itemsize = 4 if choice.dtype == "float32" else 2
    if choice.by_layer:
        outside_layers, layer = _parameters_by_place(replace(model, tied_head=False))
        # An adapter may need a second layer loaded.
        weights = itemsize * (outside_layers + 2 * layer) + HIDDEN_STATE_BYTES
    else:
        weights = itemsize * model_sizes(model).total_weights
    scores = 4 * _SCORE_COPIES * model.num_heads * max(tokens, window) ** 2
    return _CUDA + int(1.1 * (weights + scores + _activation_bytes(model, tokens, window)))


def _layer_bytes(model: ModelSpec, itemsize: int) -> int:
    """Returns the peak for the largest layer, with the embedding, the head and the hidden states between layers."""
    outside_layers, layer = _parameters_by_place(model)
    return (itemsize + 2) * outside_layers + int(_LOADING_COPIES * itemsize * layer) + HIDDEN_STATE_BYTES


def _parameters_by_place(model: ModelSpec) -> tuple[int, int]:
    """Returns how many are outside the layers, and how many the largest layer has."""
    by_layer: Counter[int | None] = Counter()
    for part, shape in part_shapes(model).items():
        by_layer[part.layer] += math.prod(shape) * (expert_count(model, part) or 1)
    outside_layers = by_layer.pop(None)
    return outside_layers, max(by_layer.values())


def _activation_bytes(model: ModelSpec, tokens: int, window: int) -> int:
    tokens, logits = max(tokens, window), window * model.vocab_size
    activations = tokens * (8 * model.hidden_size + 4 * model.intermediate_size)
    mask = 3 * model.num_heads * tokens**2 if model.positions == "alibi" else 2 * tokens**2 * bool(model.windows)
    return 4 * (activations + mask + logits)
