"""The response to a request for tokens, which watches its client."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipeline.errors import Failed
from pipeline.serve.async_engine import AsyncEngine, SequenceOutput, whole_answers
from pipeline.serve.openai.errors import Error, json_response
from pipeline.serve.openai.formatting import Reply
from pipeline.serve.openai.monitoring import Exchange, Metrics

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_WRITE_BYTES = 2**16
_QUICK_TOKENS = 2048  # of a prompt and its answer, for which a thread would cost more than the encoding


class Answering(Response):
    """Starlette's own responses notice a lost client only when they write, and a waiting request writes nothing."""

    def __init__(self, service: AsyncEngine, metrics: Metrics, exchange: Exchange, reply: Reply) -> None:
        super().__init__()
        self._service, self._metrics, self._exchange, self._reply = service, metrics, exchange, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Submitted before any wait, or the first of a burst of requests would wait until all had been read.
        with self._service.generating(self._reply.requests) as batches:
            self._admitted()
            answer = self._stream if self._reply.streamed else self._whole
            work = asyncio.create_task(answer(batches, send))
            gone = asyncio.ensure_future(receive())  # the body has been read, so only a disconnection can come
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
                else:
                    self._exchange.abandoned = True
            finally:
                work.cancel()
                gone.cancel()

    def _admitted(self) -> None:
        self._exchange.usage = self._reply.usage
        self._metrics.prompt_tokens.inc(self._reply.usage.prompt_tokens)

    async def _whole(self, batches: AsyncIterator[list[SequenceOutput]], send: Send) -> None:
        answers = await whole_answers(batches)

        def encoded() -> Response:
            return json_response(self._reply.whole(answers))

        tokens = self._reply.usage.prompt_tokens + sum(len(answer.token_ids) for answer in answers)
        if tokens > _QUICK_TOKENS or any(answer.likelihoods for answer in answers):  # it may be megabytes
            response = await asyncio.to_thread(encoded)
        else:
            response = encoded()
        await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        *parts, last = (response.body[at : at + _WRITE_BYTES] for at in range(0, len(response.body), _WRITE_BYTES))
        for part in parts:
            await _write(send, bytes(part))
            await asyncio.sleep(0)  # a long answer must not keep the loop from other clients
        await send({"type": "http.response.body", "body": last})

    async def _stream(self, batches: AsyncIterator[list[SequenceOutput]], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await _write(send, self._reply.opening())
        try:
            async for batch in batches:
                if batch and self._exchange.first_token_s is None:
                    self._exchange.first_token_s = self._exchange.elapsed_s()
                    self._metrics.first_token.observe(self._exchange.first_token_s)
                await _write(send, b"".join(map(self._reply.events, batch)))
            last = self._reply.closing()
        except Failed as failure:
            error = Error.of(failure)
            self._exchange.error, last = error.code, self._reply.failure(error)
        await send({"type": "http.response.body", "body": last})


async def _write(send: Send, data: bytes) -> None:
    if data:
        await send({"type": "http.response.body", "body": data, "more_body": True})
