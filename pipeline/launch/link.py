"""Authenticated connections between the driver and its ranks. Only what was signed with the job's key is unpickled.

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

_NONCE_BYTES = 16
_SIGNATURE_BYTES = 32
_HANDSHAKE_BYTES = _NONCE_BYTES + _SIGNATURE_BYTES
_MAX_UNAUTHENTICATED_CONNECTIONS = 256
_CONNECT_TIMEOUT_S = 30
# A host that loses power closes no connection. The keepalive options end it after a minute of silence.
_TCP_OPTIONS = {socket.TCP_KEEPIDLE: 20, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 4, socket.TCP_NODELAY: 1}


def _hmac(key: bytes, *parts: bytes | memoryview) -> bytes:
    state = hmac.new(key, digestmod="sha256")
    for part in parts:
        state.update(part)
    return state.digest()


def _message_keys(base_key: bytes) -> Iterator[bytes]:
    """Yields a different key for each message in turn."""
    for index in count():
        yield base_key + index.to_bytes(8)


def _dump_signed(key: bytes, message: Any) -> bytes:
    """Returns a message's signature, followed by its pickle."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _hmac(key, data) + data


def _load_signed(key: bytes, signed: bytes | memoryview) -> Any:
    """Returns the message that `_dump_signed` was given. Raises ConnectionError if its signature is wrong."""
    view = memoryview(signed)
    signature = view[:_SIGNATURE_BYTES]
    data = view[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, _hmac(key, data)):
        raise ConnectionError("a message did not have the job's signature")
    return pickle.loads(data)


class Link(Connection):
    """A connection that signs each message with a key of its own, so none can be replayed, reordered or sent back."""

    def __init__(self, sock: socket.socket, key: bytes, nonce: bytes, *, driver: bool) -> None:
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                sock.setsockopt(socket.IPPROTO_TCP, option, value)
        super().__init__(os.dup(sock.fileno()))
        self.socket = sock

        keys_to_rank = _message_keys(_hmac(key, b"down", nonce))
        keys_to_driver = _message_keys(_hmac(key, b"up", nonce))
        self._send_keys = keys_to_rank if driver else keys_to_driver
        self._receive_keys = keys_to_driver if driver else keys_to_rank

    def send(self, obj: Any) -> None:
        self.send_bytes(_dump_signed(next(self._send_keys), obj))

    def recv(self) -> Any:
        """Returns the next message. Raises ConnectionError if its signature is wrong."""
        return _load_signed(next(self._receive_keys), self.recv_bytes())

    def shutdown(self) -> None:
        """Ends the connection in both directions. Unlike `close`, this also wakes a thread that is sending."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        super().close()


class Rendezvous:
    """The driver's listening socket: an abstract Unix socket, or a TCP port if some ranks are on other hosts."""

    def __init__(self, tcp_address: tuple[str, str] | None) -> None:
        """Starts listening. `tcp_address` is the address to bind, and the name that other hosts know it by."""
        self.key = secrets.token_hex(32)
        self.unauthenticated: dict[socket.socket, bytes] = {}  # what has come of each connection's handshake
        self._used_nonces: set[bytes] = set()

        if tcp_address:
            listen_address, public_name = tcp_address
            self.socket = socket.create_server((listen_address, 0), backlog=socket.SOMAXCONN)
            port = self.socket.getsockname()[1]
            self.address = f"{public_name}:{port}"
        else:
            self.address = f"@pipeline-{secrets.token_hex(8)}"
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.bind(self.address.replace("@", "\0"))
            self.socket.listen(socket.SOMAXCONN)

    def accept(self) -> socket.socket:
        """Returns a new connection, which has yet to pass `authenticate`. If too many wait, shuts the oldest down."""
        if len(self.unauthenticated) >= _MAX_UNAUTHENTICATED_CONNECTIONS:
            oldest = next(iter(self.unauthenticated))
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)  # `authenticate` then finds it closed
        connection, _ = self.socket.accept()
        self.unauthenticated[connection] = b""
        return connection

    def authenticate(self, connection: socket.socket) -> Link | None:
        """Reads a handshake without blocking. Returns the link once the handshake is complete, and None until then.

        Raises OSError if the peer is not a rank of this job.
        """
        handshake = self.unauthenticated.pop(connection)
        received = connection.recv(_HANDSHAKE_BYTES - len(handshake), socket.MSG_DONTWAIT)
        handshake += received
        if received and len(handshake) < _HANDSHAKE_BYTES:
            self.unauthenticated[connection] = handshake
            return None

        key = self.key.encode()
        nonce = handshake[:_NONCE_BYTES]
        signature = handshake[_NONCE_BYTES:]
        if nonce in self._used_nonces or not hmac.compare_digest(signature, _hmac(key, b"hello", nonce)):
            raise ConnectionError("not a rank of this job")
        self._used_nonces.add(nonce)
        return Link(connection, key, nonce, driver=True)

    def close(self) -> None:
        """Stops listening, and closes the connections that have not authenticated."""
        for sock in (self.socket, *self.unauthenticated):
            sock.close()
        self.unauthenticated.clear()


@cache
def _job_key() -> bytes:
    """Returns the job's key, and removes it from the environment so that nothing the rank starts or prints shows it."""
    return os.environ.pop(KEY_VARIABLE).encode()


def connect(address: str) -> Link:
    """Returns a rank's new link to the driver's rendezvous, after sending the handshake. Raises OSError on failure."""
    if address.startswith("@"):
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(address.replace("@", "\0"))
    else:
        host, _, port = address.rpartition(":")
        sock = socket.create_connection((host, int(port)), timeout=_CONNECT_TIMEOUT_S)

    nonce = secrets.token_bytes(_NONCE_BYTES)
    sock.sendall(nonce + _hmac(_job_key(), b"hello", nonce))
    return Link(sock, _job_key(), nonce, driver=False)


def sign_mpi_pickles() -> None:
    """Makes mpi4py sign and verify the objects that ranks exchange, since MPI does not authenticate its connections."""
    from mpi4py import MPI

    key = _hmac(_job_key(), b"mpi")
    MPI.pickle.__init__(  # type: ignore[misc]
        lambda message: _dump_signed(key, message),
        lambda data: _load_signed(key, data),
    )
