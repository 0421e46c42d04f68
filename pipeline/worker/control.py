"""A rank's control link to the driver. When the link closes, for whatever reason, the rank kills itself."""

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
from pipeline.launch.messages import RankHello, RankJoined, RankStatus
from pipeline.runtime.world import World
from pipeline.system.host import peak_rss_bytes


class ControlLink:
    """Connects a rank to the driver, and answers the driver's status requests from a thread."""

    def __init__(self, address: str, rank: int) -> None:
        """Connects and sends the rank's hello. Raises ConnectionError if the driver cannot be reached."""
        self.device_memory: Callable[[], int | None] = lambda: None  # gives the GPU's peak, once the engine is loaded
        self._send_lock = threading.Lock()
        try:
            self._link = connect(address)
        except OSError as error:
            cause = f"Rank {rank} on {socket.gethostname()} cannot reach the driver at {address}: {error}"
            raise ConnectionError(f"{cause}. Check launch.address.") from None
        self.send(RankHello(rank, os.getpid(), processes.current_machine()))
        self._thread = threading.Thread(target=self._answer_status_requests, daemon=True)
        self._thread.start()

    def send(self, message: Any) -> None:
        """Sends the driver a message from any thread. A closed link is ignored here, since it kills the rank."""
        with self._send_lock, suppress(OSError):
            self._link.send(message)

    def join_world(self, create_world: Callable[[], World]) -> World:
        """Starts MPI by calling `create_world`, tells the driver, and returns the world."""
        with self._die_on_link_activity():
            self._world = create_world()
        shared_memory_files = processes.shared_memory_files(os.getpid())
        self.send(RankJoined(self._world.size, tuple(shared_memory_files)))
        return self._world

    def wait_to_be_killed(self) -> NoReturn:
        """Blocks until the driver ends this rank.

        Exiting at once would fail the other ranks, whose errors could then hide this rank's.
        """
        self._thread.join()
        _kill_this_process()

    @contextmanager
    def _die_on_link_activity(self) -> Iterator[None]:
        """Has the kernel kill this process, by SIGIO, if the link closes or gets a message during the block.

        MPI_Init waits for the other ranks with the GIL held, so no Python thread could notice a lost driver.
        """
        flags = fcntl.fcntl(self._link, fcntl.F_GETFL)
        fcntl.fcntl(self._link, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._link, fcntl.F_SETFL, flags | os.O_ASYNC)
        if self._link.poll():  # it closed before the signal was set up
            _kill_this_process()
        try:
            yield
        finally:
            fcntl.fcntl(self._link, fcntl.F_SETFL, flags)

    def _answer_status_requests(self) -> None:
        """Answers each of the driver's messages with this rank's status, and kills the rank when the link closes."""
        with suppress(EOFError, OSError):
            while message := self._link.recv():
                if message == messages.DUMP_STACKS:
                    faulthandler.dump_traceback()
                self.send(RankStatus(self._world.waiting, self.device_memory() or peak_rss_bytes(os.getpid())))
        _kill_this_process()


def _kill_this_process() -> NoReturn:
    """Deletes this rank's shared memory files, and ends it with SIGKILL.

    A normal exit would wait for the other ranks, and only a signal makes every launcher end those on other hosts.
    """
    for path in processes.shared_memory_files(os.getpid()):
        Path(path).unlink(missing_ok=True)
    os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)
