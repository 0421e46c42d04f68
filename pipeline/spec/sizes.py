"""The sizes of a model, layer by layer. They are all that the memory and speed forecasts know of a model."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, Self

from msgspec.structs import replace

from pipeline.spec.base import Frozen

DTYPE_BITS = {
    "float64": 64,
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
    "fp8": 8,
    "int8": 8,
    "int4": 4,
    "fp4": 4,
    "mxfp4": 4,
    "nvfp4": 4,
}

# How tensor parallelism divides a size: not at all, or in proportion to the rank's span of that name in its Shard.
Split = Literal["replicated", "heads", "kv_heads", "mlp", "vocab"]

TensorKind = Literal[
    "matrix",  # a matrix that every step multiplies by. It is the only kind that is quantized
    "router",  # a mixture's router, which is kept in float32
    "embedding",  # the token embedding, of which a step reads only a few rows
    "encoder",  # a vision or audio tower's weights, which take memory but are not read while text is generated
    "other",  # norms, biases, attention sinks and learned positions
]


def dtype_bytes(dtype: str) -> float:
    """Returns the bytes of one value of a float or quantized type, without its share of a scale."""
    return DTYPE_BITS[dtype] / 8


class Storage(Frozen, frozen=True):
    """How a model's publisher quantized a tensor."""

    precision: str  # a key of DTYPE_BITS
    bits: float  # for each weight, with its share of the scales and zero points


class ModuleRows(Frozen, frozen=True, array_like=True):
    """The rows, or output channels, that one module contributes to a tensor."""

    module: str  # "q", "fc", "head" and so on, as in `Packing.modules`
    count: int
    split: Split = "replicated"


class TensorSizes(Frozen, frozen=True, omit_defaults=True):
    """One tensor of weights. A fused tensor, such as QKV, has the rows of several modules."""

    kind: TensorKind
    rows: tuple[ModuleRows, ...]
    columns: int = 1
    column_split: Split = "replicated"
    per_expert: bool = False  # each of the layer's experts has such a tensor
    storage: Storage | None = None  # None for floats, and where the checkpoint's `Packing` describes the tensor
    is_recurrent: bool = False  # it belongs to linear attention or Mamba, which our quantization leaves in floats

    @property
    def weights(self) -> int:
        """Returns the number of weights, for one expert if the tensor is `per_expert`."""
        return sum(rows.count for rows in self.rows) * self.columns

    @property
    def is_head(self) -> bool:
        return self.rows[0].module == "head"


class LayerSizes(Frozen, frozen=True, cache_hash=True, omit_defaults=True):
    """One layer's weights, cache and state, before they are split over ranks."""

    tensors: tuple[TensorSizes, ...]
    mlp_width: int = 0  # channels of the MLP, or of one expert
    num_experts: int = 0
    experts_per_token: int = 0
    attention_width: int = 0  # query heads × head size, or 0 if the layer does not attend to earlier tokens
    kv_values: int = 0  # the values that are cached for each token. Their bytes depend on the type of KV cache
    kv_split: Split = "kv_heads"  # a latent cache (MLA) is replicated
    num_kv_heads: int = 0  # the layer's own number of KV heads, if that is not the model's
    window: int | None = None  # the most tokens that the layer attends to
    # More cached values for each token, which no window evicts and no rank splits: the keys of sparse attention's
    # indexer, and a token's share of compressed entries.
    extra_kv_values: int = 0
    state_bytes: int = 0  # the state that a sequence has whatever its length, as in linear attention and Mamba
    state_split: Split = "heads"

    @property
    def weights_per_expert(self) -> int:
        return sum(tensor.weights for tensor in self.tensors if tensor.per_expert)

    @property
    def dense_weights(self) -> int:
        """Returns the number of weights outside the experts."""
        return sum(tensor.weights for tensor in self.tensors if not tensor.per_expert)

    @property
    def total_weights(self) -> int:
        return self.dense_weights + self.num_experts * self.weights_per_expert

    @property
    def active_weights(self) -> int:
        """Returns the number of weights that one token is computed with."""
        return self.dense_weights + self.experts_per_token * self.weights_per_expert


class ModelSizes(Frozen, frozen=True, cache_hash=True, dict=True):
    """A whole model's sizes. `models.sizes` derives them, and gives one rank's share."""

    # A Shard's spans are parts of these four sizes, and of the layers.
    vocab_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int

    hidden_size: int
    head_size: int
    distinct_layers: tuple[LayerSizes, ...]  # layers repeat, so a plan's JSON holds each kind once
    layer_order: tuple[int, ...]  # for each layer, its index in `distinct_layers`
    first_stage: tuple[TensorSizes, ...]  # the embeddings, and any encoder
    last_stage: tuple[TensorSizes, ...]  # the final norm and the head
    tied_head: bool = False  # the head counts once among the parameters, though a rank holds it as its own tensor

    # These change the scratch memory that a step needs.
    rotary_widths: tuple[int, ...] = ()  # the width of each distinct table of cosines and sines
    gated_mlp: bool = True
    has_alibi: bool = False
    has_sinks: bool = False
    qk_norm_across_heads: bool = False

    # Neither the weights' headers nor transformers gave these sizes. They may be far off, so they refuse nothing.
    is_guess: bool = False

    @classmethod
    def of(cls, layers: Iterable[LayerSizes], **fields: Any) -> Self:
        """Returns the sizes of a model that has these layers, in this order."""
        return cls(distinct_layers=(), layer_order=(), **fields).with_layers(layers)

    def with_layers(self, layers: Iterable[LayerSizes]) -> Self:
        """Returns the sizes with these layers in place of their own."""
        indices: dict[LayerSizes, int] = {}
        order = tuple(indices.setdefault(layer, len(indices)) for layer in layers)
        return replace(self, distinct_layers=tuple(indices), layer_order=order)

    @cached_property
    def layers(self) -> tuple[LayerSizes, ...]:
        return tuple(self.distinct_layers[index] for index in self.layer_order)

    @cached_property
    def published_precisions(self) -> tuple[str, ...]:
        """Returns the types in the tensors' `storage`, beginning with the type of the most weights."""
        weights = Counter[str]()
        for layer in self.layers:
            for tensor in layer.tensors:
                if tensor.storage:
                    copies = layer.num_experts if tensor.per_expert else 1
                    weights[tensor.storage.precision] += copies * tensor.weights
        return tuple(precision for precision, _ in weights.most_common())

    @property
    def num_layers(self) -> int:
        return len(self.layer_order)

    @property
    def largest_mixture(self) -> LayerSizes | None:
        """Returns the layer that has the most experts, or None for a dense model."""
        layer = max(self.distinct_layers, key=lambda layer: layer.num_experts)
        return layer if layer.num_experts else None

    @property
    def total_weights(self) -> int:
        """Returns the number of parameters, as transformers counts them."""
        return self._weights_outside_layers() + sum(layer.total_weights for layer in self.layers)

    @property
    def active_weights(self) -> int:
        """Returns the number of parameters without the experts that a token does not choose."""
        return self._weights_outside_layers() + sum(layer.active_weights for layer in self.layers)

    def _weights_outside_layers(self) -> int:
        """Returns the number of weights before and after the layers, not counting a tied head."""
        tensors = self.first_stage + self.last_stage
        return sum(tensor.weights for tensor in tensors if not (tensor.is_head and self.tied_head))
