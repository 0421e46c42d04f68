"""The routes, and the guards before them."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPMethod
from pathlib import Path
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed, Refused
from pipeline.models.tokenizer.templates import DEFAULT
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.auth import OriginGuard, foreign_site_message
from pipeline.serve.openai.body_reader import LARGE_BYTES, LargeBodies, tokenized
from pipeline.serve.openai.chat import ChatBody, ChatReply
from pipeline.serve.openai.completions import CompletionBody, CompletionReply, completion_choices
from pipeline.serve.openai.errors import HANDLED, Error, NoSuchModel, json_response
from pipeline.serve.openai.formatting import Reply
from pipeline.serve.openai.generation import Answering
from pipeline.serve.openai.monitoring import AccessLog, Exchange, Metrics, request_id
from pipeline.serve.openai.protocol import Addressed, DetokenizeBody, TokenizeBody, parse
from pipeline.serve.openai.responses.formatting import ResponseReply
from pipeline.serve.openai.responses.request import ResponseBody
from pipeline.serve.openai.token_text import Vocabulary
from pipeline.serve.ports import carries_key
from pipeline.spec.plan import Plan
from pipeline.stages.identity import decoding_defaults, engine_identity
from pipeline.text import MIB

B = TypeVar("B", bound=Addressed)
_POLLED = ("/health", "/metrics")  # logged only when they fail
_SMALL_BYTES = 4096  # so much text is tokenized in about a millisecond


class Endpoint:
    """An ASGI application."""

    def __init__(
        self, service: AsyncEngine, settings: ServeSettings, plan: Plan, api_key: str | None, logs: Path
    ) -> None:
        self.model = settings.model_name or plan.source.title
        self._origins = OriginGuard(settings)
        self._identity = engine_identity(plan)
        self._defaults = decoding_defaults(plan.generation)
        self._has_own_schema = bool(plan.generation.json_schema)
        self._service, self._settings, self._api_key = service, settings, api_key
        self._engine, self._tokenizer = service.clients.engine, service.clients.tokenizer
        self._vocabulary, self._metrics, self._created = Vocabulary(self._tokenizer), Metrics(service), int(time.time())
        self._log, self._large = AccessLog(logs), LargeBodies(plan.tokenizer_files, logs)
        self._app = Starlette(exception_handlers=dict.fromkeys(HANDLED, _error))
        routes = {
            "/v1/completions": ("POST", self._completions),
            "/v1/chat/completions": ("POST", self._chat_completions),
            "/v1/responses": ("POST", self._responses),
            "/v1/models": ("GET", self._models),
            "/v1/models/{name:path}": ("GET", self._one_model),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/tokenizer_info": ("GET", self._tokenizer_info),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._prometheus),
        }
        for path, (method, handler) in routes.items():
            self._app.router.add_route(path, handler, [method])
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
            if denial := self._denial(request):
                await _refusal(request, denial)(scope, receive, noted)
            else:
                await self._app(scope, receive, noted)
        finally:
            self._metrics.count(exchange)
            if exchange.route not in _POLLED or exchange.status != 200:
                self._log.write(exchange)

    def close(self) -> None:
        self._large.close()
        self._log.close()

    async def _no_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Most often, a client's base URL lacks /v1."""
        routes = ", ".join(path for path in self._paths if "{" not in path)
        raise HTTPException(404, f"There is no such route. This server has {routes}.")

    def _denial(self, request: Request) -> HTTPException | None:
        """Returns why this client may not use the server, if it may not."""
        if request.scope["path"] == "/health":
            return None
        headers = request.headers
        if self._api_key:
            if carries_key(headers.get("authorization", ""), self._api_key):
                return None
            return HTTPException(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
        if header := self._origins.foreign_header(headers.get("host"), headers.get("origin")):
            return HTTPException(403, foreign_site_message(header))
        return None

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

    async def _with_body(self, request: Request, kind: type[B], work: Callable[[B], Response]) -> Response:
        """Works in a thread, so that others' streams go on meanwhile, unless the request is small and plain.

        Threads finish a burst of requests all at the end, and the engine would have nothing to do until then.
        """
        data = await self._read(request)
        small_body = parse(data, kind) if len(data) <= _SMALL_BYTES else None

        def done() -> Response:
            try:
                body = small_body or parse(data, kind)
                self._check_model(body.model)
                return work(body)
            except HANDLED as raised:  # its traceback would keep all that was parsed
                return _refusal(request, raised)

        if small_body and small_body.is_plain() and not self._has_own_schema:
            return done()
        return await (asyncio.to_thread(done) if len(data) < LARGE_BYTES else self._large.in_turn(done))

    def _check_model(self, name: str | None) -> None:
        if self._settings.model_name and name not in (None, self.model):
            raise NoSuchModel(self.model)

    async def _answer(self, request: Request, kind: type[B], reply: Callable[[B], Reply]) -> Response:
        def answering(body: B) -> Response:
            return Answering(self._service, self._metrics, request.scope["exchange"], reply(body))

        return await self._with_body(request, kind, answering)

    async def _completions(self, request: Request) -> Response:
        def reply(body: CompletionBody) -> Reply:
            return CompletionReply(body, completion_choices(body, self._service), self.model, self._vocabulary)

        return await self._answer(request, CompletionBody, reply)

    async def _chat_completions(self, request: Request) -> Response:
        def reply(body: ChatBody) -> Reply:
            self._service.check_room(body.n)
            return ChatReply(body, body.as_conversation().turn(self._service.clients), self.model, self._vocabulary)

        return await self._answer(request, ChatBody, reply)

    async def _responses(self, request: Request) -> Response:
        def reply(body: ResponseBody) -> Reply:
            self._service.check_room(1)
            return ResponseReply(body, body.as_conversation().turn(self._service.clients), self.model, self._tokenizer)

        return await self._answer(request, ResponseBody, reply)

    def _card(self) -> dict[str, Any]:
        return {
            "id": self.model,
            "object": "model",
            "created": self._created,
            "owned_by": "pipeline",
            "max_model_len": self._engine.limits.max_seq_len,
            "limits": self._engine.limits,
            "engine": self._identity,
            "defaults": self._defaults,
        }

    async def _models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _one_model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._card())

    async def _tokenize(self, request: Request) -> Response:
        def answer(body: TokenizeBody) -> Response:
            text, add_special_tokens = body.prompt, body.add_special_tokens
            if len(text.encode()) < LARGE_BYTES:
                return json_response(tokenized(self._tokenizer, text, add_special_tokens))
            try:
                return json_response(self._large.tokenized(text, add_special_tokens))
            except Failed:
                raise HTTPException(500, "The tokenizer failed, or ran out of memory. Send a shorter text.") from None

        return await self._with_body(request, TokenizeBody, answer)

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
    return _refusal(request, raised)


def _refusal(request: Request, raised: Exception) -> Response:
    error = Error.of(raised)
    exchange = request.scope["exchange"]
    exchange.error, exchange.param = error.code, error.param
    return error.response()
