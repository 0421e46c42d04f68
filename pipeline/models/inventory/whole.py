"""A whole model's sizes, from a list of its tensors."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from pipeline.errors import Failed
from pipeline.models.inventory.decoder_config import DecoderConfig
from pipeline.models.inventory.formats import DeclaredFormats
from pipeline.models.inventory.layers import is_router, layer_sizes
from pipeline.models.inventory.listing import ListedTensor, group_by_layer
from pipeline.spec.sizes import LayerSizes, ModelSizes, ModuleRows, Storage, TensorSizes

_ENCODER = re.compile(r"vision|visual|audio|image|projector|(^|\.)(vit|mlp1)\.")
_PREDICTS_AHEAD = re.compile(r"(^|\.)mtp[._]")  # multi-token prediction, which a server loads only to speculate
_EMBEDDING = re.compile(r"(?!.*pos).*embed.*|wte")
_HEADS = ("lm_head", "head", "output", "output_layer", "embed_out")


def with_declared_storage(tensors: Iterable[ListedTensor], formats: DeclaredFormats) -> list[ListedTensor]:
    """Returns the tensors of the unquantized model, each with the storage that the quantization config gives it."""
    stored = []
    for tensor in tensors:
        weight_format = None
        if tensor.is_matrix and not is_router(tensor):
            is_in_layer = any(map(str.isdigit, tensor.name.split("."))) and not _ENCODER.search(tensor.name)
            weight_format = formats.of(tensor.module, only_if_named=not is_in_layer)
        if weight_format and tensor.weights:
            stored.append(replace(tensor, storage=weight_format.storage(tensor.shape[-1])))
        else:
            stored.append(tensor)
    return stored


def encoder_sizes(tensors: Iterable[ListedTensor]) -> list[TensorSizes]:
    """Returns the weights of the vision and audio towers among these tensors, as one tensor for each storage."""
    weights = Counter[Storage | None]()
    for tensor in tensors:
        if _ENCODER.search(tensor.name):
            weights[tensor.storage] += tensor.weights
    return [
        TensorSizes("encoder", (ModuleRows("encoder", count, "heads"),), storage=storage)
        for storage, count in weights.items()
    ]


def whole_sizes(config: DecoderConfig, tensors: Sequence[ListedTensor], *, tied_head: bool) -> ModelSizes:
    """Returns the sizes of the model that has these tensors. Raises Failed if they are not those of a decoder.

    The head is tied if `tied_head` says so, or if it is not among the tensors.
    """
    loaded = [tensor for tensor in tensors if not _PREDICTS_AHEAD.search(tensor.name)]
    stacks, outside = group_by_layer(tensor for tensor in loaded if not _ENCODER.search(tensor.name))
    decoder = max(stacks.values(), key=_stack_weights, default={})
    # Layers beyond the config's count are those of multi-token prediction too.
    if any(index not in decoder for index in range(config.num_layers)):
        raise Failed(f"the tensors are not those of {config.num_layers} decoder layers")
    layers = [layer_sizes(config, index, decoder[index]) for index in range(config.num_layers)]

    vocab_size = config.fields.size("vocab_size")
    tables = [tensor for tensor in outside if len(tensor.shape) == 2 and tensor.weights >= vocab_size]
    heads = [tensor for tensor in tables if tensor.leaf in _HEADS]
    embeddings = [tensor for tensor in tables if tensor not in heads and _EMBEDDING.fullmatch(tensor.leaf)]
    if not embeddings:
        raise Failed("the tensors have no token embedding")
    embeddings.sort(key=lambda tensor: tensor.weights)  # Gemma's embeddings for each layer are the larger
    head = heads[0] if heads else embeddings[0]

    # An unknown tower's layers count as an encoder's.
    unknown_weights = sum(_stack_weights(stack) for stack in stacks.values() if stack is not decoder)
    encoders = encoder_sizes([*loaded, ListedTensor("vision", (unknown_weights,))])
    other_weights = sum(tensor.weights for tensor in outside if tensor not in [head, *embeddings])
    return ModelSizes.of(
        layers,
        vocab_size=vocab_size,
        intermediate_size=_narrowest_mlp(layers) or config.hidden_size,
        num_heads=config.num_heads,
        num_kv_heads=config.num_kv_heads,
        hidden_size=config.hidden_size,
        head_size=config.head_size,
        first_stage=(*map(_embedding_sizes, embeddings), *(encoder for encoder in encoders if encoder.weights)),
        last_stage=(TensorSizes("other", (ModuleRows("other", other_weights),)), _head_sizes(head)),
        tied_head=tied_head or not heads,
    )


def _stack_weights(layers: dict[int, list[ListedTensor]]) -> int:
    return sum(tensor.weights for tensors in layers.values() for tensor in tensors)


def _narrowest_mlp(layers: Sequence[LayerSizes]) -> int:
    """Returns the width of an expert, or of the narrowest MLP in a dense model, or 0 if no layer has an MLP."""
    mixtures = [layer for layer in layers if layer.num_experts]
    return min((layer.mlp_width for layer in mixtures or layers if layer.mlp_width), default=0)


def _embedding_sizes(tensor: ListedTensor) -> TensorSizes:
    rows, columns = tensor.shape
    return TensorSizes("embedding", (ModuleRows("embedding", rows),), columns, storage=tensor.storage)


def _head_sizes(tensor: ListedTensor) -> TensorSizes:
    rows, columns = tensor.shape
    return TensorSizes("matrix", (ModuleRows("head", rows, "vocab"),), columns, storage=tensor.storage)
