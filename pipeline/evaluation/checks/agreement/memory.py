"""Estimates the reference's memory, and from that chooses its dtype, its device and how it is loaded."""

from typing import NamedTuple

from msgspec.structs import replace

from pipeline.errors import Refused
from pipeline.evaluation.reference import HIDDEN_STATE_BYTES
from pipeline.models.resolve import Model
from pipeline.models.sizes import model_sizes
from pipeline.spec.base import Dtype
from pipeline.spec.model import ModelSpec
from pipeline.spec.sizes import DTYPE_BITS
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import host_memory_bytes
from pipeline.system.pytorch import torch_cuda_version
from pipeline.text import GIB, format_bytes

_PROCESS_BYTES = GIB  # the reference's process before it loads any weights
_CUDA_CONTEXT_BYTES = GIB  # torch's context on a GPU, with cuBLAS's workspace
_HEADROOM = 1.1  # the factor by which an estimate of tensors' bytes is raised
# While a layer loads, there are its mapped file, its tensors in the reference's dtype, and the loader's copy of them.
_LOADING_COPIES = 2.5
# The copies of one layer's attention scores that exist at once. Only the CPU's float32 kernel does without them.
_ATTENTION_SCORE_COPIES = 3
# The values that transformers' scan of a Mamba or linear-attention layer holds for a token, in hidden sizes.
_SCAN_WIDTHS = 100


class ReferencePlacement(NamedTuple):
    """How the reference is run, and the host memory that this takes."""

    dtype: Dtype
    host_bytes: int
    by_layer: bool  # one layer is loaded at a time
    gpu: int | None = None  # None is the CPU


def place_reference(
    model: Model, num_tokens: int, window: int, *, untied: bool, gpu: int | None = None, allow_by_layer: bool = True
) -> ReferencePlacement:
    """Returns the best placement that fits in host memory, and raises Refused if none does.

    The order is: the whole model in float32, a layer at a time in float32, a layer at a time in the published dtype.
    Without `allow_by_layer`, it is the whole model in float32, and then in the published dtype.
    One that also fits on `gpu` is preferred, unless it has a narrower dtype. Weights reach the GPU through the host.
    `num_tokens` is the length of the longest sample, and `window` is perplexity's window, or 0. Pass `untied` if the
    weights will be rounded, which unties the head from the embedding.
    """
    spec = replace(model.spec, tied_head=False) if untied else model.spec
    base_bytes = _PROCESS_BYTES + _activation_bytes(spec, num_tokens, window)

    def placement(dtype: Dtype, *, by_layer: bool) -> ReferencePlacement:
        itemsize = DTYPE_BITS[dtype] // 8
        if by_layer:
            weight_bytes = _by_layer_host_bytes(spec, itemsize)
        else:
            weight_bytes = _whole_model_host_bytes(spec, itemsize, is_quantized=model.scheme is not None)
        return ReferencePlacement(dtype, base_bytes + weight_bytes, by_layer)

    candidates = [placement("float32", by_layer=False)]
    if allow_by_layer:
        candidates.append(placement("float32", by_layer=True))
    if model.published_dtype in ("float16", "bfloat16"):
        half: Dtype = "float16" if model.published_dtype == "float16" else "bfloat16"
        candidates.append(placement(half, by_layer=allow_by_layer))

    host_bytes = host_memory_bytes()
    fitting = [candidate for candidate in candidates if candidate.host_bytes <= host_bytes]
    if not fitting:
        min_bytes = min(candidate.host_bytes for candidate in candidates)
        raise Refused(
            f"The reference needs {format_bytes(min_bytes)} and this machine has {format_bytes(host_bytes)}. "
            "Try evaluate=speed."
        )

    best = fitting[0]
    free_gpu_bytes = _usable_gpu_bytes(gpu)
    for candidate in fitting:
        if candidate.dtype == best.dtype and _gpu_bytes(spec, candidate, num_tokens, window) <= free_gpu_bytes:
            return candidate._replace(gpu=gpu)
    return best


def _usable_gpu_bytes(index: int | None) -> int:
    """Returns the bytes that are free on a GPU, or 0 if there is no such GPU or the installed torch cannot use it."""
    if index is None:
        return 0
    torch_cuda = torch_cuda_version()
    if not torch_cuda:
        return 0

    survey = survey_gpus()
    if index >= len(survey.gpus) or torch_cuda[0] > survey.cuda[0]:  # torch's CUDA may be too new for the driver
        return 0
    return survey.free_bytes(survey.gpus[index])


def _gpu_bytes(model: ModelSpec, placement: ReferencePlacement, num_tokens: int, window: int) -> int:
    """Returns the GPU memory that a placement would need."""
    itemsize = 4 if placement.dtype == "float32" else 2
    if placement.by_layer:
        outside_layers, largest_layer = _count_parameters(replace(model, tied_head=False))
        # An adapter may need a second layer loaded.
        weight_bytes = itemsize * (outside_layers + 2 * largest_layer) + HIDDEN_STATE_BYTES
    else:
        weight_bytes = itemsize * model_sizes(model).total_weights

    score_bytes = 4 * _ATTENTION_SCORE_COPIES * model.num_heads * max(num_tokens, window) ** 2
    tensor_bytes = weight_bytes + score_bytes + _activation_bytes(model, num_tokens, window)
    return _CUDA_CONTEXT_BYTES + int(_HEADROOM * tensor_bytes)


def _whole_model_host_bytes(model: ModelSpec, itemsize: int, *, is_quantized: bool) -> int:
    """Returns the peak host memory when the whole model is loaded, without the forward pass's activations.

    transformers stacks a layer's experts, and then fuses the stacks, each time into new tensors. The separate experts
    are read from the files a layer at a time, unless they were quantized: then they are all unpacked first.
    """
    sizes = model_sizes(model)
    expert_weights = [layer.num_experts * layer.weights_per_expert for layer in sizes.layers]
    separate_weights = sum(expert_weights) if is_quantized else max(expert_weights)
    stacked_weights = max(expert_weights)
    return int(_HEADROOM * itemsize * (sizes.total_weights + separate_weights + stacked_weights))


def _by_layer_host_bytes(model: ModelSpec, itemsize: int) -> int:
    """Returns the peak host memory when layers are loaded one at a time, without the forward pass's activations."""
    outside_layers, largest_layer = _count_parameters(model)
    return (itemsize + 2) * outside_layers + int(_LOADING_COPIES * itemsize * largest_layer) + HIDDEN_STATE_BYTES


def _count_parameters(model: ModelSpec) -> tuple[int, int]:
    """Returns the number of parameters outside the decoder layers, and the number in the largest layer."""
    sizes = model_sizes(model)
    layer_weights = [layer.total_weights for layer in sizes.layers]
    return sizes.total_weights - sum(layer_weights), max(layer_weights)


def _activation_bytes(model: ModelSpec, num_tokens: int, window: int) -> int:
    """Returns the bytes of the longest forward pass's activations, attention mask and logits, in float32."""
    seq_len = max(num_tokens, window)
    activations = seq_len * (8 * model.hidden_size + 4 * model.intermediate_size)
    if any(layer.state_bytes for layer in model_sizes(model).layers):
        activations += seq_len * _SCAN_WIDTHS * model.hidden_size
    logits = window * model.vocab_size
    if model.positions == "alibi":
        mask = 3 * model.num_heads * seq_len**2
    elif model.windows:
        mask = 2 * seq_len**2
    else:
        mask = 0
    return 4 * (activations + mask + logits)
