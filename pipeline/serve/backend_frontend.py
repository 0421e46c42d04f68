"""The frontend for a backend that has its own OpenAI-compatible server, which runs as a supervised child."""

import asyncio
from collections.abc import Callable, Mapping

from pipeline.backends import ServerAddress, ServerProcess
from pipeline.errors import Failed
from pipeline.serve.ports import ReservedPorts, format_address

_POLL_S = 0.25


class BackendFrontend:
    """Starts and stops the backend's server. `Frontend` in lifecycle.py describes the methods."""

    def __init__(self, start_process: Callable[[ServerAddress], ServerProcess], ports: ReservedPorts) -> None:
        """Starts the server, and hands it the reserved port."""
        self._address = ServerAddress(ports.host, ports.numbers["port"])
        self._is_draining = False
        ports.close()
        self._process = start_process(self._address)

    async def start(self) -> Mapping[str, str]:
        """Waits until the server listens, and returns the base URL as `url` and the model's name as `model`."""
        while not self._process.is_ready():
            await asyncio.sleep(_POLL_S)
        scheme = "https" if self._process.uses_tls else "http"
        return {"url": f"{scheme}://{format_address(*self._address)}/v1", "model": self._process.model_name}

    def failure(self) -> Failed | None:
        """Returns an error if the server has ended without being asked to, and otherwise None."""
        if self._process.has_ended() and not self._is_draining:
            return self._process.exit_failure()
        return None

    async def drain(self) -> None:
        """Asks the server to finish the requests in flight, and waits until it has ended."""
        self._is_draining = True
        self._process.begin_drain()
        while not self._process.has_ended():
            await asyncio.sleep(_POLL_S)

    async def close(self) -> None:
        """Ends the server and all that it started."""
        self._process.close()
