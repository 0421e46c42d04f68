"""Times this backend's kernels on this machine, for a forecast of speed. It runs in a process of its own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from msgspec.structs import replace

from pipeline.backends import cpu_probe
from pipeline.backends.cpu_probe import MATRIX_WIDTH, NARROW_SHARD, ProbedStep, ProbeRequest, TimedCall
from pipeline.backends.numba import formats, packing
from pipeline.backends.numba.attention import KvBlocks
from pipeline.backends.numba.builder import build_engine, rank_folder
from pipeline.backends.numba.formats import PanelFormat, StoredRows, WeightIndex
from pipeline.backends.numba.memory import kv_pool
from pipeline.backends.numba.ops import NumbaOps
from pipeline.backends.numba.program import shared_pool
from pipeline.backends.numba.sizes import BLOCK_SIZE, AttentionSizes
from pipeline.backends.numba.weight_file import append_array, append_bfloat12
from pipeline.backends.numba.weights import MappedWeights
from pipeline.graph.decoder import Decoder
from pipeline.models.tensors import numpy_dtype
from pipeline.quant import QuantizedMatrix
from pipeline.runtime.step import PagedStep, SamplingParams
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array, Dtype
from pipeline.spec.forecast import CpuKernel, Probed
from pipeline.spec.model import Layout

_ENGINE = cpu_probe.narrow_engine("numba")
# The same engine, with a hidden state that can be multiplied by the timed matrices.
_WIDE_ENGINE = replace(
    _ENGINE, checkpoint=replace(_ENGINE.checkpoint, model=replace(_ENGINE.model, hidden_size=MATRIX_WIDTH))
)
_NUM_BLOCKS = kv_pool(_ENGINE).most // BLOCK_SIZE
_EMPTY = np.zeros(0, np.int32)
_NO_SAMPLING = SamplingParams(_EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY, edits={})


def probe(request: ProbeRequest, _connection: object) -> list[Probed]:
    """Returns a measurement for each of the request's kernels. Compiles the kernels if this machine never has."""
    kernels, threads, folder = request
    return [_time_kernel(kernel, folder, threads) if kernel else _time_overheads(folder, threads) for kernel in kernels]


def _time_overheads(folder: Path, threads: int) -> Probed:
    """Returns a step's measured `Overheads`."""
    cpu_probe.write_narrow_checkpoint(folder)
    build_engine(_ENGINE, folder, folder, lambda *_: None)
    cache = _new_kv_cache()
    cache.array.fill(0)
    ops = _new_ops(_ENGINE, MappedWeights(rank_folder(folder, 0)), cache, threads)
    decoder = Decoder(ops, _ENGINE, NARROW_SHARD)
    decoder.logits(decoder.layers(decoder.embed()))

    def run_step(step: PagedStep) -> None:
        ops.set_step(step)
        ops.program.run()

    return cpu_probe.time_overheads(lambda shape: partial(run_step, _paged_step(shape)), threads)


def _time_kernel(kernel: CpuKernel, folder: Path, threads: int) -> Probed:
    """Returns the seconds that the kernel takes for each weight, at each of `PROBED_ROWS`."""
    weights = _mapped_matrices(kernel, folder / f"{kernel.bits}-{kernel.group_size}-{kernel.zero_points}")

    def prepare_products(count: int, rows: Array) -> TimedCall:
        ops = _new_ops(_WIDE_ENGINE, weights, _new_kv_cache(), threads)
        ops.set_step(_paged_step(ProbedStep(batch_size=1, num_new_tokens=len(rows), num_cached_tokens=0)))
        x = ops.new_hidden_state()
        x.current()[:] = rows
        for index in range(count):
            ops.linear(x, str(index))
        return ops.program.run

    return cpu_probe.time_kernel(kernel, prepare_products, threads)


def _new_kv_cache() -> KvBlocks:
    """Returns an unwritten KV cache that holds a full batch of the narrow engine."""
    return KvBlocks(AttentionSizes.of(_ENGINE, NARROW_SHARD), _NUM_BLOCKS, len(NARROW_SHARD.layers))


