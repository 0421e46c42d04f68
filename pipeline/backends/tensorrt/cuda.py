"""One GPU and one stream on it. cuda-bindings returns a status and never raises, so every call is checked here."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda_driver
from cuda.bindings import runtime as cudart

from pipeline.errors import Failed
from pipeline.spec.base import Array
from pipeline.system.gpus import device_order_env
from pipeline.text import format_bytes


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Calls a CUDA function, and returns its result, or a list if it has several. Raises Failed on an error status."""
    status, *values = function(*arguments)
    if int(status) != 0:
        if isinstance(status, cuda_driver.CUresult):
            _, description = cuda_driver.cuGetErrorString(status)
        else:
            _, description = cudart.cudaGetErrorString(status)
        raise Failed(f"{function.__name__} failed with {status.name}: {description.decode()}")
    return values[0] if len(values) == 1 else values


def select_device(index: int) -> None:
    """Makes this GPU the current one. Raises Failed if the host has too few."""
    os.environ.update(device_order_env())
    visible = _call(cudart.cudaGetDeviceCount)
    if index >= visible:
        raise Failed(f"it needs GPU {index} of its host, which shows only {visible}. Start fewer ranks on each host.")
    _call(cudart.cudaSetDevice, index)


@dataclass(frozen=True)
class Buffer:
    """Device memory, and as much pinned host memory to stage it in."""

    address: int
    host: Array

    def view(self, *shape: int) -> Array:
        """Returns the start of the host memory, viewed in this shape."""
        return self.host[: math.prod(shape)].reshape(shape)


@dataclass(frozen=True)
class LoadedKernel:
    """A kernel on the GPU, with the threads and shared memory that each of its blocks needs."""

    function: Any
    threads: int
    shared_bytes: int


