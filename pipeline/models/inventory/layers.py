"""One layer's sizes, from the names and shapes of its tensors: what each is for, and how ranks divide it."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from pipeline.models.inventory import caches
from pipeline.models.inventory.decoder_config import DecoderConfig
from pipeline.models.inventory.listing import ListedTensor
from pipeline.spec.sizes import LayerSizes, ModuleRows, Split, TensorKind, TensorSizes

# What a module directly under a layer does. "recurrence" is Mamba, linear attention or a short convolution.
Role = Literal["attention", "recurrence", "mlp", "other"]

_ATTENTION = re.compile(r"(self_)?(attn|attention)")
_RECURRENT_TENSOR = re.compile(r"A_log|conv1d|\.conv\.weight")
_MLP = re.compile(r"mlp|ffn|feed_forward|moe|expert|mixer|router|^fc\d")
_ROUTER = re.compile(r"(^|\.)(router(\.\w+)?|gate(\.wg)?|shared_expert_gate)$")
_MLP_OUTPUTS = ("down_proj", "w2", "fc2", "fc_out", "c_proj", "dense_4h_to_h", "output_linear")
# vLLM copies these to every rank: what leads into a latent space, and the indexer of sparse attention.
_REPLICATED = re.compile(r"(^|[._])(q_a|kv_a|wq_a|wkv_a|latent|indexer|compressor)|\.(wkv|kv_proj)$|routed_expert_")


def is_router(tensor: ListedTensor) -> bool:
    return bool(_ROUTER.search(tensor.module))


def layer_sizes(config: DecoderConfig, index: int, tensors: Sequence[ListedTensor]) -> LayerSizes:
    """Returns the sizes of the layer with this index. The tensors are named without the layer's prefix."""
    by_role = _tensors_by_role(config, index, tensors)
    num_experts = _expert_count(config, by_role["mlp"])

    matrices = []
    small_weights = {False: 0, True: 0}  # norms, biases and the like, outside the experts and within one
    for role, members in by_role.items():
        for tensor in members:
            per_expert = role == "mlp" and _is_expert_stack(tensor, num_experts)
            weights = tensor.weights // num_experts if per_expert else tensor.weights
            if tensor.is_matrix and weights:
                matrices.append(_matrix_sizes(tensor, role, weights, per_expert=per_expert))
            else:
                small_weights[per_expert] += weights
    matrices.sort(key=lambda matrix: (matrix.rows[0].module, matrix.weights))  # files list tensors in any order
    small = [
        TensorSizes("other", (ModuleRows("other", weights),), per_expert=per_expert)
        for per_expert, weights in small_weights.items()
        if weights
    ]

    layer = LayerSizes(
        tensors=(*matrices, *small),
        mlp_width=_mlp_width(config, matrices, num_experts),
        num_experts=num_experts,
        experts_per_token=min(config.count("num_experts_per_tok") or num_experts, num_experts),
    )
    if by_role["recurrence"]:
        layer = replace(layer, state_bytes=caches.state_bytes(config, by_role["recurrence"]))
    if by_role["attention"]:
        layer = caches.with_attention(layer, config, index, by_role["attention"])
    return layer


def _tensors_by_role(
    config: DecoderConfig, index: int, tensors: Sequence[ListedTensor]
) -> dict[Role, list[ListedTensor]]:
    """Returns a layer's tensors, by what the module that holds them does."""
    by_module: dict[str, list[ListedTensor]] = {}
    for tensor in tensors:
        by_module.setdefault(tensor.name.partition(".")[0], []).append(tensor)

    is_linear = config.at_layer("layer_types", index) == "linear_attention"
    by_role: dict[Role, list[ListedTensor]] = {"attention": [], "recurrence": [], "mlp": [], "other": []}
    for module, members in by_module.items():
        has_queries = any(tensor.leaf == "q_proj" for tensor in members) and "cross" not in module
        if any(_RECURRENT_TENSOR.search(tensor.name) for tensor in members):
            by_role["recurrence"] += members
        elif _ATTENTION.fullmatch(module) or has_queries:
            by_role["recurrence" if is_linear else "attention"] += members
        elif _MLP.search(module):
            by_role["mlp"] += members
        else:
            by_role["other"] += members
    return by_role


def _expert_count(config: DecoderConfig, mlp_tensors: Sequence[ListedTensor]) -> int:
    """Returns the number of the layer's routed experts, or 0 for a dense layer."""
    matrices = [tensor for tensor in mlp_tensors if tensor.is_matrix]
    stacks = [tensor.shape[0] for tensor in matrices if len(tensor.shape) == 3]
    if stacks:
        return max(stacks)
    if any(".experts." in tensor.name for tensor in matrices):  # one matrix holds them side by side
        return config.count("num_experts")
    return 0


def _is_expert_stack(tensor: ListedTensor, num_experts: int) -> bool:
    """Returns whether a tensor of the MLP holds something of every routed expert."""
    if not num_experts or tensor.weights % num_experts:
        return False
    return len(tensor.shape) == 3 or "experts" in tensor.name.split(".")


def _matrix_sizes(tensor: ListedTensor, role: Role, weights: int, *, per_expert: bool) -> TensorSizes:
    """Returns the sizes of a matrix that has so many weights, or of one expert's in a stack."""
    kind: TensorKind = "router" if role == "mlp" and is_router(tensor) else "matrix"
    split: Split = "heads"
    if kind == "router" or role == "other" or _REPLICATED.search(tensor.module):
        split = "replicated"
    elif role == "mlp":
        split = "mlp"
    elif role == "attention" and tensor.leaf in caches.KEYS + caches.VALUES:
        split = "kv_heads"

    columns = tensor.shape[-1]
    sizes = TensorSizes(kind, (), columns, per_expert=per_expert, storage=tensor.storage)
    sizes = replace(sizes, is_recurrent=role == "recurrence")
    rows = ModuleRows(tensor.leaf, weights // columns)
    if tensor.leaf in _MLP_OUTPUTS + caches.OUTPUTS:
        return replace(sizes, rows=(rows,), column_split=split)
    return replace(sizes, rows=(replace(rows, split=split),))


def _mlp_width(config: DecoderConfig, matrices: Sequence[TensorSizes], num_experts: int) -> int:
    """Returns the channels of one routed expert, or of a dense layer's MLP, or 0 if the layer has neither."""
    inputs = config.hidden_size
    if num_experts:
        inputs = config.count("moe_latent_size") or inputs
    outputs = [matrix for matrix in matrices if matrix.column_split == "mlp" and matrix.per_expert == bool(num_experts)]
    return max((matrix.weights // inputs for matrix in outputs), default=0)
