"""The checkpoint that every backend builds from: TensorRT-LLM's tensor names and layout."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import Failed
from pipeline.models.checkpoint_layout import TensorRecipe, rank_tensors
from pipeline.models.families import FAMILIES
from pipeline.models.packed.stored import MAX_TENSORS_PER_PIECE, pieces_as_tensors
from pipeline.models.parts import Part
from pipeline.models.sharding import shards
from pipeline.models.tensors import Shape, numpy_dtype, safetensors_writer
from pipeline.quant.packed import Matrix, PackedMatrix, stack_matrices
from pipeline.spec.artifacts import CheckpointSpec
from pipeline.spec.base import Array
from pipeline.spec.model import RopeScaling, Shard, Span
from pipeline.store.files import to_json
from pipeline.system.threads import ordered_map

# Raise "converter" whenever the same inputs would give other tensors.
VERSIONS = {"format": "1", "converter": "1"}


class _Job(NamedTuple):
    """One tensor, with its recipe on each rank of a pipeline stage."""

    name: str
    recipes: list[TensorRecipe]


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.safetensors"


def write_checkpoint(
    folder: Path, spec: CheckpointSpec, read: Callable[[Part], Matrix], progress: Callable[[int, int], None]
) -> None:
    """Each part is read once, and its slices go to every rank of its stage. Several threads call `read`."""
    all_shards = shards(spec.model, spec.parallel)
    recipes = [rank_tensors(spec.model, shard, split_embedding=spec.split_embedding) for shard in all_shards]
    done, total = 0, sum(map(len, recipes))
    for first in range(0, len(all_shards), spec.parallel.tp):
        ranks = range(first, first + spec.parallel.tp)
        with ExitStack() as files:
            scales = _kv_scales(all_shards[first]) if spec.kv_scales else []
            most = len(scales) + sum(
                MAX_TENSORS_PER_PIECE * len(r.cuts) if spec.packing else 1 for r in recipes[first].values()
            )
            writers = [files.enter_context(safetensors_writer(rank_file(folder, rank), most)) for rank in ranks]
            jobs = [_Job(name, [recipes[rank][name] for rank in ranks]) for name in recipes[first]]
            converted = ordered_map(partial(_convert, read=read, dtype=spec.dtype), jobs, _working_memory)
            for by_rank in files.enter_context(closing(converted)):
                for write, tensors in zip(writers, by_rank, strict=True):
                    for name, array in tensors:
                        write(name, array)
                progress(done := done + len(ranks), total)
            for write, name in product(writers, scales):
                write(name, np.ones(1, np.float32))
    (folder / "config.json").write_bytes(to_json(_config(spec, all_shards)))


def _convert(job: _Job, read: Callable[[Part], Matrix], dtype: str) -> list[list[tuple[str, Array]]]:
    """Returns the named arrays that each rank stores."""
    read_once = read if job.recipes[0].experts else cache(read)  # each holds a file open
    return [list(_tensors(job.name, recipe, read_once, dtype)) for recipe in job.recipes]


def _working_memory(job: _Job) -> int:
    """Returns the bytes of the ranks' tensors in 16 bits, and of the float32 parts that they are made from."""
    values = sum(math.prod(recipe.shape) for recipe in job.recipes)
    experts = job.recipes[0].experts or 1  # they are read one at a time
    return 2 * values + 4 * values // experts


def _kv_scales(shard: Shard) -> list[str]:
    """Later releases of TensorRT-LLM want the reciprocal too."""
    names = ("kv_cache_scaling_factor", "kv_cache_rcp_scaling_factor")
    return [f"transformer.layers.{layer}.attention.{name}" for layer in range(len(shard.layers)) for name in names]


def _tensors(
    name: str, recipe: TensorRecipe, read: Callable[[Part], Matrix], dtype: str
) -> Iterable[tuple[str, Array]]:
    if ".router." in name:  # as TensorRT-LLM declares it
        dtype = "float32"
    if recipe.experts:
        return _experts(name, recipe, read, dtype)
    pieces = [_cut(read(part), span, recipe.axis) for part, span in recipe.cuts]
    floats = [piece for piece in pieces if not isinstance(piece, PackedMatrix)]
    if len(floats) == len(pieces):
        return [(name, _assemble(name, floats, recipe.shape, dtype))]
    if isinstance(last := pieces[-1], PackedMatrix):  # a head may have rows past the vocabulary
        pieces[-1] = last.padded_to_rows(recipe.shape[0] - sum(map(len, pieces[:-1])))
    return pieces_as_tensors(
        name, [p if isinstance(p, PackedMatrix) else _assemble(name, [p], p.shape, dtype) for p in pieces]
    )


