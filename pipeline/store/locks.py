"""Exclusive locks for writers, and shared leases that keep an artifact from being pruned.

The operating system releases both when their process ends, however it ends.
"""

import fcntl
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def hold_lock(path: Path, on_busy: Callable[[str], None]) -> Iterator[None]:
    """Holds an exclusive lock for the length of the block.

    If another process has the lock, `on_busy` is called with a description of that process. Unless it raises, this
    function then waits for the lock.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    holder_file = path.with_name(f"{path.name}.holder")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        holder = ""
        with suppress(OSError):
            holder = holder_file.read_text()
        on_busy(holder or "another process")
        lock.acquire()

    try:
        with suppress(OSError):  # on a full disk, the caller may be about to report that or to free space
            holder_file.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with suppress(OSError):
            holder_file.unlink()
        lock.release()


@contextmanager
def hold_leases(artifacts: Iterable[Path]) -> Iterator[None]:
    """Protects the artifacts from `cache prune` during the block, and marks them as just used.

    An artifact whose lease cannot be taken, as in a read-only cache, is passed over.
    """
    with ExitStack() as stack:
        for artifact in set(artifacts):
            with suppress(OSError):  # a read-only cache can still be run from
                descriptor = stack.enter_context(_open_lease(lease_file(artifact)))
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                os.utime(descriptor)
        yield


@contextmanager
def try_claim(artifact: Path) -> Iterator[bool]:
    """Yields whether the artifact is free of leases. If it is, no process can lease it until the block ends."""
    file = lease_file(artifact)
    has_lease_file = file.exists()
    cache_dir = artifact.parent.parent
    if not has_lease_file and not os.access(cache_dir, os.W_OK):  # nobody can take a lease in a read-only cache
        yield True
        return

    with _open_lease(file) as descriptor:
        if not has_lease_file:
            with suppress(OSError):  # creating the file must not count as a use of the artifact
                os.utime(descriptor, (0, 0))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def last_lease_time(artifact: Path) -> float:
    """Returns the Unix time at which the artifact was last leased, or 0 if it never was."""
    try:
        return lease_file(artifact).stat().st_mtime
    except OSError:
        return 0.0


def lease_file(artifact: Path) -> Path:
    """Returns the file, in the cache's `locks` folder, on which the artifact's leases are taken."""
    cache_dir = artifact.parent.parent
    return cache_dir / "locks" / f"{artifact.parent.name}-{artifact.name}.lease"


@contextmanager
def _open_lease(file: Path) -> Iterator[int]:
    """Yields a descriptor of the lease file, which is created if it is missing."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks need the write permission
    except OSError:
        descriptor = os.open(file, os.O_RDONLY)  # another user's file, in a shared cache
    try:
        yield descriptor
    finally:
        os.close(descriptor)
