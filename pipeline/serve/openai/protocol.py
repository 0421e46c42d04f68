"""The request fields that several routes share, and the parser that turns a body into a typed request."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from pipeline.errors import did_you_mean
from pipeline.guard.access import CACHE_OWNER_FIELDS
from pipeline.requests.schemas import ANY_OBJECT
from pipeline.serve.errors import BadRequest, ErrorCode, unsupported_parameter
from pipeline.serve.openai.structured_outputs import StructuredOutputs, resolve_structured_outputs
from pipeline.serve.options import STRUCTURED_OUTPUT_FIELDS

Json = dict[str, Any]

# Fields that are dropped, and not refused, on a route whose body does not declare them. They cannot change that route's
# answer: most are labels, or hints about billing, storage, speed and style.
_IGNORED_FIELDS = frozenset(
    {
        "client_metadata",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
        "store",
        "verbosity",
        *CACHE_OWNER_FIELDS,
    }
)
_MAX_ENTRIES = 2**16  # the most keys in an object such as logit_bias, or items in a list such as messages
_MAX_STOP_TOKEN_IDS = 1024
_MAX_QUOTED_NAME_CHARS = 64
_MAX_VALIDATION_MESSAGE_CHARS = 300
_LIST_OF_OBJECTS = re.compile(rb"\[\s*\{")
# Matches the end of a msgspec error, such as "unknown field `usage` - at `$.stream_options`".
_ERROR_LOCATION = re.compile(r"(?:field `(?P<name>[^`]*)`)?(?: - at `(?:key` in `)?\$\.?(?P<path>[^`]*)`)?$")


class StrictStruct(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A JSON object in which an unknown field is an error."""


class RequestBody(StrictStruct, kw_only=True):
    """The base of every route's body."""

    # Parameters that are not supported, each with the value that asks for nothing. Many clients always send these.
    neutral_values: ClassVar[Json] = {
        "best_of": 1,
        "modalities": ["text"],
        "suffix": "",
        "bad_words": [],
        "use_beam_search": False,
    }

    model: str | None = None

    def is_cheap_to_prepare(self) -> bool:
        """Returns whether a small body of this request is quick enough to prepare on the event loop.

        The default is False. A route overrides this to allow a request with one sequence and no schema, grammar or
        tools.
        """
        return False


class GenerationBody(RequestBody, kw_only=True):
    """The sampling parameters, OpenAI's and vLLM's, that every route that generates takes."""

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
    stop_token_ids: Annotated[list[int], Meta(max_length=_MAX_STOP_TOKEN_IDS)] | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    def sampling_params(self) -> Json:
        """Returns the parameters that the client gave, in the form that `RequestPreprocessor.prepare` takes.

        `top_k=-1` becomes 0, and `top_p=0` becomes `top_k=1`. Raises BadRequest if a structured-output field is not
        valid.
        """
        params = {name: getattr(self, name) for name in GenerationBody.__struct_fields__ if name != "model"}
        params = _drop_nulls(params)
        if self.top_k == -1:  # vLLM's value for "all tokens"
            params["top_k"] = 0
        if self.top_p == 0:  # leaves only the likeliest token
            params["top_p"] = 1.0
            params["top_k"] = 1
        return resolve_structured_outputs(params)


class StreamOptions(StrictStruct):
    """The `stream_options` field."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # asks for padding, which no client reads


class _JsonSchemaFormat(StrictStruct, kw_only=True):
    """A JSON schema with the labels that OpenAI puts around it."""

    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class _ResponseFormat(_JsonSchemaFormat, kw_only=True):
    """An output format. The completion routes nest the schema under `json_schema`, and /v1/responses does not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchemaFormat | None = None


BodyT = TypeVar("BodyT", bound=RequestBody)
T = TypeVar("T")


def parse_body(data: bytes, body_type: type[BodyT]) -> BodyT:
    """Returns a JSON body as a typed request, in which a null counts as a missing field.

    Ignorable fields are dropped. Raises BadRequest if the body is not valid, or has a parameter that is not supported.
    """
    try:
        _check_entry_counts(data)
        fields = _drop_nulls(msgspec.json.decode(data, type=Json))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"The body is not a JSON object: {error}.", param=None) from None

    extra_names = [name for name in fields if name not in body_type.__struct_fields__]
    for name in extra_names:
        _check_ignorable(name, fields.pop(name), body_type)
    return convert_field(fields, body_type)


