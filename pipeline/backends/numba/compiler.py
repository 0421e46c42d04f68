"""Compiles the kernels once, and keeps the results in the user's cache folder.

Numba translates the kernels to LLVM IR, which is the slow part and suits any processor. LLVM then makes object files
for this processor. Numba's own cache is not used: it misses changes to the files that a kernel imports, and loading
from it takes longer than loading a small model.
"""

from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from pipeline.store import memo
from pipeline.system.processes import SubprocessCall

_MEMO_TOPIC = "kernels"
# Numba only translates. Optimizing is left until the processor is known.
_TRANSLATOR_ENV = {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "NUMBA_BOUNDSCHECK": "0", "NUMBA_DEBUGINFO": "0"}


@cache
def _source_digest() -> str:
    """Returns a digest of this backend's source files, so that no code outlives a change to them."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def recall_code(key: Any) -> bytes | None:
    """Returns the code that was cached for this key, or None if there is none or its file is damaged."""
    stored = memo.recall(_MEMO_TOPIC, (_source_digest(), key), tuple[str, bytes])
    if stored and stored[0] == xxhash.xxh3_128_hexdigest(stored[1]):
        return stored[1]
    return None


def cached_code(key: Any, make: Callable[[], bytes]) -> bytes:
    """Returns the code that was cached for this key, after calling `make` if there was none."""
    code = recall_code(key)
    if code is None:
        code = make()
        memo.remember(_MEMO_TOPIC, (_source_digest(), key), (xxhash.xxh3_128_hexdigest(code), code))
    return code


def kernels_ir(report_status: Callable[[str], None] = print) -> str:
    """Returns the kernels as LLVM IR. The first call on a machine takes some seconds, and reports its progress."""
    return cached_code("ir", lambda: _translate_in_subprocess(report_status).encode()).decode()


def _translate_in_subprocess(report_status: Callable[[str], None]) -> str:
    """Returns the kernels as LLVM IR, from a child process, so that Numba's memory is not kept."""
    report_status("compiling the CPU kernels, once for this machine")
    with TemporaryDirectory(prefix="pipeline-kernels-") as folder:
        log = Path(folder, "log")
        with SubprocessCall(f"{__name__}:_translate", None, "The kernels' compiler", log, _TRANSLATOR_ENV) as call:
            while not isinstance(message := call.recv(), str):
                report_status("compiling the CPU kernels, once for this machine: {} of {}".format(*message))
    return message


def _translate(argument: None, connection: Connection) -> str:
    """Returns the kernels as LLVM IR, and sends how many are done, and their total, after each."""
    from pipeline.backends.numba.kernels import translate

    return translate(lambda num_done, total: connection.send((num_done, total)))
