"""A proxy that listens in Triton's place, and checks each request's API key or, without one, its `Host` and `Origin`.

Triton reads a key only from its command line, where `ps` would show it. So Triton gets no key, and listens on Unix
sockets in a folder that only this user can enter.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path

from pipeline.config.schema import ServeSettings
from pipeline.guard.access import OriginGuard, foreign_site_message, has_api_key
from pipeline.serve.ports import format_address

# Triton names its HTTP socket by the address alone, and its gRPC socket "ADDRESS:PORT".
HTTP_SOCKET = "http"
GRPC_ADDRESS = "grpc"
TRITON_UNAVAILABLE = HTTPStatus.BAD_GATEWAY  # Triton itself never answers with this status

_HEALTH_REQUEST_LINE = re.compile(r"GET /v2/(health/(live|ready)|models/[\w-]+(/versions/\d+)?/ready) HTTP/1\.[01]")
_REQUEST_LINE = re.compile(r"[A-Z]+ [!-~]+ HTTP/1\.[01]")
_HEADER_LINE = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\r\n\0]*)", re.ASCII)
_CONTENT_LENGTH = re.compile(r"[0-9]{1,18}")
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]{1,15}(?=[;\r])")
_UNREPEATABLE_HEADERS = ("authorization", "host", "origin", "content-length", "transfer-encoding")
_BLOCK_BYTES = 2**16
_LISTEN_BACKLOG = 1024
_LINGER_S = 2  # time for a client to finish sending a refused request, or to read the end of a response

# A function that copies what a client sends to Triton.
_Forwarder = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class _GatewayError(Exception):
    """A request that the gateway answers itself, with an error in Triton's format, and does not forward."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        body = json.dumps({"error": message})
        self.response = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\n"
            "Content-Type: application/json\r\n"
            "Connection: close\r\n"
            f"Content-Length: {len(body)}\r\n"
            f"\r\n{body}"
        ).encode()


@dataclass(frozen=True)
class _RequestHead:
    """The request line and the headers of an HTTP request."""

    request_line: str
    headers: dict[str, str]  # each header's value, by its name in lower case

    @property
    def is_chunked(self) -> bool:
        """Returns whether the body is chunked. `_parse_head` refuses every other transfer encoding."""
        return "transfer-encoding" in self.headers

    @property
    def content_length(self) -> int:
        return int(self.headers.get("content-length", "0"))

    @property
    def is_health_check(self) -> bool:
        """Returns whether this is a health route with no body. A body could hide a second request."""
        has_body = self.is_chunked or self.content_length
        return bool(_HEALTH_REQUEST_LINE.fullmatch(self.request_line)) and not has_body


