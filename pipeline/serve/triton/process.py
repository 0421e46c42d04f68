"""Triton's processes, and all that they leave behind."""

import asyncio
import secrets
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.errors import Failed
from pipeline.serve.triton.command import FOLLOWING
from pipeline.system.processes import Child


def new_shm_prefix() -> str:
    return f"pipeline_triton_{secrets.token_hex(6)}_"


class TritonProcess(Child):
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
        return None if code is None else self.failed(f"exited with status {code}.")

    def failed(self, how: str) -> Failed:
        lines = self.output()
        telling = [line.strip("| ")[:400] for line in lines if "UNAVAILABLE" in line or line.startswith("error")]
        return super().failed("\n".join([how, *(telling[:3] or lines[-6:])]))

    async def stop(self, *, under_mpirun: bool) -> None:
        """Asks it to go, and waits. mpirun would give its ranks a second, so rank 0 is asked, and releases the rest."""
        self.note_family()
        with suppress(psutil.Error):  # it has gone
            ranks = self._root.children() if under_mpirun else []
            server = next((rank for rank in ranks if FOLLOWING[-1] not in rank.cmdline()), self._root)
            server.terminate()
            # Only the server has requests in hand, so whatever outlasts it is not waited for.
            while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.05)

    def close(self) -> None:
        self.note_family()
        for process in self._family:
            with suppress(psutil.Error):
                process.kill()
        super().close()
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)
