"""`generation.json_schema` names a file and then holds its content, so no record or export needs the file."""

import json
from pathlib import Path
from typing import Any

from pipeline.errors import Refused
from pipeline.text import MIB, decode_text_file, first_line, format_bytes

KEY = "generation.json_schema"
MAX_BYTES = MIB // 4  # rank 0 takes about a second to compile so much, and later requests wait


def is_inline(value: str) -> bool:
    return value.lstrip().startswith("{")


def read_schema(value: str, where: str = "") -> str:
    """From a file's name, or from the schema itself."""
    if is_inline(value):
        return schema_text(value, KEY + where)
    name = f"{KEY}={value}{where}"
    try:
        with Path(value).expanduser().open("rb") as file:
            data = file.read(16 * MAX_BYTES + 1)  # room for indentation and UTF-16
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Refused(f"{name} cannot be read: {cause}. Give a JSON file.") from None
    if len(data) > 16 * MAX_BYTES:
        raise _too_large(name)
    try:
        return schema_text(decode_text_file(data), name)
    except ValueError as error:
        raise Refused(f"{name} {error}.") from None


def schema_text(schema: Any, name: str = "The JSON schema") -> str:
    """One spelling for each schema, from its JSON text or its mapping. Properties keep their order."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        length = len(text.encode())
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        fix = "Use straight double quotes, and no comments or trailing commas"
        raise Refused(f"{name} is not JSON: {error.msg.removesuffix(' at')} at {place}. {fix}.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"{name} holds what JSON cannot: {first_line(error)}. Give plain values.") from None
    if not isinstance(schema, dict):
        raise Refused(f"""{name} is not a JSON object. Give one, such as {{"type": "object"}}.""")
    if length > MAX_BYTES:
        raise _too_large(name)
    return text


def _too_large(name: str) -> Refused:
    return Refused(f"{name} is over the limit of {format_bytes(MAX_BYTES)}. Share its repeated parts through $defs.")
