"""The command that starts Triton, and the child process that runs it."""

import asyncio
import math
import secrets
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.errors import Failed
from pipeline.serve.triton.gateway import GRPC_ADDRESS, HTTP_SOCKET
from pipeline.serve.triton.repository import ENGINE_MODEL
from pipeline.system.processes import ChildProcess
from pipeline.text import MIB

MPIRUN_FLAGS = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
# In leader mode every rank but 0 loads only the engine's model.
_LOAD_ENGINE_FLAG = f"--load-model={ENGINE_MODEL}"
_FOLLOWER_FLAGS = ("--model-control-mode=explicit", _LOAD_ENGINE_FLAG)
_INPUT_LIMIT_FLAG = "--http-max-input-size"

_HELP_TIMEOUT_S = 60
_MPIRUN_CLEANUP_S = 5
_EXIT_POLL_S = 0.05
_MAX_ERROR_LINES = 3
_MAX_ERROR_LINE_CHARS = 400
_NUM_TAIL_LINES = 6


def server_arguments(
    models_dir: str, socket_dir: str, host: str, ports: Mapping[str, int], exit_timeout_s: float
) -> list[str]:
    """Returns tritonserver's arguments. It listens on sockets in `socket_dir`, and on `host` only for metrics."""
    arguments = [
        f"--model-repository={models_dir}",
        "--disable-auto-complete-config",
        f"--exit-timeout-secs={math.ceil(exit_timeout_s)}",
        f"--http-address=unix:{socket_dir}/{HTTP_SOCKET}",
        f"--http-port={ports['port']}",
        f"--grpc-address=unix:{socket_dir}/{GRPC_ADDRESS}",
        f"--grpc-port={ports['grpc_port']}",
    ]
    if "metrics_port" not in ports:
        return [*arguments, "--allow-metrics=false"]
    metrics_address = f"ipv6:{host}" if ":" in host else host
    return [*arguments, f"--metrics-address={metrics_address}", f"--metrics-port={ports['metrics_port']}"]


def input_limit_arguments(tritonserver: str, max_body_mib: float) -> list[str]:
    """Returns the flag that limits a request's size, or an empty list if `tritonserver --help` does not list it.

    An older Triton would refuse the flag. Without the flag, a newer one has a limit of 64 MiB, whatever ours is.
    """
    try:
        process = subprocess.run(
            [tritonserver, "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_HELP_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):  # starting the server will report why
        return []
    if _INPUT_LIMIT_FLAG.encode() not in process.stdout + process.stderr:
        return []
    return [f"{_INPUT_LIMIT_FLAG}={math.ceil(max_body_mib * MIB)}"]


def rank_arguments(arguments: Sequence[str], rank: int, shm_prefix: str) -> list[str]:
    """Returns the arguments of one rank's tritonserver in leader mode. Ranks above 0 load only the engine's model."""
    own_arguments = [*arguments, shm_argument(f"{shm_prefix}{rank}_")]
    if rank > 0:
        own_arguments += _FOLLOWER_FLAGS
    return own_arguments


def leader_command(tritonserver: str, arguments: Sequence[str], world_size: int, shm_prefix: str) -> list[str]:
    """Returns the mpirun command that starts one tritonserver for each rank of the engine."""
    command = [find_mpirun() or "mpirun", *MPIRUN_FLAGS]
    for rank in range(world_size):
        if rank > 0:
            command.append(":")
        command += ["-n", "1", tritonserver, *rank_arguments(arguments, rank, shm_prefix)]
    return command


def find_mpirun() -> str | None:
    """Returns the path of `mpirun.openmpi`, or else of any `mpirun`, or None if neither is on PATH.

    TensorRT-LLM needs Open MPI, and an MPICH wheel may have taken the plain name.
    """
    return shutil.which("mpirun.openmpi") or shutil.which("mpirun")


def shm_argument(prefix: str) -> str:
    """Returns the argument that names the Python backend's shared memory regions."""
    return f"--backend-config=python,shm-region-prefix-name={prefix}"


def new_shm_prefix() -> str:
    return f"pipeline_triton_{secrets.token_hex(6)}_"


class TritonProcess(ChildProcess):
    """A running tritonserver, or the mpirun above several. Closing it also removes descendants and shared memory."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path, log: Path, shm_prefix: str) -> None:
        # If the driver dies, this gets SIGTERM and not SIGKILL: Triton must free shared memory, and mpirun end ranks.
        super().__init__(command, "Triton", log, env, cwd=cwd, if_orphaned=signal.SIGTERM)
        self._root = psutil.Process(self.process.pid)
        self._shm_prefix = shm_prefix
        self._descendants: set[psutil.Process] = set()

    def remember_descendants(self) -> None:
        """Records the current descendants for `close` to kill. They cannot all be found once the process has died."""
        with suppress(psutil.Error):
            self._descendants |= set(self._root.children(recursive=True))

    def exit_error(self) -> Failed | None:
        """Returns an error if the process has exited, and None while it runs."""
        status = self.process.poll()
        if status is None:
            return None
        return self.failure(f"exited with status {status}.")

    def failure(self, what_happened: str) -> Failed:
        """Returns an error that says what happened, and quotes the error lines of Triton's log, or else its end."""
        lines = self.output()
        error_lines = [line for line in lines if "UNAVAILABLE" in line or line.startswith("error")]
        if error_lines:
            quoted = [line.strip("| ")[:_MAX_ERROR_LINE_CHARS] for line in error_lines[:_MAX_ERROR_LINES]]
        else:
            quoted = lines[-_NUM_TAIL_LINES:]
        return super().failure("\n".join([what_happened, *quoted]))

    async def stop(self, *, under_mpirun: bool) -> None:
        """Sends Triton SIGTERM and waits for it to exit.

        mpirun would give its ranks only a second, so the signal goes to rank 0, which releases the other ranks.
        """
        self.remember_descendants()
        with suppress(psutil.Error):  # it has already exited
            server = self._find_rank_zero() if under_mpirun else self._root
            server.terminate()
            while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(_EXIT_POLL_S)
        # mpirun removes its ranks' shared memory as it exits, which it cannot do if it is killed.
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.process.wait, _MPIRUN_CLEANUP_S)

    def close(self) -> None:
        """Kills the process and its descendants, and removes their shared memory."""
        self.remember_descendants()
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        super().close()
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)

    def _find_rank_zero(self) -> psutil.Process:
        """Returns the tritonserver of rank 0, or mpirun itself if that rank is not running."""
        for child in self._root.children():
            if _LOAD_ENGINE_FLAG not in child.cmdline():
                return child
        return self._root
