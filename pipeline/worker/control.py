"""A rank's connection to the driver. When the driver goes, however it went, the rank goes too."""

import faulthandler
import fcntl
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from pipeline.launch import messages, processes
from pipeline.launch.link import connect
from pipeline.launch.messages import Hello, Joined, Status
from pipeline.runtime.world import World


class ControlLink:
    def __init__(self, address: str, rank: int) -> None:
        self.device_memory: Callable[[], int | None] = lambda: None
        self._lock = threading.Lock()
        try:
            self._link = connect(address)
        except OSError as error:
            cause = f"{socket.gethostname()} cannot reach the driver at {address}: {error}"
            raise ConnectionError(f"Rank {rank} on {cause}. Check launch.address.") from None
        self.send(Hello(rank, os.getpid(), processes.machine()))
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    def send(self, message: Any) -> None:
        with self._lock, suppress(OSError):
            self._link.send(message)

    def join(self, make_world: Callable[[], World]) -> World:
        with self._watched_by_the_kernel():
            self._world = make_world()
        self.send(Joined(self._world.size, tuple(processes.shared_memory(os.getpid()))))
        return self._world

    def await_end(self) -> NoReturn:
        """Exiting now would fail the other ranks, whose errors could then hide this one's."""
        self._thread.join()
        self.abandon()

    def abandon(self) -> NoReturn:
        for file in processes.shared_memory(os.getpid()):
            Path(file).unlink(missing_ok=True)
        # A normal exit would wait for the other ranks, and only a signal makes every launcher end those on other hosts.
        os.kill(os.getpid(), signal.SIGKILL)
        os._exit(1)

    @contextmanager
    def _watched_by_the_kernel(self) -> Iterator[None]:
        """MPI_Init waits for the other ranks with the GIL held, so no thread can run. SIGIO needs none."""
        flags = fcntl.fcntl(self._link, fcntl.F_GETFL)
        fcntl.fcntl(self._link, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._link, fcntl.F_SETFL, flags | os.O_ASYNC)
        if self._link.poll():
            self.abandon()
        try:
            yield
        finally:
            fcntl.fcntl(self._link, fcntl.F_SETFL, flags)

    def _answer(self) -> None:
        with suppress(EOFError, OSError):
            while question := self._link.recv():
                if question == messages.EXPLAIN:
                    faulthandler.dump_traceback()
                self.send(Status(self._world.waiting, self.device_memory() or _peak_memory()))
        self.abandon()


def _peak_memory() -> int:
    # getrusage would report the launching process's peak if that is higher.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
