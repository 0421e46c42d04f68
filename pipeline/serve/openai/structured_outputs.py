"""vLLM's `structured_outputs`, and the `guided_*` fields that came before it."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from pipeline.config.json_schema import MAX_BYTES
from pipeline.requests.schemas import ANY_OBJECT
from pipeline.serve.options import Guide
from pipeline.serve.preprocessing import BadRequest, unsupported
from pipeline.text import first_line, format_bytes, shorten

_KINDS = ("json", "regex", "choice", "grammar", "json_object")


def guide_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a request's fields, with those of a guide replaced by a schema or a `Guide`."""
    rest = dict(fields)
    guides = [(f"guided_{kind}", kind, rest.pop(f"guided_{kind}")) for kind in _KINDS if f"guided_{kind}" in rest]
    if (structured := rest.pop("structured_outputs", None)) is not None:
        guides.append(("structured_outputs", *_only_kind(structured)))
    if not guides:
        return rest
    (field, kind, value), *others = guides
    if others:
        raise BadRequest(f"{field} and {others[0][0]} both constrain the answer. Give one.", param=field)
    if kind == "json_object":
        return rest | {field: ANY_OBJECT}
    if kind == "json":
        return rest | {field: value}
    # No schema then holds the answer, not even the server's default one.
    return rest | {field: None, "guide": Guide(field, _lark(field, kind, value))}


def _only_kind(structured: Any) -> tuple[str, Any]:
    for name in ("disable_additional_properties", "whitespace_pattern", "structural_tag"):
        if getattr(structured, name):
            raise unsupported(f"structured_outputs.{name}", f"structured_outputs.{name} is not supported. Drop it.")
    given = [(kind, getattr(structured, kind)) for kind in _KINDS if getattr(structured, kind) not in (None, False)]
    if len(given) != 1:
        message = f"structured_outputs takes exactly one of {', '.join(_KINDS)}, and has {len(given)}."
        raise BadRequest(message, param="structured_outputs")
    return given[0]


def _lark(field: str, kind: str, value: Any) -> str:
    text = json.dumps(value) if kind == "choice" else value
    if len(text.encode()) > MAX_BYTES:
        raise BadRequest(f"{field} is over the limit of {format_bytes(MAX_BYTES)}. Shorten it.", param=field)
    if kind == "choice":
        # llguidance reads no escaped surrogate pair, so emoji are written as they are.
        return "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    if kind == "regex":
        lark: str = json.loads(grammar_from("regex", text))["grammars"][0]["lark_grammar"]
        return lark
    try:
        return any_to_lark(text)
    except Exception as error:  # llguidance's GBNF reader raises plain exceptions
        cause = shorten(first_line(error), 240).rstrip(".")
        raise BadRequest(f"{field} is neither a GBNF nor a Lark grammar: {cause}.", param=field) from None
