"""Times this backend's kernels on this machine, for a forecast of speed. It runs in a process of its own."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime as ort

from pipeline.backends.onnxruntime.builder import build_engine
from pipeline.backends.onnxruntime.dialect import CpuDialect
from pipeline.backends.onnxruntime.executor import CpuExecutor
from pipeline.graph.onnx.builder import OnnxGraph
from pipeline.models import checkpoint
from pipeline.models.published import RandomWeights
from pipeline.models.sharding import shards
from pipeline.quant import QuantizedMatrix
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.world import World
from pipeline.spec.artifacts import RANDOM_WEIGHTS, CheckpointSpec, EngineSpec, Limits
from pipeline.spec.base import Array
from pipeline.spec.forecast import PROBED_ROWS, CpuKernel, Overheads, Probed
from pipeline.spec.model import Layout, ModelSpec, Rope
from pipeline.text import MIB

_WIDTH = 1024  # of each square matrix
_STREAMED = 96 * MIB  # more than the caches hold
_FEW_ROWS = 8  # more are bound by arithmetic, so a few matrices are enough to time them
_FEW_MATRICES = 8
_ROWS, _PAST, _PROMPT = 4, 256, 128
_ROUNDS, _LONGEST_S = 7, 0.6
_IDLE = 0.85  # the least share of its threads' time that a process gets on idle cores
# So narrow that its products take next to no time, with heads of a usual size.
_MODEL = ModelSpec("llama", 64, 16, 16, 12, 8, 4, 64, 2 * _PAST, 1e-5, rope=Rope(1e4, 64))
_CHECKPOINT = CheckpointSpec(RANDOM_WEIGHTS, None, _MODEL, Layout(), "float32", checkpoint.VERSIONS)
_ENGINE = EngineSpec(_CHECKPOINT, "onnxruntime", Limits(_ROWS, _PAST, 2 * _PAST, 1), None, None, ())
(_SHARD,) = shards(_MODEL, Layout())


def probe(asked: tuple[Sequence[CpuKernel | None], int, Path], _: object) -> list[Probed]:
    """Each kernel's times, and for None the overheads."""
    wanted, threads, folder = asked
    checkpoint.write_checkpoint(folder, _CHECKPOINT, RandomWeights(_MODEL).read, lambda *_: None)
    build_engine(_ENGINE, folder, folder, lambda *_: None)
    executor = CpuExecutor(_ENGINE, _SHARD, folder, World(Layout()), threads)  # it makes the threads for all sessions
    return [_kernel(kernel, folder, threads) if kernel else _overheads(executor, threads) for kernel in wanted]


def _timed(calls: Sequence[Callable[[], object]], threads: int, repeats: int = 1) -> tuple[list[float], bool]:
    """The usual time of each, and whether other work took the cores. Our threads spin, so idle cores stay ours."""
    times: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    began, used = time.perf_counter(), time.process_time()
    while len(times[0]) < _ROUNDS * repeats and time.perf_counter() - began < _LONGEST_S:
        for call, own in zip(calls, times, strict=True):
            for _ in range(repeats):
                started = time.perf_counter()
                call()
                own.append(time.perf_counter() - started)
    busy = time.process_time() - used < _IDLE * threads * (time.perf_counter() - began)
    return [min(own) if busy else median(own) for own in times], busy


def _overheads(executor: CpuExecutor, threads: int) -> Probed:
    def decoding(rows: int, past: int) -> SlotStep:
        return SlotStep([[0]] * rows, [past] * rows, greedy=True)

    for slot in range(_ROWS):  # a cache that was never written is one page of zeros
        executor.forward(SlotStep([[0] * _PAST], [0], slot))
    prompts = [SlotStep([[0] * _PROMPT], [past]) for past in (0, _PAST)]
    steps = [decoding(1, 1), decoding(_ROWS, 1), decoding(_ROWS, _PAST), *prompts]
    (one, several, far, early, late), busy = _timed([partial(executor.forward, step) for step in steps], threads, 3)
    layers, channels = _MODEL.num_layers, _MODEL.num_layers * _MODEL.num_heads * _MODEL.head_size
    pair = max(late - early, 0) / (channels * _PROMPT * _PAST)
    token = max(early - one - pair * channels * _PROMPT**2 / 2, 0) / (layers * _PROMPT)
    cached = max(far - several, 0) / (channels * _ROWS * _PAST)
    return Probed(tuple(Overheads(one / layers, token, cached, pair)), busy, time.time())


def _kernel(kernel: CpuKernel, folder: Path, threads: int) -> Probed:
    many = _STREAMED * 8 // (kernel.bits * _WIDTH**2)
    sessions = {count: _products(kernel, count, folder) for count in (many, _FEW_MATRICES)}
    counts = [many if rows <= _FEW_ROWS else _FEW_MATRICES for rows in PROBED_ROWS]
    inputs = [{"x": np.random.default_rng(0).random((1, rows, _WIDTH), np.float32)} for rows in PROBED_ROWS]
    calls = [partial(sessions[count].run, None, x) for count, x in zip(counts, inputs, strict=True)]
    times, busy = _timed(calls, threads)
    return Probed(tuple(each / (n * _WIDTH**2) for each, n in zip(times, counts, strict=True)), busy, time.time())


def _products(kernel: CpuKernel, count: int, folder: Path) -> ort.InferenceSession:
    """So many products of one input, each with weights of its own."""
    name = folder / f"{kernel.bits}-{kernel.zero_points}-{count}"
    with name.with_suffix(".bin").open("wb") as file:
        dialect = CpuDialect(graph := OnnxGraph(file), _ENGINE, _SHARD)
        x = graph.input("x", np.float32, (1, "rows", _WIDTH))
        for index, weight in zip(range(count), _matrices(kernel), strict=False):
            if isinstance(weight, QuantizedMatrix):
                dialect.product(x, str(index), weight, kernel.bits, _WIDTH)
            else:
                dialect.linear(x, str(index), weight)
            graph.mark_last_as_output(f"y{index}", np.float32, (1, "rows", _WIDTH))
    name.write_bytes(graph.model({"": dialect.opsets[""], "com.microsoft": 1}).SerializeToString())
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    return ort.InferenceSession(name, options, providers=["CPUExecutionProvider"])


def _matrices(kernel: CpuKernel) -> Iterator[Array | QuantizedMatrix]:
    """No two are alike, or ONNX Runtime would hold only one."""
    random, groups = np.random.default_rng(0), (_WIDTH, _WIDTH // (kernel.group_size or _WIDTH))
    floats = random.random((_WIDTH, _WIDTH), np.float32)
    levels = (floats * 2 ** min(kernel.bits, 8)).astype(np.uint8).reshape(*groups, -1)
    zeros = np.full(groups, 2 ** (min(kernel.bits, 8) - 1) - kernel.zero_points, np.uint8)
    while True:
        order = random.permutation(_WIDTH)
        yield (
            floats[order]
            if kernel.bits == 32
            else QuantizedMatrix(levels[order], random.random(groups, np.float32), zeros)
        )
