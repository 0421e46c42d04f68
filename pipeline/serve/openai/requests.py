"""The bodies that clients send, and the work that they ask of the engine."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from pipeline.requests.encoder import Content
from pipeline.requests.messages import ROLES, Unreadable, read_chat, unknown_roles
from pipeline.serve.clients import BadRequest, Code, sibling, unsupported
from pipeline.serve.service import Service
from pipeline.spec.work import GenerateRequest, PromptRow
from pipeline.text import nearest

Alternatives = Annotated[int, Meta(ge=0, le=20)]

# Parameters that we lack, each with the value that asks for nothing. Many clients send these unbidden.
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "suffix": "",
    "tool_choice": "none",
    "modalities": ["text"],
    "tools": [],
}


# Labels, and hints about billing, storage and speed. Whatever their values, the answer is the same.
_HARMLESS = frozenset(
    "metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier "  # noqa: SIM905
    "service_tier store user parallel_tool_calls".split()
)
_FAULTY_FIELD = re.compile(r"(?:field `(?P<name>[^`]*)`)?(?: - at `(?:key` in `)?\$\.?(?P<path>[^`]*)`)?$")


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Addressed(Strict, kw_only=True):
    """The body of any route."""

    neutral: ClassVar[dict[str, Any]] = _NEUTRAL

    model: str | None = None


class Decoding(Addressed, kw_only=True):
    """The parameters that are generation settings. The last six are our own."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    def settings(self) -> dict[str, Any]:
        return _given({name: getattr(self, name) for name in Decoding.__struct_fields__ if name != "model"})


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class Body(Decoding, kw_only=True):
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: Alternatives | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class TokenizeBody(Addressed, kw_only=True):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Addressed, kw_only=True):
    tokens: list[int]


T = TypeVar("T", bound=Addressed)
S = TypeVar("S")


def parse(data: bytes, kind: type[T]) -> T:
    try:
        fields = _given(msgspec.json.decode(data, type=dict[str, Any]))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"The body is not a JSON object: {error}.", param=None) from None
    for name in [name for name in fields if name not in kind.__struct_fields__]:
        value = fields.pop(name)
        if (name, value) == ("tool_choice", "auto"):  # with no tools, that is "none"
            continue
        if name in kind.neutral and value != kind.neutral[name]:
            fix = f"Drop it, or give {json.dumps(kind.neutral[name])}"
            raise unsupported(name, f"The parameter {name} is not supported. {fix}.")
        if name not in kind.neutral and name not in _HARMLESS:
            guess = nearest(name := name[:64], [*kind.__struct_fields__, *_HARMLESS])
            raise unsupported(name, f"The parameter {name} is not supported." + f" Did you mean {guess}?" * bool(guess))
    return typed(fields, kind)


def typed(value: Any, kind: type[S], field: str = "") -> S:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        found = _FAULTY_FIELD.search(said := str(error)[:300])
        param = ".".join(filter(None, (field, found and found["path"], found and found["name"]))) or None
        message = f"{field or 'The request'} is not valid: {said}."
        code: Code = "unsupported_parameter" if "unknown field" in said else "invalid_value"
        raise BadRequest(message, param=param, code=code) from None


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Choice:
    """One of the answers that a body asks for."""

    request: GenerateRequest
    echoed: Content | None = None  # the prompt, if the answer is to begin with it
    prompt_only: bool = False  # max_tokens=0: the one token that the engine makes is dropped


def completion_choices(body: CompletionBody, service: Service) -> list[Choice]:
    """`n` for each prompt, in the order of their indices."""
    asked, prompts, made = body.settings(), _prompts(body), []
    if prompt_only := body.echo and body.max_tokens == 0:
        asked["max_tokens"] = 1
    service.check_room(len(prompts) * body.n)
    for place, prompt in enumerate(prompts, 1):
        name = f"Prompt {place:,} of {len(prompts):,}" if len(prompts) > 1 else "The prompt"
        request = service.clients.request(prompt, asked, chat=False, name=name, logprobs=body.logprobs)
        request = replace(request, score_prompt=body.echo and body.logprobs is not None)
        made += [Choice(each, prompt if body.echo else None, prompt_only) for each in _siblings(request, body)]
    return made


def _prompts(body: CompletionBody) -> list[Content]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    ids = [item for item in body.prompt if isinstance(item, int)]
    if len(ids) == len(body.prompt):
        return [ids]
    if ids:
        fix = "Put each prompt's ids in a list of their own"
        raise BadRequest(f"prompt mixes token ids with whole prompts. {fix}.", param="prompt")
    return [item for item in body.prompt if not isinstance(item, int)]


def chat_choices(body: ChatBody, service: Service) -> list[Choice]:
    clients = service.clients
    if not clients.tokenizer.has_chat:
        raise unsupported("messages", "The model has no chat template. Use /v1/completions.")
    if body.top_logprobs and not body.logprobs:
        raise BadRequest("top_logprobs needs logprobs=true.", param="top_logprobs")
    try:
        chat = read_chat(body.messages, "in its list")
    except Unreadable as error:
        raise BadRequest(f"The request {error}.", param="messages") from None
    if others := unknown_roles([chat], clients.tokenizer):
        raise BadRequest(f"The chat template has no role {others[0][:40]}. Use {', '.join(ROLES)}.", param="messages")
    service.check_room(body.n)
    row = PromptRow(chat, chat_template_kwargs=body.chat_template_kwargs)
    logprobs = body.top_logprobs if body.logprobs else None
    request = clients.request(row, body.settings(), chat=True, field="messages", logprobs=logprobs)
    return list(map(Choice, _siblings(request, body)))


def _siblings(request: GenerateRequest, body: Body) -> list[GenerateRequest]:
    if body.n > 1 and request.generation.num_beams > 1:
        raise unsupported(
            "n", f"n={body.n} is not supported with beam search, which gives only its best beam. Drop one."
        )
    return [replace(request, stream=body.stream, generation=sibling(request.generation, n)) for n in range(body.n)]
