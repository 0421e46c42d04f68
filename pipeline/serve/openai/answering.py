"""The response to a completion request, which watches its client and keeps the figures that /metrics shows."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import Receive, Scope, Send

from pipeline.errors import Failed
from pipeline.serve.openai.requests import Body, Choice
from pipeline.serve.openai.responses import Reply, described, json_response
from pipeline.serve.service import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Metrics:
    def __init__(self, service: Service) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("pipeline_requests", "Responses begun", ["path", "status"], registry=registry)
        self.abandoned = Counter("pipeline_abandoned_requests", "Clients that left early", registry=registry)
        self.prompt_tokens = Counter("pipeline_prompt_tokens", "Prompt tokens admitted", registry=registry)
        self.output_tokens = Counter("pipeline_output_tokens", "New tokens answered with", registry=registry)
        self.first_token = Histogram(
            "pipeline_time_to_first_token_seconds", "Of streamed requests", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "pipeline_request_duration_seconds", "Of finished requests", buckets=_SECONDS, registry=registry
        )
        batch = service.clients.engine.limits.max_batch_size
        running = Gauge("pipeline_running_sequences", "In the batch", registry=registry)
        running.set_function(lambda: min(service.admitted, batch))
        waiting = Gauge("pipeline_waiting_sequences", "Waiting for a place in the batch", registry=registry)
        waiting.set_function(lambda: max(service.admitted - batch, 0))


class Answering(Response):
    """Starlette's own responses notice a lost client only when they write, and a waiting request writes nothing."""

    def __init__(self, service: Service, metrics: Metrics, body: Body, choices: Sequence[Choice], reply: Reply) -> None:
        super().__init__()
        self._service, self._metrics, self._asked, self._reply = service, metrics, body, reply
        self._requests = [choice.request for choice in choices]
        self._started = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._stream(send) if self._asked.stream else self._whole(scope, receive, send))
        gone = asyncio.ensure_future(receive())  # the body has been read, so only a disconnection can come
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
                self._metrics.duration.observe(time.perf_counter() - self._started)
            else:
                self._metrics.abandoned.inc()
        finally:
            work.cancel()
            gone.cancel()
            self._metrics.output_tokens.inc(self._reply.completion_tokens)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.generating(self._requests) as pieces:
            self._metrics.prompt_tokens.inc(self._reply.prompt_tokens)
            choices = {piece.number: self._reply.choice(piece) async for piece in pieces}
        ordered = [choices[number] for number in sorted(choices)]
        await json_response(self._reply.envelope(ordered, usage=True))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def event(content: Any) -> None:
            data = b"data: " + msgspec.json.encode(content) + b"\n\n"
            await send({"type": "http.response.body", "body": data, "more_body": True})
            await asyncio.sleep(0)  # a backlog of tokens must not keep the loop from seeing that the client has left

        with self._service.generating(self._requests) as pieces:
            self._metrics.prompt_tokens.inc(self._reply.prompt_tokens)
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            try:
                async for piece in pieces:
                    if not self._reply.completion_tokens:
                        self._metrics.first_token.observe(time.perf_counter() - self._started)
                    await event(self._reply.envelope([self._reply.choice(piece)], usage=False))
                if self._asked.stream_options.include_usage:
                    await event(self._reply.envelope([], usage=True))
            except Failed as failure:
                await event(described(failure)[0])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
