"""Triton's compiler and the CUDA driver's launches. A "cubin" names its source, which runs in Triton's interpreter."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from cuda.bindings import driver
from triton.runtime.interpreter import TensorHandle

from tensorrt import device

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_SHARED_BYTES = 1024
_compiled = {}


def _compile(source, target, options):
    cubin = f"cubin {len(_compiled)}".encode()
    _compiled[cubin] = SimpleNamespace(source=source, sm=target.arch, threads=32 * options["num_warps"])
    return SimpleNamespace(name=source.name, asm={"cubin": cubin}, metadata=SimpleNamespace(shared=_SHARED_BYTES))


def _load_module(cubin):
    assert _compiled[cubin].sm == device.current()["sm"], "the cubin is for another GPU"
    return _SUCCESS, _compiled[cubin]


def _get_function(module, name):
    assert name == module.source.name.encode()
    return _SUCCESS, module


def _launch(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments, extra):
    assert (block_x, block_y, block_z, shared_bytes, extra) == (function.threads, 1, 1, _SHARED_BYTES, 0)
    source, (addresses, types) = function.source, arguments
    pointer_types = [tl.str_to_ty(kind, None) for kind in source.signature.values() if kind != "constexpr"]
    assert types == (ctypes.c_void_p,) * (len(pointer_types) + 2), "Triton adds two pointers to a kernel's own"
    pointers = []
    for address, kind in zip(addresses, pointer_types, strict=False):
        device.view(address, 1)
        assert address % 16 == 0
        pointers.append(tl.tensor(TensorHandle(np.array([address], np.uint64), kind), kind))
    constants = {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}
    if "PTX" in constants:
        constants["PTX"] = False

    def run():
        sys.path.append(str(Path(__file__).parents[4]))
        from tests.kernels.without_gpu import interpreted

        sys.path.pop()
        with interpreted(), np.errstate(all="ignore"):
            source.fn[grid_x, grid_y, grid_z](*pointers, **constants)

    device.trace("kernel", name=source.name)
    device.enqueue(stream, run)
    return (_SUCCESS,)


triton.compile = _compile
driver.cuModuleLoadData, driver.cuModuleGetFunction, driver.cuLaunchKernel = _load_module, _get_function, _launch
