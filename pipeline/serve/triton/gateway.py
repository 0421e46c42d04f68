"""Listens in Triton's place, and checks each request's API key, or without one its `Host` and `Origin`.

Triton reads a key only from its command line, where `ps` shows it. So it gets none, and listens on Unix sockets in a
folder that only this user can enter.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from pipeline.config.schema import ServeSettings
from pipeline.serve.auth import OriginGuard, foreign_site_message
from pipeline.serve.ports import carries_key, url

# Triton names its gRPC socket "ADDRESS:PORT", and its HTTP socket by the address alone.
HTTP_SOCKET, GRPC_ADDRESS = "http", "grpc"
UNAVAILABLE = HTTPStatus.BAD_GATEWAY  # which Triton itself never answers
_HEALTH = re.compile(r"GET /v2/(health/(live|ready)|models/[\w-]+(/versions/\d+)?/ready) HTTP/1\.[01]")
_REQUEST_LINE = re.compile(r"[A-Z]+ [!-~]+ HTTP/1\.[01]")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\r\n\0]*)", re.ASCII)
_READ_ONCE = ("authorization", "host", "origin", "content-length", "transfer-encoding")
_BLOCK = 2**16
_LINGER_S = 2  # for a client to finish sending a refused request, or to read the last of an answer

_Forward = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class _Rejected(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        body = json.dumps({"error": message})
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\nConnection: close"
        self.response = f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@dataclass(frozen=True)
class _Head:
    request_line: str
    headers: dict[str, str]  # by lower-case name

    @property
    def is_chunked(self) -> bool:
        return "transfer-encoding" in self.headers

    @property
    def body_length(self) -> int:
        return int(self.headers.get("content-length", "0"))


class Gateway:
    def __init__(self, settings: ServeSettings, key: str | None, sockets: Path) -> None:
        self._key, self._origins, self._sockets = key, OriginGuard(settings), sockets
        self._listeners = AsyncExitStack()
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self, host: str, ports: Mapping[str, int]) -> None:
        await self._listen(host, ports["port"], self._sockets / HTTP_SOCKET, self._forward_checked)
        grpc_socket = self._sockets / f"{GRPC_ADDRESS}:{ports['grpc_port']}"
        if self._key:
            from pipeline.serve.triton.grpc_gateway import checking_keys

            address = url(host, ports["grpc_port"], scheme="")
            await self._listeners.enter_async_context(checking_keys(address, grpc_socket, self._has_key))
        else:  # no web page can speak gRPC, so there is nothing to check
            await self._listen(host, ports["grpc_port"], grpc_socket, _copy)

    async def close(self) -> None:
        """Call it once Triton has exited."""
        await self._listeners.aclose()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_LINGER_S)

    async def _listen(self, host: str, port: int, socket: Path, forward: _Forward) -> None:
        def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(_attend(reader, writer, socket, forward))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

        server = await asyncio.start_server(connected, host, port, backlog=1024)
        self._listeners.callback(server.close)

    def _has_key(self, authorization: str) -> bool:
        return carries_key(authorization, str(self._key))

    async def _forward_checked(self, client: asyncio.StreamReader, triton: asyncio.StreamWriter) -> None:
        """Checks every request of a connection, since a proxy may send those of several clients over one."""
        while True:
            raw = await client.readuntil(b"\r\n\r\n")
            head = _parse_head(raw.decode("latin-1"))
            self._check(head)
            triton.write(raw)
            if head.is_chunked:
                await _copy_chunks(client, triton)
            else:
                await _copy_exactly(client, triton, head.body_length)

    def _check(self, head: _Head) -> None:
        if _HEALTH.fullmatch(head.request_line) and not (head.is_chunked or head.body_length):
            return
        if self._key:
            if not self._has_key(head.headers.get("authorization", "")):
                raise _Rejected(HTTPStatus.FORBIDDEN, "This API is restricted. Send `Authorization: Bearer KEY`.")
        elif header := self._origins.foreign_header(head.headers.get("host"), head.headers.get("origin")):
            raise _Rejected(HTTPStatus.FORBIDDEN, foreign_site_message(header))


def _parse_head(text: str) -> _Head:
    """Refuses whatever Triton might read in another way, so that no request can hide inside another."""
    malformed = _Rejected(HTTPStatus.BAD_REQUEST, "The request is not valid HTTP/1.1.")
    request_line, *lines = text.removesuffix("\r\n\r\n").split("\r\n")
    if not _REQUEST_LINE.fullmatch(request_line):
        raise malformed
    headers: dict[str, str] = {}
    for line in lines:
        header = _HEADER.fullmatch(line)
        if not header:
            raise malformed
        name = header[1].lower()
        if name in headers and name in _READ_ONCE:
            raise malformed
        headers[name] = header[2].strip(" \t")
    if not re.fullmatch(r"[0-9]{1,18}", headers.get("content-length", "0")):
        raise malformed
    encoding = headers.get("transfer-encoding")
    if encoding is not None and (encoding.lower() != "chunked" or "content-length" in headers):
        raise malformed
    return _Head(request_line, headers)


async def _attend(reader: asyncio.StreamReader, client: asyncio.StreamWriter, socket: Path, forward: _Forward) -> None:
    try:
        await _relay(reader, client, socket, forward)
    except _Rejected as rejected:
        client.write(rejected.response)
        # Closing with unread data would reset the connection, and the client might lose the response.
        with suppress(OSError, TimeoutError):
            client.write_eof()
            async with asyncio.timeout(_LINGER_S):
                while await reader.read(_BLOCK):
                    pass
    except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        pass  # either side has left, or a head is larger than any real one
    finally:
        client.close()


async def _relay(reader: asyncio.StreamReader, client: asyncio.StreamWriter, socket: Path, forward: _Forward) -> None:
    """Returns when either side closes, and then closes Triton's, which is how Triton learns that a client has left."""
    try:
        answers, triton = await asyncio.open_unix_connection(socket)
    except OSError:
        raise _Rejected(UNAVAILABLE, "Triton is starting or has stopped.") from None
    directions = [asyncio.ensure_future(forward(reader, triton)), asyncio.ensure_future(_copy(answers, client))]
    try:
        done, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        triton.close()
        for direction in directions:
            direction.cancel()
        await asyncio.gather(*directions, return_exceptions=True)
    done.pop().result()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while block := await reader.read(_BLOCK):
        writer.write(block)
        await writer.drain()


async def _copy_exactly(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, length: int) -> None:
    for start in range(0, length, _BLOCK):
        writer.write(await reader.readexactly(min(_BLOCK, length - start)))
        await writer.drain()
    await writer.drain()


async def _copy_chunks(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Writes the framing itself, without extensions or trailers."""
    while True:
        size = re.match(rb"[0-9a-fA-F]{1,15}(?=[;\r])", await reader.readuntil(b"\r\n"))
        if not size:
            raise _Rejected(HTTPStatus.BAD_REQUEST, "A chunk of the request has no size.")
        length = int(size[0], 16)
        writer.write(b"%x\r\n" % length)
        await _copy_exactly(reader, writer, length)
        while await reader.readuntil(b"\r\n") != b"\r\n":
            pass
        writer.write(b"\r\n")
        if not length:
            return
