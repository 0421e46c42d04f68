"""The bodies that clients send, and the work that they ask of the engine."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from pipeline.errors import Refused
from pipeline.requests.encoder import Content
from pipeline.requests.messages import ROLES, Unreadable, read_chat, unknown_roles
from pipeline.serve.clients import ClientRequests, sibling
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
    "store": False,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
}


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Decoding(Strict, kw_only=True):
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


class StreamOptions(Strict):
    include_usage: bool | None = None


class Body(Decoding, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    user: str = ""  # a label, which asks for nothing


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: Alternatives | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class TokenizeBody(Strict):
    prompt: str
    add_special_tokens: bool = True
    model: str | None = None


class DetokenizeBody(Strict):
    tokens: list[int]
    model: str | None = None


T = TypeVar("T", bound=Strict)


def parse(data: bytes, kind: type[T]) -> T:
    try:
        fields = _given(msgspec.json.decode(data, type=dict[str, Any]))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused(f"The body is not a JSON object: {error}.") from None
    for name in [name for name in fields if name not in kind.__struct_fields__]:
        if name not in _NEUTRAL:
            guess = nearest(name[:64], kind.__struct_fields__)
            raise Refused(f"The parameter {name[:64]} is not supported." + f" Did you mean {guess}?" * bool(guess))
        if fields.pop(name) != _NEUTRAL[name]:
            raise Refused(f"The parameter {name} is not supported. Drop it, or give {json.dumps(_NEUTRAL[name])}.")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise Refused(f"The request is not valid: {str(error)[:300]}.") from None


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Choice:
    """One of the answers that a body asks for."""

    request: GenerateRequest
    echoed: Content | None = None  # the prompt, if the answer is to begin with it
    prompt_only: bool = False  # max_tokens=0: the one token that the engine makes is dropped


def choices(
    body: CompletionBody | ChatBody, clients: ClientRequests, check_room: Callable[[int], None]
) -> list[Choice]:
    """`n` for each prompt, in the order of their indices."""
    asked = _given({name: getattr(body, name) for name in Decoding.__struct_fields__})
    echo = isinstance(body, CompletionBody) and body.echo
    if prompt_only := echo and body.max_tokens == 0:
        asked["max_tokens"] = 1
    contents, logprobs = _chat(body, clients) if isinstance(body, ChatBody) else (_prompts(body), body.logprobs)
    check_room(len(contents) * body.n)
    made = []
    for place, content in enumerate(contents, 1):
        name = f"Prompt {place:,} of {len(contents):,}" if len(contents) > 1 else "The prompt"
        request = clients.request(content, asked, chat=isinstance(body, ChatBody), name=name, logprobs=logprobs)
        if body.n > 1 and request.generation.num_beams > 1:
            raise Refused(f"n={body.n} is not supported with beam search, which gives only its best beam. Drop one.")
        echoed = content if echo else None
        request = replace(request, stream=body.stream, score_prompt=echo and logprobs is not None)
        for each in range(body.n):
            made.append(Choice(replace(request, generation=sibling(request.generation, each)), echoed, prompt_only))
    return made


def _prompts(body: CompletionBody) -> list[Content]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    ids = [item for item in body.prompt if isinstance(item, int)]
    if len(ids) == len(body.prompt):
        return [ids]
    if ids:
        raise Refused("prompt mixes token ids with whole prompts. Put each prompt's ids in a list of their own.")
    return [item for item in body.prompt if not isinstance(item, int)]


def _chat(body: ChatBody, clients: ClientRequests) -> tuple[list[Content], int | None]:
    if not clients.tokenizer.has_chat:
        raise Refused("The model has no chat template. Use /v1/completions.")
    if body.top_logprobs and not body.logprobs:
        raise Refused("top_logprobs needs logprobs=true.")
    try:
        chat = read_chat(body.messages, "in its list")
    except Unreadable as error:
        raise Refused(f"The request {error}.") from None
    if others := unknown_roles([chat], clients.tokenizer):
        raise Refused(f"The chat template has no role {others[0][:40]}. Use {', '.join(ROLES)}.")
    row = PromptRow(chat, chat_template_kwargs=body.chat_template_kwargs)
    return [row], body.top_logprobs if body.logprobs else None