def _new_ops(engine: EngineSpec, weights: MappedWeights, cache: KvBlocks, threads: int) -> NumbaOps:
    """Returns the operations of a lone rank, with nothing recorded yet."""
    return NumbaOps(engine, NARROW_SHARD, weights, cache, shared_pool(threads), World(Layout()))


def _paged_step(shape: ProbedStep) -> PagedStep:
    """Returns a step of this shape, in which each sequence has blocks of its own, and logits for its last token."""
    query_starts = shape.num_new_tokens * np.arange(shape.batch_size + 1, dtype=np.int32)
    block_tables = np.arange(_NUM_BLOCKS, dtype=np.int32).reshape(_ENGINE.limits.slots, -1)
    return PagedStep(
        token_ids=np.zeros(query_starts[-1], np.int32),
        query_starts=query_starts,
        seq_lens=np.full(shape.batch_size, shape.num_cached_tokens + shape.num_new_tokens, np.int32),
        block_tables=block_tables[: shape.batch_size],
        long_rope=np.zeros(shape.batch_size, bool),
        logit_indices=query_starts[1:] - 1,
        sampling=_NO_SAMPLING,
        returned_rows=_EMPTY,
    )


def _mapped_matrices(kernel: CpuKernel, folder: Path) -> MappedWeights:
    """Returns copies of a matrix in the kernel's format, named by their numbers, mapped from a file in a new folder."""
    write_copy = _matrix_writer(kernel)
    folder.mkdir()
    with (folder / formats.WEIGHTS_FILE).open("wb") as file:
        matrices = {str(index): [write_copy(file)] for index in range(cpu_probe.num_streamed_matrices(kernel))}
    (folder / formats.INDEX_FILE).write_bytes(msgspec.json.encode(WeightIndex(matrices, tensors={})))
    return MappedWeights(folder)


def _matrix_writer(kernel: CpuKernel) -> Callable[[BinaryIO], StoredRows]:
    """Returns a function that appends one random matrix to a file, and returns where that copy is."""
    matrix = next(cpu_probe.random_matrices(kernel))
    if not isinstance(matrix, QuantizedMatrix):
        if kernel.bits == formats.BFLOAT12.bits:
            return partial(_append_in_12_bits, matrix.astype(numpy_dtype("bfloat16")))
        dtype: Dtype = "float16" if kernel.bits == 16 else "float32"
        panels = _rounded_panels(matrix, dtype)
        return lambda file: StoredRows(PanelFormat(dtype), MATRIX_WIDTH, MATRIX_WIDTH, append_array(file, [panels]))

    levels = packing.pack_levels(matrix.levels.reshape(MATRIX_WIDTH, -1), kernel.bits)
    scales = _rounded_panels(matrix.scales, formats.SCALE_DTYPE)
    zero_points = packing.pack_zero_points(matrix.zero_points)
    return lambda file: StoredRows(
        format=formats.integer_format(kernel.bits, kernel.group_size, formats.SCALE_DTYPE, kernel.zero_points),
        num_rows=MATRIX_WIDTH,
        depth=MATRIX_WIDTH,
        weights=append_array(file, [levels]),
        group_size=kernel.group_size,
        scales=append_array(file, [scales]),
        zero_points=append_array(file, [zero_points]) if kernel.zero_points else None,
    )


def _append_in_12_bits(matrix: Array, file: BinaryIO) -> StoredRows:
    """Appends a bfloat16 matrix to the file as the builder would, and returns where that copy is."""
    stored = append_bfloat12(file, matrix, num_experts=1)
    assert stored, "random weights have few outliers"
    return stored


def _rounded_panels(rows: Array, dtype: Dtype) -> Array:
    """Returns the rows as panels, after rounding them to this type."""
    return packing.pack_floats(rows.astype(numpy_dtype(dtype)), dtype)
