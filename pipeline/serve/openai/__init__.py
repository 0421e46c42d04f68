"""The OpenAI-style server, run by uvicorn in the driver's event loop."""

import asyncio
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.openai.endpoint import Endpoint
from pipeline.serve.ports import ReservedPorts, url
from pipeline.spec.plan import Plan

_LAST_WORDS_S = 2.0  # for clients to be told of a failure
_WATCH_S = 0.25
_BACKLOG = 8192  # connections that may arrive at once. The kernel lowers it to net.core.somaxconn
_RESET = struct.pack("ii", 1, 0)  # no lingering, or the kernel would keep the megabytes that are unsent


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the driver's to handle, since it has ranks to stop as well."""
        yield

    async def cut_off_stalled(self, timeout_s: float) -> None:
        """uvicorn gives a write no deadline, and even closing a connection waits for its client to read."""
        seen: dict[asyncio.Transport, tuple[int, float]] = {}  # bytes unsent, and when that last changed
        while True:
            await asyncio.sleep(_WATCH_S)
            before, seen, now = seen, {}, time.monotonic()
            for transport in [connection.transport for connection in self.server_state.connections]:
                if unsent := transport.get_write_buffer_size():
                    last, since = before.get(transport, (0, now))
                    seen[transport] = unsent, since if unsent == last else now
                    if now - seen[transport][1] > timeout_s:
                        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                        transport.abort()


class OpenAIFrontend:
    def __init__(
        self,
        service: AsyncEngine,
        settings: ServeSettings,
        plan: Plan,
        ports: ReservedPorts,
        key: str | None,
        logs: Path,
    ) -> None:
        self._endpoint, self._ports, self._settings = Endpoint(service, settings, plan, key, logs), ports, settings
        config = uvicorn.Config(
            self._endpoint, lifespan="off", ws="none", log_level="error", access_log=False, backlog=_BACKLOG
        )
        self._server = _Server(config)

    async def start(self) -> Mapping[str, str]:
        self._serving = asyncio.create_task(self._server.serve([self._ports.listener()]))
        self._watching = asyncio.create_task(self._server.cut_off_stalled(self._settings.client_timeout_s))
        while not self._server.started:
            await asyncio.sleep(0.01)
        return {"url": f"{url(self._ports.host, self._ports.numbers['port'])}/v1", "model": self._endpoint.model}

    def failure(self) -> Failed | None:
        if self._serving.done() and not self._server.should_exit:
            return Failed(f"The HTTP server stopped: {self._serving.exception()!r}")
        return None

    async def drain(self) -> None:
        self._server.should_exit = True
        await asyncio.shield(self._serving)

    async def close(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=_LAST_WORDS_S)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([self._serving], timeout=_LAST_WORDS_S)
        self._watching.cancel()
        self._endpoint.close()
