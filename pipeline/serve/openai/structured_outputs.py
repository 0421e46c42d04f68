"""vLLM's `structured_outputs` field, and the `guided_*` fields that came before it."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from llguidance import grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from pipeline.config.json_schema import MAX_BYTES
from pipeline.requests.schemas import ANY_OBJECT
from pipeline.serve.errors import BadRequest, unsupported_parameter
from pipeline.serve.options import GuidedGrammar
from pipeline.text import first_line, format_bytes, shorten

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_UNSUPPORTED_OPTIONS = ("disable_additional_properties", "whitespace_pattern", "structural_tag")
_MAX_GRAMMAR_ERROR_CHARS = 240


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """The `structured_outputs` field. Exactly one of its first five fields must be set."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None  # our JSON has fixed spacing either way
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class _OutputConstraint(NamedTuple):
    """A schema, regex, list of choices or grammar that a request gives for its answer."""

    field: str  # the request field that asked for it
    kind: str  # one of _KINDS
    value: Any


def resolve_structured_outputs(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a request's parameters, with its structured-output field resolved to a JSON schema or a Lark grammar.

    A schema is stored under the field's own name. A grammar is stored under `grammar`, and the field becomes None.
    Raises BadRequest if the request has more than one such field, or if the grammar is not valid.
    """
    resolved = dict(params)
    constraints = []
    for kind in _KINDS:
        field = f"guided_{kind}"
        if field in resolved:
            constraints.append(_OutputConstraint(field, kind, resolved.pop(field)))
    structured_outputs = resolved.pop("structured_outputs", None)
    if structured_outputs is not None:
        constraints.append(_only_constraint(structured_outputs))
    if not constraints:
        return resolved

    constraint, *others = constraints
    field = constraint.field
    if others:
        raise BadRequest(f"{field} and {others[0].field} both constrain the answer. Give only one.", param=field)

    if constraint.kind == "json_object":
        resolved[field] = ANY_OBJECT
    elif constraint.kind == "json":
        resolved[field] = constraint.value
    else:
        resolved[field] = None  # turns off the server's default schema
        resolved["grammar"] = GuidedGrammar(field, _to_lark(constraint))
    return resolved


def _only_constraint(structured_outputs: StructuredOutputs) -> _OutputConstraint:
    """Returns the constraint that `structured_outputs` sets. Raises BadRequest unless it sets exactly one."""
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(structured_outputs, name):
            param = f"structured_outputs.{name}"
            raise unsupported_parameter(param, f"{param} is not supported. Drop it.")

    kinds = [kind for kind in _KINDS if getattr(structured_outputs, kind) not in (None, False)]
    if len(kinds) != 1:
        message = f"structured_outputs takes exactly one of {', '.join(_KINDS)}, and has {len(kinds)}."
        raise BadRequest(message, param="structured_outputs")
    return _OutputConstraint("structured_outputs", kinds[0], getattr(structured_outputs, kinds[0]))


def _to_lark(constraint: _OutputConstraint) -> str:
    """Returns a list of choices, a regex, or a GBNF or Lark grammar, as a Lark grammar.

    Raises BadRequest if the constraint is too large, or is a grammar that cannot be parsed.
    """
    field, kind, value = constraint
    text = json.dumps(value) if kind == "choice" else value
    if len(text.encode()) > MAX_BYTES:
        raise BadRequest(f"{field} is over the limit of {format_bytes(MAX_BYTES)}. Shorten it.", param=field)

    if kind == "choice":
        # llguidance cannot read an escaped surrogate pair, so emoji are written unescaped.
        return "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    if kind == "regex":
        lark: str = json.loads(grammar_from("regex", text))["grammars"][0]["lark_grammar"]
        return lark
    try:
        return any_to_lark(text)
    except Exception as error:  # llguidance's GBNF parser raises plain exceptions
        cause = shorten(first_line(error), _MAX_GRAMMAR_ERROR_CHARS).rstrip(".")
        raise BadRequest(f"{field} is neither a GBNF nor a Lark grammar: {cause}.", param=field) from None
