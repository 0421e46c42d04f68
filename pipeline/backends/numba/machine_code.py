"""Loads this processor's machine code for the kernels into the process, compiling any that is not cached."""

from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import llvmlite.binding as llvm

from pipeline.backends.numba.code_cache import cached_code
from pipeline.backends.numba.compiler import call_in_subprocess, kernels_ir
from pipeline.backends.numba.formats import PanelFormat
from pipeline.backends.numba.processor import Processor
from pipeline.backends.numba.tiles import generate_product, tile_shape

_LIBRARIES: list[llvm.ExecutionEngine] = []  # keeps each library alive, since its code is freed with it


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
    compile_library = partial(call_in_subprocess, _compile, (processor, generate))
    object_file = cached_code((key, processor, llvm.llvm_version_info), compile_library)
    library = llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.machine())
    library.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    library.finalize_object()
    _LIBRARIES.append(library)
    return library


def _compile(argument: tuple[Processor, Callable[[], str]], connection: Connection) -> bytes:
    """Returns the generated IR's object file. It runs in a child, so that no rank's peak memory includes LLVM's."""
    processor, generate = argument
    return processor.compile(generate())
