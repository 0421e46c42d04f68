"""The kernels, in Python that Numba translates to LLVM IR. Only the process that translates them imports Numba."""

from collections.abc import Callable

import llvmlite.binding as llvm

from pipeline.backends.numba.kernels import attention, batch, experts, kv_cache, matmul, pool, rows  # noqa: F401
from pipeline.backends.numba.kernels.language import EXPORTS


def translate(report_progress: Callable[[int, int], None]) -> str:
    """Returns one module that has every kernel, for any processor. Only the exported functions are visible."""
    module = llvm.parse_assembly("")
    for index, (symbol, compile_function) in enumerate(EXPORTS.items()):
        compiled = compile_function()
        own_module = llvm.parse_assembly(compiled.inspect_llvm())
        for definition in (*own_module.functions, *own_module.global_variables):
            if definition.name == compiled.native_name:
                definition.name = symbol
            elif not definition.is_declaration:
                definition.linkage = "internal"
        module.link_in(own_module)
        report_progress(index + 1, len(EXPORTS))
    return str(module)
