"""Rounds the reference's weights as the builder rounds a quantized engine's."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from pipeline.backends import get_backend
from pipeline.models.sharding import scaled_span, shards
from pipeline.quant import rows_by_bits
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.model import Layout, Span
from pipeline.system.host import host_cores

_ROWS_PER_BLOCK = 256  # the number of rows that a thread rounds at once
# The endings of matrices' names: those whose last rows are attention's values, and each block's last projection.
_ENDS_WITH_VALUE_ROWS = ("v_proj", "c_attn", "query_key_value")
_ATTENTION_OUTPUTS = ("o_proj", "attn.c_proj", "attention.dense")
_MLP_OUTPUTS = ("down_proj", "mlp.c_proj", "dense_4h_to_h", ".w2")
_NEVER_QUANTIZED = re.compile(r".*(vision_tower|multi_modal_projector).*|.*\.(gate|router)")


def round_weights(reference: Any, engine: EngineSpec, quantization: Quantization, *, round_head: bool = True) -> None:
    """Rounds the reference's weights in place to those that the quantized engine should hold.

    What still differs is then the engine's fault. It also unties the head and merges any adapter. It shares the
    quantizer with the builder, but finds each matrix by transformers' own names.
    """
    if engine.folder:
        _round_as_in_folder(reference, engine)
        return

    (whole_model,) = shards(engine.model, Layout())
    with ThreadPoolExecutor(host_cores()) as pool:
        for name, weight in _untie_and_list_matrices(reference).items():
            if "lm_head" in name and not round_head:
                continue
            # `rows_by_bits` looks for value rows only in a matrix that has the checkpoint's name for them.
            checkpoint_name = ".qkv" if name.endswith(_ENDS_WITH_VALUE_ROWS) else name
            columns_by_rank = _input_sizes_by_rank(engine, name, weight.shape[1])
            for rows, bits in rows_by_bits(quantization, engine.model, whole_model, checkpoint_name, len(weight)):
                blocks = []
                for row_block in _split_rows(name, weight, rows, engine.model.head_size):
                    if len(row_block):
                        blocks += row_block.split(columns_by_rank, dim=1)
                list(pool.map(partial(_round_in_place, engine, quantization, bits), blocks))


def _round_as_in_folder(reference: Any, engine: EngineSpec) -> None:
    """Rounds each matrix whole, as a Hugging Face folder holds it for every layout."""
    builder = get_backend(engine.backend).folder_builder
    assert builder, "only a backend that writes folders plans one"

    def round_block(name: str, block: Any) -> None:
        block.copy_(torch.from_numpy(builder.rounded(engine, name, block.cpu().float().numpy())))

    with ThreadPoolExecutor(host_cores()) as pool:
        for name, weight in _untie_and_list_matrices(reference).items():
            list(pool.map(partial(round_block, name), weight.split(_ROWS_PER_BLOCK)))


def _untie_and_list_matrices(reference: Any) -> dict[str, Any]:
    """Returns a view, as [out, in], of each matrix that is quantized. It unties the head and merges any adapter."""
    for module in reference.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight = torch.nn.Parameter(module.weight.clone())
    if hasattr(reference, "merge_and_unload"):
        reference = reference.merge_and_unload()

    matrices = {}
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not _NEVER_QUANTIZED.fullmatch(name):
            weight = module.weight.data
            matrices[name.replace("embed_out", "lm_head")] = weight.T if isinstance(module, Conv1D) else weight

    for name, experts in reference.named_parameters():
        if experts.ndim == 3 and ".experts." in name:
            is_transposed = reference.config.model_type == "gpt_oss"
            for index, weight in enumerate(experts.data):
                matrices[f"{index}.{name}"] = weight.T if is_transposed else weight
    return matrices


def _split_rows(name: str, weight: Any, rows: Span, head_size: int) -> Sequence[Any]:
    """Returns views that together cover `rows` of a matrix. A fused matrix's rows are counted as q, then k, then v."""
    if not name.endswith("query_key_value"):
        return list(weight[rows.start : rows.stop].split(_ROWS_PER_BLOCK))

    # GPT-NeoX stores q, k and v head by head.
    heads = weight.view(-1, 3, head_size, weight.shape[1])
    first_third = 3 * rows.start // len(weight)
    end_third = 3 * rows.stop // len(weight)
    return [block for head in heads[:, first_third:end_third] for block in head]


def _input_sizes_by_rank(engine: EngineSpec, name: str, num_inputs: int) -> list[int]:
    """Returns the widths of the column blocks that are quantized apart.

    Tensor parallelism splits a block's last projection by its inputs, and each rank's groups start at its own share.
    """
    model = engine.model
    ranks = shards(model, Layout(tp=engine.parallel.tp))
    if name.endswith(_ATTENTION_OUTPUTS):
        return [len(rank.heads) * model.head_size for rank in ranks]
    if name.endswith(_MLP_OUTPUTS):
        return [len(scaled_span(rank.mlp, num_inputs, model.intermediate_size)) for rank in ranks]
    return [model.hidden_size]


def _round_in_place(engine: EngineSpec, quantization: Quantization, bits: int, block: Any) -> None:
    """Overwrites a block of weights with its values after a cast to the checkpoint's dtype and quantization."""
    builder = get_backend(engine.backend).builder
    assert builder, "only a backend that builds has rounded queries"
    assert builder.quantizer, "only a backend that uses our quantizer has rounded queries"

    dtype = engine.checkpoint.dtype
    stored = block.to(getattr(torch, dtype)).cpu().float().numpy()
    quantized = builder.quantizer(stored, bits, quantization, dtype)
    block.copy_(torch.from_numpy(quantized.dequantized()[:, : block.shape[1]]))
