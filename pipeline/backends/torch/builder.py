"""Writes an engine's folder. It needs neither a GPU nor torch.

A rank's tensors are those of all the files `rank<N>/*.safetensors`, under the checkpoint's names. A quantized matrix
is in pieces of rows, as `pipeline.models.packed.stored` writes them. The experts' matrices are stacked by rows.
"""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.backends.base import BuildContext
from pipeline.backends.torch.formats import quantize_weight
from pipeline.models.checkpoint import rank_file
from pipeline.models.checkpoint_layout import is_product
from pipeline.models.packed.stored import MAX_TENSORS_PER_PIECE, pieces_as_tensors
from pipeline.models.sharding import shards
from pipeline.models.tensors import StoredTensor, read_safetensors, safetensors_writer
from pipeline.quant import rows_by_bits
from pipeline.quant.packed import PackedMatrix
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.system.host import host_cores
from pipeline.system.processes import SubprocessCall

_WEIGHTS_PER_PIECE = 2**24  # weights that are quantized at a time
_WEIGHTS_PER_WORKER = 2**26  # fewer weights take less time to quantize than a process takes to start


class _QuantizeJob(NamedTuple):
    """One file to write: a layer of one rank, or that rank's other tensors."""

    engine: EngineSpec
    shard: Shard
    tensors: dict[str, StoredTensor]
    path: Path


def rank_folder(folder: Path, rank: int) -> Path:
    """Returns the folder of one rank's weights, given the engine's."""
    return folder / f"rank{rank}"


def build_engine(engine: EngineSpec, context: BuildContext) -> None:
    """Writes each rank's weights into the context's folder: quantized, or else as a link to the checkpoint's file."""
    jobs: list[_QuantizeJob] = []
    for shard in shards(engine.model, engine.parallel):
        source = rank_file(context.checkpoint, shard.rank)
        folder = rank_folder(context.folder, shard.rank)
        folder.mkdir()
        if engine.quantization:
            for stem, tensors in _group_by_file(read_safetensors(source)).items():
                jobs.append(_QuantizeJob(engine, shard, tensors, folder / f"{stem}.safetensors"))
        else:
            _link_or_copy(source, folder / "weights.safetensors")
    if jobs:
        context.report_status(f"quantizing to {engine.precision}")
        _run_jobs(jobs, context)


def _link_or_copy(source: Path, target: Path) -> None:
    """Makes `target` a hard link to `source`, or a copy if it cannot be linked."""
    try:
        target.hardlink_to(source)
    except OSError:  # the file system has no hard links, or the checkpoint is another user's
        shutil.copyfile(source, target)


def _group_by_file(tensors: dict[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    """Returns the tensors by the stem of their file: "layer<N>" for each layer, and "other" for the rest."""
    files: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer = re.match(r"transformer\.layers\.(\d+)\.", name)
        stem = f"layer{layer[1]}" if layer else "other"
        files[stem][name] = tensor
    return files


def _run_jobs(jobs: list[_QuantizeJob], context: BuildContext) -> None:
    """Runs the jobs, in worker processes if the model is large. Threads would mostly wait for the GIL."""
    num_weights = sum(math.prod(tensor.shape) for job in jobs for tensor in job.tensors.values())
    num_workers = min(host_cores(), len(jobs), num_weights // _WEIGHTS_PER_WORKER)
    with ExitStack() as stack:
        workers = []
        if num_workers > 1:
            log = context.new_log(f"quantize-{context.folder.parent.name}")
            for first in range(num_workers):
                share = jobs[first::num_workers]
                call = SubprocessCall(f"{__name__}:_worker_main", share, "The quantizer", log, {"OMP_NUM_THREADS": "1"})
                workers.append(stack.enter_context(call))
        for index, job in enumerate(jobs):
            if workers:
                workers[index % num_workers].recv()
            else:
                _write_quantized(job)
            context.report_progress(index + 1, len(jobs))


def _worker_main(jobs: list[_QuantizeJob], connection: Connection) -> None:
    """Runs the jobs in a worker process, and sends the path of each file once it is written."""
    for job in jobs:
        _write_quantized(job)
        connection.send(job.path)


def _write_quantized(job: _QuantizeJob) -> None:
    """Writes the job's file, with its matrices quantized and its other tensors unchanged."""
    # A matrix has at most two bit widths. Every piece of either, except its last, is at least half full.
    max_pieces = sum(2 * math.prod(tensor.shape) // _WEIGHTS_PER_PIECE + 2 for tensor in job.tensors.values())
    with safetensors_writer(job.path, MAX_TENSORS_PER_PIECE * max_pieces) as write:
        for name, tensor in job.tensors.items():
            if is_product(name, tensor.shape):
                for stored in pieces_as_tensors(name, _quantized_pieces(job, name)):
                    write(*stored)
            else:
                write(name, tensor.read())


def _quantized_pieces(job: _QuantizeJob, name: str) -> Iterator[PackedMatrix]:
    """Yields the named matrix quantized, a few rows at a time."""
    engine = job.engine
    quantization = engine.quantization
    assert quantization, "there are jobs only where the build quantizes"
    tensor = job.tensors[name]
    num_rows = math.prod(tensor.shape[:-1])
    num_inputs = tensor.shape[-1]
    rows_per_piece = max(1, _WEIGHTS_PER_PIECE // num_inputs)
    for span, bits in rows_by_bits(quantization, engine.model, job.shard, name, num_rows):
        for start in range(span.start, span.stop, rows_per_piece):
            stop = min(start + rows_per_piece, span.stop)
            weight = tensor.read().reshape(num_rows, num_inputs)[start:stop]
            levels, scales, zero_points = quantize_weight(weight, bits, quantization, engine.checkpoint.dtype)
            groups = np.arange(num_inputs, dtype=np.int32) // levels.shape[2]
            levels = levels.reshape(len(weight), -1)[:, :num_inputs]
            yield PackedMatrix(levels, scales.astype(np.float32), zero_points, groups, bits)
