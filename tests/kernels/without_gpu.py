"""Two ways to check a kernel without a GPU: run it in Triton's interpreter, or compile it for a named GPU.

Both change what a launch does for the length of a `with` block. TRITON_INTERPRET would not do: Triton reads it
when a kernel is defined, so it would hold for the whole process.
"""

from collections import defaultdict
from contextlib import contextmanager
from functools import partialmethod
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from pipeline.kernels.launching import current_sm
from pipeline.kernels.matmul import choose_tiles, gpu_limits

# The most bytes that one block may have.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
TENSOR_MEMORY_COLUMNS = 512  # only sm100's family has tensor memory


def _forget_gpu():
    for cached in (current_sm, gpu_limits, choose_tiles):
        cached.cache_clear()


@contextmanager
def _pretended_gpu(sm):
    """Yields a MonkeyPatch, while Triton's driver reports a GPU of this compute capability."""
    properties = {"multiprocessor_count": 132, "max_shared_mem": SHARED_MEMORY.get(sm, SHARED_MEMORY[90])}
    driver = SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    _forget_gpu()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.runtime.driver, "_active", driver)
            yield patch
    finally:
        _forget_gpu()


def _call(function, *args, **kwargs):
    return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)


def _interpret(kernel, *args, **kwargs):
    # This patches `tl` and `core`, which it finds among this module's names. Triton's own helpers use `core`.
    language = interpreter._patch_lang(_interpret)
    try:
        interpreter.InterpretedFunction(kernel.fn).run(*args, **kwargs)
    finally:
        language.restore()


_patch_lang_tensor = interpreter._patch_lang_tensor


def _patch_tensor(tensor, scope):
    """Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses."""
    _patch_lang_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextmanager
def interpreted():
    """Launches run on CPU tensors, and `current_sm()` is 0. The interpreter computes garbage in bfloat16."""
    with _pretended_gpu(0) as patch:
        patch.setattr(JITFunction, "run", _interpret)
        patch.setattr(JITFunction, "__call__", _call)
        patch.setattr(interpreter, "_patch_lang_tensor", _patch_tensor)
        for name, member in list(vars(core.tensor).items()):
            if isinstance(member, JITFunction):  # such as x.sum(), which only the compiler binds to x
                patch.setattr(tl.tensor, name, partialmethod(lambda x, f, *a, **k: f(x, *a, **k), member))
        yield


@contextmanager
def compiled_for(sm):
    """Launches compile for this GPU and do not run. Yields the list of distinct kernels that they compiled.

    Each has `.asm["ptx"]`, `.asm["sass"]` and `.metadata`. It fails if none is launched, or one does not fit.
    """
    kernels, seen = [], set()
    run = JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        if id(function) not in seen:
            seen.add(id(function))
            patch.setattr(function, "device_caches", defaultdict(function.create_binder))
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        needed = kernel.metadata.shared
        assert needed <= SHARED_MEMORY[sm], f"{kernel.name} needs {needed} bytes of shared memory on sm{sm}"
        columns = kernel.metadata.tmem_size or 0
        assert columns <= TENSOR_MEMORY_COLUMNS, f"{kernel.name} needs {columns} columns of tensor memory on sm{sm}"
        if kernel not in kernels:
            kernels.append(kernel)
        return kernel

    with _pretended_gpu(sm) as patch:
        patch.setattr(JITFunction, "run", compile_only)
        yield kernels
    assert kernels, "no kernel was launched"
