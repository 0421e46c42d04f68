"""Prompts in JSON or JSON Lines. Either is read whichever the file's name claims."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, filterfalse, islice
from typing import Any

from pipeline.requests.files.columns import is_setting, matching_columns
from pipeline.requests.files.rows import RowReader, with_settings
from pipeline.requests.messages import UnreadableInput, is_chat
from pipeline.spec.work import PromptInput

_NEXT = re.compile(r"\S")
_NEXT_ITEM = re.compile(r"[^\s,:]")


def has_more_items(text: str, limit: int) -> bool:
    """Whether the text has more rows than `limit`, or a list of more at its top or in its outermost object.

    It keeps no item and stops at the limit, where parsing such a list whole would take gigabytes.
    """
    if text.count(",") + text.count("\n") < limit:
        return False
    decode = json.JSONDecoder(strict=False).raw_decode
    counts = [0]  # of the items in each container that is open, the text itself first
    opened, place = "", 0
    with suppress(ValueError, RecursionError, IndexError):  # reading the text will name the fault
        while counts[-1] <= limit and (found := _NEXT_ITEM.search(text, place)):
            char, place = found[0], found.start()
            if char in "]}":
                counts.pop()
                opened, place = opened[:-1], place + 1
                continue
            counts[-1] += 1
            if counts[0] == 1 and opened + char in ("[", "{", "{["):
                counts.append(0)
                opened, place = opened + char, place + 1
            else:
                _, place = decode(text, place)
        return counts[-1] > limit
    return False


def looks_like_json(text: str, column: str | None) -> bool:
    try:
        _, first = next(_values(text), (0, None))
    except UnreadableInput:
        return False
    if isinstance(first, list):  # but not a line that starts with a footnote mark, such as [1]
        return bool(first) and isinstance(first[0], str | dict | list)
    return isinstance(first, dict) and bool(matching_columns(list(first), column))


def json_prompts(text: str, column: str | None, reader: RowReader) -> Iterator[PromptInput]:
    values = _values(text)
    firsts = list(islice(values, 2))
    for line, value in chain(firsts, values):
        shared: list[tuple[str, Any]] = []
        # Only as a whole file: in one row of many, a list is more likely the turns of one conversation.
        if len(firsts) == 1 and not column and is_chat([value]):
            value = [value]
        elif len(firsts) == 1 and isinstance(value, dict) and (key := _list_key(value, column)) is not None:
            column = None if matching_columns([key], column) else column
            wrapper, value = value, value.pop(key)
            shared = [entry for entry in wrapper.items() if is_setting(entry[0]) and not reader.ignores(entry[0])]
            reader.leave_out([entry for entry in wrapper.items() if not is_setting(entry[0])], f'beside "{key[:40]}"')
        if isinstance(value, list) and not is_chat(value):
            for number, item in enumerate(value, 1):
                yield with_settings(reader.prompt(item, column, where := f"in item {number:,}"), shared, where)
        else:
            yield reader.prompt(value, column, f"on line {line:,}")


def _list_key(wrapper: dict[str, Any], column: str | None) -> str | None:
    """That of the list in {"prompts": [...]} or {"data": [...]}."""
    keys = list(wrapper)
    lists = [key for key, value in wrapper.items() if isinstance(value, list) and value and not is_chat(value)]
    if found := matching_columns(keys, column):
        return keys[found[0]] if len(found) == 1 and keys[found[0]] in lists else None
    lists = list(filterfalse(is_setting, lists))
    return lists[0] if len(lists) == 1 and isinstance(wrapper[lists[0]][0], dict) else None


def _values(text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
    line, counted, end = 1, 0, 0
    while start := _NEXT.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            where = f"line {error.lineno:,}, column {error.colno:,}"
            raise UnreadableInput(
                f"is not valid JSON at {where}: {_fault(error)}, or try prompts.format=lines"
            ) from None
        except (ValueError, RecursionError) as error:
            raise UnreadableInput(f"cannot be read from line {line:,}: {error}. Mend that value") from None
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
