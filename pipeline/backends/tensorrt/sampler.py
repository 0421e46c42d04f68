"""Samples from an engine's logits on its GPU. Triton only compiles the kernels: launching them would need PyTorch."""

from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pipeline.backends.tensorrt.cuda import Gpu
from pipeline.runtime.sampling_launches import ROW_WORDS, KernelLaunch, SamplingKernels, pack_table
from pipeline.runtime.step import SamplingParams

_POINTER_TYPES = {"logits": "*fp32", "table": "*i32", "scratch": "*fp32", "tokens": "*i32"}
_ALIGNED = [["tt.divisibility", 16]]
_TRITONS_OWN_POINTERS = (0, 0)  # Triton appends two arguments, for scratch that these kernels do not use
_WARP_SIZE = 32
_FLOAT32_BYTES = 4


def compile_kernel(launch: KernelLaunch, sm: int) -> Any:
    """Returns Triton's compiled kernel, from its cache after the first time."""
    signature = {name: _POINTER_TYPES[name] for name in launch.buffers} | dict.fromkeys(launch.constants, "constexpr")
    alignment = {(index,): _ALIGNED for index in range(len(launch.buffers))}
    source = ASTSource(launch.kernel, signature, launch.constants, alignment)
    return triton.compile(source, GPUTarget("cuda", sm, _WARP_SIZE), {"num_warps": launch.num_warps})


class GpuSampler:
    """Launches the sampling kernels. With tp > 1, each rank gathers the whole vocabulary and samples alike."""

    def __init__(self, gpu: Gpu, max_rows: int, vocab_size: int, tp: int, communicator: Any) -> None:
        """Compiles and loads the kernels, and allocates their buffers for up to `max_rows` rows of logits."""
        self._gpu = gpu
        self._vocab_size = vocab_size
        self._tp = tp
        self._communicator = communicator
        self._kernels = SamplingKernels(vocab_size)
        sm = gpu.sm()
        self._loaded = {}
        for launch in self._kernels.all:
            compiled = compile_kernel(launch, sm)
            threads = launch.num_warps * _WARP_SIZE
            loaded = gpu.load_kernel(compiled.asm["cubin"], compiled.name, threads, compiled.metadata.shared)
            self._loaded[launch.kernel] = loaded

        self._table = gpu.buffer(max_rows * ROW_WORDS, np.int32, "Sampling")
        self._scratch = gpu.zeros(max_rows * self._kernels.scratch_words * _FLOAT32_BYTES, "Sampling")
        self._slice_size = -(-vocab_size // tp)
        if tp > 1:
            self._slices = gpu.zeros(tp * max_rows * self._slice_size * _FLOAT32_BYTES, "Sampling")
            self._whole_rows = gpu.zeros(max_rows * vocab_size * _FLOAT32_BYTES, "Sampling")

    def enqueue(self, logits: int, params: SamplingParams, tokens: int) -> None:
        """Enqueues sampling from this rank's `logits`, which may be overwritten, into int32 `tokens`.

        Both are device addresses, aligned to 16 bytes.
        The stream must be synchronized before the next call, which reuses the pinned table.
        """
        rows = len(params.temperatures)
        if self._tp > 1:
            logits = self._gather(logits, rows)
        self._upload(params)
        addresses = {
            "logits": logits,
            "table": self._table.address,
            "scratch": self._scratch,
            "tokens": tokens,
        }
        for launch in self._kernels.needed_for(params):
            pointers = [*(addresses[name] for name in launch.buffers), *_TRITONS_OWN_POINTERS]
            self._gpu.run_kernel(self._loaded[launch.kernel], (*launch.programs, rows), pointers)

    def _upload(self, params: SamplingParams) -> None:
        """Enqueues a copy of the sampling parameters, packed as the table that the kernels read."""
        table = pack_table(params)
        if len(table) > len(self._table.host):  # doubling, since the old buffer is never freed
            self._table = self._gpu.buffer(2 * len(table), np.int32, "Sampling with penalties or a grammar")
        staged = self._table.view(len(table))
        staged[:] = table
        self._gpu.upload(self._table, staged)

    def _gather(self, logits: int, rows: int) -> int:
        """Gathers every rank's logits, and returns the address of [rows, vocabulary].

        NCCL gives [ranks, rows, slice] with the last slice padded, so the slices are then copied into whole rows.
        """
        self._communicator.all_gather(logits, self._slices, rows * self._slice_size, self._gpu.stream)
        slice_bytes = self._slice_size * _FLOAT32_BYTES
        row_bytes = self._vocab_size * _FLOAT32_BYTES
        for rank, start in enumerate(range(0, row_bytes, slice_bytes)):
            source = self._slices + rank * rows * slice_bytes
            width = min(slice_bytes, row_bytes - start)
            self._gpu.copy_lines(source, slice_bytes, self._whole_rows + start, row_bytes, width, rows)
        return self._whole_rows
