"""Connections between the driver and its ranks. Nothing is unpickled unless a holder of the job's key signed it.

The key is made for each job, and reaches the ranks through their environment alone. Messages are not encrypted.
"""

import hmac
import os
import pickle
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

KEY_VARIABLE = "PIPELINE_JOB_KEY"
_NONCE, _TAG = 16, 32  # bytes
_MOST_STRANGERS = 256  # connections that have yet to show the key


def _tag(key: bytes, *parts: bytes | memoryview) -> bytes:
    state = hmac.new(key, digestmod="sha256")
    for part in parts:
        state.update(part)
    return state.digest()


def _keys(base: bytes) -> Iterator[bytes]:
    return (base + number.to_bytes(8) for number in count())


def _signed(key: bytes, message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _tag(key, data) + data


def _verified(key: bytes, signed: bytes | memoryview) -> Any:
    view = memoryview(signed)
    if not hmac.compare_digest(view[:_TAG], _tag(key, view[_TAG:])):
        raise ConnectionError("a message did not bear the job's signature")
    return pickle.loads(view[_TAG:])


class Link(Connection):
    """Each message has a key of its own, so none can be repeated, reordered or sent back."""

    def __init__(self, connected: socket.socket, key: bytes, nonce: bytes, *, driver: bool) -> None:
        connected.setblocking(True)
        if connected.family != socket.AF_UNIX:
            # A host that loses power closes nothing. These end the connection after a minute of silence.
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            tcp = {socket.TCP_KEEPIDLE: 20, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 4, socket.TCP_NODELAY: 1}
            for option, value in tcp.items():
                connected.setsockopt(socket.IPPROTO_TCP, option, value)
        super().__init__(os.dup(connected.fileno()))
        self.socket = connected
        down, up = _keys(_tag(key, b"down", nonce)), _keys(_tag(key, b"up", nonce))
        self._sending, self._receiving = (down, up) if driver else (up, down)

    def send(self, obj: Any) -> None:
        self.send_bytes(_signed(next(self._sending), obj))

    def recv(self) -> Any:
        return _verified(next(self._receiving), self.recv_bytes())

    def hang_up(self) -> None:
        """Unlike `close`, it also wakes a thread that is sending."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        super().close()


class Rendezvous:
    """Where the ranks find the driver: an abstract Unix socket, or a TCP port where some are on other hosts."""

    def __init__(self, route: tuple[str, str] | None) -> None:
        """`route` is the address to listen on, and the name by which the other hosts know it."""
        self.key = secrets.token_hex(32)
        self.strangers: dict[socket.socket, bytes] = {}  # with as much of their greeting as has come
        self._nonces: set[bytes] = set()
        if route:
            self.socket = socket.create_server((route[0], 0), backlog=socket.SOMAXCONN)
            self.address = f"{route[1]}:{self.socket.getsockname()[1]}"
        else:
            self.address = f"@pipeline-{secrets.token_hex(8)}"
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.bind(self.address.replace("@", "\0"))
            self.socket.listen(socket.SOMAXCONN)

    def accept(self) -> socket.socket:
        if len(self.strangers) >= _MOST_STRANGERS:
            with suppress(OSError):  # `admit` then finds it closed
                next(iter(self.strangers)).shutdown(socket.SHUT_RDWR)
        stranger = self.socket.accept()[0]
        self.strangers[stranger] = b""
        return stranger

    def admit(self, stranger: socket.socket) -> Link | None:
        """Reads what has arrived, and never waits. Raises OSError for anything but a greeting from a rank."""
        greeting = self.strangers.pop(stranger)
        greeting += (more := stranger.recv(_NONCE + _TAG - len(greeting), socket.MSG_DONTWAIT))
        if more and len(greeting) < _NONCE + _TAG:
            self.strangers[stranger] = greeting
            return None
        nonce, key = greeting[:_NONCE], self.key.encode()
        if nonce in self._nonces or not hmac.compare_digest(greeting[_NONCE:], _tag(key, b"hello", nonce)):
            raise ConnectionError("not a rank of this job")
        self._nonces.add(nonce)
        return Link(stranger, key, nonce, driver=True)

    def close(self) -> None:
        for open_socket in (self.socket, *self.strangers):
            open_socket.close()
        self.strangers.clear()


@cache
def _job_key() -> bytes:
    return os.environ.pop(KEY_VARIABLE).encode()  # so that nothing the rank starts or prints can show it


def connect(address: str) -> Link:
    if address.startswith("@"):
        connected = socket.socket(socket.AF_UNIX)
        connected.connect(address.replace("@", "\0"))
    else:
        host, _, port = address.rpartition(":")
        connected = socket.create_connection((host, int(port)), timeout=30)
    nonce = secrets.token_bytes(_NONCE)
    connected.sendall(nonce + _tag(_job_key(), b"hello", nonce))
    return Link(connected, _job_key(), nonce, driver=False)


def sign_mpi_pickles() -> None:
    """MPI does not authenticate its own connections, and ranks broadcast Python objects over them."""
    from mpi4py import MPI

    key = _tag(_job_key(), b"mpi")
    MPI.pickle.__init__(lambda message: _signed(key, message), lambda data: _verified(key, data))  # type: ignore[misc]
