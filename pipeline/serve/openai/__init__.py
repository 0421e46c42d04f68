"""The OpenAI-style server, run by uvicorn in the driver's event loop."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import uvicorn

from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed
from pipeline.serve.address import Ports, url
from pipeline.serve.openai.app import Endpoint
from pipeline.serve.service import Service

_LAST_WORDS_S = 2.0  # for clients to be told of a failure


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the driver's to handle, since it has ranks to stop as well."""
        yield


class OpenAIFront:
    def __init__(self, service: Service, settings: ServeSettings, source: str, ports: Ports, key: str | None) -> None:
        self._endpoint, self._ports = Endpoint(service, settings, source, key), ports
        config = uvicorn.Config(self._endpoint, lifespan="off", ws="none", log_level="error", access_log=False)
        self._server = _Server(config)

    async def start(self) -> Mapping[str, str]:
        self._serving = asyncio.create_task(self._server.serve([self._ports.listener()]))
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
