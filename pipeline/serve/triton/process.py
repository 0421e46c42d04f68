"""The command that starts Triton, its processes, and all that they leave behind."""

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
FOLLOWING = ("--model-control-mode=explicit", f"--load-model={ENGINE_MODEL}")  # for every rank but 0
_INPUT_LIMIT, _HELP_TIMEOUT_S = "--http-max-input-size", 60
_TIDYING_S = 5


def server_arguments(models: str, sockets: str, host: str, ports: Mapping[str, int], timeout_s: float) -> list[str]:
    """Returns arguments with which Triton listens in the gateway's folder `sockets`, and on `host` only for metrics."""
    arguments = [
        f"--model-repository={models}",
        "--disable-auto-complete-config",
        f"--exit-timeout-secs={math.ceil(timeout_s)}",
        f"--http-address=unix:{sockets}/{HTTP_SOCKET}",
        f"--http-port={ports['port']}",
        f"--grpc-address=unix:{sockets}/{GRPC_ADDRESS}",
        f"--grpc-port={ports['grpc_port']}",
    ]
    if "metrics_port" not in ports:
        return [*arguments, "--allow-metrics=false"]
    address = f"ipv6:{host}" if ":" in host else host
    return [*arguments, f"--metrics-address={address}", f"--metrics-port={ports['metrics_port']}"]


def limit_arguments(server: str, max_body_mib: float) -> list[str]:
    """An older Triton would refuse the option. A newer one has a limit of 64 MiB without it, whatever ours is."""
    try:
        said = subprocess.run(
            [server, "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_HELP_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):  # starting it will tell why
        return []
    known = _INPUT_LIMIT.encode() in said.stdout + said.stderr
    return [f"{_INPUT_LIMIT}={math.ceil(max_body_mib * MIB)}"] if known else []


def leader_groups(server: str, arguments: Sequence[str], world_size: int, shm_prefix: str) -> list[list[str]]:
    """One group for each rank of the engine, as mpirun takes them. Only rank 0 ever listens."""
    return [
        ["-n", "1", server, *arguments, shm_argument(f"{shm_prefix}{rank}_"), *(FOLLOWING if rank else [])]
        for rank in range(world_size)
    ]


def leader_command(server: str, arguments: Sequence[str], world_size: int, shm_prefix: str) -> tuple[str, ...]:
    words = [word for group in leader_groups(server, arguments, world_size, shm_prefix) for word in (":", *group)]
    return (find_mpirun() or "mpirun", *MPIRUN_FLAGS, *words[1:])


def find_mpirun() -> str | None:
    """TensorRT-LLM needs Open MPI, whose plain name an MPICH wheel may have taken."""
    return shutil.which("mpirun.openmpi") or shutil.which("mpirun")


def shm_argument(prefix: str) -> str:
    return f"--backend-config=python,shm-region-prefix-name={prefix}"


def new_shm_prefix() -> str:
    return f"pipeline_triton_{secrets.token_hex(6)}_"


class TritonProcess(ChildProcess):
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path, log: Path, shm_prefix: str) -> None:
        # Asked, not killed, if the driver dies: it has shared memory to free, and mpirun has ranks to end.
        super().__init__(command, "Triton", log, env, cwd=cwd, if_orphaned=signal.SIGTERM)
        self._root, self._shm_prefix = psutil.Process(self.process.pid), shm_prefix
        self._family: set[psutil.Process] = set()

    def note_family(self) -> None:
        """While they are still its descendants: once it has died, those in other process groups cannot be found."""
        with suppress(psutil.Error):
            self._family |= set(self._root.children(recursive=True))

    def exited(self) -> Failed | None:
        code = self.process.poll()
        return None if code is None else self.failure(f"exited with status {code}.")

    def failure(self, how: str) -> Failed:
        lines = self.output()
        telling = [line.strip("| ")[:400] for line in lines if "UNAVAILABLE" in line or line.startswith("error")]
        return super().failure("\n".join([how, *(telling[:3] or lines[-6:])]))

    async def stop(self, *, under_mpirun: bool) -> None:
        """Asks it to go, and waits. mpirun would give its ranks a second, so rank 0 is asked, and releases the rest."""
        self.note_family()
        with suppress(psutil.Error):  # it has gone
            ranks = self._root.children() if under_mpirun else []
            server = next((rank for rank in ranks if FOLLOWING[-1] not in rank.cmdline()), self._root)
            server.terminate()
            while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.05)
        # mpirun removes its ranks' shared memory as it exits, which it cannot do once it is killed.
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.process.wait, _TIDYING_S)

    def close(self) -> None:
        self.note_family()
        for process in self._family:
            with suppress(psutil.Error):
                process.kill()
        super().close()
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)
