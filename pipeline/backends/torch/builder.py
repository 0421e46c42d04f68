"""Writes an engine's folder. It needs neither a GPU nor torch.

A rank's tensors are those of all the files `rank<N>/*.safetensors`, under the checkpoint's names. A quantized matrix
is in pieces of rows, as `pipeline.models.packed.stored` writes them. Experts are one below the other.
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

_PIECE = 2**24  # weights that are quantized at a time
_WEIGHTS_PER_WORKER = 2**26  # fewer take less time than starting a process does


class _Job(NamedTuple):
    """One file to write: a layer of one rank, or that rank's other tensors."""

    engine: EngineSpec
    shard: Shard
    tensors: dict[str, StoredTensor]
    path: Path


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}"


def build_engine(engine: EngineSpec, context: BuildContext) -> None:
    """Fills the context's folder."""
    jobs: list[_Job] = []
    for shard in shards(engine.model, engine.parallel):
        source, folder = rank_file(context.checkpoint, shard.rank), rank_folder(context.folder, shard.rank)
        folder.mkdir()
        if engine.quantization:
            by_file = _by_layer(read_safetensors(source))
            jobs += [_Job(engine, shard, tensors, folder / f"{name}.safetensors") for name, tensors in by_file.items()]
        else:
            _link_or_copy(source, folder / "weights.safetensors")
    if jobs:
        context.report_status(f"quantizing to {engine.precision}")
        _run(jobs, context)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # the file system has no hard links, or the checkpoint is another user's
        shutil.copyfile(source, target)


def _by_layer(tensors: dict[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    files: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer = re.match(r"transformer\.layers\.(\d+)\.", name)
        files[f"layer{layer[1]}" if layer else "other"][name] = tensor
    return files


def _run(jobs: list[_Job], context: BuildContext) -> None:
    """Shares the jobs among processes. Threads would spend most of their time waiting for the GIL."""
    weights = sum(math.prod(tensor.shape) for job in jobs for tensor in job.tensors.values())
    count = min(host_cores(), len(jobs), weights // _WEIGHTS_PER_WORKER)
    with ExitStack() as stack:
        workers = []
        if count > 1:
            log = context.new_log(f"quantize-{context.folder.parent.name}")
            for first in range(count):
                call = SubprocessCall(
                    f"{__name__}:_work", jobs[first::count], "The quantizer", log, {"OMP_NUM_THREADS": "1"}
                )
                workers.append(stack.enter_context(call))
        for index, job in enumerate(jobs):
            if workers:
                workers[index % count].recv()
            else:
                _write(job)
            context.report_progress(index + 1, len(jobs))


def _work(jobs: list[_Job], connection: Connection) -> None:
    for job in jobs:
        _write(job)
        connection.send(job.path)


def _write(job: _Job) -> None:
    # A matrix has at most two widths, and a piece of either is at least half full, but for its last.
    most_pieces = sum(2 * math.prod(tensor.shape) // _PIECE + 2 for tensor in job.tensors.values())
    with safetensors_writer(job.path, MAX_TENSORS_PER_PIECE * most_pieces) as write:
        for name, tensor in job.tensors.items():
            if is_product(name, tensor.shape):
                for stored in pieces_as_tensors(name, _quantized_pieces(job, name)):
                    write(*stored)
            else:
                write(name, tensor.read())


def _quantized_pieces(job: _Job, name: str) -> Iterator[PackedMatrix]:
    engine, tensor, how = job.engine, job.tensors[name], job.engine.quantization
    assert how, "there are jobs only where the build quantizes"
    rows, inputs = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    step = max(1, _PIECE // inputs)
    for span, bits in rows_by_bits(how, engine.model, job.shard, name, rows):
        for start in range(span.start, span.stop, step):
            weight = tensor.read().reshape(rows, inputs)[start : min(start + step, span.stop)]
            levels, scales, zero_points = quantize_weight(weight, bits, how, engine.checkpoint.dtype)
            groups = np.arange(inputs, dtype=np.int32) // levels.shape[2]
            levels = levels.reshape(len(weight), -1)[:, :inputs]
            yield PackedMatrix(levels, scales.astype(np.float32), zero_points, groups, bits)
