"""Keeps compiled code on disk, in a folder for each version of this backend's source. Deleting it loses only time.

Numba's own cache is not used: it misses changes to the files that a kernel imports, and loading from it takes longer
than loading a small model.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import msgspec
import xxhash

from pipeline.store.files import write_atomically
from pipeline.store.locks import hold_lock
from pipeline.store.memo import user_cache_dir

MAX_VERSIONS = 8  # several installations may share a cache, and each version takes about 2 MB
_DIGEST_BYTES = 16


def recall_code(key: Any) -> bytes | None:
    """Returns the code that was cached for this key, or None if there is none or its file is damaged."""
    for folder in _folders():
        try:
            stored = (folder / _file_name(key)).read_bytes()
        except OSError:
            continue
        code = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == xxhash.xxh3_128_digest(code):
            with suppress(OSError):
                os.utime(folder)  # a version that is in use must not count as old
            return code
    return None


def cached_code(key: Any, make: Callable[[], bytes], on_busy: Callable[[str], None] = print) -> bytes:
    """Returns the code that was cached for this key, after calling `make` if there was none.

    If another process is making that code, this calls `on_busy` with a description of the process, and waits for it.
    """
    code = recall_code(key)
    if code is not None:
        return code
    folder = writable_folder()
    if not folder:
        return make()

    file = folder / _file_name(key)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # on a file system without locks, each process compiles
            stack.enter_context(hold_lock(file.with_suffix(".lock"), on_busy))
        code = recall_code(key)
        if code is None:
            code = make()
            with suppress(OSError):  # a full disk only makes the next start slower
                # It is shared because a container's image is built by one user and run by another.
                write_atomically(file, xxhash.xxh3_128_digest(code) + code, shared=True)
                _remove_old_versions(folder.parent)
    return code


def writable_folder() -> Path | None:
    """Returns the folder to which new code is written, having created it, or None if none can be written."""
    for folder in _folders(create_private=True):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


def _folders(*, create_private: bool = False) -> Iterator[Path]:
    """Yields this version's folder in the cache, and then a temporary one, for when the cache is read-only.

    The cache is under NUMBA_CACHE_DIR if that is set, and otherwise in the user's cache folder.
    """
    version = Path("kernels", _source_digest())
    cache_dir = user_cache_dir()
    numba_cache_dir = os.environ.get("NUMBA_CACHE_DIR")
    if numba_cache_dir:
        cache_dir = Path(numba_cache_dir, cache_dir.name)
    yield cache_dir / version

    try:
        temporary = Path(gettempdir(), f"{cache_dir.name}-{os.geteuid()}")
        if create_private:
            temporary.mkdir(mode=0o700, exist_ok=True)
        status = temporary.lstat()
    except OSError:
        return
    # Any user can create a folder of this name, and the code in it would be run.
    is_private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    if is_private and stat.S_ISDIR(status.st_mode):
        yield temporary / version


def _file_name(key: Any) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(key))


@cache
def _source_digest() -> str:
    """Returns a digest of this backend's source files and LLVM's release, so that no code outlives a change to them."""
    digest = xxhash.xxh3_128(metadata.version("llvmlite").encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _remove_old_versions(parent: Path) -> None:
    """Deletes the folders of all but the `MAX_VERSIONS` versions that were used last."""
    newest_first = sorted(parent.iterdir(), key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in newest_first[MAX_VERSIONS:]:
        shutil.rmtree(folder, ignore_errors=True)
