"""Compiles the kernels once for a machine, and keeps the results in the `code_cache`.

Numba translates the kernels to LLVM IR, which is the slow part and suits any processor. LLVM then makes object files
for this processor. Both run in child processes, so that the driver imports neither.
"""

import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.backends.numba.code_cache import cached_code, recall_code, writable_folder
from pipeline.system.host import cpu_features, cpu_model_name
from pipeline.system.processes import SubprocessCall

_WAITING = "waiting for {}, which is compiling the CPU kernels"
# Numba only translates. Optimizing is left until the processor is known.
_TRANSLATOR_ENV = {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "NUMBA_BOUNDSCHECK": "0", "NUMBA_DEBUGINFO": "0"}


def _ignore_progress(num_done: int, total: int) -> None:
    """Does nothing, for a caller that has no progress bar."""


def is_compiled() -> bool:
    """Returns whether `compile_kernels` has run for this processor. It reads only an empty marker."""
    return recall_code(_marker_key()) is not None


def compile_kernels(
    report_status: Callable[[str], None] = print, report_progress: Callable[[int, int], None] = _ignore_progress
) -> None:
    """Compiles the kernels for this processor, unless that has been done, and reports its progress.

    A rank compiles whatever it finds missing, so this serves only to do the work once and where the user can see it.
    """
    if is_compiled():
        return
    if not writable_folder():  # the ranks could not be given the result
        report_status("compiling the CPU kernels in each rank, since no cache folder can be written")
        return

    def compile_and_mark() -> bytes:
        """Compiles the kernels, and returns the marker's content."""
        kernels_ir(report_status, report_progress)
        report_status("optimizing the CPU kernels for this processor")
        call_in_subprocess(_make_machine_code)
        return b""

    cached_code(_marker_key(), compile_and_mark, lambda holder: report_status(_WAITING.format(holder)))


def kernels_ir(
    report_status: Callable[[str], None] = print, report_progress: Callable[[int, int], None] = _ignore_progress
) -> str:
    """Returns the kernels as LLVM IR. The first call on a machine takes some seconds, and reports its progress."""

    def translate() -> bytes:
        report_status("compiling the CPU kernels, once for this machine")
        ir: str = call_in_subprocess(_translate, report_progress=report_progress)
        return ir.encode()

    return cached_code("ir", translate, lambda holder: report_status(_WAITING.format(holder))).decode()


def _marker_key() -> tuple[Any, ...]:
    """Returns a key that changes whenever `Processor.host` would, without loading LLVM."""
    limits = [os.environ.get(name) for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")]
    return ("compiled", cpu_model_name(), sorted(cpu_features()), limits)


def call_in_subprocess(
    function: Callable[[Any, Connection], Any],
    argument: Any = None,
    report_progress: Callable[[int, int], None] = _ignore_progress,
) -> Any:
    """Returns the function's result, from a child process. Reports each pair of numbers that it sends as progress."""
    name = f"{function.__module__}:{function.__name__}"
    with TemporaryDirectory(prefix="pipeline-kernels-") as folder:
        log = Path(folder, "log")
        with SubprocessCall(name, argument, "The kernels' compiler", log, _TRANSLATOR_ENV) as call:
            message = call.recv()
            while isinstance(message, tuple):
                report_progress(*message)
                message = call.recv()
    return message


def _translate(argument: None, connection: Connection) -> str:
    """Returns the kernels as LLVM IR, and sends how many are done, and their total, after each."""
    from pipeline.backends.numba.kernels import translate

    return translate(lambda num_done, total: connection.send((num_done, total)))


def _make_machine_code(argument: None, connection: Connection) -> None:
    """Loads the kernels, which leaves their object file in the cache."""
    from pipeline.backends.numba.machine_code import kernel_address

    kernel_address("lead")
