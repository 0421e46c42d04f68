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

_WIDTH = 1024  # the rows and columns of each timed matrix
_STREAMED_BYTES = 96 * MIB  # the size of the weights that are timed together: more than the CPU's caches hold
_FEW_ROWS = 8  # with more rows, arithmetic bounds a matmul, so a few matrices are enough to time it
_FEW_MATRICES = 8
_BATCH_SIZE = 4
_CACHED_TOKENS = 256
_PROMPT_TOKENS = 128
_ROUNDS = 7
_MAX_TIMING_S = 0.6
_MIN_IDLE_SHARE = 0.85  # the least share of its threads' time that a process gets on idle cores
# A model so narrow that its matmuls take next to no time, with heads of a usual size.
_MODEL = ModelSpec(
    family="llama",
    vocab_size=64,
    hidden_size=16,
    intermediate_size=16,
    num_layers=12,
    num_heads=8,
    num_kv_heads=4,
    head_size=64,
    max_positions=2 * _CACHED_TOKENS,
    norm_eps=1e-5,
    rope=Rope(theta=1e4, width=64),
)
_CHECKPOINT = CheckpointSpec(
    weights=RANDOM_WEIGHTS, adapter=None, model=_MODEL, parallel=Layout(), dtype="float32", versions=checkpoint.VERSIONS
)
_ENGINE = EngineSpec(
    checkpoint=_CHECKPOINT,
    backend="onnxruntime",
    limits=Limits(
        max_batch_size=_BATCH_SIZE, max_input_len=_CACHED_TOKENS, max_seq_len=2 * _CACHED_TOKENS, max_beam_width=1
    ),
    quantization=None,
    tokenizer=None,
    end_token_ids=(),
)
(_SHARD,) = shards(_MODEL, Layout())


def probe(request: tuple[Sequence[CpuKernel | None], int, Path], _connection: object) -> list[Probed]:
    """Returns a measurement for each of the request's kernels. A kernel of None asks for the overheads of a step.

    The request holds the kernels, the number of threads and a scratch folder.
    """
    kernels, threads, folder = request
    checkpoint.write_checkpoint(folder, _CHECKPOINT, RandomWeights(_MODEL).read, lambda *_: None)
    build_engine(_ENGINE, folder, folder, lambda *_: None)
    executor = CpuExecutor(_ENGINE, _SHARD, folder, World(Layout()), threads)  # it makes the threads for all sessions
    return [
        _time_kernel(kernel, folder, threads) if kernel else _time_overheads(executor, threads) for kernel in kernels
    ]


def _time_calls(calls: Sequence[Callable[[], object]], threads: int, repeats: int = 1) -> tuple[list[float], bool]:
    """Returns each call's median seconds, and whether other work took the cores. If it did, each time is the least."""
    samples_by_call: list[list[float]] = [[] for _ in calls]
    for call in calls:  # to warm up
        call()

    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    while len(samples_by_call[0]) < _ROUNDS * repeats and time.perf_counter() - start_time < _MAX_TIMING_S:
        for call, samples in zip(calls, samples_by_call, strict=True):
            for _ in range(repeats):
                call_start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - call_start)

    # Our threads spin, so on idle cores they get nearly all of the time.
    cpu_s = time.process_time() - start_cpu_time
    busy = cpu_s < _MIN_IDLE_SHARE * threads * (time.perf_counter() - start_time)
    return [min(samples) if busy else median(samples) for samples in samples_by_call], busy


