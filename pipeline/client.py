"""A client for any OpenAI-style server. Whatever it sends back is checked before it is believed."""

import re
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec
from msgspec import field

from pipeline.errors import Failed, Refused
from pipeline.spec.base import Frozen
from pipeline.text import MIB, first_line, shortened

T = TypeVar("T")
API_KEY = "PIPELINE_API_KEY"
COMPLETIONS, CHAT = "/completions", "/chat/completions"
_FIRST_TIMEOUT_S = 30
_LARGEST = 64 * MIB
_MESSAGE_CHARS = 300
_REJECTING, _BUSY = (400, 413, 422), (429, 503)
_PAUSES_S = (0.5, 1, 2, 4, 8, 16)
_PAST_THE_ROOT = re.compile(r"(/v1(/(chat/completions|completions|responses|models))?)?/*$")
_UNMISTAKABLE = 12  # characters. A shorter key, such as EMPTY, may be in an answer by right


class Card(Frozen, frozen=True):
    """An entry of /v1/models. vLLM's has max_model_len, ours every field, and trtllm-serve's only the first two."""

    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    limits: Any = None
    engine: Any = None
    defaults: Any = None


class _Cards(Frozen, frozen=True):
    data: list[Card]


class _Message(Frozen, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's later name


class Logprobs(Frozen, frozen=True):
    token_logprobs: list[float | None] = field(default_factory=list)
    top_logprobs: list[dict[str, float] | None] | None = None


class Choice(Frozen, frozen=True):
    text: str | None = None
    message: _Message = _Message()
    finish_reason: str | None = None
    token_ids: tuple[int, ...] | None = None
    prompt_token_ids: tuple[int, ...] | None = None
    logprobs: Logprobs | None = None


class Usage(Frozen, frozen=True):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Reply(Frozen, frozen=True):
    """A whole answer, or one event of a stream."""

    choices: list[Choice]
    usage: Usage | None = None
    prompt_token_ids: Any = None  # where vLLM and trtllm-serve put a chat's

    @property
    def choice(self) -> Choice:
        return self.choices[0]

    @property
    def text(self) -> str:
        return self.choice.text or self.choice.message.content or ""

    @property
    def reasoning(self) -> str:
        return self.choice.message.reasoning_content or self.choice.message.reasoning or ""

    @property
    def counts(self) -> Usage:
        return self.usage or Usage()

    @property
    def prompt_ids(self) -> tuple[int, ...] | None:
        beside = self.prompt_token_ids
        flat = isinstance(beside, list) and all(isinstance(token, int) for token in beside)
        return self.choice.prompt_token_ids or (tuple(beside) if flat else None) or None

    @property
    def prompt_length(self) -> int | None:
        return len(self.prompt_ids or ()) or self.counts.prompt_tokens


class Rejected(Failed):
    """The server understood the request, and will not do it."""


class _Busy(Failed):
    pass


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """The key would go along, to wherever that is."""


def base_url(typed: str) -> str:
    """With or without /v1 and a route. It is not quoted back, since it may hold a secret."""
    try:
        parts = urlsplit(typed)
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not all("!" <= character <= "~" for character in typed):
        raise Refused("The endpoint is no HTTP address. Write it after the run, as in http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise Refused(f"The address has a user, a password or a query, and would be recorded. Put a key in {API_KEY}.")
    return f"{parts.scheme}://{parts.netloc}{_PAST_THE_ROOT.sub('', parts.path)}/v1"


class Endpoint:
    """Threads may share one."""

    def __init__(self, url: str, key: str | None, timeout_s: float) -> None:
        self.url, self._key, self._timeout_s = url, key, timeout_s
        self._opener = build_opener(_NoRedirects)

    def models(self) -> list[Card]:
        """The first request, so its failure is a refusal."""
        try:
            with self._opened("/models", None, min(self._timeout_s, _FIRST_TIMEOUT_S)) as response:
                return self._parsed(response.read(_LARGEST), _Cards, "/models").data
        except Failed as failure:
            raise Refused(str(failure)) from None

    def ask(self, route: str, body: Mapping[str, Any]) -> Reply:
        """Waits a while for a server that is full."""
        for pause_s in _PAUSES_S:
            try:
                return self._ask(route, body)
            except _Busy:
                time.sleep(pause_s)
        return self._ask(route, body)

    def _ask(self, route: str, body: Mapping[str, Any]) -> Reply:
        with self._opened(route, body, self._timeout_s) as response:
            reply = self._parsed(response.read(_LARGEST), Reply, route)
        if not reply.choices:
            raise Failed(f"{self.url}{route} answered with no choice.")
        return reply

    def stream(self, route: str, body: Mapping[str, Any]) -> Generator[Reply, None, None]:
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._opened(route, streamed, self._timeout_s) as response:
            while line := response.readline(_LARGEST):
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield self._parsed(data, Reply, route)

    @contextmanager
    def _opened(self, route: str, body: Mapping[str, Any] | None, timeout_s: float) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        request = Request(self.url + route, (body and msgspec.json.encode(body)) or None, headers)
        try:
            try:
                response = self._opener.open(request, timeout=timeout_s)
            except HTTPError as error:
                with error:
                    raise self._explained(route, error.code, error.read(MIB)) from None
            with response:
                yield response
        except (OSError, HTTPException, UnicodeError) as error:
            reason = getattr(error, "reason", error)
            cause = getattr(reason, "strerror", None) or first_line(error)
            raise Failed(
                f"{self.url}{route} did not answer: {self._quoted(cause)}. Check the address and the server."
            ) from None

    def _explained(self, route: str, status: int, data: bytes) -> Failed:
        if status in _REJECTING:
            return Rejected(self._message(data))
        advice = {
            **dict.fromkeys((401, 403), f"{'Check' if self._key else 'Set'} {API_KEY}"),
            **dict.fromkeys(range(300, 400), "Give the address that it redirects to"),
            404: "Give the address of an OpenAI-style server, which Triton is not",
        }.get(status, "See the server's log")
        kind = _Busy if status in _BUSY else Failed
        return kind(f"{self.url}{route} answered {status}: {self._message(data)}. {advice}.")

    def _parsed(self, data: bytes, kind: type[T], route: str) -> T:
        if self._key and len(self._key) >= _UNMISTAKABLE:  # answers and names are printed and recorded
            data = data.replace(msgspec.json.encode(self._key)[1:-1], b"***")
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Failed(f"{self.url}{route} did not answer in OpenAI's form: {self._message(data)}.") from None

    def _message(self, data: bytes) -> str:
        """OpenAI's errors have it under `error`, and trtllm-serve's at the top."""
        try:
            said = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            said = data.decode(errors="replace")
        for name in ("error", "message", "detail"):
            said = said.get(name, said) if isinstance(said, dict) else said
        return self._quoted(said if isinstance(said, str) else msgspec.json.encode(said).decode()) or "nothing more"

    def _quoted(self, text: str) -> str:
        """A server may quote the key that it was sent."""
        for spelling in (msgspec.json.encode(self._key)[1:-1].decode(), self._key) if self._key else ():
            text = text.replace(spelling, "***")
        return shortened(text, _MESSAGE_CHARS).rstrip(".")
