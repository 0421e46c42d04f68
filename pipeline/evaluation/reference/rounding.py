"""Rounds the reference's weights as the builder rounds a quantized engine's."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from pipeline.backends import backend
from pipeline.models.sharding import scaled_span, shards
from pipeline.quant import rows_by_bits
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.model import Layout
from pipeline.system.host import host_cores

_ROWS = 256  # widened or rounded at once; in float32, torch's sum over the vocabulary is biased by 1e-5
_ENDS_WITH_VALUES = ("v_proj", "c_attn", "query_key_value")
_LEFT_AS_THEY_ARE = re.compile(r".*(vision_tower|multi_modal_projector).*|.*\.(gate|router)")


def round_weights(reference: Any, engine: EngineSpec, how: Quantization, *, round_head: bool = True) -> None:
    """Gives the reference the weights that a quantized engine should hold, so that what still differs is a fault.

    It shares the quantizer with the builder, but finds each matrix by transformers' own names.
    """
    (whole,) = shards(engine.model, Layout())
    with ThreadPoolExecutor(host_cores()) as pool:
        for name, weight in _matrices(reference).items():
            if "lm_head" in name and not round_head:
                continue
            kind = ".qkv" if name.endswith(_ENDS_WITH_VALUES) else name
            for rows, bits in rows_by_bits(how, engine.model, whole, kind, len(weight)):
                runs = weight[rows.start : rows.stop].split(_ROWS)
                if name.endswith("query_key_value"):  # GPT-NeoX's go head by head
                    heads = weight.view(-1, 3, engine.model.head_size, weight.shape[1])
                    thirds = heads[:, 3 * rows.start // len(weight) : 3 * rows.stop // len(weight)]
                    runs = [run for head in thirds for run in head]
                inputs = _inputs_by_rank(engine, name, weight.shape[1])
                blocks = [share for run in runs if len(run) for share in run.split(inputs, dim=1)]
                list(pool.map(partial(_round, engine, how, bits), blocks))


def _matrices(reference: Any) -> dict[str, Any]:
    """Each as [out, in], with any adapter merged into it, and tied to nothing."""
    for module in reference.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight = torch.nn.Parameter(module.weight.clone())
    if hasattr(reference, "merge_and_unload"):
        reference = reference.merge_and_unload()
    matrices = {
        name.replace("embed_out", "lm_head"): module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        for name, module in reference.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not _LEFT_AS_THEY_ARE.fullmatch(name)
    }
    for name, experts in reference.named_parameters():
        if experts.ndim == 3 and ".experts." in name:
            flipped = reference.config.model_type == "gpt_oss"
            matrices |= {f"{index}.{name}": each.T if flipped else each for index, each in enumerate(experts.data)}
    return matrices


def _inputs_by_rank(engine: EngineSpec, name: str, inputs: int) -> list[int]:
    """A block's last projection is split by its inputs, and each rank's groups begin with its own share."""
    model = engine.model
    ranks = shards(model, Layout(tp=engine.parallel.tp))
    if name.endswith(("o_proj", "attn.c_proj", "attention.dense")):
        return [len(rank.heads) * model.head_size for rank in ranks]
    if name.endswith(("down_proj", "mlp.c_proj", "dense_4h_to_h", ".w2")):
        return [len(scaled_span(rank.mlp, inputs, model.intermediate_size)) for rank in ranks]
    return [model.hidden_size]


def _round(engine: EngineSpec, how: Quantization, bits: int, block: Any) -> None:
    stored = block.to(getattr(torch, engine.checkpoint.dtype)).cpu().float().numpy()
    quantizer = backend(engine.backend).quantizer
    assert quantizer, "no other backend is asked for this"
    rounded = quantizer(stored, bits, how, engine.checkpoint.dtype)
    block.copy_(torch.from_numpy(rounded.dequantized()[:, : block.shape[1]]))