def _time_overheads(executor: CpuExecutor, threads: int) -> Probed:
    """Returns a step's measured `Overheads`, from the differences between five steps of the narrow model."""
    for slot in range(_BATCH_SIZE):  # a cache that was never written is one page of zeros
        executor.forward(SlotStep([[0] * _CACHED_TOKENS], num_cached_tokens=[0], first_slot=slot))
    steps = [
        _decode_step(batch_size=1, num_cached_tokens=1),
        _decode_step(batch_size=_BATCH_SIZE, num_cached_tokens=1),
        _decode_step(batch_size=_BATCH_SIZE, num_cached_tokens=_CACHED_TOKENS),
        SlotStep([[0] * _PROMPT_TOKENS], num_cached_tokens=[0]),
        SlotStep([[0] * _PROMPT_TOKENS], num_cached_tokens=[_CACHED_TOKENS]),
    ]
    times_s, busy = _time_calls([partial(executor.forward, step) for step in steps], threads, repeats=3)
    one_row_s, batch_s, long_batch_s, first_prefill_s, later_prefill_s = times_s

    num_layers = _MODEL.num_layers
    channels = num_layers * _MODEL.num_heads * _MODEL.head_size
    pair_s = max(later_prefill_s - first_prefill_s, 0) / (channels * _PROMPT_TOKENS * _CACHED_TOKENS)
    prefill_attention_s = pair_s * channels * _PROMPT_TOKENS**2 / 2
    token_s = max(first_prefill_s - one_row_s - prefill_attention_s, 0) / (num_layers * _PROMPT_TOKENS)
    cached_s = max(long_batch_s - batch_s, 0) / (channels * _BATCH_SIZE * _CACHED_TOKENS)
    return Probed(tuple(Overheads(one_row_s / num_layers, token_s, cached_s, pair_s)), busy, time.time())


def _decode_step(batch_size: int, num_cached_tokens: int) -> SlotStep:
    """Returns a greedy decode step in which every sequence has `num_cached_tokens` in the KV cache."""
    return SlotStep([[0]] * batch_size, [num_cached_tokens] * batch_size, greedy=True)


def _time_kernel(kernel: CpuKernel, folder: Path, threads: int) -> Probed:
    """Returns the seconds that the kernel takes for each weight, at each of `PROBED_ROWS`."""
    num_streamed = _STREAMED_BYTES * 8 // (kernel.bits * _WIDTH**2)
    sessions = {count: _matmul_session(kernel, count, folder) for count in (num_streamed, _FEW_MATRICES)}
    counts = [num_streamed if rows <= _FEW_ROWS else _FEW_MATRICES for rows in PROBED_ROWS]
    inputs = [{"x": np.random.default_rng(0).random((1, rows, _WIDTH), np.float32)} for rows in PROBED_ROWS]
    calls = [partial(sessions[count].run, None, x) for count, x in zip(counts, inputs, strict=True)]
    times_s, busy = _time_calls(calls, threads)
    per_weight_s = tuple(time_s / (count * _WIDTH**2) for time_s, count in zip(times_s, counts, strict=True))
    return Probed(per_weight_s, busy, time.time())


def _matmul_session(kernel: CpuKernel, count: int, folder: Path) -> ort.InferenceSession:
    """Returns a session that multiplies one input by `count` different matrices, using the kernel."""
    path = folder / f"{kernel.bits}-{kernel.zero_points}-{count}"
    with path.with_suffix(".bin").open("wb") as file:
        graph = OnnxGraph(file)
        dialect = CpuDialect(graph, _ENGINE, _SHARD)
        x = graph.input("x", np.float32, (1, "rows", _WIDTH))
        for index, weight in zip(range(count), _random_matrices(kernel), strict=False):
            if isinstance(weight, QuantizedMatrix):
                dialect.matmul_nbits(x, str(index), weight, kernel.bits, _WIDTH)
            else:
                dialect.linear(x, str(index), weight)
            graph.mark_last_as_output(f"y{index}", np.float32, (1, "rows", _WIDTH))
    path.write_bytes(graph.model({"": dialect.opsets[""], "com.microsoft": 1}).SerializeToString())
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _random_matrices(kernel: CpuKernel) -> Iterator[Array | QuantizedMatrix]:
    """Yields matrices in the kernel's format without end. No two are alike, or ONNX Runtime would hold only one."""
    rng = np.random.default_rng(0)
    scales_shape = (_WIDTH, _WIDTH // (kernel.group_size or _WIDTH))
    level_bits = min(kernel.bits, 8)
    floats = rng.random((_WIDTH, _WIDTH), np.float32)
    levels = (floats * 2**level_bits).astype(np.uint8).reshape(*scales_shape, -1)
    middle_level = 2 ** (level_bits - 1)
    zero_points = np.full(scales_shape, middle_level - 1 if kernel.zero_points else middle_level, np.uint8)
    while True:
        order = rng.permutation(_WIDTH)
        if kernel.bits == 32:
            yield floats[order]
        else:
            yield QuantizedMatrix(levels[order], rng.random(scales_shape, np.float32), zero_points)
