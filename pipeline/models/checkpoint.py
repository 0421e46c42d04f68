"""The checkpoint that every backend builds from: TensorRT-LLM's tensor names and layout."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import Failed
from pipeline.models.checkpoint_layout import TensorRecipe, is_router, rank_tensors
from pipeline.models.families import FAMILIES
from pipeline.models.packed.stored import MAX_TENSORS_PER_PIECE, pieces_as_tensors
from pipeline.models.parts import Part
from pipeline.models.sharding import shards
from pipeline.models.tensors import Shape, numpy_dtype, safetensors_writer
from pipeline.quant.packed import Matrix, PackedMatrix, stack_matrices
from pipeline.spec.artifacts import CheckpointSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Rope, RopeScaling, Shard, Span
from pipeline.store.files import to_json
from pipeline.system.threads import ordered_map

# Raise "converter" whenever the same inputs would give other tensors.
VERSIONS = {"format": "1", "converter": "1"}


_ReadPart = Callable[[Part], Matrix]
_NamedArray = tuple[str, Array]


class _ConvertJob(NamedTuple):
    """One tensor, with its recipe on each rank of a pipeline stage."""

    name: str
    recipes: list[TensorRecipe]


def rank_file(folder: Path, rank: int) -> Path:
    """Returns the path of a rank's tensors in a checkpoint's folder."""
    return folder / f"rank{rank}.safetensors"


def write_checkpoint(folder: Path, spec: CheckpointSpec, read: _ReadPart, progress: Callable[[int, int], None]) -> None:
    """Writes each rank's tensors and config.json. `progress` gets the number of tensors done, and their total.

    Each part is read once, and its slices go to every rank of its stage. Several threads call `read`.
    """
    all_shards = shards(spec.model, spec.parallel)
    recipes = [rank_tensors(spec.model, shard, split_embedding=spec.split_embedding) for shard in all_shards]
    num_tensors = sum(map(len, recipes))
    num_done = 0

    def count_done(num_written: int) -> None:
        nonlocal num_done
        num_done += num_written
        progress(num_done, num_tensors)

    for first_rank in range(0, len(all_shards), spec.parallel.tp):
        stage = slice(first_rank, first_rank + spec.parallel.tp)
        _write_stage(folder, spec, all_shards[stage], recipes[stage], read, count_done)
    (folder / "config.json").write_bytes(to_json(_checkpoint_config(spec, all_shards)))


def _write_stage(
    folder: Path,
    spec: CheckpointSpec,
    stage_shards: Sequence[Shard],
    recipes: Sequence[Mapping[str, TensorRecipe]],
    read: _ReadPart,
    count_done: Callable[[int], None],
) -> None:
    """Writes the files of all ranks of one pipeline stage in one pass. Any KV cache scales are written as 1.

    `recipes` has each rank's recipes by tensor name. `count_done` gets the number of tensors newly written.
    """
    kv_scale_names = _kv_scale_names(stage_shards[0]) if spec.kv_scales else []
    max_tensors = len(recipes[0])
    if spec.packing:
        max_tensors = sum(MAX_TENSORS_PER_PIECE * len(recipe.cuts) for recipe in recipes[0].values())
    max_tensors += len(kv_scale_names)
    jobs = [_ConvertJob(name, [rank_recipes[name] for rank_recipes in recipes]) for name in recipes[0]]

    with ExitStack() as stack:
        paths = [rank_file(folder, shard.rank) for shard in stage_shards]
        writers = [stack.enter_context(safetensors_writer(path, max_tensors)) for path in paths]
        converted = ordered_map(partial(_convert, read=read, dtype=spec.dtype), jobs, _working_memory_bytes)
        for arrays_by_rank in stack.enter_context(closing(converted)):
            for write, arrays in zip(writers, arrays_by_rank, strict=True):
                for name, array in arrays:
                    write(name, array)
            count_done(len(writers))

        for write in writers:
            for name in kv_scale_names:
                write(name, np.ones(1, np.float32))


def _convert(job: _ConvertJob, read: _ReadPart, dtype: str) -> list[list[_NamedArray]]:
    """Returns the named arrays that each rank stores for one tensor."""
    if not job.recipes[0].experts:  # experts are too many to cache, since each part holds a file open
        read = cache(read)
    return [list(_rank_arrays(job.name, recipe, read, dtype)) for recipe in job.recipes]


def _working_memory_bytes(job: _ConvertJob) -> int:
    """Returns an estimate of the memory that a job takes: its tensors in 16 bits, and their parts in float32."""
    num_values = sum(math.prod(recipe.shape) for recipe in job.recipes)
    num_experts = job.recipes[0].experts or 1  # they are read one at a time
    return 2 * num_values + 4 * num_values // num_experts


def _kv_scale_names(shard: Shard) -> list[str]:
    """Returns the names of an FP8 KV cache's scales. Later releases of TensorRT-LLM want the reciprocal too."""
    names = ("kv_cache_scaling_factor", "kv_cache_rcp_scaling_factor")
    return [f"transformer.layers.{layer}.attention.{name}" for layer in range(len(shard.layers)) for name in names]


