"""A GPU in host memory, behind cuda-bindings' own types.

Work on the stream waits until it is synchronized, and new memory holds NaN, so code that relies on
neither gives wrong tokens. Each call is noted in the file that STANDIN_TRACE names.
"""

import json
import os
from functools import wraps

import numpy as np
from cuda.bindings import runtime as cudart

Status, Kind = cudart.cudaError_t, cudart.cudaMemcpyKind
STREAM = 0x57

_machine = json.loads(os.environ["STANDIN_MACHINE"])
_mask = os.environ.get("CUDA_VISIBLE_DEVICES")
_visible = [int(index) for index in _mask.split(",")] if _mask else range(len(_machine["gpus"]))
_memory = {"device": {}, "host": {}}
_queue = []
_selected = None
_capture = None


class Invalid(Exception):
    pass


quirk = _machine.get


def current():
    assert _selected is not None, "no device was selected"
    return _machine["gpus"][_selected] | {"index": _selected}


def trace(event, **details):
    with open(os.environ["STANDIN_TRACE"], "a") as file:  # noqa: PTH123
        file.write(json.dumps({"event": event, "pid": os.getpid(), "gpu": _selected, **details}) + "\n")


def view(address, nbytes, where="device"):
    for start, block in _memory[where].items():
        if start <= address and address + nbytes <= start + block.nbytes:
            return block[address - start : address - start + nbytes]
    raise Invalid(f"{nbytes} bytes at {address:#x} are not within one {where} allocation")


def enqueue(stream, work, still_valid=lambda: True):
    if int(stream) != STREAM:
        raise Invalid("not a stream")
    _queue.append(work) if _capture is None else _capture.append((work, still_valid))


def capturing():
    return _capture is not None


def idle():
    return not _queue


def _api(function):
    @wraps(function)
    def call(*arguments):
        if _machine.get("failing") == function.__name__:
            return Status.cudaErrorIllegalAddress, None
        try:
            values = function(*arguments)
        except Invalid as error:
            print(f"{function.__name__}: {error}", flush=True)
            return Status.cudaErrorInvalidValue, None
        return Status.cudaSuccess, *(() if values is None else values if isinstance(values, tuple) else (values,))

    assert hasattr(cudart, function.__name__)
    setattr(cudart, function.__name__, call)
    return call


def allocate(nbytes, where="device"):
    if capturing() or nbytes < 1:
        raise Invalid("cannot allocate")
    raw = np.full(nbytes + 256, 0xFF, np.uint8)
    block = raw[-raw.ctypes.data % 256 :][:nbytes]
    _memory[where][block.ctypes.data] = block
    trace("allocate", nbytes=nbytes)
    return block.ctypes.data


@_api
def cudaGetDeviceCount():
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID", "CUDA would not count GPUs as NVML does"
    return len(_visible)


@_api
def cudaSetDevice(index):
    global _selected
    _selected = _visible[index]


@_api
def cudaMemGetInfo():
    total = int(current()["gib"] * 2**30)
    return _machine.get("free", total) - sum(block.nbytes for block in _memory["device"].values()), total


@_api
def cudaDeviceGetAttribute(attribute, index):
    from tensorrt import kernels  # noqa: F401 - only a process that asks this goes on to compile kernels

    major, minor = divmod(_machine["gpus"][_visible[index]]["sm"], 10)
    names = cudart.cudaDeviceAttr
    return {names.cudaDevAttrComputeCapabilityMajor: major, names.cudaDevAttrComputeCapabilityMinor: minor}[attribute]


@_api
def cudaStreamCreate():
    current()
    return cudart.cudaStream_t(STREAM)


@_api
def cudaMalloc(nbytes):
    return allocate(nbytes)


@_api
def cudaMallocHost(nbytes):
    return allocate(nbytes, "host")


@_api
def cudaMemsetAsync(address, value, nbytes, stream):
    block = view(address, nbytes)
    enqueue(stream, lambda: block.fill(value))


@_api
def cudaMemcpyAsync(target, source, nbytes, kind, stream):
    ends = {Kind.cudaMemcpyHostToDevice: ("host", "device"), Kind.cudaMemcpyDeviceToHost: ("device", "host")}[kind]
    source, target = view(source, nbytes, ends[0]), view(target, nbytes, ends[1])
    trace(f"to {ends[1]}", nbytes=nbytes)
    enqueue(stream, lambda: np.copyto(target, source))


@_api
def cudaMemcpy2DAsync(target, target_pitch, source, source_pitch, width, lines, kind, stream):
    assert kind == Kind.cudaMemcpyDeviceToDevice
    extent = cudart.make_cudaExtent(width, lines, 1)
    source = _box(cudart.make_cudaPitchedPtr(source, source_pitch, width, lines), extent)
    target = _box(cudart.make_cudaPitchedPtr(target, target_pitch, width, lines), extent)
    enqueue(stream, lambda: np.copyto(target, source))


def _box(pitched, extent):
    if extent.width > pitched.pitch or extent.height > pitched.ysize:
        raise Invalid("the extent exceeds the pitched pointer")
    strides = (pitched.pitch * pitched.ysize, pitched.pitch, 1)
    span = view(int(pitched.ptr), (extent.depth - 1) * strides[0] + (extent.height - 1) * strides[1] + extent.width)
    return np.lib.stride_tricks.as_strided(span, (extent.depth, extent.height, extent.width), strides)


@_api
def cudaMemset3DAsync(pitched, value, extent, stream):
    assert isinstance(pitched, cudart.cudaPitchedPtr)
    box = _box(pitched, extent)
    enqueue(stream, lambda: box.fill(value))


@_api
def cudaMemcpy3DAsync(copy, stream):
    assert copy.kind == Kind.cudaMemcpyDeviceToDevice
    source, target = _box(copy.srcPtr, copy.extent), _box(copy.dstPtr, copy.extent)
    if np.shares_memory(source, target):
        raise Invalid("the boxes overlap")
    trace("within device")
    enqueue(stream, lambda: np.copyto(target, source))


@_api
def cudaStreamSynchronize(stream):
    if capturing() or int(stream) != STREAM:
        raise Invalid("cannot synchronize")
    while _queue:
        _queue.pop(0)()


@_api
def cudaStreamBeginCapture(stream, mode):
    global _capture
    assert isinstance(mode, cudart.cudaStreamCaptureMode)
    trace("capture")
    _capture = []


@_api
def cudaStreamEndCapture(stream):
    global _capture
    graph, _capture = _capture, None
    return graph


@_api
def cudaGraphInstantiate(graph, flags):
    return list(graph)


@_api
def cudaGraphDestroy(graph):
    graph.clear()


@_api
def cudaGraphExecDestroy(graph):
    graph.clear()


@_api
def cudaGraphLaunch(graph, stream):
    if not graph or not all(still_valid() for _, still_valid in graph):
        raise Invalid("the graph was destroyed, or its context has changed since it was captured")
    trace("graph")
    for work, _ in graph:
        enqueue(stream, work)
