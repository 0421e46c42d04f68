"""A process of its own for a heavy library, so that its memory, its noise and its crashes stay out of the driver."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from traceback import print_exc
from typing import Any

from pipeline.errors import Failed
from pipeline.system.processes import python_module
from pipeline.text import first_line


class Child:
    def __init__(self, process: subprocess.Popen[bytes], connection: Connection, name: str, log: Path) -> None:
        self._process, self._connection, self._name, self._log = process, connection, name, log

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._ended() from None

    def recv(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise self._ended() from None
        if isinstance(message, Failed):
            raise self._failed(str(message))
        return message

    def _ended(self) -> Failed:
        if self._process.wait() < 0:
            return self._failed("it was killed, perhaps for want of memory")
        return self._failed("".join(self._log.read_text(errors="replace").strip().splitlines()[-1:]))

    def _failed(self, cause: str) -> Failed:
        return Failed(f"{self._name} failed: {cause}\nLog: {self._log}")


@contextmanager
def child(module: str, name: str, log: Path, env: Mapping[str, str]) -> Iterator[Child]:
    """Runs a module that calls `work_for_driver`. All that it prints goes to `log`."""
    command, own_env = python_module(module)
    ours, theirs = Pipe()
    with ours:
        with theirs, log.open("ab") as output:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **own_env, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1", **env},
            )
        try:
            yield Child(process, ours, name, log)
        finally:
            process.kill()
            process.wait()


def work_for_driver(work: Callable[[Any, Connection], object]) -> None:
    """In the child: calls `work` with the driver's first message, and sends back what it returns."""
    descriptor, driver = map(int, sys.argv[1:])
    threading.Thread(target=_follow, args=(driver,), daemon=True).start()
    connection = Connection(descriptor)
    try:
        outcome = work(connection.recv(), connection)
    except Failed as failure:
        print_exc()
        outcome = failure
    except Exception as error:
        print_exc()
        outcome = Failed(f"{type(error).__name__}: {first_line(error)}")
    connection.send(outcome)


def _follow(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(0.2)
    os._exit(1)
