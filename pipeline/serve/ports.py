"""Reserves a server's ports before anything is built or loaded, so that a port in use is reported at once."""

import errno
import socket

from pipeline.config.schema import ServeSettings
from pipeline.errors import Problem, ProblemCollector, Refused
from pipeline.guard.access import API_KEY_VARIABLE

_NUM_PORTS = 2**16


def configured_ports(settings: ServeSettings) -> dict[str, int]:
    """Returns the ports that the server listens on, by the name of their setting. Port 0 means any free port.

    The keys are `port` and, for Triton, `grpc_port` and an optional `metrics_port`.
    """
    ports = {"port": settings.port}
    if settings.name != "triton":
        return ports

    if settings.grpc_port != "auto":
        ports["grpc_port"] = settings.grpc_port
    elif settings.port:
        ports["grpc_port"] = (settings.port + 1) % _NUM_PORTS
    else:
        ports["grpc_port"] = 0
    if settings.metrics_port is not None:
        ports["metrics_port"] = settings.metrics_port
    return ports


def format_address(host: str, port: int) -> str:
    """Returns `host:port`, with brackets around an IPv6 host."""
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


class ReservedPorts:
    """Keeps the server's ports bound while the engine loads. Connections are refused until the server listens."""

    def __init__(self, settings: ServeSettings, api_key: str | None) -> None:
        """Binds the ports. Raises Refused if one is unavailable, or if other machines could connect without a key."""
        if settings.needs_key and not api_key:
            raise Refused(
                Problem(
                    "accepts connections from other machines, and there is no API key",
                    fixes=[{"serve.allow_unauthenticated": True}],
                    advice=f"Set {API_KEY_VARIABLE} in the environment",
                    key="serve.host",
                    value=settings.host,
                )
            )

        self._sockets: dict[str, socket.socket] = {}
        problems = ProblemCollector()
        for name, port in configured_ports(settings).items():
            try:
                self._sockets[name] = _bind(settings.host, port)
            except (OSError, TypeError) as error:  # TypeError means a name that no host can have
                problems.add(_bind_problem(error, settings.host, f"serve.{name}", port))
        try:
            problems.check()
        except Refused:
            self.close()
            raise

        self.host: str = self._sockets["port"].getsockname()[0]
        # The bound port numbers, under the keys of `configured_ports`.
        self.numbers: dict[str, int] = {name: sock.getsockname()[1] for name, sock in self._sockets.items()}

    def http_socket(self) -> socket.socket:
        """Returns the bound socket of `serve.port`, for the HTTP server to listen on."""
        sock = self._sockets["port"]
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that a restart need not wait for TIME_WAIT
        return sock

    def close(self) -> None:
        """Releases the ports. `host` and `numbers` stay readable."""
        for sock in self._sockets.values():
            sock.close()


def _bind(host: str, port: int) -> socket.socket:
    """Returns a TCP socket that is bound to the address but is not listening."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = socket.socket(family, proto=socket.IPPROTO_TCP)
    try:
        try:
            sock.bind((host, port))
        except OSError:
            # The port may be held only by the previous server's closed connections. SO_REUSEADDR is not the first
            # choice, because it would let another process bind the port too.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((host, port))
    except BaseException:
        sock.close()
        raise
    return sock


def _bind_problem(error: Exception, host: str, key: str, port: int) -> Problem:
    """Returns the problem, with the port or with the host, that explains a failed bind."""
    causes = {errno.EADDRINUSE: "is in use", errno.EACCES: "needs privileges"}
    if isinstance(error, OSError) and error.errno in causes:
        advice = "Give another port, or 0 for any free port"
        return Problem(f"{causes[error.errno]} on {host}", advice=advice, key=key, value=port)
    return Problem("is not an address of this machine", [{"serve.host": "127.0.0.1"}], key="serve.host", value=host)