class Gpu:
    """One GPU and our stream on it. Memory is allocated once and never freed before the process ends."""

    def __init__(self, index: int) -> None:
        select_device(index)
        self._index = index
        self._stream = _call(cudart.cudaStreamCreate)
        self.stream = int(self._stream)
        self._free_at_start = self._free_bytes()

    def _free_bytes(self) -> int:
        return int(_call(cudart.cudaMemGetInfo)[0])

    def sm(self) -> int:
        """Returns the compute capability, such as 90."""
        names = cudart.cudaDeviceAttr
        major = _call(cudart.cudaDeviceGetAttribute, names.cudaDevAttrComputeCapabilityMajor, self._index)
        minor = _call(cudart.cudaDeviceGetAttribute, names.cudaDevAttrComputeCapabilityMinor, self._index)
        return int(10 * major + minor)

    def used_bytes(self) -> int:
        """Returns how far the GPU's free memory has fallen since this object was made. Any thread may ask."""
        _call(cudart.cudaSetDevice, self._index)
        return self._free_at_start - self._free_bytes()

    def zeros(self, nbytes: int, purpose: str) -> int:
        """Returns the address of new zeroed memory. Raises Failed, naming `purpose`, if too little is free."""
        free = self._free_bytes()
        if nbytes > free:
            raise Failed(
                f"{purpose} needs {format_bytes(nbytes)}, and GPU {self._index} has {format_bytes(free)} free. "
                "End what else is using it, or lower limits.max_batch_size or limits.max_seq_len."
            )
        address = int(_call(cudart.cudaMalloc, max(nbytes, 1)))  # TensorRT takes no null address
        _call(cudart.cudaMemsetAsync, address, 0, nbytes, self._stream)
        return address

    def buffer(self, length: int, dtype: Any, purpose: str) -> Buffer:
        """Returns a new buffer of `length` values, zeroed on the device."""
        nbytes = length * np.dtype(dtype).itemsize
        pinned = (ctypes.c_byte * nbytes).from_address(int(_call(cudart.cudaMallocHost, nbytes)))
        return Buffer(self.zeros(nbytes, purpose), np.frombuffer(pinned, dtype))

    def upload(self, buffer: Buffer, view: Array) -> None:
        """Enqueues a copy of a view of the buffer's host memory to the device."""
        kind = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        _call(cudart.cudaMemcpyAsync, buffer.address, view.ctypes.data, view.nbytes, kind, self._stream)

    def download(self, buffer: Buffer, view: Array) -> None:
        """Enqueues a copy from the device to a view of the buffer's host memory."""
        kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _call(cudart.cudaMemcpyAsync, view.ctypes.data, buffer.address, view.nbytes, kind, self._stream)

    def copy_lines(
        self, source: int, source_pitch: int, target: int, target_pitch: int, width: int, lines: int
    ) -> None:
        """Enqueues a copy of lines of `width` bytes. A pitch is the bytes from the start of one line to the next."""
        kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        _call(cudart.cudaMemcpy2DAsync, target, target_pitch, source, source_pitch, width, lines, kind, self._stream)

    def copy_box(self, source: int, target: int, plane_shape: tuple[int, int], box: tuple[int, int, int]) -> None:
        """Enqueues a copy of a `box` of (planes, lines, bytes) within an array whose planes are (lines, bytes)."""
        lines, pitch = plane_shape
        copy = cudart.cudaMemcpy3DParms()
        copy.srcPtr = cudart.make_cudaPitchedPtr(source, pitch, pitch, lines)
        copy.dstPtr = cudart.make_cudaPitchedPtr(target, pitch, pitch, lines)
        copy.extent = cudart.make_cudaExtent(*reversed(box))
        copy.kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        _call(cudart.cudaMemcpy3DAsync, copy, self._stream)

    def zero_box(self, target: int, plane_shape: tuple[int, int], box: tuple[int, int, int]) -> None:
        """Enqueues the zeroing of a box, which is given as for `copy_box`."""
        lines, pitch = plane_shape
        planes = cudart.make_cudaPitchedPtr(target, pitch, pitch, lines)
        _call(cudart.cudaMemset3DAsync, planes, 0, cudart.make_cudaExtent(*reversed(box)), self._stream)

    def load_kernel(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> LoadedKernel:
        """Returns the named kernel, loaded from its compiled code."""
        module = _call(cuda_driver.cuModuleLoadData, cubin)
        return LoadedKernel(_call(cuda_driver.cuModuleGetFunction, module, name.encode()), threads, shared_bytes)

    def run_kernel(self, kernel: LoadedKernel, grid: Sequence[int], pointers: Sequence[int]) -> None:
        """Enqueues a kernel. All its arguments are device addresses."""
        blocks = (*grid, 1, 1)[:3]
        threads = (kernel.threads, 1, 1)
        arguments = (tuple(pointers), (ctypes.c_void_p,) * len(pointers))
        _call(
            cuda_driver.cuLaunchKernel,
            kernel.function,
            *blocks,
            *threads,
            kernel.shared_bytes,
            self.stream,
            arguments,
            0,
        )

    def synchronize(self) -> None:
        """Waits for all the work on the stream."""
        _call(cudart.cudaStreamSynchronize, self._stream)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """Returns a CUDA graph of what `enqueue` puts on the stream, without running it."""
        # NCCL has threads of its own, whose calls would spoil a global capture.
        _call(
            cudart.cudaStreamBeginCapture, self._stream, cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        )
        enqueue()
        template = _call(cudart.cudaStreamEndCapture, self._stream)
        graph = _call(cudart.cudaGraphInstantiate, template, 0)
        _call(cudart.cudaGraphDestroy, template)
        return graph

    def launch(self, graph: Any) -> None:
        """Enqueues a graph from `capture`."""
        _call(cudart.cudaGraphLaunch, graph, self._stream)

    def discard(self, graph: Any) -> None:
        """Frees a graph from `capture`."""
        _call(cudart.cudaGraphExecDestroy, graph)
