"""Locks and leases. Both end with their process, however that ends."""

import fcntl
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def hold_lock(path: Path, if_held: Callable[[str], None]) -> Iterator[None]:
    """`if_held` hears who has the lock. Unless it raises, the lock is then waited for."""
    from filelock import FileLock, Timeout

    lock, holder = FileLock(path), path.with_name(f"{path.name}.holder")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        name = ""
        with suppress(OSError):
            name = holder.read_text()
        if_held(name or "another process")
        lock.acquire()
    try:
        with suppress(OSError):  # a full disk is for the caller to find, or to relieve
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with suppress(OSError):
            holder.unlink()
        lock.release()


@contextmanager
def hold_leases(artifacts: Iterable[Path]) -> Iterator[None]:
    """Keeps `cache prune` away from these folders, and notes that they were used now."""
    with ExitStack() as held:
        for artifact in set(artifacts):
            with suppress(OSError):  # a cache that we can only read is still good to run from
                descriptor = held.enter_context(_opened(lease_file(artifact)))
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                os.utime(descriptor)
        yield


@contextmanager
def try_claim(artifact: Path) -> Iterator[bool]:
    """Whether nothing has a lease on the folder. If so, nothing gets one until the block ends."""
    file = lease_file(artifact)
    known = file.exists()
    if not known and not os.access(artifact.parent.parent, os.W_OK):  # a read-only cache, where nobody can take one
        yield True
        return
    with _opened(file) as descriptor:
        if not known:
            with suppress(OSError):  # looking is not using
                os.utime(descriptor, (0, 0))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def last_lease_time(artifact: Path) -> float:
    try:
        return lease_file(artifact).stat().st_mtime
    except OSError:
        return 0.0


def lease_file(artifact: Path) -> Path:
    return artifact.parent.parent / "locks" / f"{artifact.parent.name}-{artifact.name}.lease"


@contextmanager
def _opened(file: Path) -> Iterator[int]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks need the write permission
    except OSError:
        descriptor = os.open(file, os.O_RDONLY)  # another user's, in a shared cache
    try:
        yield descriptor
    finally:
        os.close(descriptor)
