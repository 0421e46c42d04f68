"""An HTTP client for OpenAI-compatible servers, such as vLLM, trtllm-serve and our own.

Every response is decoded into a typed struct, and the API key is masked in all text that comes back.
"""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

import msgspec

from pipeline.errors import Failed
from pipeline.spec.base import Frozen
from pipeline.text import MIB, first_line, shorten

T = TypeVar("T")

COMPLETIONS_ROUTE = "/completions"
CHAT_ROUTE = "/chat/completions"
_MODELS_ROUTE = "/models"

_LIST_MODELS_TIMEOUT_S = 30
_MAX_RESPONSE_BYTES = 64 * MIB
_MAX_MESSAGE_CHARS = 300
_REJECTED_STATUSES = (400, 413, 422)
_BUSY_STATUSES = (429, 503)
_RETRY_DELAYS_S = (0.5, 1, 2, 4, 8, 16)
# A shorter key, such as vLLM's EMPTY, may occur in generated text by chance, so it is masked only in error messages.
_MIN_MASKED_KEY_CHARS = 12
_MASK = "***"
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class ModelCard(Frozen, frozen=True):
    """An entry of /v1/models. trtllm-serve fills the first two fields, vLLM the first three, and our server all."""

    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    limits: Any = None
    engine: Any = None
    defaults: Any = None


class _ModelList(Frozen, frozen=True):
    """The response of /v1/models."""

    data: list[ModelCard]


class _ResponseMessage(Frozen, frozen=True):
    """The assistant's message in a chat completion."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # newer vLLM releases use this name for reasoning_content


class CompletionLogprobs(Frozen, frozen=True):
    """The log probability of each token, and of its likeliest alternatives, as /v1/completions gives them."""

    token_logprobs: list[float | None] = msgspec.field(default_factory=list)
    top_logprobs: list[dict[str, float] | None] | None = None


class PromptLogprob(Frozen, frozen=True):
    """One token at a position of vLLM's `prompt_logprobs`."""

    logprob: float


class ResponseChoice(Frozen, frozen=True):
    """One generated sequence. A completion fills `text`, and a chat completion fills `message`."""

    text: str | None = None
    message: _ResponseMessage = _ResponseMessage()
    finish_reason: str | None = None
    token_ids: tuple[int, ...] | None = None
    prompt_token_ids: tuple[int, ...] | None = None
    logprobs: CompletionLogprobs | None = None
    prompt_logprobs: list[dict[int, PromptLogprob] | None] | None = None  # by token id; the first position has none


class PromptTokenDetails(Frozen, frozen=True):
    """How many of the prompt's tokens came from the prefix cache."""

    cached_tokens: int | None = None


class UsageInfo(Frozen, frozen=True):
    """The token counts that the server reports."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptTokenDetails | None = None


class CompletionResponse(Frozen, frozen=True):
    """A whole response of either completion route, or one chunk of a stream."""

    choices: list[ResponseChoice]
    usage: UsageInfo | None = None
    prompt_token_ids: Any = None  # vLLM and trtllm-serve put a chat's prompt here, and not in the choice
    metrics: Any = None  # vLLM's figures for this request, such as its draft tokens

    @property
    def choice(self) -> ResponseChoice:
        """Returns the first choice."""
        return self.choices[0]

    @property
    def text(self) -> str:
        """Returns the text of the first choice, without any reasoning that the server separated."""
        return self.choice.text or self.choice.message.content or ""

    @property
    def reasoning(self) -> str:
        """Returns the reasoning of the first choice, or "" if the server does not separate any from the content."""
        return self.choice.message.reasoning_content or self.choice.message.reasoning or ""

    @property
    def completion_tokens(self) -> int | None:
        """Returns the number of generated tokens, or None if the server reports none."""
        return self.usage.completion_tokens if self.usage else None

    @property
    def prompt_tokens(self) -> int | None:
        """Returns the number of prompt tokens in `usage`, or None if the server reports none."""
        return self.usage.prompt_tokens if self.usage else None

    @property
    def prompt_ids(self) -> tuple[int, ...] | None:
        """Returns the prompt's token ids, from wherever the server put them, or None if the response has none."""
        if self.choice.prompt_token_ids:
            return self.choice.prompt_token_ids
        ids = self.prompt_token_ids
        if isinstance(ids, list) and ids and all(isinstance(token, int) for token in ids):
            return tuple(ids)
        return None

    @property
    def prompt_len(self) -> int | None:
        """Returns the prompt's length by its token ids, or else by `usage`, or None if the response has neither."""
        ids = self.prompt_ids
        return len(ids) if ids else self.prompt_tokens


