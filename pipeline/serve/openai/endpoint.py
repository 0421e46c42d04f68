"""The routes, and the guards before them."""

import asyncio
import ctypes
import hmac
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPMethod
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from pipeline.config.schema import ServeSettings
from pipeline.errors import Refused
from pipeline.models.tokenizer.templates import DEFAULT
from pipeline.serve.openai.answering import Answering
from pipeline.serve.openai.errors import HANDLED, Error, NoSuchModel, json_response
from pipeline.serve.openai.monitoring import AccessLog, Exchange, Metrics, request_id
from pipeline.serve.openai.replies import ChatReply, CompletionReply, Reply
from pipeline.serve.openai.requests import (
    Addressed,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    chat_choices,
    completion_choices,
    parse,
)
from pipeline.serve.openai.spelling import Spelling
from pipeline.serve.service import Service
from pipeline.text import MIB

B = TypeVar("B", bound=Addressed)
T = TypeVar("T")
_LARGE_BYTES = 2**17  # tokenizing takes some hundred times a text's size, so larger bodies take turns
_POLLED = ("/health", "/metrics")  # logged only when they fail


class Endpoint:
    """An ASGI application."""

    def __init__(self, service: Service, settings: ServeSettings, source: str, api_key: str | None, logs: Path) -> None:
        self.model = settings.model_name or (Path(source).name if Path(source).is_absolute() else source)
        self._service, self._settings, self._api_key = service, settings, api_key
        self._engine, self._tokenizer = service.clients.engine, service.clients.tokenizer
        self._spelling, self._metrics, self._created = Spelling(self._tokenizer), Metrics(service), int(time.time())
        self._log, self._large_bodies = AccessLog(logs), ThreadPoolExecutor(1)
        self._app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(HANDLED, _error))
        routes = {
            "/v1/completions": ("POST", self._completions),
            "/v1/chat/completions": ("POST", self._chat_completions),
            "/v1/models": ("GET", self._models),
            "/v1/models/{name:path}": ("GET", self._one_model),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/tokenizer_info": ("GET", self._tokenizer_info),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._prometheus),
        }
        for path, (method, handler) in routes.items():
            self._app.add_route(path, handler, [method])
        self._paths = tuple(routes)
        self._app.router.default = self._no_route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        exchange = scope["exchange"] = Exchange(
            request_id(request.headers.get("x-request-id")),
            request.client.host if request.client else None,
            request.method if request.method in HTTPMethod.__members__ else "other",
            scope["path"] if scope["path"] in self._paths else "other",
        )

        async def noted(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                self._metrics.requests.labels(exchange.route, exchange.status).inc()
                message = {**message, "headers": [*message["headers"], (b"x-request-id", exchange.request_id.encode())]}
            await send(message)

        try:
            if scope["path"] == "/health" or self._authorised(request):
                await self._app(scope, receive, noted)
            else:
                refusal = HTTPException(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
                await (await _error(request, refusal))(scope, receive, noted)
        finally:
            self._metrics.count(exchange)
            if exchange.route not in _POLLED or exchange.status != 200:
                self._log.write(exchange)

    def close(self) -> None:
        self._large_bodies.shutdown(wait=False, cancel_futures=True)
        self._log.close()

    async def _no_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Most often, a client's base URL lacks /v1."""
        routes = ", ".join(path for path in self._paths if "{" not in path)
        raise HTTPException(404, f"There is no such route. This server has {routes}.")

    def _authorised(self, request: Request) -> bool:
        if not self._api_key:
            return True
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), self._api_key.encode())

    async def _read(self, request: Request) -> bytes:
        most, patience_s, data = self._settings.max_body_mib, self._settings.client_timeout_s, bytearray()
        too_large = HTTPException(413, f"The body is larger than serve.max_body_mib={most:g}. Split the request.")
        if int(request.headers.get("content-length", 0)) > most * MIB:
            raise too_large
        try:
            async with asyncio.timeout(patience_s) as deadline:
                async for chunk in request.stream():
                    deadline.reschedule(asyncio.get_running_loop().time() + patience_s)
                    data += chunk
                    if len(data) > most * MIB:
                        raise too_large
        except ClientDisconnect:
            raise Refused("The body ended early.") from None
        except TimeoutError:
            raise HTTPException(408, f"No more of the body came in serve.client_timeout_s={patience_s:g}.") from None
        return bytes(data)

    async def _with_body(self, request: Request, kind: type[B], work: Callable[[B], T]) -> T:
        """Parses and works in a thread, so that others' streams go on meanwhile."""
        data, loop = await self._read(request), asyncio.get_running_loop()

        def done() -> T:
            body = parse(data, kind)
            self._check_model(body.model)
            return work(body)

        if len(data) < _LARGE_BYTES:
            return await asyncio.to_thread(done)
        turn = loop.run_in_executor(self._large_bodies, done)
        self._large_bodies.submit(_release_memory)
        return await turn

    def _check_model(self, name: str | None) -> None:
        if self._settings.model_name and name not in (None, self.model):
            raise NoSuchModel(self.model)

    async def _answer(self, request: Request, kind: type[B], reply: Callable[[B], Reply]) -> Response:
        made = await self._with_body(request, kind, reply)
        return Answering(self._service, self._metrics, request.scope["exchange"], made)

    async def _completions(self, request: Request) -> Response:
        def reply(body: CompletionBody) -> Reply:
            return CompletionReply(body, completion_choices(body, self._service), self.model, self._spelling)

        return await self._answer(request, CompletionBody, reply)

    async def _chat_completions(self, request: Request) -> Response:
        def reply(body: ChatBody) -> Reply:
            return ChatReply(body, chat_choices(body, self._service), self.model, self._spelling)

        return await self._answer(request, ChatBody, reply)

    def _card(self) -> dict[str, Any]:
        card = {"id": self.model, "object": "model", "created": self._created, "owned_by": "pipeline"}
        return card | {"max_model_len": self._engine.limits.max_seq_len, "limits": self._engine.limits}

    async def _models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _one_model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._card())

    async def _tokenize(self, request: Request) -> Response:
        def tokenized(body: TokenizeBody) -> Response:
            tokens = self._tokenizer.encode(body.prompt, framed=body.add_special_tokens)
            return json_response({"tokens": tokens, "count": len(tokens)})

        return await self._with_body(request, TokenizeBody, tokenized)

    async def _detokenize(self, request: Request) -> Response:
        def detokenized(body: DetokenizeBody) -> Response:
            self._service.clients.check_ids(body.tokens)
            return json_response({"prompt": self._tokenizer.decode(body.tokens)})

        return await self._with_body(request, DetokenizeBody, detokenized)

    async def _tokenizer_info(self, _: Request) -> Response:
        """As lm-eval reads it."""
        known = {name: self._tokenizer.config.get(name) for name in ("bos_token", "eos_token")}
        template = self._tokenizer.templates.get(DEFAULT)
        return json_response(known | {"chat_template": template and template.source})

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def _prometheus(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _error(request: Request, raised: Exception) -> Response:
    error = Error.of(raised)
    request.scope["exchange"].error = error.code
    return error.response()


def _release_memory() -> None:
    """glibc would keep the gigabyte that a tokenizer has freed."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
