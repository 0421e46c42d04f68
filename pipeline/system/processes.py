"""Runs child processes that write to a log and never outlive this process."""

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

_PARENT_POLL_INTERVAL_S = 0.2
_PLAIN_LOG_ENV = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}


def python_module_command(module: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """Returns the command and the extra environment that run a module from this same copy of the package."""
    # -P keeps the working folder, which may hold a pipeline.py of the user's, off the import path.
    command = (sys.executable, "-P", "-m", module)
    package_parent = Path(__file__).resolve().parents[2]
    if package_parent == Path(sysconfig.get_path("purelib")).resolve():  # the package is installed
        return command, {}

    python_path = str(package_parent)
    if os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + os.environ["PYTHONPATH"]
    return command, {"PYTHONPATH": python_path}


def wait_for_parent(parent_pid: int) -> None:
    """Blocks until this process's parent, `parent_pid`, has ended."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL_S)


def end_with_parent(parent_pid: int) -> None:
    """Starts a thread that exits this process once its parent has ended.

    This is for a process that a library starts, and would leave behind if the parent were killed.
    """

    def exit_after_parent() -> None:
        wait_for_parent(parent_pid)
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


class ChildProcess:
    """A running program. It ends, with all that it started, when its `with` block ends or when this process dies."""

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
        """Starts the command with `env` added to this process's environment. Error messages call it `name`.

        If this process dies, the child's process group is sent the signal `if_orphaned`.
        """
        self.name = name
        self.log = log
        with log.open("ab") as output:
            self._log_offset = output.tell()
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
        # The watchdog's input closes however this process dies, and it then signals the child's group.
        watchdog = ["sh", "-c", f"read _; kill -{if_orphaned.value} -{self.process.pid} 2>/dev/null"]
        self._watchdog = subprocess.Popen(watchdog, stdin=subprocess.PIPE, start_new_session=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills the child's whole process group, and waits for the child."""
        with self._watchdog, self.process, suppress(ProcessLookupError):
            self._watchdog.kill()
            os.killpg(self.process.pid, signal.SIGKILL)

    def output(self) -> list[str]:
        """Returns the lines that the child has written to its log, stripped, and without the blank ones."""
        text = self.log.read_bytes()[self._log_offset :].decode(errors="replace")
        return [line.strip() for line in text.splitlines() if line.strip()]

    def exit_failure(self) -> Failed:
        """Waits for a child that is exiting with its work undone. Returns a Failed with its status and last error."""
        status = self.process.wait()
        if status < 0:
            return self.failure(f"was killed by signal {-status}: it crashed or ran out of memory")
        lines = self.output() or ["it printed nothing"]
        error_lines = [line for line in lines if "error" in line.lower()]
        last_line = (error_lines or lines)[-1]
        return self.failure(f"exited with status {status}: {last_line}")

    def failure(self, what_happened: str) -> Failed:
        """Returns a Failed that gives the child's name, what happened to it, and its log."""
        return Failed(f"{self.name} {what_happened}\nLog: {self.log}")


class SubprocessCall(ChildProcess):
    """A call of `function(argument, connection)` in a child process, whose memory and crashes spare the driver."""

    def __init__(self, function: str, argument: object, name: str, log: Path, env: Mapping[str, str]) -> None:
        """Starts the call. `function` is named as "package.module:function", so that the driver need not import it."""
        command, import_env = python_module_command(__name__)
        self.connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            child_env = {**import_env, **_PLAIN_LOG_ENV, **env}
            super().__init__([*command, function, str(descriptor)], name, log, child_env, pass_fds=[descriptor])
        with suppress(OSError):  # if the child has died, `recv` says why
            self.connection.send(argument)

    def send(self, message: object) -> None:
        """Sends the function a message on its connection. Raises Failed if the child has exited."""
        try:
            self.connection.send(message)
        except OSError:
            raise self.exit_failure() from None

    def recv(self) -> Any:
        """Returns the function's next message, or at last its return value. Raises Failed if it raised or died."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise self.exit_failure() from None
        if isinstance(message, Failed):
            raise self.failure(f"failed: {message}")
        return message

    def close(self) -> None:
        super().close()
        self.connection.close()


def _call_in_this_process(function: str, descriptor: str) -> None:
    """Runs the child's side of a call: receives the argument, calls the function, and sends its result or a Failed."""
    gc.set_threshold(200_000)  # importing torch makes many objects and little garbage
    connection = Connection(int(descriptor))
    argument = connection.recv()
    try:
        result = pkgutil.resolve_name(function)(argument, connection)
    except Exception as error:
        traceback.print_exc()
        result = error if isinstance(error, Failed) else Failed(f"{type(error).__name__}: {first_line(error)}")
    connection.send(result)


if __name__ == "__main__":
    _call_in_this_process(*sys.argv[1:])
