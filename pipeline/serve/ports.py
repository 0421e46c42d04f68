"""Where a server listens, and who may use it. Both are settled before anything is built or loaded."""

import errno
import hmac
import os
import socket

from pipeline.config.schema import ServeSettings
from pipeline.errors import Problem, ProblemCollector, Refused

API_KEY = "PIPELINE_API_KEY"


def take_api_key() -> str | None:
    """Removed from the environment, so that no rank, job script or log can come by it."""
    key = os.environ.pop(API_KEY, "").strip()
    if not all("!" <= character <= "~" for character in key):
        raise Refused(f"{API_KEY} has a space or a character that is not ASCII, which no header can carry. Change it.")
    return key or None


def carries_key(authorization: str, key: str) -> bool:
    """Returns whether the value of an `Authorization` header is `Bearer KEY`."""
    scheme, _, offered = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), key.encode())


def port_numbers(settings: ServeSettings) -> dict[str, int]:
    """By the name of their setting."""
    ports = {"port": settings.port}
    if settings.name == "triton":
        following = (settings.port + 1) % 65536 if settings.port else 0
        ports["grpc_port"] = following if settings.grpc_port == "auto" else settings.grpc_port
        if settings.metrics_port is not None:
            ports["metrics_port"] = settings.metrics_port
    return ports


def url(host: str, port: int, scheme: str = "http://") -> str:
    return f"{scheme}[{host}]:{port}" if ":" in host else f"{scheme}{host}:{port}"


class ReservedPorts:
    """Holds the server's ports while the engine loads. Until then, a connection to them is refused."""

    def __init__(self, settings: ServeSettings, api_key: str | None) -> None:
        if settings.needs_key and not api_key:
            cause, fix = "lets other machines in, and there is no API key", {"serve.allow_unauthenticated": True}
            raise Refused(Problem(cause, [fix], f"Set {API_KEY} in the environment", "serve.host", settings.host))
        self._held: dict[str, socket.socket] = {}
        problems = ProblemCollector()
        for name, number in port_numbers(settings).items():
            with problems.gather():
                self._held[name] = _bound(settings.host, name, number)
        try:
            problems.check()
        except Refused:
            self.close()
            raise
        self.host: str = self._held["port"].getsockname()[0]
        self.numbers: dict[str, int] = {name: held.getsockname()[1] for name, held in self._held.items()}

    def listener(self) -> socket.socket:
        listener = self._held["port"]
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that a restart need not wait
        return listener

    def close(self) -> None:
        for held in self._held.values():
            held.close()


def _bound(host: str, name: str, port: int) -> socket.socket:
    try:
        held = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        try:
            try:
                held.bind((host, port))
            except OSError:  # perhaps only the last server's closed connections; this way would not keep others out
                held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                held.bind((host, port))
        except BaseException:
            held.close()
            raise
    except (OSError, TypeError) as error:  # TypeError: a name that no host can have
        if (code := getattr(error, "errno", None)) in (errno.EADDRINUSE, errno.EACCES):
            cause = "is in use" if code == errno.EADDRINUSE else "needs privileges"
            problem = Problem(f"{cause} on {host}", (), "Give another, or 0 for any free one", f"serve.{name}", port)
        else:
            problem = Problem(
                "is not an address of this machine", [{"serve.host": "127.0.0.1"}], "", "serve.host", host
            )
        raise Refused(problem) from None
    return held
