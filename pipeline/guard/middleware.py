"""The ASGI middleware that `vllm serve --middleware` loads.

vLLM's own --api-key covers only some prefixes of paths. It leaves /invocations open, which generates, and /tokenize,
/metrics and others. Here every route but /health is closed, including any that a later release adds.
"""

import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .access import API_KEY_VARIABLE, WRONG_KEY_MESSAGE, OriginGuard, foreign_site_message, has_api_key, is_loopback
from .defaults import ROUTES, with_defaults
from .settings import GuardSettings, read_settings

_Scope = dict[str, Any]
_Event = dict[str, Any]
_Receive = Callable[[], Awaitable[_Event]]
_Send = Callable[[_Event], Awaitable[None]]
_App = Callable[[_Scope, _Receive, _Send], Awaitable[None]]

_LENGTH_HEADERS = (b"content-length", b"transfer-encoding")
_POLICY_VIOLATION = 1008  # a WebSocket's close code


class _Denied(Exception):
    """A request that does not reach the server."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Guard:
    """Checks each request's key or origin and its size, and adds the server's defaults to those that generate."""

    def __init__(self, app: _App, settings: GuardSettings | None = None) -> None:
        self._app = app
        self._settings = settings or read_settings(Path(__file__).parents[1])
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()

    async def __call__(self, scope: _Scope, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            await self._app(scope, receive, send)
            return
        try:
            self._check_client(scope)
            if scope.get("method") == "POST":
                scope, receive = await self._prepare_body(scope, receive)
        except _Denied as denial:
            await _send_denial(denial, scope, send)
        else:
            await self._app(scope, receive, send)

    def _check_client(self, scope: _Scope) -> None:
        """Raises _Denied if the client may not use the server."""
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if self._api_key:
            if not has_api_key(headers.get("authorization", ""), self._api_key):
                raise _Denied(401, "invalid_api_key", WRONG_KEY_MESSAGE)
            return

        # The connection's own address counts, since a flag can move the server from the host in the settings.
        settings = self._settings
        address, port = scope.get("server") or ("", None)
        if port is not None and not is_loopback(address):
            if not settings.allow_unauthenticated:
                message = f"This server answers only on loopback, since it was started without {API_KEY_VARIABLE}."
                raise _Denied(401, "invalid_api_key", message)
            settings = replace(settings, host=address, allowed_hosts=(settings.host, *settings.allowed_hosts))

        foreign_header = OriginGuard(settings).find_foreign_header(headers.get("host"), headers.get("origin"))
        if foreign_header:
            raise _Denied(403, "foreign_origin", foreign_site_message(foreign_header))

    async def _prepare_body(self, scope: _Scope, receive: _Receive) -> tuple[_Scope, _Receive]:
        """Returns the scope and the `receive` of the request with its defaults. Raises _Denied if it is too large."""
        route = next((route for route in ROUTES if scope["path"].endswith(route)), None)  # after any --root-path
        if not route and self._settings.max_body_bytes is None:
            return scope, receive

        body = await _read_body(receive, self._settings.max_body_bytes)
        if route:
            body = self._add_defaults(body, route)
        headers = [(name, value) for name, value in scope["headers"] if name not in _LENGTH_HEADERS]
        headers.append((b"content-length", b"%d" % len(body)))
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> _Event:
            if unread:
                return unread.pop()
            return await receive()  # vLLM cancels a request when this reports that the client has left

        return scope | {"headers": headers}, replay

    def _add_defaults(self, body: bytes, route: str) -> bytes:
        """Returns the body with the server's defaults. Anything but a JSON object is left for vLLM to refuse."""
        try:
            fields = json.loads(body)
            if isinstance(fields, dict):
                return json.dumps(with_defaults(fields, route, self._settings)).encode()
        except (ValueError, RecursionError):
            pass
        return body


async def _read_body(receive: _Receive, max_bytes: int | None) -> bytes:
    """Returns a request's whole body. Raises _Denied if it exceeds `max_bytes`, or if the client leaves first."""
    body = bytearray()
    while True:
        event = await receive()
        if event["type"] == "http.disconnect":
            raise _Denied(400, "invalid_value", "The request ended early.")
        body += event.get("body", b"")
        if max_bytes is not None and len(body) > max_bytes:
            raise _Denied(413, "request_too_large", f"The request exceeds serve.max_body_mib, or {max_bytes:,} bytes.")
        if not event.get("more_body"):
            return bytes(body)


async def _send_denial(denial: _Denied, scope: _Scope, send: _Send) -> None:
    """Sends an error in OpenAI's format, or refuses a WebSocket."""
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        return
    error = {"message": str(denial), "type": "invalid_request_error", "param": None, "code": denial.code}
    body = json.dumps({"error": error}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": denial.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