class RequestRejected(Failed):
    """The server understood the request and refused it. The message is the server's own."""


class _ServerOverloaded(Failed):
    """The server is full or still starting, so the same request may succeed later."""


class _NoRedirects(HTTPRedirectHandler):
    """A urllib handler that turns a redirect into an error."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Declines every redirect, because urllib would send the API key to the new address."""


class OpenAIClient:
    """A blocking client for one server. Threads may share an instance.

    `base_url` ends in /v1. `api_key_source` tells the user, in an error message, where the key is set.
    Every method raises Failed if the server cannot be reached or answers with anything but OpenAI's JSON.
    """

    def __init__(
        self,
        base_url: str,
        timeout_s: float,
        api_key: str | None = None,
        api_key_source: str = "the API key",
        *,
        use_proxy: bool = True,
    ) -> None:
        self.base_url = base_url
        self._timeout_s = timeout_s
        self._api_key = api_key
        self._api_key_source = api_key_source
        self._opener = build_opener(_NoRedirects, ProxyHandler(None if use_proxy else {}))

    def list_models(self) -> list[ModelCard]:
        """Returns the models that the server has loaded."""
        timeout_s = min(self._timeout_s, _LIST_MODELS_TIMEOUT_S)
        with self._open(_MODELS_ROUTE, None, timeout_s) as response:
            return self._decode(response.read(_MAX_RESPONSE_BYTES), _ModelList, _MODELS_ROUTE).data

    def read_text(self, route: str) -> str:
        """Returns the body of a route that takes GET, such as Prometheus' metrics."""
        with self._open(route, None, self._timeout_s) as response:
            return response.read(_MAX_RESPONSE_BYTES).decode()

    def complete(self, route: str, body: Mapping[str, Any]) -> CompletionResponse:
        """Posts a request and returns the whole response, retrying for about 30 s while the server is full.

        Raises RequestRejected if the server refuses the request.
        """
        for delay_s in _RETRY_DELAYS_S:
            try:
                return self._complete_once(route, body)
            except _ServerOverloaded:
                time.sleep(delay_s)
        return self._complete_once(route, body)

    def stream(self, route: str, body: Mapping[str, Any]) -> Generator[CompletionResponse, None, None]:
        """Posts a request and yields each chunk of its stream. Closing the generator closes the connection.

        The last chunk has the usage and no choices. Raises RequestRejected if the server refuses the request. Unlike
        `complete`, this does not retry while the server is full.
        """
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._open(route, body, self._timeout_s) as response:
            while line := response.readline(_MAX_RESPONSE_BYTES):
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data != b"[DONE]":
                    yield self._decode(data, CompletionResponse, route)

    def _complete_once(self, route: str, body: Mapping[str, Any]) -> CompletionResponse:
        """Posts a request without retrying, and returns the response. Raises Failed if it has no choices."""
        with self._open(route, body, self._timeout_s) as response:
            completion = self._decode(response.read(_MAX_RESPONSE_BYTES), CompletionResponse, route)
        if not completion.choices:
            raise Failed(f"{self.base_url}{route} answered with no choice.")
        return completion

    @contextmanager
    def _open(self, route: str, body: Mapping[str, Any] | None, timeout_s: float) -> Iterator[HTTPResponse]:
        """Yields the HTTP response. A network error, even while the response is being read, raises Failed."""
        try:
            with self._send(route, body, timeout_s) as response:
                yield response
        except (OSError, HTTPException, UnicodeError) as error:
            reason = getattr(error, "reason", error)
            cause = self._sanitize(getattr(reason, "strerror", None) or first_line(error))
            raise Failed(f"{self.base_url}{route} did not answer: {cause}. Check the address and the server.") from None

    def _send(self, route: str, body: Mapping[str, Any] | None, timeout_s: float) -> HTTPResponse:
        """Sends a POST, or a GET if there is no body, and returns the response. An error status raises Failed."""
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        data = None if body is None else msgspec.json.encode(body)

        try:
            response: HTTPResponse = self._opener.open(Request(self.base_url + route, data, headers), timeout=timeout_s)
        except HTTPError as error:
            with error:
                raise self._error_for_status(route, error.code, error.read(MIB)) from None
        return response

    def _error_for_status(self, route: str, status: int, data: bytes) -> Failed:
        """Returns the exception that stands for an HTTP error response."""
        message = self._error_message(data)
        if status in _REJECTED_STATUSES:
            return RequestRejected(message)

        text = f"{self.base_url}{route} answered {status}: {message}. {self._advice_for_status(status)}."
        if status in _BUSY_STATUSES:
            return _ServerOverloaded(text)
        return Failed(text)

    def _advice_for_status(self, status: int) -> str:
        """Returns what the user can do about an HTTP error status."""
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            verb = "Check" if self._api_key else "Set"
            return f"{verb} {self._api_key_source}"
        if status == HTTPStatus.NOT_FOUND:
            return "Give the address of an OpenAI-compatible server, which Triton is not"
        if 300 <= status < 400:
            return "Give the address that it redirects to"
        return "See the server's log"

    def _decode(self, data: bytes, struct_type: type[T], route: str) -> T:
        """Returns a response body as the given struct. Raises Failed if the body has another format.

        A long API key is masked first, since callers print and record responses.
        """
        if self._api_key and len(self._api_key) >= _MIN_MASKED_KEY_CHARS:
            data = data.replace(_escape_as_json(self._api_key).encode(), _MASK.encode())
        try:
            return msgspec.json.decode(data, type=struct_type)
        except _DECODE_ERRORS:
            message = self._error_message(data)
            if _streamed_error_status(data) in _REJECTED_STATUSES:
                raise RequestRejected(message) from None
            raise Failed(f"{self.base_url}{route} did not answer in OpenAI's format: {message}.") from None

    def _error_message(self, data: bytes) -> str:
        """Returns the message in an error body. OpenAI nests it under `error`, and trtllm-serve has it at the top."""
        try:
            content = msgspec.json.decode(data)
        except _DECODE_ERRORS:
            content = data.decode(errors="replace")

        for key in ("error", "message", "detail"):
            if isinstance(content, dict):
                content = content.get(key, content)
        if not isinstance(content, str):
            content = msgspec.json.encode(content).decode()
        return self._sanitize(content) or "no message"

    def _sanitize(self, text: str) -> str:
        """Returns a server's text on one short line, with the API key masked, since a server may quote the key."""
        if self._api_key:
            text = text.replace(_escape_as_json(self._api_key), _MASK)
            text = text.replace(self._api_key, _MASK)
        return shorten(text, _MAX_MESSAGE_CHARS).rstrip(".")


def _streamed_error_status(data: bytes) -> object:
    """Returns the code in an error body, or None. vLLM makes some of its checks only once a stream has begun."""
    try:
        return msgspec.json.decode(data)["error"]["code"]
    except (*_DECODE_ERRORS, LookupError, TypeError):
        return None


def _escape_as_json(text: str) -> str:
    """Returns the text as it is spelled inside a JSON string."""
    return msgspec.json.encode(text).decode()[1:-1]
