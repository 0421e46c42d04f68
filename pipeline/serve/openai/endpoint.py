"""The ASGI application: the table of routes, and the authentication and logging around every request."""

import time
from functools import partial
from http import HTTPMethod
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from pipeline.config.schema import ServeSettings
from pipeline.guard.access import WRONG_KEY_MESSAGE, OriginGuard, foreign_site_message, has_api_key
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.openai.body_reader import BodyReader, check_model_name
from pipeline.serve.openai.chat import ChatBody, prepare_chat
from pipeline.serve.openai.completions import CompletionBody, prepare_completion
from pipeline.serve.openai.errors import API_EXCEPTIONS, ErrorInfo, json_response
from pipeline.serve.openai.formatting import ServedModel
from pipeline.serve.openai.generation import GenerationRoute
from pipeline.serve.openai.monitoring import (
    STATS_SCOPE_KEY,
    AccessLog,
    RequestStats,
    ServerMetrics,
    choose_request_id,
    error_response,
)
from pipeline.serve.openai.protocol import Json
from pipeline.serve.openai.responses import prepare_response
from pipeline.serve.openai.responses.request import ResponseBody
from pipeline.serve.openai.token_text import TokenRenderer
from pipeline.serve.openai.tokenization import DetokenizeBody, TokenizeBody, TokenizerRoutes
from pipeline.spec.plan import Plan
from pipeline.stages.identity import decoding_defaults, engine_identity

_POLLED_ROUTES = ("/health", "/metrics")  # requests to these routes are logged only when they fail


class OpenAIApp:
    """The OpenAI-compatible API for one engine."""

    def __init__(
        self, engine: AsyncEngine, settings: ServeSettings, plan: Plan, api_key: str | None, log_dir: Path
    ) -> None:
        self.model_name = settings.model_name or plan.source.title
        self._settings = settings
        self._api_key = api_key
        self._origin_guard = OriginGuard(settings)
        self._model_card = _build_model_card(self.model_name, plan)
        self._metrics = ServerMetrics(engine)
        self._access_log = AccessLog(log_dir)
        self._body_reader = BodyReader(settings, has_default_schema=bool(plan.generation.json_schema))
        self._tokenizer_routes = TokenizerRoutes(engine.preprocessor, plan.tokenizer_files, log_dir)

        model = ServedModel(self.model_name, engine, TokenRenderer(engine.preprocessor.tokenizer))
        shared = (model, self._body_reader, self._metrics)
        routes: dict[str, tuple[str, Any]] = {
            "/v1/completions": ("POST", GenerationRoute(CompletionBody, prepare_completion, *shared)),
            "/v1/chat/completions": ("POST", GenerationRoute(ChatBody, prepare_chat, *shared)),
            "/v1/responses": ("POST", GenerationRoute(ResponseBody, prepare_response, *shared)),
            "/v1/models": ("GET", self._list_models),
            "/v1/models/{name:path}": ("GET", self._get_model),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/tokenizer_info": ("GET", self._get_tokenizer_info),
            "/health": ("GET", self._get_health),
            "/metrics": ("GET", self._get_metrics),
        }
        self._paths = tuple(routes)
        self._starlette = Starlette(
            routes=[Route(path, handler, methods=[method]) for path, (method, handler) in routes.items()],
            exception_handlers=dict.fromkeys(API_EXCEPTIONS, _handle_exception),
        )
        self._starlette.router.default = self._raise_not_found

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticates a request, passes it to its route, and records it in the metrics and the access log."""
        request = Request(scope)
        stats = self._new_stats(request)
        scope[STATS_SCOPE_KEY] = stats
        send = partial(self._send_with_request_id, send, stats)
        try:
            denial = self._find_denial(request)
            if denial:
                response = error_response(scope, ErrorInfo.from_exception(denial))
                await response(scope, receive, send)
            else:
                await self._starlette(scope, receive, send)
        finally:
            self._metrics.record_finished(stats)
            if stats.route not in _POLLED_ROUTES or stats.status != 200:
                self._access_log.write(stats)

    def close(self) -> None:
        self._body_reader.close()
        self._access_log.close()

    def _new_stats(self, request: Request) -> RequestStats:
        """Returns the stats of a request that has just arrived. An unknown method or path is recorded as "other"."""
        path = request.scope["path"]
        return RequestStats(
            request_id=choose_request_id(request.headers.get("x-request-id")),
            client=request.client.host if request.client else None,
            method=request.method if request.method in HTTPMethod.__members__ else "other",
            route=path if path in self._paths else "other",
        )

    async def _send_with_request_id(self, send: Send, stats: RequestStats, message: Message) -> None:
        """Sends an ASGI message. At the start of a response, adds `X-Request-Id` and counts the status."""
        if message["type"] == "http.response.start":
            stats.status = message["status"]
            self._metrics.requests.labels(stats.route, stats.status).inc()
            headers = [*message["headers"], (b"x-request-id", stats.request_id.encode())]
            message = {**message, "headers": headers}
        await send(message)

    def _find_denial(self, request: Request) -> HTTPException | None:
        """Returns the 401 or 403 for a client that may not use the server, or else None. /health is open to all."""
        if request.scope["path"] == "/health":
            return None

        headers = request.headers
        if self._api_key:
            if has_api_key(headers.get("authorization", ""), self._api_key):
                return None
            return HTTPException(401, WRONG_KEY_MESSAGE)

        foreign_header = self._origin_guard.find_foreign_header(headers.get("host"), headers.get("origin"))
        if foreign_header:
            return HTTPException(403, foreign_site_message(foreign_header))
        return None

    async def _raise_not_found(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises a 404 that lists the routes. The usual cause is a base URL without /v1."""
        routes = ", ".join(path for path in self._paths if "{" not in path)
        raise HTTPException(404, f"There is no such route. This server has {routes}.")

    async def _list_models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_card]})

    async def _get_model(self, request: Request) -> Response:
        check_model_name(request.path_params["name"], self._settings)
        return json_response(self._model_card)

    async def _tokenize(self, request: Request) -> Response:
        result = await self._body_reader.parse_and_prepare(request, TokenizeBody, self._tokenizer_routes.tokenize)
        return _as_response(request, result)

    async def _detokenize(self, request: Request) -> Response:
        result = await self._body_reader.parse_and_prepare(request, DetokenizeBody, self._tokenizer_routes.detokenize)
        return _as_response(request, result)

    async def _get_tokenizer_info(self, _: Request) -> Response:
        return self._tokenizer_routes.describe_tokenizer()

    async def _get_health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def _get_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _build_model_card(model_name: str, plan: Plan) -> Json:
    """Returns the entry of /v1/models. `pipeline verify` compares its last three fields with a run."""
    return {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "pipeline",
        "max_model_len": plan.engine.limits.max_seq_len,
        "limits": plan.engine.limits,
        "engine": engine_identity(plan),
        "defaults": decoding_defaults(plan.generation),
    }


def _as_response(request: Request, result: Response | ErrorInfo) -> Response:
    """Returns a route's response, or the response for its error."""
    if isinstance(result, ErrorInfo):
        return error_response(request.scope, result)
    return result


async def _handle_exception(request: Request, exception: Exception) -> Response:
    """Returns the error response for one of the `API_EXCEPTIONS` that a route has raised."""
    return error_response(request.scope, ErrorInfo.from_exception(exception))
