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
    status, *values = function(*arguments)
    if int(status) != 0:
        describe = (
            cuda_driver.cuGetErrorString if isinstance(status, cuda_driver.CUresult) else cudart.cudaGetErrorString
        )
        raise Failed(f"{function.__name__} failed with {status.name}: {describe(status)[1].decode()}")
    return values[0] if len(values) == 1 else values


def select_device(index: int) -> None:
    os.environ.update(device_order_env())
    if index >= (visible := _call(cudart.cudaGetDeviceCount)):
        raise Failed(f"it needs GPU {index} of its host, which shows only {visible}. Start fewer ranks on each host.")
    _call(cudart.cudaSetDevice, index)


@dataclass(frozen=True)
class Buffer:
    """Device memory, and as much pinned host memory to stage it in."""

    address: int
    host: Array

    def front(self, *shape: int) -> Array:
        return self.host[: math.prod(shape)].reshape(shape)


@dataclass(frozen=True)
class Kernel:
    function: Any
    threads: int
    shared_bytes: int


class Gpu:
    """Memory is never freed: it is taken once, and goes with the process."""

    def __init__(self, index: int) -> None:
        select_device(index)
        self._index = index
        self._stream = _call(cudart.cudaStreamCreate)
        self.stream = int(self._stream)
        self._free_at_start = self._free()

    def _free(self) -> int:
        return int(_call(cudart.cudaMemGetInfo)[0])

    def sm(self) -> int:
        """Returns the compute capability, such as 90."""
        names = cudart.cudaDeviceAttr
        major = _call(cudart.cudaDeviceGetAttribute, names.cudaDevAttrComputeCapabilityMajor, self._index)
        minor = _call(cudart.cudaDeviceGetAttribute, names.cudaDevAttrComputeCapabilityMinor, self._index)
        return int(10 * major + minor)

    def taken(self) -> int:
        """Bytes, since this process got its CUDA context. It may be asked from any thread."""
        _call(cudart.cudaSetDevice, self._index)
        return self._free_at_start - self._free()

    def zeros(self, nbytes: int, purpose: str) -> int:
        if nbytes > (free := self._free()):
            raise Failed(
                f"{purpose} needs {format_bytes(nbytes)}, and GPU {self._index} has {format_bytes(free)} free. "
                "End what else is using it, or lower limits.max_batch_size or limits.max_seq_len."
            )
        address = int(_call(cudart.cudaMalloc, max(nbytes, 1)))  # TensorRT takes no null address
        _call(cudart.cudaMemsetAsync, address, 0, nbytes, self._stream)
        return address

    def buffer(self, length: int, dtype: Any, purpose: str) -> Buffer:
        nbytes = length * np.dtype(dtype).itemsize
        pinned = (ctypes.c_byte * nbytes).from_address(int(_call(cudart.cudaMallocHost, nbytes)))
        return Buffer(self.zeros(nbytes, purpose), np.frombuffer(pinned, dtype))

    def upload(self, buffer: Buffer, front: Array) -> None:
        kind = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        _call(cudart.cudaMemcpyAsync, buffer.address, front.ctypes.data, front.nbytes, kind, self._stream)

    def download(self, buffer: Buffer, front: Array) -> None:
        kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _call(cudart.cudaMemcpyAsync, front.ctypes.data, buffer.address, front.nbytes, kind, self._stream)

    def copy_lines(
        self, source: int, source_pitch: int, target: int, target_pitch: int, width: int, lines: int
    ) -> None:
        """Copies lines of `width` bytes. A pitch is the bytes from the start of one line to the next."""
        kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        _call(cudart.cudaMemcpy2DAsync, target, target_pitch, source, source_pitch, width, lines, kind, self._stream)

    def copy_box(self, source: int, target: int, whole: tuple[int, int], box: tuple[int, int, int]) -> None:
        """Within one array of planes that are `whole` = (lines, bytes): a `box` of (planes, lines, bytes)."""
        (lines, pitch), copy = whole, cudart.cudaMemcpy3DParms()
        copy.srcPtr = cudart.make_cudaPitchedPtr(source, pitch, pitch, lines)
        copy.dstPtr = cudart.make_cudaPitchedPtr(target, pitch, pitch, lines)
        copy.extent = cudart.make_cudaExtent(*reversed(box))
        copy.kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        _call(cudart.cudaMemcpy3DAsync, copy, self._stream)

    def zero_box(self, target: int, whole: tuple[int, int], box: tuple[int, int, int]) -> None:
        lines, pitch = whole
        planes = cudart.make_cudaPitchedPtr(target, pitch, pitch, lines)
        _call(cudart.cudaMemset3DAsync, planes, 0, cudart.make_cudaExtent(*reversed(box)), self._stream)

    def load_kernel(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> Kernel:
        module = _call(cuda_driver.cuModuleLoadData, cubin)
        return Kernel(_call(cuda_driver.cuModuleGetFunction, module, name.encode()), threads, shared_bytes)

    def run_kernel(self, kernel: Kernel, grid: Sequence[int], pointers: Sequence[int]) -> None:
        """Puts a kernel on the stream. All its arguments are device addresses."""
        blocks, threads = (*grid, 1, 1)[:3], (kernel.threads, 1, 1)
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
        _call(cudart.cudaStreamSynchronize, self._stream)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """What `enqueue` would put on the stream, as a graph for `launch`."""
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
        _call(cudart.cudaGraphLaunch, graph, self._stream)

    def discard(self, graph: Any) -> None:
        _call(cudart.cudaGraphExecDestroy, graph)