def _rank_arrays(name: str, recipe: TensorRecipe, read: _ReadPart, dtype: str) -> Iterable[_NamedArray]:
    """Returns the named arrays that store one rank's tensor: one of floats, or else a few for each packed piece.

    Floats are stored as `dtype`, except that a router is always float32.
    """
    if is_router(name):  # TensorRT-LLM declares a router in float32
        dtype = "float32"
    if recipe.experts:
        return _expert_arrays(name, recipe, read, dtype)

    pieces = _read_pieces(recipe, read)
    floats = [piece for piece in pieces if not isinstance(piece, PackedMatrix)]
    if len(floats) == len(pieces):
        return [(name, _concatenate(name, floats, recipe.shape, dtype))]

    last = pieces[-1]
    if isinstance(last, PackedMatrix):  # a head may have rows past the vocabulary
        pieces[-1] = last.padded_to_rows(recipe.shape[0] - sum(map(len, pieces[:-1])))
    for index, piece in enumerate(pieces):
        if not isinstance(piece, PackedMatrix):
            pieces[index] = _concatenate(name, [piece], piece.shape, dtype)
    return pieces_as_tensors(name, pieces)


def _expert_arrays(name: str, recipe: TensorRecipe, read: _ReadPart, dtype: str) -> Iterable[_NamedArray]:
    """Returns the arrays that store one rank's stack of experts.

    Packed experts are stacked by rows. They share one product, so they are dequantized unless they group inputs alike.
    """
    if isinstance(_read_pieces(recipe, read, expert=0)[0], PackedMatrix):
        matrices = []
        for expert in range(recipe.experts):
            matrices += stack_matrices(_read_pieces(recipe, read, expert))
        stacked = stack_matrices(matrices)
        if len(stacked) == 1:
            return pieces_as_tensors(name, stacked)

    tensor = np.empty(recipe.shape, numpy_dtype(dtype))
    for expert in range(recipe.experts):
        pieces = _read_pieces(recipe, read, expert)
        floats = [piece.dequantized() if isinstance(piece, PackedMatrix) else piece for piece in pieces]
        tensor[expert] = _concatenate(name, floats, recipe.shape[1:], dtype)
    return [(name, tensor)]


def _read_pieces(recipe: TensorRecipe, read: _ReadPart, expert: int | None = None) -> list[Matrix]:
    """Returns the rank's slice of each part that a tensor, or one expert's share of it, is made of."""
    return [_slice(read(part._replace(expert=expert)), span, recipe.axis) for part, span in recipe.cuts]


def _slice(whole: Matrix, span: Span | None, axis: int) -> Matrix:
    """Returns a span of a matrix's rows (axis 0) or columns (axis 1), or the whole matrix if there is no span."""
    if span is None:
        return whole
    return whole[:, span.start : span.stop] if axis else whole[span.start : span.stop]


def _concatenate(name: str, pieces: list[Array], shape: Shape, dtype: str) -> Array:
    """Returns the pieces one below the other, in this type, padded with rows of zeros to `shape`.

    Raises Failed if a value overflows float16.
    """
    tensor = np.zeros(shape, numpy_dtype(dtype))  # rows past the vocabulary stay zero
    row = 0
    for piece in pieces:
        with np.errstate(over="ignore"):
            tensor[row : row + len(piece)] = piece
        row += len(piece)
    if dtype == "float16" and np.isinf(tensor).any():
        raise Failed(f"{name} has values beyond float16's range. Try dtype=bfloat16 or dtype=float32.")
    return tensor


def _checkpoint_config(spec: CheckpointSpec, all_shards: list[Shard]) -> dict[str, Any]:
    """Returns the checkpoint's config.json, in TensorRT-LLM's format."""
    model = spec.model
    layout = spec.parallel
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
    if model.rope:
        config |= _rotary_config(model.rope)

    experts = model.experts
    if experts:
        config["moe"] = {
            "num_experts": experts.count,
            "top_k": experts.chosen,
            "normalization_mode": int(experts.normalised),
        }
        config["mapping"] |= {"moe_tp_size": layout.tp, "moe_ep_size": 1}

    shard_sizes = {(len(shard.layers), len(shard.heads), len(shard.kv_heads), len(shard.mlp)) for shard in all_shards}
    if len(shard_sizes) > 1:
        config["shards"] = all_shards  # our extension: TensorRT-LLM splits evenly or not at all
    return config | FAMILIES[model.family].checkpoint_config(model)


def _rotary_config(rope: Rope) -> dict[str, Any]:
    """Returns the fields of the checkpoint's config.json that describe the rotary embedding."""
    return {
        "position_embedding_type": "rope_gptj" if rope.interleaved else "rope_gpt_neox",
        "rotary_embedding_dim": rope.width,
        "rotary_base": rope.theta,
        "rotary_scaling": _rotary_scaling_config(rope.scaling) if rope.scaling else None,
    }


def _rotary_scaling_config(scaling: RopeScaling) -> dict[str, Any]:
    """Returns `rotary_scaling` for the checkpoint's config.json."""
    config: dict[str, Any] = {"type": scaling.kind, "rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "linear":
        return config

    config["original_max_position_embeddings"] = scaling.original_positions
    if scaling.kind != "yarn":
        return config | {"low_freq_factor": scaling.slow_turns, "high_freq_factor": scaling.fast_turns}

    config |= {"beta_slow": scaling.slow_turns, "beta_fast": scaling.fast_turns}
    if scaling.factor > 1:  # upstream derives the attention factor from this
        config["mscale"] = (scaling.attention_factor - 1) / (0.1 * math.log(scaling.factor))
    return config
