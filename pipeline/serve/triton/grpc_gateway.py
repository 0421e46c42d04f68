"""The gateway's gRPC half, for a server with an API key. It passes messages on as bytes, so it needs no schema."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc

_KEY_HEADER = "triton-grpc-protocol-authorization"  # the name that Triton's own check has for it
_HEALTH = (
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/inference.GRPCInferenceService/ModelReady",
    "/grpc.health.v1.Health/Check",
)
_ANY_SIZE = ("grpc.max_receive_message_length", -1)  # the relay applies serve.max_body_mib
_FLUSH_S = 2


@asynccontextmanager
async def checking_keys(address: str, socket: Path, has_key: Callable[[str], bool]) -> AsyncIterator[None]:
    """Listens on `address`, and passes calls on to the Triton at `socket`."""
    options = [_ANY_SIZE, ("grpc.max_reconnect_backoff_ms", 1000)]  # Triton may be loading its engine for minutes
    async with grpc.aio.insecure_channel(f"unix:{socket}", options) as triton:
        # With SO_REUSEPORT, a second server could take a share of this port's clients.
        server = grpc.aio.server(handlers=[_AnyMethod(triton, has_key)], options=[_ANY_SIZE, ("grpc.so_reuseport", 0)])
        server.add_insecure_port(address)
        await server.start()
        try:
            yield
        finally:
            await server.stop(_FLUSH_S)


class _AnyMethod(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, triton: Any, has_key: Callable[[str], bool]) -> None:
        self._triton, self._has_key = triton, has_key

    def service(self, call: Any) -> Any:
        """On the wire, a unary call is a stream of one message."""
        return grpc.stream_stream_rpc_method_handler(partial(self._forward, call.method))

    async def _forward(self, method: str, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        metadata = dict(context.invocation_metadata())
        authorization = metadata.pop(_KEY_HEADER, "")
        if method not in _HEALTH and not self._has_key(authorization):
            refusal = f"This protocol is restricted. Send `{_KEY_HEADER}: Bearer KEY`."
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, refusal)
        forward = self._triton.stream_stream(method)
        call = forward(requests, timeout=context.time_remaining(), metadata=tuple(metadata.items()))
        try:
            async for response in call:
                yield response
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details())
        finally:
            call.cancel()
