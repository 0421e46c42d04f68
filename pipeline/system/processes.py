"""The one way to run a child process: it writes to a log, and it never outlives this process."""

import gc
import os
import pkgutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

from pipeline.errors import Failed
from pipeline.text import first_line

_PARENT_POLL_S = 0.2


def python_module(module: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """A command and environment that run a module of this very copy of the package."""
    home = Path(__file__).resolve().parents[2]
    installed = home == Path(sysconfig.get_path("purelib")).resolve()
    # -P keeps the working folder, which may hold a pipeline.py of the user's, off the import path.
    paths = [str(home), *filter(None, [os.environ.get("PYTHONPATH")])]
    return (sys.executable, "-P", "-m", module), {} if installed else {"PYTHONPATH": os.pathsep.join(paths)}


def wait_for_parent(parent: int) -> None:
    """Returns once this process's parent, whose id is `parent`, has ended."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_S)


def end_with_parent(parent: int) -> None:
    """For a process that a library starts, and would leave behind if its parent were killed."""

    def watch() -> None:
        wait_for_parent(parent)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Child:
    """A program. It ends, with all that it started, when its `with` block does or when this process dies."""

    def __init__(
        self,
        command: Sequence[str],
        name: str,
        log: Path,
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
        if_orphaned: signal.Signals = signal.SIGKILL,
    ) -> None:
        self.name, self.log = name, log
        with log.open("ab") as output:
            self._own_output = output.tell()
            self.process = subprocess.Popen(
                command,
                env={**os.environ, **env},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                start_new_session=True,  # Ctrl-C reaches only the driver
            )
        # The guard's input closes however this process dies.
        guard = ["sh", "-c", f"read _; kill -{if_orphaned.value} -{self.process.pid} 2>/dev/null"]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._guard, self.process, suppress(ProcessLookupError):
            self._guard.kill()
            os.killpg(self.process.pid, signal.SIGKILL)

    def output(self) -> list[str]:
        printed = self.log.read_bytes()[self._own_output :].decode(errors="replace")
        return [line.strip() for line in printed.splitlines() if line.strip()]

    def ended(self) -> Failed:
        """For one that has exited, or is about to, with its work undone."""
        if (status := self.process.wait()) < 0:
            return self.failed(f"was killed by signal {-status}: it crashed or ran out of memory")
        lines = self.output() or ["it printed nothing"]
        errors = [line for line in lines if "error" in line.lower()]
        return self.failed(f"exited with status {status}: {(errors or lines)[-1]}")

    def failed(self, how: str) -> Failed:
        return Failed(f"{self.name} {how}\nLog: {self.log}")


class Call(Child):
    """`function(argument, connection)` of this package, apart from the driver's memory and safe from its crashes."""

    def __init__(self, function: str, argument: object, name: str, log: Path, env: Mapping[str, str]) -> None:
        """`function` is named as in "package.module:function", so that the driver need not import it."""
        command, own_env = python_module(__name__)
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
        self.connection, theirs = Pipe()
        with theirs:
            descriptor = theirs.fileno()
            words = [*command, function, str(descriptor)]
            super().__init__(words, name, log, {**own_env, **quiet, **env}, pass_fds=[descriptor])
        with suppress(OSError):  # `recv` says why
            self.connection.send(argument)

    def send(self, message: object) -> None:
        try:
            self.connection.send(message)
        except OSError:
            raise self.ended() from None

    def recv(self) -> Any:
        """What the function sends, and at last what it returns."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise self.ended() from None
        if isinstance(message, Failed):
            raise self.failed(f"failed: {message}")
        return message

    def close(self) -> None:
        super().close()
        self.connection.close()


def _serve_call(function: str, descriptor: str) -> None:
    gc.set_threshold(200_000)  # importing torch makes many objects and little garbage
    connection = Connection(int(descriptor))
    argument = connection.recv()
    try:
        outcome = pkgutil.resolve_name(function)(argument, connection)
    except Exception as error:
        traceback.print_exc()
        outcome = error if isinstance(error, Failed) else Failed(f"{type(error).__name__}: {first_line(error)}")
    connection.send(outcome)


if __name__ == "__main__":
    _serve_call(*sys.argv[1:])