def _experts(
    name: str, recipe: TensorRecipe, read: Callable[[Part], Matrix], dtype: str
) -> Iterable[tuple[str, Array]]:
    """Packed ones are one below the other. They share a product, so they are widened unless they group inputs alike."""

    def pieces(expert: int) -> list[Matrix]:
        return [_cut(read(part._replace(expert=expert)), span, recipe.axis) for part, span in recipe.cuts]

    if isinstance(pieces(0)[0], PackedMatrix):
        together = stack_matrices(
            [matrix for expert in range(recipe.experts) for matrix in stack_matrices(pieces(expert))]
        )
        if len(together) == 1:
            return pieces_as_tensors(name, together)
    tensor = np.empty(recipe.shape, numpy_dtype(dtype))
    for expert in range(recipe.experts):
        floats = [piece.dequantized() if isinstance(piece, PackedMatrix) else piece for piece in pieces(expert)]
        tensor[expert] = _assemble(name, floats, recipe.shape[1:], dtype)
    return [(name, tensor)]


def _cut(whole: Matrix, span: Span | None, axis: int) -> Matrix:
    if span is None:
        return whole
    return whole[:, span.start : span.stop] if axis else whole[span.start : span.stop]


def _assemble(name: str, pieces: list[Array], shape: Shape, dtype: str) -> Array:
    tensor = np.zeros(shape, numpy_dtype(dtype))  # rows past the vocabulary stay zero
    row = 0
    for piece in pieces:
        with np.errstate(over="ignore"):
            tensor[row : row + len(piece)] = piece
        row += len(piece)
    if dtype == "float16" and np.isinf(tensor).any():
        raise Failed(f"{name} has values beyond float16's range. Try dtype=bfloat16 or dtype=float32.")
    return tensor


def _config(spec: CheckpointSpec, all_shards: list[Shard]) -> dict[str, Any]:
    model, layout = spec.model, spec.parallel
    config: dict[str, Any] = {
        "dtype": spec.dtype,
        "logits_dtype": "float32",
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.max_positions,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_size": model.head_size,
        "hidden_act": model.activation,
        "norm_epsilon": model.norm_eps,
        "position_embedding_type": "alibi" if model.positions == "alibi" else "learned_absolute",
        "mapping": {"world_size": layout.world_size, "tp_size": layout.tp, "pp_size": layout.pp, "gpus_per_node": 8},
        "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8" if spec.kv_scales else None},
    }
    if rope := model.rope:
        config |= {
            "position_embedding_type": "rope_gptj" if rope.interleaved else "rope_gpt_neox",
            "rotary_embedding_dim": rope.width,
            "rotary_base": rope.theta,
            "rotary_scaling": rope.scaling and _rotary_scaling(rope.scaling),
        }
    if experts := model.experts:
        config["moe"] = {"num_experts": experts.count, "top_k": experts.chosen}
        config["moe"]["normalization_mode"] = int(experts.normalised)
        config["mapping"] |= {"moe_tp_size": layout.tp, "moe_ep_size": 1}
    if len({(len(s.layers), len(s.heads), len(s.kv_heads), len(s.mlp)) for s in all_shards}) > 1:
        config["shards"] = all_shards  # our extension: TensorRT-LLM splits evenly or not at all
    return config | FAMILIES[model.family].checkpoint_config(model)


def _rotary_scaling(scaling: RopeScaling) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": scaling.kind, "rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind != "linear":
        slow, fast = ("beta_slow", "beta_fast") if scaling.kind == "yarn" else ("low_freq_factor", "high_freq_factor")
        fields |= {
            "original_max_position_embeddings": scaling.original_positions,
            slow: scaling.slow_turns,
            fast: scaling.fast_turns,
        }
    if scaling.kind == "yarn" and scaling.factor > 1:  # upstream derives the attention factor from this
        fields["mscale"] = (scaling.attention_factor - 1) / (0.1 * math.log(scaling.factor))
    return fields
