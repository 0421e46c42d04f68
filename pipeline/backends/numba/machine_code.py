"""Loads this processor's machine code for the kernels into the process, compiling any that is not cached."""

from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import llvmlite.binding as llvm

from pipeline.backends.numba.code_cache import cached_code
from pipeline.backends.numba.compiler import kernels_ir
from pipeline.backends.numba.formats import PanelFormat
from pipeline.backends.numba.processor import Processor
from pipeline.backends.numba.tiles import generate_product, tile_shape
from pipeline.system.processes import SubprocessCall


class ProductFunction(NamedTuple):
    """The function that multiplies by a panel of one format."""

    address: int
    tile_rows: int


@cache
def kernel_address(symbol: str) -> int:
    """Returns the address of a function that the kernels export."""
    address: int = _load_kernels().get_function_address(symbol)
    assert address, f"no kernel is exported as {symbol}"
    return address


@cache
def product_function(weight_format: PanelFormat) -> ProductFunction:
    """Returns the product for weights of this format."""
    processor = Processor.host()
    library = _load(weight_format, partial(generate_product, "product", processor, weight_format))
    return ProductFunction(library.get_function_address("product"), tile_shape(processor, weight_format).rows)


@cache
def _load_kernels() -> llvm.ExecutionEngine:
    return _load("kernels", kernels_ir)


def _load(key: object, generate: Callable[[], str]) -> llvm.ExecutionEngine:
    """Returns a loaded library. `generate` gives its IR, in a child process, if its object file is not cached."""
    processor = Processor.host()
    object_file = cached_code(
        (key, processor, llvm.llvm_version_info), lambda: _compile_in_subprocess(processor, generate)
    )
    library = llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.machine())
    library.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    library.finalize_object()
    _LIBRARIES.append(library)
    return library


def _compile_in_subprocess(processor: Processor, generate: Callable[[], str]) -> bytes:
    """Returns the generated IR's object file, from a child process, so that no rank's peak memory includes LLVM's."""
    with TemporaryDirectory(prefix="pipeline-kernels-") as folder:
        log = Path(folder, "log")
        with SubprocessCall(f"{__name__}:_compile", (processor, generate), "The kernels' compiler", log, {}) as call:
            object_file: bytes = call.recv()
    return object_file


def _compile(argument: tuple[Processor, Callable[[], str]], connection: Connection) -> bytes:
    """Returns the object file for `_compile_in_subprocess`, in the child process."""
    processor, generate = argument
    return processor.compile(generate())


_LIBRARIES: list[llvm.ExecutionEngine] = []  # a library's code is freed with it
