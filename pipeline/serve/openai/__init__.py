"""The OpenAI-compatible server, which uvicorn runs in the driver's event loop."""

import asyncio
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import uvicorn

from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.openai.endpoint import OpenAIApp
from pipeline.serve.ports import ReservedPorts, format_address
from pipeline.spec.plan import Plan

_CLOSE_GRACE_S = 2.0  # time for clients to be told of a failure
_START_POLL_S = 0.01
_STALL_POLL_S = 0.25
_LISTEN_BACKLOG = 8192  # connections that may arrive at once. The kernel lowers it to net.core.somaxconn
# The SO_LINGER value that resets a connection on close. Otherwise the kernel would keep the unsent megabytes.
_NO_LINGER = struct.pack("ii", 1, 0)


class OpenAIFrontend:
    """Starts and stops the HTTP server. `Frontend` in lifecycle.py describes the methods."""

    def __init__(
        self,
        engine: AsyncEngine,
        settings: ServeSettings,
        plan: Plan,
        ports: ReservedPorts,
        api_key: str | None,
        log_dir: Path,
    ) -> None:
        self._app = OpenAIApp(engine, settings, plan, api_key, log_dir)
        self._ports = ports
        self._client_timeout_s = settings.client_timeout_s
        config = uvicorn.Config(
            self._app, lifespan="off", ws="none", log_level="error", access_log=False, backlog=_LISTEN_BACKLOG
        )
        self._server = _UvicornServer(config)

    async def start(self) -> Mapping[str, str]:
        """Starts listening, and returns the base URL as `url` and the model's name as `model`."""
        self._serve_task = asyncio.create_task(self._server.serve([self._ports.http_socket()]))
        self._stall_task = asyncio.create_task(self._server.abort_stalled_connections(self._client_timeout_s))
        while not self._server.started:
            await asyncio.sleep(_START_POLL_S)

        address = format_address(self._ports.host, self._ports.numbers["port"])
        return {"url": f"http://{address}/v1", "model": self._app.model_name}

    def failure(self) -> Failed | None:
        """Returns an error if uvicorn has stopped without being asked to, and otherwise None."""
        if self._serve_task.done() and not self._server.should_exit:
            return Failed(f"The HTTP server stopped: {self._serve_task.exception()!r}")
        return None

    async def drain(self) -> None:
        """Stops listening, and waits for the requests in flight."""
        self._server.should_exit = True
        await asyncio.shield(self._serve_task)

    async def close(self) -> None:
        """Stops the server, and aborts the connections that are still open after a short wait."""
        self._server.should_exit = True
        await asyncio.wait([self._serve_task], timeout=_CLOSE_GRACE_S)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([self._serve_task], timeout=_CLOSE_GRACE_S)
        self._stall_task.cancel()
        self._app.close()


class _WriteProgress(NamedTuple):
    """How much of a response is waiting for its client to read, and since when."""

    unsent_bytes: int
    changed_at: float  # when `unsent_bytes` last changed, by the monotonic clock


class _UvicornServer(uvicorn.Server):
    """uvicorn without its signal handlers, and with a deadline for writes."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the driver, which has ranks to stop as well."""
        yield

    async def abort_stalled_connections(self, timeout_s: float) -> None:
        """Aborts each connection whose client has read nothing for `timeout_s`. Runs until it is cancelled.

        uvicorn gives a write no deadline, and even closing a connection waits for the client to read.
        """
        previous: dict[asyncio.Transport, _WriteProgress] = {}
        while True:
            await asyncio.sleep(_STALL_POLL_S)
            now = time.monotonic()
            current = {}
            for connection in list(self.server_state.connections):
                transport = connection.transport
                unsent_bytes = transport.get_write_buffer_size()
                if not unsent_bytes:
                    continue

                progress = previous.get(transport)
                if progress is None or progress.unsent_bytes != unsent_bytes:
                    progress = _WriteProgress(unsent_bytes, now)
                current[transport] = progress
                if now - progress.changed_at > timeout_s:
                    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                    transport.abort()
            previous = current
