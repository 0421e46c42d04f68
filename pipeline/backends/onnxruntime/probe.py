"""Times this backend's kernels on this machine, for a forecast of speed. It runs in a process of its own."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from pipeline.backends import cpu_probe
from pipeline.backends.cpu_probe import MATRIX_WIDTH, NARROW_SHARD, ProbedStep, ProbeRequest, TimedCall
from pipeline.backends.onnxruntime.builder import build_engine
from pipeline.backends.onnxruntime.dialect import CpuDialect
from pipeline.backends.onnxruntime.executor import CpuExecutor
from pipeline.graph.onnx.builder import OnnxGraph
from pipeline.quant import QuantizedMatrix
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.world import World
from pipeline.spec.base import Array
from pipeline.spec.forecast import CpuKernel, Probed
from pipeline.spec.model import Layout

_ENGINE = cpu_probe.narrow_engine("onnxruntime")


def probe(request: ProbeRequest, _connection: object) -> list[Probed]:
    """Returns a measurement for each of the request's kernels."""
    kernels, threads, folder = request
    cpu_probe.write_narrow_checkpoint(folder)
    build_engine(_ENGINE, folder, folder, lambda *_: None)
    # The executor makes the threads for all sessions.
    executor = CpuExecutor(_ENGINE, NARROW_SHARD, folder, World(Layout()), threads)
    return [
        _time_kernel(kernel, folder, threads) if kernel else _time_overheads(executor, threads) for kernel in kernels
    ]


def _time_overheads(executor: CpuExecutor, threads: int) -> Probed:
    """Returns a step's measured `Overheads`, after writing a prompt to each slot of the KV cache."""
    for slot in range(_ENGINE.limits.slots):
        executor.forward(SlotStep([[0] * _ENGINE.limits.max_input_len], num_cached_tokens=[0], first_slot=slot))

    def prepare_step(shape: ProbedStep) -> TimedCall:
        token_ids = [[0] * shape.num_new_tokens] * shape.batch_size
        step = SlotStep(token_ids, [shape.num_cached_tokens] * shape.batch_size, greedy=shape.num_new_tokens == 1)
        return partial(executor.forward, step)

    return cpu_probe.time_overheads(prepare_step, threads)


def _time_kernel(kernel: CpuKernel, folder: Path, threads: int) -> Probed:
    """Returns the seconds that the kernel takes for each weight, at each of `PROBED_ROWS`."""
    session_of = cache(partial(_matmul_session, kernel, folder))

    def prepare_products(count: int, x: Array) -> TimedCall:
        return partial(session_of(count).run, None, {"x": x[None]})

    return cpu_probe.time_kernel(kernel, prepare_products, threads)


def _matmul_session(kernel: CpuKernel, folder: Path, count: int) -> ort.InferenceSession:
    """Returns a session that multiplies one input by `count` different matrices, using the kernel."""
    path = folder / f"{kernel.bits}-{kernel.zero_points}-{count}"
    with path.with_suffix(".bin").open("wb") as file:
        graph = OnnxGraph(file)
        dialect = CpuDialect(graph, _ENGINE, NARROW_SHARD)
        x = graph.input("x", np.float32, (1, "rows", MATRIX_WIDTH))
        for index, weight in zip(range(count), cpu_probe.random_matrices(kernel), strict=False):
            if isinstance(weight, QuantizedMatrix):
                dialect.matmul_nbits(x, str(index), weight, kernel.bits, MATRIX_WIDTH)
            else:
                dialect.linear(x, str(index), weight)
            graph.mark_last_as_output(f"y{index}", np.float32, (1, "rows", MATRIX_WIDTH))
    path.write_bytes(graph.model({"": dialect.opsets[""], "com.microsoft": 1}).SerializeToString())
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