class Gateway:
    """Forwards the HTTP and gRPC ports to Triton's sockets in `socket_dir`."""

    def __init__(self, settings: ServeSettings, api_key: str | None, socket_dir: Path) -> None:
        self._api_key = api_key
        self._origin_guard = OriginGuard(settings)
        self._socket_dir = socket_dir
        self._listeners = AsyncExitStack()
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self, host: str, ports: Mapping[str, int]) -> None:
        """Starts listening on `ports["port"]` and `ports["grpc_port"]`."""
        await self._listen(host, ports["port"], self._socket_dir / HTTP_SOCKET, self._forward_allowed_requests)

        grpc_port = ports["grpc_port"]
        grpc_socket = self._socket_dir / f"{GRPC_ADDRESS}:{grpc_port}"
        if self._api_key:
            from pipeline.serve.triton.grpc_gateway import run_grpc_gateway

            grpc_gateway = run_grpc_gateway(format_address(host, grpc_port), grpc_socket, self._api_key)
            await self._listeners.enter_async_context(grpc_gateway)
        else:  # no web page can speak gRPC, so there is nothing to check
            await self._listen(host, grpc_port, grpc_socket, _copy_until_eof)

    async def close(self) -> None:
        """Stops listening, and waits briefly for the open connections. Call this after Triton has exited."""
        await self._listeners.aclose()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_LINGER_S)

    async def _listen(self, host: str, port: int, triton_socket: Path, forward: _Forwarder) -> None:
        """Listens on a port, and connects each client to one of Triton's sockets through `forward`."""
        on_connect = partial(self._start_connection, triton_socket, forward)
        server = await asyncio.start_server(on_connect, host, port, backlog=_LISTEN_BACKLOG)
        self._listeners.callback(server.close)

    def _start_connection(
        self, triton_socket: Path, forward: _Forwarder, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Handles a new connection in a task that `close` can wait for."""
        task = asyncio.create_task(_handle_client(reader, writer, triton_socket, forward))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _forward_allowed_requests(self, client: asyncio.StreamReader, triton: asyncio.StreamWriter) -> None:
        """Checks and forwards every request of a connection, since a proxy may send several clients' over one."""
        while True:
            raw_head = await client.readuntil(b"\r\n\r\n")
            head = _parse_head(raw_head.decode("latin-1"))
            self._check_allowed(head)
            triton.write(raw_head)
            if head.is_chunked:
                await _copy_chunks(client, triton)
            else:
                await _copy_exactly(client, triton, head.content_length)

    def _check_allowed(self, head: _RequestHead) -> None:
        """Raises a 403 if the request lacks the API key or, without a key, comes from a web page.

        A health check is always allowed.
        """
        if head.is_health_check:
            return
        if self._api_key:
            if not has_api_key(head.headers.get("authorization", ""), self._api_key):
                raise _GatewayError(HTTPStatus.FORBIDDEN, "This API is restricted. Send `Authorization: Bearer KEY`.")
            return

        foreign_header = self._origin_guard.find_foreign_header(head.headers.get("host"), head.headers.get("origin"))
        if foreign_header:
            raise _GatewayError(HTTPStatus.FORBIDDEN, foreign_site_message(foreign_header))


def _parse_head(text: str) -> _RequestHead:
    """Returns a request's head. Raises a 400 for anything that Triton might parse differently (request smuggling)."""
    malformed = _GatewayError(HTTPStatus.BAD_REQUEST, "The request is not valid HTTP/1.1.")
    request_line, *header_lines = text.removesuffix("\r\n\r\n").split("\r\n")
    if not _REQUEST_LINE.fullmatch(request_line):
        raise malformed

    headers: dict[str, str] = {}
    for line in header_lines:
        match = _HEADER_LINE.fullmatch(line)
        if not match:
            raise malformed
        name = match[1].lower()
        if name in headers and name in _UNREPEATABLE_HEADERS:
            raise malformed
        headers[name] = match[2].strip(" \t")

    if not _CONTENT_LENGTH.fullmatch(headers.get("content-length", "0")):
        raise malformed
    encoding = headers.get("transfer-encoding")
    if encoding is not None and (encoding.lower() != "chunked" or "content-length" in headers):
        raise malformed
    return _RequestHead(request_line, headers)


async def _handle_client(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, triton_socket: Path, forward: _Forwarder
) -> None:
    """Proxies a client's connection to Triton, sends the gateway's own error if there is one, and closes it."""
    try:
        await _proxy(reader, writer, triton_socket, forward)
    except _GatewayError as error:
        writer.write(error.response)
        # Closing with unread data would reset the connection, and the client might lose the response.
        with suppress(OSError, TimeoutError):
            writer.write_eof()
            async with asyncio.timeout(_LINGER_S):
                while await reader.read(_BLOCK_BYTES):
                    pass
    except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        pass  # one side has left, or a request's head is larger than any real one
    finally:
        writer.close()


async def _proxy(
    client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter, triton_socket: Path, forward: _Forwarder
) -> None:
    """Copies in both directions until either side closes. Closing Triton's side tells it that the client has left."""
    try:
        triton_reader, triton_writer = await asyncio.open_unix_connection(triton_socket)
    except OSError:
        raise _GatewayError(TRITON_UNAVAILABLE, "Triton is starting or has stopped.") from None

    directions = [
        asyncio.ensure_future(forward(client_reader, triton_writer)),
        asyncio.ensure_future(_copy_until_eof(triton_reader, client_writer)),
    ]
    try:
        done, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        triton_writer.close()
        for direction in directions:
            direction.cancel()
        await asyncio.gather(*directions, return_exceptions=True)
    done.pop().result()


async def _copy_until_eof(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while block := await reader.read(_BLOCK_BYTES):
        writer.write(block)
        await writer.drain()


async def _copy_exactly(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, num_bytes: int) -> None:
    for start in range(0, num_bytes, _BLOCK_BYTES):
        writer.write(await reader.readexactly(min(_BLOCK_BYTES, num_bytes - start)))
        await writer.drain()
    await writer.drain()


async def _copy_chunks(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copies a chunked body. It writes the framing itself, so that no extension or trailer reaches Triton.

    Raises a 400 if a chunk has no size.
    """
    while True:
        size_line = await reader.readuntil(b"\r\n")
        match = _CHUNK_SIZE.match(size_line)
        if not match:
            raise _GatewayError(HTTPStatus.BAD_REQUEST, "A chunk of the request has no size.")

        num_bytes = int(match[0], 16)
        writer.write(b"%x\r\n" % num_bytes)
        await _copy_exactly(reader, writer, num_bytes)
        while await reader.readuntil(b"\r\n") != b"\r\n":
            pass
        writer.write(b"\r\n")
        if num_bytes == 0:
            return
