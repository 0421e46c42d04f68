"""Prompts in JSON or JSON Lines. Either is read whichever the file's name claims."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from pipeline.requests.files.rows import Unreadable, matching_columns, prompt_column
from pipeline.spec.work import Chat, Message

_NEXT = re.compile(r"\S")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def looks_like_json(text: str, column: str | None) -> bool:
    try:
        _, first = next(_values(text), (0, None))
    except Unreadable:
        return False
    if isinstance(first, list):  # but not a line that starts with a footnote mark, such as [1]
        return bool(first) and isinstance(first[0], str | dict | list)
    return isinstance(first, dict) and bool(matching_columns(list(first), column))


def json_prompts(text: str, column: str | None) -> Iterator[str | Chat]:
    values = _values(text)
    firsts = list(islice(values, 2))
    for line, value in chain(firsts, values):
        # Only as a whole file: in one row of many, a list is more likely the turns of one conversation.
        if len(firsts) == 1 and isinstance(value, dict):
            value, column = _unwrapped(value, column)
        if isinstance(value, list) and not _is_chat(value):
            for number, item in enumerate(value, 1):
                yield as_prompt(item, column, f"in item {number:,}")
        else:
            yield as_prompt(value, column, f"on line {line:,}")


def _unwrapped(wrapper: dict[str, Any], column: str | None) -> tuple[Any, str | None]:
    """The list in {"prompts": [...]} or {"data": [...]}, and the column that is still to be looked for."""
    inner = list(wrapper.values())
    lists = [i for i, value in enumerate(inner) if isinstance(value, list) and value and not _is_chat(value)]
    if found := matching_columns(list(wrapper), column):
        return (inner[found[0]], None) if len(found) == 1 and found[0] in lists else (wrapper, column)
    if len(lists) == 1 and isinstance(inner[lists[0]][0], dict):
        return inner[lists[0]], column
    return wrapper, column


def _values(text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
    line, counted, end = 1, 0, 0
    while start := _NEXT.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            where = f"line {error.lineno:,}, column {error.colno:,}"
            raise Unreadable(f"is not valid JSON at {where}: {_fault(error)}, or try prompts.format=lines") from None
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"cannot be read from line {line:,}: {error}. Mend that value") from None
        yield line, value


def _fault(error: json.JSONDecodeError) -> str:
    """The decoder's own words say what it expected, not what people have done."""
    before, after = error.doc[max(0, error.pos - 200) : error.pos], error.doc[error.pos : error.pos + 200]
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Delete it"
    if after.startswith(("'", "\u201c", "\u201d")):
        return "JSON takes straight double quotes only. Change them"
    if (before.rstrip().endswith(",") and after.startswith(("]", "}"))) or re.match(r",\s*([]}{]|$)", after):
        return "there is a comma too many. Delete it"
    return f"{error.msg}. Mend it"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and {"role", "content"} <= _message_fields(items[0]).keys()


def _message_fields(item: Any) -> dict[str, Any]:
    fields = {key.lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    if "role" not in fields and isinstance(speaker := fields.get("from"), str) and "value" in fields:  # ShareGPT's
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields["value"]}
    return fields


def as_prompt(value: Any, column: str | None, where: str) -> str | Chat:
    if isinstance(value, dict):
        value = list(value.values())[prompt_column(list(value), column, where)]
    if isinstance(value, dict) and matching_columns(list(value), None):  # a request's body, as in a batch file
        return as_prompt(value, None, where)
    if isinstance(value, list) and _is_chat(value):
        return tuple(_message(item, where) for item in value)
    if not isinstance(value, str) or not value.strip():
        raise Unreadable(f"has {json.dumps(value)[:40]} {where}, not a prompt. Give text or a list of messages")
    return value


def _message(item: Any, where: str) -> Message:
    fields = _message_fields(item)
    role, content = fields.get("role"), fields.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str) or fields.get("tool_calls"):
        raise Unreadable(f"has a message {where} that is not plain text. Give each a role and a content")
    return Message(role.strip().lower(), content)
