"""The path that every generating route takes: parse, prepare, generate, format."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Generic

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipeline.errors import Failed
from pipeline.serve.async_engine import OutputBatches, SequenceOutput, collect_outputs
from pipeline.serve.openai.body_reader import BodyReader
from pipeline.serve.openai.errors import ErrorInfo, json_response
from pipeline.serve.openai.formatting import OutputFormatter, PreparedRequest, ServedModel
from pipeline.serve.openai.monitoring import RequestStats, ServerMetrics, error_response, request_stats
from pipeline.serve.openai.protocol import BodyT

_EVENT_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_WRITE_BYTES = 2**16
# A response with up to this many tokens, prompts included, is encoded on the event loop: a thread would cost more.
_MAX_TOKENS_ON_LOOP = 2048


class GenerationRoute(Generic[BodyT]):
    """The ASGI application of one route that generates. The route supplies its body type and its `prepare` function.

    It sends its own response, because Starlette's responses notice a disconnect only when they write, and a request
    that waits in the queue writes nothing.
    """

    def __init__(
        self,
        body_type: type[BodyT],
        prepare: Callable[[ServedModel, BodyT], PreparedRequest],
        model: ServedModel,
        body_reader: BodyReader,
        metrics: ServerMetrics,
    ) -> None:
        self._body_type = body_type
        self._prepare = partial(prepare, model)
        self._engine = model.engine
        self._body_reader = body_reader
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Parses and prepares the request, submits it to the engine, and sends the formatted outputs."""
        stats = request_stats(scope)
        prepared = await self._body_reader.parse_and_prepare(Request(scope, receive), self._body_type, self._prepare)
        if isinstance(prepared, ErrorInfo):
            response = error_response(scope, prepared)
            await response(scope, receive, send)
            return

        # A cheap request gets here without yielding, so the first of a burst does not wait for the rest to be read.
        with self._engine.generate(prepared.requests, self._metrics.record_sequence) as batches:
            formatter = prepared.formatter
            stats.usage = formatter.usage
            self._metrics.prompt_tokens.inc(formatter.usage.prompt_tokens)

            if prepared.stream:
                sending = self._send_stream(batches, formatter, stats, send)
            else:
                sending = _send_response(batches, formatter, send)
            stats.abandoned = not await _run_until_disconnect(sending, receive)

    async def _send_stream(
        self, batches: OutputBatches, formatter: OutputFormatter, stats: RequestStats, send: Send
    ) -> None:
        """Sends the outputs as server-sent events, with one write for each batch. A failure becomes the last event.

        The time to the first token, and a failure's code, are recorded in `stats`.
        """
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        await _send_chunk(send, formatter.format_stream_start())
        try:
            async for batch in batches:
                if batch and stats.ttft_s is None:
                    stats.ttft_s = stats.elapsed_s()
                    self._metrics.ttft.observe(stats.ttft_s)
                await _send_chunk(send, b"".join(map(formatter.format_stream_output, batch)))
            last_events = formatter.format_stream_end()
        except Failed as failure:
            error = ErrorInfo.from_exception(failure)
            stats.error = error.code
            last_events = formatter.format_stream_error(error)
        await send({"type": "http.response.body", "body": last_events})


async def _run_until_disconnect(sending: Coroutine[Any, Any, None], receive: Receive) -> bool:
    """Runs `sending`, and returns True when it finishes. If the client leaves first, cancels it and returns False."""
    send_task = asyncio.create_task(sending)
    disconnect = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can arrive
    try:
        await asyncio.wait([send_task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not send_task.done():
            return False
        send_task.result()
        return True
    finally:
        send_task.cancel()
        disconnect.cancel()


async def _send_response(batches: OutputBatches, formatter: OutputFormatter, send: Send) -> None:
    """Waits for every sequence to finish, and sends one JSON response."""
    outputs = await collect_outputs(batches)
    num_tokens = formatter.usage.prompt_tokens + sum(len(output.token_ids) for output in outputs)
    may_be_large = num_tokens > _MAX_TOKENS_ON_LOOP or any(output.likelihoods for output in outputs)
    if may_be_large:
        response = await asyncio.to_thread(_encode_response, formatter, outputs)
    else:
        response = _encode_response(formatter, outputs)

    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    body = response.body
    *chunks, last_chunk = (body[start : start + _WRITE_BYTES] for start in range(0, len(body), _WRITE_BYTES))
    for chunk in chunks:
        await _send_chunk(send, bytes(chunk))
        await asyncio.sleep(0)  # a long response must not keep the loop from other clients
    await send({"type": "http.response.body", "body": last_chunk})


def _encode_response(formatter: OutputFormatter, outputs: Sequence[SequenceOutput]) -> Response:
    return json_response(formatter.format_response(outputs))


async def _send_chunk(send: Send, data: bytes) -> None:
    """Sends part of a response's body, unless it is empty."""
    if data:
        await send({"type": "http.response.body", "body": data, "more_body": True})
