"""The OpenAI-style server: its routes and guards, run by uvicorn in the driver's event loop."""

import asyncio
import hmac
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed, Refused
from pipeline.models.tokenizer.templates import DEFAULT
from pipeline.serve.address import Ports, url
from pipeline.serve.openai.answering import Answering, Metrics
from pipeline.serve.openai.requests import ChatBody, CompletionBody, DetokenizeBody, T, TokenizeBody, choices, parse
from pipeline.serve.openai.responses import HANDLED, Reply, Spelling, described, json_response
from pipeline.serve.service import Service
from pipeline.text import MIB

_LAST_WORDS_S = 2.0  # for clients to be told of a failure


class Endpoint:
    """An ASGI application."""

    def __init__(self, service: Service, settings: ServeSettings, source: str, api_key: str | None) -> None:
        self.model = settings.model_name or (Path(source).name if Path(source).is_absolute() else source)
        self._service, self._settings, self._api_key = service, settings, api_key
        self._engine, self._tokenizer = service.clients.engine, service.clients.tokenizer
        self._spelling, self._metrics, self._created = Spelling(self._tokenizer), Metrics(service), int(time.time())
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
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                path = scope["path"] if scope["path"] in self._paths else "other"  # clients must not mint labels
                self._metrics.requests.labels(path, message["status"]).inc()
            await send(message)

        if scope["path"] == "/health" or self._authorised(Request(scope)):
            await self._app(scope, receive, counted)
        else:
            refusal = HTTPException(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
            await json_response(*described(refusal))(scope, receive, counted)

    async def _no_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Most often, a client's base URL lacks /v1."""
        routes = ", ".join(path for path in self._paths if "{" not in path)
        raise HTTPException(404, f"There is no such route. This server has {routes}.")

    def _authorised(self, request: Request) -> bool:
        if not self._api_key:
            return True
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), self._api_key.encode())

    async def _read(self, request: Request, kind: type[T]) -> T:
        most, data = self._settings.max_body_mib, bytearray()
        too_large = HTTPException(413, f"The body is larger than serve.max_body_mib={most:g}. Split the request.")
        if int(request.headers.get("content-length", 0)) > most * MIB:
            raise too_large
        try:
            async for chunk in request.stream():
                data += chunk
                if len(data) > most * MIB:
                    raise too_large
        except ClientDisconnect:
            raise Refused("The body ended early.") from None
        return parse(bytes(data), kind)

    def _check_model(self, name: str | None) -> None:
        if self._settings.model_name and name not in (None, self.model):
            raise HTTPException(404, f"There is no such model. This server has {self.model}.")

    async def _completions(self, request: Request) -> Response:
        return await self._answer(await self._read(request, CompletionBody))

    async def _chat_completions(self, request: Request) -> Response:
        return await self._answer(await self._read(request, ChatBody))

    async def _answer(self, body: CompletionBody | ChatBody) -> Response:
        self._check_model(body.model)
        # In a thread, so that others' streams go on between the prompts of a long list.
        asked = await asyncio.to_thread(choices, body, self._service.clients, self._service.check_room)
        return Answering(self._service, self._metrics, body, asked, Reply(body, asked, self.model, self._spelling))

    def _card(self) -> dict[str, Any]:
        card = {"id": self.model, "object": "model", "created": self._created, "owned_by": "pipeline"}
        return card | {"max_model_len": self._engine.limits.max_seq_len, "limits": self._engine.limits}

    async def _models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _one_model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._card())

    async def _tokenize(self, request: Request) -> Response:
        body = await self._read(request, TokenizeBody)
        self._check_model(body.model)
        tokens = await asyncio.to_thread(self._tokenizer.encode, body.prompt, framed=body.add_special_tokens)
        return json_response({"tokens": tokens, "count": len(tokens)})

    async def _detokenize(self, request: Request) -> Response:
        body = await self._read(request, DetokenizeBody)
        self._check_model(body.model)
        self._service.clients.check_ids(body.tokens)
        return json_response({"prompt": await asyncio.to_thread(self._tokenizer.decode, body.tokens)})

    async def _tokenizer_info(self, _: Request) -> Response:
        """As lm-eval reads it."""
        known = {name: self._tokenizer.config.get(name) for name in ("bos_token", "eos_token")}
        template = self._tokenizer.templates.get(DEFAULT)
        return json_response(known | {"chat_template": template and template.source})

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def _prometheus(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _error(_: Request, error: Exception) -> Response:
    return json_response(*described(error))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the driver's to handle, since it has ranks to stop as well."""
        yield


class OpenAIFront:
    def __init__(self, service: Service, settings: ServeSettings, source: str, ports: Ports, key: str | None) -> None:
        self._endpoint, self._ports = Endpoint(service, settings, source, key), ports
        config = uvicorn.Config(self._endpoint, lifespan="off", ws="none", log_level="error", access_log=False)
        self._server = _Server(config)

    async def start(self) -> Mapping[str, str]:
        self._serving = asyncio.create_task(self._server.serve([self._ports.listener()]))
        while not self._server.started:
            await asyncio.sleep(0.01)
        return {"url": f"{url(self._ports.host, self._ports.numbers['port'])}/v1", "model": self._endpoint.model}

    def failure(self) -> Failed | None:
        if self._serving.done() and not self._server.should_exit:
            return Failed(f"The HTTP server stopped: {self._serving.exception()!r}")
        return None

    async def drain(self) -> None:
        self._server.should_exit = True
        await asyncio.shield(self._serving)

    async def close(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=_LAST_WORDS_S)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([self._serving], timeout=_LAST_WORDS_S)
