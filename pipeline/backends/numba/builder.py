"""Writes each rank's folder: its weights, packed as the kernels read them, and their index. It compiles nothing."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from pipeline.backends.numba import formats, weight_file
from pipeline.backends.numba.formats import StoredRows, WeightIndex
from pipeline.models.checkpoint import rank_file
from pipeline.models.checkpoint_layout import TensorRecipe, is_product, is_router, rank_tensors
from pipeline.models.packed.stored import read_pieces
from pipeline.models.sharding import shards
from pipeline.models.tensors import StoredTensor, read_safetensors
from pipeline.quant import rows_by_bits
from pipeline.quant.packed import Matrix, PackedMatrix, stack_matrices
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Shard

_WRITE_BUFFER_BYTES = 2**23


def rank_folder(folder: Path, rank: int) -> Path:
    """Returns the folder of one rank's weights, given the engine's."""
    return folder / f"rank{rank}"


def build_engine(
    engine: EngineSpec, checkpoint: Path, folder: Path, report_progress: Callable[[int, int], None]
) -> None:
    """Writes each rank's folder under `folder`, and reports progress after each tensor."""
    rank_shards = shards(engine.model, engine.parallel)
    num_tensors = sum(len(rank_tensors(engine.model, shard)) for shard in rank_shards)
    num_done = 0
    for shard in rank_shards:
        rank_dir = rank_folder(folder, shard.rank)
        rank_dir.mkdir()
        with (rank_dir / formats.WEIGHTS_FILE).open("wb", _WRITE_BUFFER_BYTES) as file:
            writer = _RankWriter(engine, shard, read_safetensors(rank_file(checkpoint, shard.rank)), file)
            for name, recipe in rank_tensors(engine.model, shard).items():
                writer.write(name, recipe)
                num_done += 1
                report_progress(num_done, num_tensors)
        (rank_dir / formats.INDEX_FILE).write_bytes(msgspec.json.encode(writer.index))


class _RankWriter:
    """Appends a rank's tensors to its weights' file, and indexes them."""

    def __init__(self, engine: EngineSpec, shard: Shard, stored: Mapping[str, StoredTensor], file: BinaryIO) -> None:
        self.index = WeightIndex(matrices={}, tensors={})
        self._engine = engine
        self._shard = shard
        self._stored = stored
        self._file = file
        self._recipes = rank_tensors(engine.model, shard)

    def write(self, name: str, recipe: TensorRecipe) -> None:
        """Writes the named tensor, unless it is a bias or a gate, which are written with their matrix."""
        module = name.rpartition(".")[0]
        weight_name = f"{module}.weight"
        if is_product(weight_name, self._recipes[weight_name].shape) or is_router(name):
            if name == weight_name and not module.endswith(".mlp.gate"):
                self.index.matrices[module] = self._write_module(module, max(1, recipe.experts))
        elif "embedding" in name:
            self.index.tensors[name] = weight_file.append_embedding(self._file, self._read(name))
        else:
            self.index.tensors[name] = weight_file.append_array(self._file, [self._read(name).astype(np.float32)])

    def _read(self, name: str) -> Array:
        return self._stored[name].read()

    def _write_module(self, module: str, num_experts: int) -> list[StoredRows]:
        """Writes a projection's weights and bias. Returns its rows, in as few parts as their formats allow."""
        modules = [module]
        gate = module.removesuffix("fc") + "gate"
        if f"{gate}.weight" in self._recipes:
            modules.insert(0, gate)
        pieces = [piece for name in modules for piece in read_pieces(f"{name}.weight", self._stored, self._read)]
        matrices = stack_matrices([_as_rows(piece) for piece in pieces])
        parts = [part for matrix in matrices for part in self._write_matrix(module, matrix, num_experts)]

        # The ranks sum the outputs of a block's last projection, so only one of them adds its bias.
        added_by_another = self._shard.tp_rank > 0 and module.endswith((".dense", ".proj"))
        if added_by_another or f"{module}.bias" not in self._stored:
            return parts
        bias = np.hstack([self._read(f"{name}.bias").reshape(num_experts, -1) for name in modules])
        biases = np.hsplit(bias, np.cumsum([part.num_rows for part in parts[:-1]]))
        return [weight_file.append_bias(self._file, part, own) for part, own in zip(parts, biases, strict=True)]

    def _write_matrix(self, module: str, matrix: Matrix, num_experts: int) -> list[StoredRows]:
        """Writes a matrix as it was published, or rounded as the engine asks. Returns a part for each format."""
        file = self._file
        quantization = self._engine.quantization
        dtype = self._engine.checkpoint.dtype
        if isinstance(matrix, PackedMatrix):
            layout = formats.packed_layout(self._engine)
            if layout:
                return [weight_file.append_published(file, matrix, num_experts, layout)]
            return [weight_file.append_floats(file, matrix.dequantized(), num_experts)]
        if not quantization or is_router(f"{module}.weight"):
            return [weight_file.append_floats(file, matrix, num_experts)]
        if quantization.weights == "fp8":
            rounded = formats.quantize_weight(matrix, 8, quantization, dtype)
            return [weight_file.append_floats(file, rounded.dequantized(), num_experts)]
        ranges = rows_by_bits(quantization, self._engine.model, self._shard, module, len(matrix))
        return [
            weight_file.append_rounded(file, matrix[rows.start : rows.stop], num_experts, quantization, bits, dtype)
            for rows, bits in ranges
        ]


def _as_rows(piece: Matrix) -> Matrix:
    """Returns a stack of experts' float matrices as one matrix, and any other matrix as it is."""
    if isinstance(piece, PackedMatrix):
        return piece
    return piece.reshape(-1, piece.shape[-1])
