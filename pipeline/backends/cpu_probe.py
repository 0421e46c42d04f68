"""What the CPU backends' probes share: the steps and products that they time, and the arithmetic on those times."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from pipeline.models import checkpoint
from pipeline.models.published import RandomWeights
from pipeline.models.sharding import shards
from pipeline.quant import QuantizedMatrix
from pipeline.spec.artifacts import RANDOM_WEIGHTS, CheckpointSpec, EngineSpec, Limits
from pipeline.spec.base import Array
from pipeline.spec.forecast import PROBED_ROWS, CpuKernel, Overheads, Probed
from pipeline.spec.model import Layout, ModelSpec, Rope
from pipeline.text import MIB

MATRIX_WIDTH = 1024  # the rows and columns of each timed matrix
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
(NARROW_SHARD,) = shards(_MODEL, Layout())

# The kernels to time, where None asks for the overheads of a step; the number of threads; and a scratch folder.
ProbeRequest = tuple[Sequence[CpuKernel | None], int, Path]
TimedCall = Callable[[], object]


class ProbedStep(NamedTuple):
    """A step in which every sequence has the same numbers of tokens."""

    batch_size: int
    num_new_tokens: int
    num_cached_tokens: int


def narrow_engine(backend: str) -> EngineSpec:
    """Returns the engine whose steps `time_overheads` times."""
    limits = Limits(_BATCH_SIZE, max_input_len=_CACHED_TOKENS, max_seq_len=2 * _CACHED_TOKENS, max_beam_width=1)
    return EngineSpec(_CHECKPOINT, backend, limits, quantization=None, tokenizer=None, end_token_ids=())


def write_narrow_checkpoint(folder: Path) -> None:
    """Writes the checkpoint of `narrow_engine`, with random weights."""
    checkpoint.write_checkpoint(folder, _CHECKPOINT, RandomWeights(_MODEL).read, lambda *_: None)


def time_overheads(prepare_step: Callable[[ProbedStep], TimedCall], threads: int) -> Probed:
    """Returns a step's measured `Overheads`, from the differences between five steps of the narrow engine.

    `prepare_step` returns a call that runs one such step. The KV cache must have been written, since all the pages of
    one that never was are the same page of zeros.
    """
    shapes = [
        ProbedStep(batch_size=1, num_new_tokens=1, num_cached_tokens=1),
        ProbedStep(batch_size=_BATCH_SIZE, num_new_tokens=1, num_cached_tokens=1),
        ProbedStep(batch_size=_BATCH_SIZE, num_new_tokens=1, num_cached_tokens=_CACHED_TOKENS),
        ProbedStep(batch_size=1, num_new_tokens=_PROMPT_TOKENS, num_cached_tokens=0),
        ProbedStep(batch_size=1, num_new_tokens=_PROMPT_TOKENS, num_cached_tokens=_CACHED_TOKENS),
    ]
    times_s, busy = _time_calls([prepare_step(shape) for shape in shapes], threads, repeats=3)
    one_row_s, batch_s, long_batch_s, first_prefill_s, later_prefill_s = times_s

    num_layers = _MODEL.num_layers
    channels = num_layers * _MODEL.num_heads * _MODEL.head_size
    pair_s = max(later_prefill_s - first_prefill_s, 0) / (channels * _PROMPT_TOKENS * _CACHED_TOKENS)
    prefill_attention_s = pair_s * channels * _PROMPT_TOKENS**2 / 2
    token_s = max(first_prefill_s - one_row_s - prefill_attention_s, 0) / (num_layers * _PROMPT_TOKENS)
    cached_s = max(long_batch_s - batch_s, 0) / (channels * _BATCH_SIZE * _CACHED_TOKENS)
    return Probed(tuple(Overheads(one_row_s / num_layers, token_s, cached_s, pair_s)), busy, time.time())


def num_streamed_matrices(kernel: CpuKernel) -> int:
    """Returns how many of the kernel's matrices are more than the CPU's caches hold."""
    return _STREAMED_BYTES * 8 // (kernel.bits * MATRIX_WIDTH**2)


def time_kernel(kernel: CpuKernel, prepare_products: Callable[[int, Array], TimedCall], threads: int) -> Probed:
    """Returns the seconds that the kernel takes for each weight, at each of `PROBED_ROWS`.

    `prepare_products` takes a count and float32 rows, and returns a call that multiplies the rows by so many matrices.
    """
    counts = [num_streamed_matrices(kernel) if rows <= _FEW_ROWS else _FEW_MATRICES for rows in PROBED_ROWS]
    inputs = [np.random.default_rng(0).random((rows, MATRIX_WIDTH), np.float32) for rows in PROBED_ROWS]
    times_s, busy = _time_calls(list(map(prepare_products, counts, inputs)), threads)
    per_weight_s = tuple(time_s / (count * MATRIX_WIDTH**2) for time_s, count in zip(times_s, counts, strict=True))
    return Probed(per_weight_s, busy, time.time())


def random_matrices(kernel: CpuKernel) -> Iterator[Array | QuantizedMatrix]:
    """Yields float32 or quantized matrices without end. No two are alike, or ONNX Runtime would hold only one."""
    rng = np.random.default_rng(0)
    scales_shape = (MATRIX_WIDTH, MATRIX_WIDTH // (kernel.group_size or MATRIX_WIDTH))
    level_bits = min(kernel.bits, 8)
    floats = rng.random((MATRIX_WIDTH, MATRIX_WIDTH), np.float32)
    levels = (floats * 2**level_bits).astype(np.uint8).reshape(*scales_shape, -1)
    middle_level = 2 ** (level_bits - 1)
    zero_points = np.full(scales_shape, middle_level - 1 if kernel.zero_points else middle_level, np.uint8)
    while True:
        order = rng.permutation(MATRIX_WIDTH)
        if kernel.bits > 8:
            yield floats[order]
        else:
            yield QuantizedMatrix(levels[order], rng.random(scales_shape, np.float32), zero_points)


def _time_calls(calls: Sequence[TimedCall], threads: int, repeats: int = 1) -> tuple[list[float], bool]:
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
