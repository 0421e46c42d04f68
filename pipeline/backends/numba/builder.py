"""Writes each rank's folder: its weights, packed as the kernels read them, and their index. It compiles nothing."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from pipeline.backends.numba import bfloat12, formats, packing
from pipeline.backends.numba.formats import PanelFormat, StoredArray, StoredRows, WeightIndex
from pipeline.backends.numba.sizes import CACHE_LINE_BYTES, PANEL_WIDTH, round_up
from pipeline.models.checkpoint import rank_file
from pipeline.models.checkpoint_layout import TensorRecipe, is_product, is_router, rank_tensors
from pipeline.models.packed.stored import read_pieces
from pipeline.models.sharding import shards
from pipeline.models.tensors import StoredTensor, numpy_dtype, raw_bytes, read_safetensors
from pipeline.quant import QuantizedMatrix, rows_by_bits
from pipeline.quant.packed import Matrix, PackedMatrix, groups_align_with_blocks, stack_matrices
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Shard

_WEIGHTS_PER_CHUNK = 2**17  # the weights that are packed at a time: few enough to stay in the processor's cache
_WRITE_BUFFER_BYTES = 2**23
_MAX_OUTLIER_SHARE = 0.001  # with more, as in a pruned matrix, adding them costs more time than the smaller size saves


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


def append_array(file: BinaryIO, chunks: Iterable[Array]) -> StoredArray:
    """Writes the chunks as one array, from the start of a cache line. Returns where that array is."""
    offset = round_up(file.tell(), CACHE_LINE_BYTES)
    file.write(bytes(offset - file.tell()))
    num_rows = 0
    for chunk in chunks:
        file.write(raw_bytes(chunk))
        num_rows += len(chunk)
    return StoredArray(offset, chunk.dtype.name, (num_rows, *chunk.shape[1:]))


def append_bfloat12(file: BinaryIO, matrix: Array, num_experts: int) -> StoredRows | None:
    """Writes a matrix in 12 bits a weight. Returns None, and leaves the file as it was, if that does not suit it."""
    start = file.tell()
    spare_outliers = _MAX_OUTLIER_SHARE * matrix.size
    pieces: list[StoredArray] = []
    scales = []
    outliers = []
    outlier_counts = [np.zeros(1, np.int64)]
    for rows in _row_chunks(matrix, num_experts):
        packed = bfloat12.pack(rows)
        if packed is None or len(packed.outliers) > spare_outliers:
            file.seek(start)
            file.truncate()
            return None
        spare_outliers -= len(packed.outliers)
        pieces.append(append_array(file, [packed.weights]))  # a panel is whole cache lines, so these leave no gaps
        scales.append(packed.scales)
        outliers.append(packed.outliers)
        outlier_counts.append(packed.outlier_counts)

    num_panels = sum(piece.shape[0] for piece in pieces)
    return StoredRows(
        format=formats.BFLOAT12,
        num_rows=len(matrix) // num_experts,
        depth=matrix.shape[1],
        weights=msgspec.structs.replace(pieces[0], shape=(num_panels, pieces[0].shape[1])),
        scales=append_array(file, scales),
        outliers=append_array(file, outliers),
        outlier_starts=append_array(file, [np.concatenate(outlier_counts).cumsum()]),
    )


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
            self.index.tensors[name] = self._write_embedding(self._read(name))
        else:
            self.index.tensors[name] = self._append([self._read(name).astype(np.float32)])

    def _read(self, name: str) -> Array:
        return self._stored[name].read()

    def _append(self, chunks: Iterable[Array]) -> StoredArray:
        return append_array(self._file, chunks)

    def _write_embedding(self, table: Array) -> StoredArray:
        """Writes a table row by row, in the narrowest type that holds it. Returns where it is."""
        dtype = numpy_dtype(packing.narrowest_dtype(lambda: _row_chunks(table, 1)))
        return self._append(chunk.astype(dtype) for chunk in _row_chunks(table, 1))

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
        return [self._with_bias(part, part_bias) for part, part_bias in zip(parts, biases, strict=True)]

    def _with_bias(self, part: StoredRows, bias: Array) -> StoredRows:
        """Writes a bias of [experts, rows], and returns the part with that bias."""
        panels = (packing.pack_floats(expert[:, None], "float32").view(np.float32) for expert in bias)
        return msgspec.structs.replace(part, bias=self._append(panels))

    def _write_matrix(self, module: str, matrix: Matrix, num_experts: int) -> list[StoredRows]:
        """Writes a matrix as it was published, or rounded as the engine asks. Returns a part for each format."""
        quantization = self._engine.quantization
        if isinstance(matrix, PackedMatrix):
            if formats.packed_layout(self._engine):
                return [self._write_published(matrix, num_experts)]
            return [self._write_floats(matrix.dequantized(), num_experts)]
        if not quantization or is_router(f"{module}.weight"):
            return [self._write_floats(matrix, num_experts)]
        if quantization.weights == "fp8":
            rounded = formats.quantize_weight(matrix, 8, quantization, self._engine.checkpoint.dtype)
            return [self._write_floats(rounded.dequantized(), num_experts)]
        ranges = rows_by_bits(quantization, self._engine.model, self._shard, module, len(matrix))
        return [
            self._write_rounded(matrix[rows.start : rows.stop], num_experts, quantization, bits)
            for rows, bits in ranges
        ]

    def _write_floats(self, matrix: Array, num_experts: int) -> StoredRows:
        """Writes a matrix in the narrowest format that holds every weight."""
        stored = append_bfloat12(self._file, matrix, num_experts)
        if stored:
            return stored
        dtype = packing.narrowest_dtype(lambda: _row_chunks(matrix, 1))
        weights = self._append(packing.pack_floats(chunk, dtype) for chunk in _row_chunks(matrix, num_experts))
        return StoredRows(PanelFormat(dtype), len(matrix) // num_experts, matrix.shape[1], weights)

    def _write_rounded(self, matrix: Array, num_experts: int, quantization: Quantization, bits: int) -> StoredRows:
        """Writes a float matrix, rounded to integers of `bits` bits."""
        dtype = self._engine.checkpoint.dtype
        chunks = (formats.quantize_weight(rows, bits, quantization, dtype) for rows in _row_chunks(matrix, num_experts))
        weight_format = formats.rounded_format(quantization, bits)
        shape = (len(matrix) // num_experts, matrix.shape[1])
        return self._write_integers(chunks, weight_format, quantization.group_size, shape)

    def _write_published(self, matrix: PackedMatrix, num_experts: int) -> StoredRows:
        """Writes a publisher's levels, scales and zero points, all unchanged."""
        layout = formats.packed_layout(self._engine)
        assert layout
        aligned_sizes = [size for size in formats.GROUP_SIZES if groups_align_with_blocks(matrix.groups, size)]
        if aligned_sizes:
            group_size = aligned_sizes[0]
            blocks = _in_aligned_groups(matrix, group_size)
            order = None
        else:
            group_size = layout.block_size(matrix.groups)
            blocks, order = matrix.to_blocks(group_size)

        scale_dtype = packing.narrowest_dtype(lambda: [matrix.scales])
        has_zero_points = bool((matrix.zero_points != 2 ** (matrix.bits - 1)).any())
        weight_format = formats.integer_format(matrix.bits, group_size, scale_dtype, has_zero_points)
        experts = map(QuantizedMatrix, *(np.split(array, num_experts) for array in blocks))
        num_rows = len(matrix) // num_experts
        if order is None:
            return self._write_integers(experts, weight_format, group_size, (num_rows, matrix.shape[1]))
        part = self._write_integers(experts, weight_format, group_size, (num_rows, len(order)))
        return msgspec.structs.replace(part, order=self._append([order.astype(np.int64)]))

    def _write_integers(
        self, chunks: Iterable[QuantizedMatrix], weight_format: PanelFormat, group_size: int, shape: tuple[int, int]
    ) -> StoredRows:
        """Writes quantized rows, which come in chunks that each start a panel. `shape` is one expert's."""
        num_rows, num_inputs = shape
        depth = round_up(num_inputs, weight_format.block_size)
        scale_dtype = weight_format.scale_dtype
        assert scale_dtype
        scales: list[Array] = []
        zero_points: list[Array] = []

        def pack(chunk: QuantizedMatrix) -> Array:
            scales.append(packing.pack_floats(chunk.scales, scale_dtype))
            zero_points.append(packing.pack_zero_points(chunk.zero_points))
            return packing.pack_levels(chunk.levels.reshape(len(chunk.levels), -1)[:, :depth], weight_format.bits)

        return StoredRows(
            format=weight_format,
            num_rows=num_rows,
            depth=depth,
            weights=self._append(map(pack, chunks)),
            group_size=group_size,
            scales=self._append(scales),
            zero_points=self._append(zero_points) if weight_format.has_zero_points else None,
        )


def _as_rows(piece: Matrix) -> Matrix:
    """Returns a stack of experts' float matrices as one matrix, and any other matrix as it is."""
    if isinstance(piece, PackedMatrix):
        return piece
    return piece.reshape(-1, piece.shape[-1])


def _row_chunks(matrix: Array, num_experts: int) -> Iterator[Array]:
    """Yields the matrix a few panels' rows at a time. No chunk has rows of two experts."""
    rows_per_chunk = round_up(_WEIGHTS_PER_CHUNK // matrix.shape[1] + 1, PANEL_WIDTH)
    for expert in np.split(matrix, num_experts):
        for start in range(0, len(expert), rows_per_chunk):
            yield expert[start : start + rows_per_chunk]


def _in_aligned_groups(matrix: PackedMatrix, group_size: int) -> QuantizedMatrix:
    """Returns the matrix in groups of this size, each of which must lie within one of the publisher's groups."""
    published_groups = matrix.groups[::group_size]
    levels = np.pad(matrix.levels, ((0, 0), (0, -matrix.shape[1] % group_size)))
    return QuantizedMatrix(
        levels.reshape(len(matrix), -1, group_size),
        matrix.scales[:, published_groups],
        matrix.zero_points[:, published_groups],
    )
