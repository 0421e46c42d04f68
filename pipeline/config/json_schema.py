"""Reads `generation.json_schema`. The setting then holds the schema itself, so no record or export needs the file."""

import json
from pathlib import Path
from typing import Any

from pipeline.errors import Refused, cite, set_in
from pipeline.text import MIB, decode_text_file, first_line, format_bytes

KEY = "generation.json_schema"
MAX_BYTES = MIB // 4  # rank 0 takes about a second to compile so much, and later requests wait
_MAX_FILE_BYTES = 16 * MAX_BYTES  # leaves room for indentation and UTF-16


def is_inline(value: str) -> bool:
    """Returns whether the setting's value is a schema, and not a file's name."""
    return value.lstrip().startswith("{")


def read_schema(value: str, origin: str | None = None) -> str:
    """Returns a schema as compact JSON, given a file's name or the schema itself. Raises Refused if it is invalid."""
    if is_inline(value):
        return schema_text(value, KEY + set_in(origin))

    subject = cite(KEY, value, origin)
    try:
        with Path(value).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Refused(f"{subject} cannot be read: {cause}. Give a JSON file.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise _too_large_error(subject)

    try:
        return schema_text(decode_text_file(data), subject)
    except ValueError as error:
        raise Refused(f"{subject} {error}.") from None


def schema_text(schema: Any, subject: str = "The JSON schema") -> str:
    """Returns a schema, given as JSON text or a mapping, as compact JSON in which properties keep their order.

    Raises Refused, naming `subject`, if the schema is not a JSON object or is too large.
    """
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        num_bytes = len(text.encode())
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        advice = "Use straight double quotes, and no comments or trailing commas"
        raise Refused(f"{subject} is not JSON: {error.msg.removesuffix(' at')} at {place}. {advice}.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"{subject} cannot be written as JSON: {first_line(error)}. Give plain values.") from None

    if not isinstance(schema, dict):
        raise Refused(f"""{subject} is not a JSON object. Give one, such as {{"type": "object"}}.""")
    if num_bytes > MAX_BYTES:
        raise _too_large_error(subject)
    return text


def _too_large_error(subject: str) -> Refused:
    return Refused(f"{subject} is over the limit of {format_bytes(MAX_BYTES)}. Share its repeated parts through $defs.")
