"""Reads prompts from JSON or JSON Lines. Both are accepted, whichever of the two the file's name claims."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from pipeline.requests.files.columns import is_setting_column, prompt_column_candidates
from pipeline.requests.files.rows import Cell, RowReader, apply_row_settings
from pipeline.requests.messages import UnreadableInput, is_chat
from pipeline.spec.work import PromptInput

_NEXT_VALUE = re.compile(r"\S")
_NEXT_ITEM = re.compile(r"[^\s,:]")
# The nestings in which a container may hold the prompts: a top-level list or object, or a list in that object.
_PROMPT_CONTAINERS = ("[", "{", "{[")


def has_more_items_than(text: str, limit: int) -> bool:
    """Returns whether the text has over `limit` rows, or a longer list at its top level or in its outermost object.

    No item is kept and counting stops at the limit, since parsing such a list whole would take gigabytes.
    """
    if text.count(",") + text.count("\n") < limit:
        return False

    decode = json.JSONDecoder(strict=False).raw_decode
    item_counts = [0]  # one for the text itself, and one for each container that is open
    open_brackets = ""
    position = 0
    with suppress(ValueError, RecursionError, IndexError):  # parsing the text reports the error later
        while item_counts[-1] <= limit and (match := _NEXT_ITEM.search(text, position)):
            char = match[0]
            if char in "]}":
                item_counts.pop()
                open_brackets = open_brackets[:-1]
                position = match.end()
                continue

            item_counts[-1] += 1
            if item_counts[0] == 1 and open_brackets + char in _PROMPT_CONTAINERS:
                item_counts.append(0)
                open_brackets += char
                position = match.end()
            else:
                _, position = decode(text, match.start())
        return item_counts[-1] > limit
    return False


def looks_like_json(text: str, column: str | None) -> bool:
    """Returns whether the text starts with a JSON list of prompts, or with a JSON object that has a prompt key."""
    try:
        _, first = next(_parse_values(text), (0, None))
    except UnreadableInput:
        return False
    if isinstance(first, list):  # but not a line that starts with a footnote mark, such as [1]
        return bool(first) and isinstance(first[0], str | dict | list)
    return isinstance(first, dict) and bool(prompt_column_candidates(list(first), column))


def read_json_prompts(text: str, column: str | None, reader: RowReader) -> Iterator[PromptInput]:
    """Yields the prompts of a text that holds one JSON value, or one on each line."""
    values = _parse_values(text)
    first_two = list(islice(values, 2))
    if len(first_two) == 1:
        line, value = first_two[0]
        yield from _read_document(value, line, column, reader)
        return
    for line, value in chain(first_two, values):
        yield from _read_value(value, line, column, reader)


def _read_document(value: Any, line: int, column: str | None, reader: RowReader) -> Iterator[PromptInput]:
    """Yields the prompts of a file's only JSON value, which may be one message, or an object around a list of prompts.

    A row among several is never unwrapped, since a list in such a row is more likely the turns of one conversation.
    """
    if not column and is_chat([value]):
        yield from _read_value([value], line, column, reader)
        return
    key = _prompt_list_key(value, column) if isinstance(value, dict) else None
    if key is None:
        yield from _read_value(value, line, column, reader)
        return

    items = value.pop(key)
    if prompt_column_candidates([key], column):  # `column` named the list, and not a key of its items
        column = None
    shared_settings: list[Cell] = []
    others: list[Cell] = []
    for name, entry in value.items():
        if not is_setting_column(name):
            others.append((name, entry))
        elif not reader.ignores(name):
            shared_settings.append((name, entry))
    reader.labels.check_none_beside_list(list(value), f'beside "{key[:40]}"')
    reader.check_unsent(others, f'beside "{key[:40]}"')
    yield from _read_items(items, column, reader, shared_settings)


def _read_value(value: Any, line: int, column: str | None, reader: RowReader) -> Iterator[PromptInput]:
    """Yields the prompts of one top-level JSON value: one for each item of a list, or else just one."""
    if isinstance(value, list) and not is_chat(value):
        yield from _read_items(value, column, reader, [])
    else:
        yield reader.read_value(value, column, f"on line {line:,}")


def _read_items(items: list[Any], column: str | None, reader: RowReader, settings: list[Cell]) -> Iterator[PromptInput]:
    """Yields a prompt for each item of a list, with the settings that all of the items share."""
    for number, item in enumerate(items, 1):
        where = f"in item {number:,}"
        yield apply_row_settings(reader.read_value(item, column, where), settings, where)


def _prompt_list_key(wrapper: dict[str, Any], column: str | None) -> str | None:
    """Returns the key of the prompts in {"prompts": [...]} or {"data": [...]}, or None unless one list stands out."""
    keys = list(wrapper)
    list_keys = [key for key, value in wrapper.items() if isinstance(value, list) and value and not is_chat(value)]

    candidates = [keys[index] for index in prompt_column_candidates(keys, column)]
    if candidates:
        is_the_list = len(candidates) == 1 and candidates[0] in list_keys
        return candidates[0] if is_the_list else None

    list_keys = [key for key in list_keys if not is_setting_column(key)]
    if len(list_keys) == 1 and isinstance(wrapper[list_keys[0]][0], dict):
        return list_keys[0]
    return None


def _parse_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yields (first line's number, value) for each top-level JSON value. Raises UnreadableInput for invalid JSON."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_dict_with_unique_keys)
    line = 1
    start = end = 0
    while match := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UnreadableInput(
                f"is not valid JSON at line {error.lineno:,}, column {error.colno:,}: {error.msg.removesuffix(' at')}. "
                "Use straight double quotes, with no comments, no trailing commas and no commas between rows, "
                "or try prompts.format=lines"
            ) from None
        except (ValueError, RecursionError) as error:
            raise UnreadableInput(f"cannot be read from line {line:,}: {error}. Correct that value") from None
        yield line, value


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs as a dict. Raises ValueError if a key repeats, since one of its values would be lost."""
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result