def convert_field(value: Any, struct_type: type[T], field: str = "") -> T:
    """Returns decoded JSON as a struct. `field` is where the value is in the body, and is empty for the whole body.

    Raises BadRequest, with the path of the faulty field as its `param`, if the value does not fit the struct.
    """
    try:
        return msgspec.convert(value, struct_type)
    except msgspec.ValidationError as error:
        reason = str(error)[:_MAX_VALIDATION_MESSAGE_CHARS]

    path = [field]
    if location := _ERROR_LOCATION.search(reason):
        path += [location["path"], location["name"]]
    param = ".".join(part for part in path if part)
    code: ErrorCode = "unsupported_parameter" if "unknown field" in reason else "invalid_value"
    raise BadRequest(f"{field or 'The request'} is not valid: {reason}.", param=param or None, code=code)


def add_response_format(params: Json, response_format: Json, field: str) -> None:
    """Sets `params[field]` to the JSON schema that an output format asks for.

    The type `text` sets None, which turns off the server's default schema. It sets nothing if `params` already has a
    structured-output field, such as `guided_json`. Raises BadRequest if the format is not valid.
    """
    schema = _schema_of_format(response_format, field)
    if schema is not None or params.keys().isdisjoint(STRUCTURED_OUTPUT_FIELDS):
        params[field] = schema


def _schema_of_format(response_format: Json, field: str) -> Json | None:
    """Returns the JSON schema that an output format asks for, or None for free text. Raises BadRequest if invalid."""
    parsed = convert_field(response_format, _ResponseFormat, field)
    schema = (parsed.json_schema or parsed).schema
    if parsed.type == "json_schema" and schema is None:
        raise BadRequest(f"{field} has the type json_schema and no schema. Give one.", param=field)
    if parsed.type != "json_schema" and schema is not None:
        raise BadRequest(f"{field} has the type {parsed.type} and a schema. Give the type json_schema.", param=field)

    if parsed.type == "json_object":
        return ANY_OBJECT
    return schema


def _check_entry_counts(data: bytes) -> None:
    """Raises BadRequest if a top-level field is an object with too many keys, or too long a list of objects.

    Keys are estimated from the raw bytes, nested ones included. The count comes before decoding, because building
    400,000 keys or 140,000 dicts holds the GIL for 0.2 s. Raises msgspec.DecodeError if the body is not a JSON object.
    """
    for name, raw in msgspec.json.decode(data, type=dict[str, msgspec.Raw]).items():
        value = bytes(raw)
        if _LIST_OF_OBJECTS.match(value):
            num_entries = len(msgspec.json.decode(value, type=list[msgspec.Raw]))
            unit = "items"
        elif value.startswith(b"{"):
            num_entries = value.count(b'":')  # a key's closing quote and its colon
            unit = "keys"
        else:
            continue

        if num_entries > _MAX_ENTRIES:
            param = name[:_MAX_QUOTED_NAME_CHARS]
            message = f"{param} has {num_entries:,} {unit}, and the limit is {_MAX_ENTRIES:,}. Give fewer."
            raise BadRequest(message, param=param)


def _check_ignorable(name: str, value: Any, body_type: type[RequestBody]) -> None:
    """Raises BadRequest unless a field that the route does not have can be ignored without changing the answer."""
    if name in body_type.neutral_values:
        neutral = body_type.neutral_values[name]
        if value != neutral:
            message = f"The parameter {name} is not supported. Drop it, or give {json.dumps(neutral)}."
            raise unsupported_parameter(name, message)
    elif name not in _IGNORED_FIELDS:
        param = name[:_MAX_QUOTED_NAME_CHARS]
        suggestion = did_you_mean(param, [*body_type.__struct_fields__, *sorted(_IGNORED_FIELDS)])
        raise unsupported_parameter(param, f"The parameter {param} is not supported.{suggestion}")


def _drop_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
