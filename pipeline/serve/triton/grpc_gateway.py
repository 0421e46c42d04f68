"""The gRPC half of the gateway, for a server with an API key. It forwards messages as bytes, so it needs no schema."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from pipeline.guard.access import has_api_key

_KEY_HEADER = "triton-grpc-protocol-authorization"  # the header that Triton's own check reads
_HEALTH_METHODS = (
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/inference.GRPCInferenceService/ModelReady",
    "/grpc.health.v1.Health/Check",
)
_NO_SIZE_LIMIT = ("grpc.max_receive_message_length", -1)  # the relay applies serve.max_body_mib
_SHORT_BACKOFF = ("grpc.max_reconnect_backoff_ms", 1000)  # Triton may take minutes to load its engine
_NO_PORT_SHARING = ("grpc.so_reuseport", 0)  # or a second server could take a share of this port's clients
_STOP_GRACE_S = 2


@asynccontextmanager
async def run_grpc_gateway(address: str, triton_socket: Path, api_key: str) -> AsyncIterator[None]:
    """Listens on `address` for as long as the block runs, and forwards the calls that have the API key to Triton."""
    async with grpc.aio.insecure_channel(f"unix:{triton_socket}", [_NO_SIZE_LIMIT, _SHORT_BACKOFF]) as channel:
        handler = _ForwardingHandler(channel, api_key)
        server = grpc.aio.server(handlers=[handler], options=[_NO_SIZE_LIMIT, _NO_PORT_SHARING])
        server.add_insecure_port(address)
        await server.start()
        try:
            yield
        finally:
            await server.stop(_STOP_GRACE_S)


class _ForwardingHandler(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Handles every gRPC method by forwarding it to Triton."""

    def __init__(self, channel: Any, api_key: str) -> None:
        self._channel = channel
        self._api_key = api_key

    def service(self, call_details: Any) -> Any:
        """Returns a streaming handler for any method, since on the wire a unary call is a stream of one message."""
        return grpc.stream_stream_rpc_method_handler(partial(self._forward, call_details.method))

    async def _forward(self, method: str, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        """Yields Triton's responses to a call. Aborts a call without the key, unless it is a health check."""
        metadata = dict(context.invocation_metadata())
        authorization = metadata.pop(_KEY_HEADER, "")
        if method not in _HEALTH_METHODS and not has_api_key(authorization, self._api_key):
            message = f"This protocol is restricted. Send `{_KEY_HEADER}: Bearer KEY`."
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

        stub = self._channel.stream_stream(method)
        call = stub(requests, timeout=context.time_remaining(), metadata=tuple(metadata.items()))
        try:
            async for response in call:
                yield response
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details())
        finally:
            call.cancel()
