"""Reading a request's body, and the fields that several routes have."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from pipeline.requests.schemas import ANY_OBJECT
from pipeline.serve.openai.structured_outputs import guide_settings
from pipeline.serve.options import GUIDE_FIELDS, OWNER_FIELDS
from pipeline.serve.preprocessing import BadRequest, Code, unsupported
from pipeline.text import nearest

Json = dict[str, Any]
_Choices = Annotated[list[str], Meta(min_length=1)]

# Labels, and hints about billing, storage, speed and style. Whatever their values, the answer is the same.
_HARMLESS = frozenset(
    "client_metadata metadata prediction prompt_cache_options prompt_cache_retention "  # noqa: SIM905
    "service_tier store verbosity parallel_tool_calls".split()
).union(OWNER_FIELDS)
_MOST_ENTRIES = 2**16  # keys of an object, such as logit_bias, or objects in a list, such as messages
_MOST_STOP_IDS = 1024
_LIST_OF_OBJECTS = re.compile(rb"\[\s*\{")
_FAULTY_FIELD = re.compile(r"(?:field `(?P<name>[^`]*)`)?(?: - at `(?:key` in `)?\$\.?(?P<path>[^`]*)`)?$")


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Addressed(Strict, kw_only=True):
    """The body of any route."""

    # Parameters that we lack, each with the value that asks for nothing. Many clients send these unbidden.
    neutral: ClassVar[Json] = {
        "best_of": 1,
        "modalities": ["text"],
        "suffix": "",
        "bad_words": [],
        "use_beam_search": False,
    }

    model: str | None = None

    def is_plain(self) -> bool:
        """Returns whether preparing it is known to take no more than its size suggests, unlike compiling a schema."""
        return False


class _StructuredOutputs(Strict):
    json: str | Json | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None  # our JSON has fixed spacing either way
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class Decoding(Addressed, kw_only=True):
    """The parameters of every route that generates."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Json | None = None
    min_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None
    priority: int | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=_MOST_STOP_IDS)] | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def settings(self) -> Json:
        given = _given({name: getattr(self, name) for name in Decoding.__struct_fields__ if name != "model"})
        if self.top_k == -1:  # vLLM's word for all
            given["top_k"] = 0
        if self.top_p == 0:  # which leaves the likeliest token
            given |= {"top_p": 1.0, "top_k": 1}
        return guide_settings(given)


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class TokenizeBody(Addressed, kw_only=True):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Addressed, kw_only=True):
    tokens: list[int]


T = TypeVar("T", bound=Addressed)
S = TypeVar("S")


def parse(data: bytes, kind: type[T]) -> T:
    try:
        _check_sizes(data)
        fields = _given(msgspec.json.decode(data, type=Json))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"The body is not a JSON object: {error}.", param=None) from None
    for name in [name for name in fields if name not in kind.__struct_fields__]:
        value = fields.pop(name)
        if name in kind.neutral and value != kind.neutral[name]:
            fix = f"Drop it, or give {json.dumps(kind.neutral[name])}"
            raise unsupported(name, f"The parameter {name} is not supported. {fix}.")
        if name not in kind.neutral and name not in _HARMLESS:
            guess = nearest(name := name[:64], [*kind.__struct_fields__, *_HARMLESS])
            raise unsupported(name, f"The parameter {name} is not supported." + f" Did you mean {guess}?" * bool(guess))
    return typed(fields, kind)


def _check_sizes(data: bytes) -> None:
    """Before they are built, since 400,000 keys or 140,000 dicts hold the interpreter's lock for 0.2 s."""
    for name, raw in msgspec.json.decode(data, type=dict[str, msgspec.Raw]).items():
        if _LIST_OF_OBJECTS.match(text := bytes(raw)):
            found, kind = len(msgspec.json.decode(text, type=list[msgspec.Raw])), "items"
        else:
            found, kind = text.count(b'":') * text.startswith(b"{"), "keys"
        if found > _MOST_ENTRIES:
            message = f"{name[:64]} has {found:,} {kind}, and the limit is {_MOST_ENTRIES:,}. Give fewer."
            raise BadRequest(message, param=name[:64])


def typed(value: Any, kind: type[S], field: str = "") -> S:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        found = _FAULTY_FIELD.search(said := str(error)[:300])
        param = ".".join(filter(None, (field, found and found["path"], found and found["name"]))) or None
        message = f"{field or 'The request'} is not valid: {said}."
        code: Code = "unsupported_parameter" if "unknown field" in said else "invalid_value"
        raise BadRequest(message, param=param, code=code) from None


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class _Schema(Strict, kw_only=True):
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class _Format(_Schema, kw_only=True):
    """The completion routes nest the schema's fields, and the responses route does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


def add_format(settings: Json, given: Json, field: str) -> None:
    """The type `text` lifts the server's schema, but gives way to a guide in the same request."""
    schema = _schema_of(given, field)
    if schema is not None or settings.keys().isdisjoint(GUIDE_FIELDS):
        settings[field] = schema


def _schema_of(given: Json, field: str) -> Json | None:
    """The schema that an answer's format asks for. None is free text."""
    wanted = typed(given, _Format, field)
    schema = (wanted.json_schema or wanted).schema
    if (schema is None) == (wanted.type == "json_schema"):
        fix = "Give one" if schema is None else "Give the type json_schema"
        raise BadRequest(
            f"{field} has the type {wanted.type} and {'no' if schema is None else 'a'} schema. {fix}.", param=field
        )
    return ANY_OBJECT if wanted.type == "json_object" else schema
