"""What each column, or key, of a row is for, and which of them never reach the model."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pipeline.requests.messages import Unreadable, is_chat, read_chat, read_json, read_text
from pipeline.spec.work import Asked, Chat, PromptRow, asked
from pipeline.text import some

# In two ranks: a column of the first wins over any of the second.
_USUAL = (
    ("prompt", "prompts", "messages"),
    ("text", "question", "instruction", "input", "query", "content", "conversations"),
)
# A task in one of these is only half of the prompt where a row has one of those.
_TASKS, _CONTEXTS = ("instruction", "question", "query", "input"), ("input", "context", "passage")
_SYSTEM = ("system", "system prompt", "systemprompt", "system message", "system instruction")
_ARGUMENTS = {"chat template kwargs": dict, "tools": list, "documents": list}
# Labels and expected answers, which nobody means to send.
_NEVER_SENT = re.compile(
    r"(.* )?(ids?|idx|index|category|label|answers?|response|output|completion|target)"
    r"|split|version|model|method|finish reason"
)
# Under these names only such values are bookkeeping: a data frame's index, and a batch file's route.
_BOOKKEEPING = {"": re.compile(r"\d+"), "url": re.compile(r"/v\d/\S*")}
_MOST_NAMES = 1000


def matching_columns(names: Sequence[str], column: str | None) -> list[int]:
    if column and (exact := [i for i, name in enumerate(names) if name == column]):
        return exact
    for wanted in [(_plain(column),)] if column else _USUAL:
        if found := [i for i, name in enumerate(names) if _plain(name) in wanted]:
            return found
    return []


class Columns(NamedTuple):
    """Places in a row."""

    prompt: int
    context: list[int]
    settings: list[int]
    unsent: list[int]


def columns_of(names: Sequence[str], column: str | None, where: str) -> Columns:
    try:
        return _columns(tuple(names), column)
    except Unreadable as error:
        raise Unreadable(where.join(error.args)) from None


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...], column: str | None) -> Columns:
    """Its errors are in two parts, for the place to go between."""
    plain, found = list(map(_plain, names)), matching_columns(names, column)
    tasks = [i for i in found if plain[i] not in ("text", "input")]  # Alpaca's `text` holds the answer too
    if len(tasks) == 1 and plain[tasks[0]] in _TASKS and "input" in plain:
        found = tasks
    if not found:
        listed = some([f'"{name[:40]}"' for name in names if name.strip()], 8) or "nothing"
        raise Unreadable(f'has no "{column or "prompt"}" ', f", only {listed}. Pick one with prompts.column")
    if len(found) > 1:
        candidates = " and ".join(f'"{names[i]}"' for i in found)
        raise Unreadable(f"has {candidates} ", ", and either could be the prompt. Pick one with prompts.column")
    (prompt,) = found
    if not column and "role" in plain and plain[prompt] in ("content", "text"):
        raise Unreadable(
            "has a single message ",
            ', so the file could be one conversation or many. Give each conversation as {"messages": [...]} in JSON, '
            f"or try prompts.column={names[prompt]} to send each as a prompt",
        )
    others = [i for i in range(len(names)) if i != prompt]
    context = [i for i in others if plain[i] in _CONTEXTS and plain[prompt] in _TASKS and not column]
    settings = [i for i in others if is_setting(names[i])]
    unsent = [i for i in others if i not in context + settings and not _NEVER_SENT.fullmatch(plain[i])]
    return Columns(prompt, context, settings, unsent)


def is_setting(name: str) -> bool:
    return _plain(name) in (*_SYSTEM, *_ARGUMENTS)


class RowReader:
    """Makes a prompt of each row, and remembers what the plan should say of the columns."""

    def __init__(self) -> None:
        self._joined: dict[str, None] = {}
        self._unsent: dict[str, None] = {}

    def prompt(self, value: Any, column: str | None, where: str) -> Asked:
        if isinstance(value, dict):
            return self.row(list(map(str, value)), list(value.values()), column, where)
        if is_chat(value):
            return read_chat(value, where)
        if not isinstance(value, str) or not value.strip():
            shown = json.dumps(value, default=str)[:40]
            raise Unreadable(f"has {shown} {where}, not a prompt. Give text or a list of messages")
        return value

    def row(self, names: Sequence[str], cells: Sequence[Any], column: str | None, where: str) -> Asked:
        columns = columns_of(names, column, where)
        name, value = names[columns.prompt], cells[columns.prompt]
        if _plain(name) in ("messages", "conversations") and isinstance(value, str) and re.match(r"\s*\[\s*{", value):
            value = read_json(value, list, f'a value under "{name}"', where)
        prompt = self.prompt(value, None, where)  # it may be a row itself: a request's body, in a batch file
        for index in columns.context:
            if isinstance(prompt, str) and (context := _context(cells[index])).strip():
                prompt += f"\n\n{context}"
                self._joined[f'"{name}", a blank line and "{names[index]}"'] = None
            else:
                self.leave_out(names[index], cells[index])
        for index in columns.unsent:
            self.leave_out(names[index], cells[index])
        return with_settings(prompt, [(names[index], cells[index]) for index in columns.settings], where)

    def leave_out(self, name: str, value: Any) -> None:
        if (usual := _BOOKKEEPING.get(_plain(name))) and usual.fullmatch(str(value)):
            return
        if _filled(value) and len(self._unsent) < _MOST_NAMES and not _NEVER_SENT.fullmatch(_plain(name)):
            self._unsent[f'"{name[:40]}"' if name.strip() else "a column with no name"] = None

    def notes(self) -> Iterator[str]:
        if self._joined:
            yield f"Where a row has both, its prompt is {some([*self._joined])}."
        if self._unsent:
            yield f"The prompt file also has {some([*self._unsent], 8)}, which the model is not given."


def with_settings(given: Asked, settings: Sequence[tuple[str, Any]], where: str) -> Asked:
    """Adds a system message and template arguments. Arguments that the prompt already has stay."""
    if not settings:
        return given
    row = PromptRow.of(given)
    system, args = row.system, dict[str, Any]()
    for name, value in ((_plain(name), value) for name, value in settings if _filled(value)):
        if name in _ARGUMENTS:
            value = read_json(value, _ARGUMENTS[name], f"a value for {name.replace(' ', '_')}", where)
            args |= value if isinstance(value, dict) else {name: value}
        elif (text := read_text(value)) is None:
            raise Unreadable(f"has a system message {where} that is not text. Put it in quotes")
        elif (system or _own_system(row.prompt)) not in (None, text):
            raise Unreadable(f"has two system messages {where}, which differ. Keep one")
        else:
            system = text
    return asked(row.prompt, system, args | row.chat_template_kwargs)


def _context(value: Any) -> str:
    """JSON has types where a table has text: a number, or several passages."""
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n\n".join(value)
    return str(value) if type(value) in (str, int, float) and _filled(value) else ""


def _own_system(prompt: str | Chat) -> str | None:
    return None if isinstance(prompt, str) else next((each.content for each in prompt if each.is_system), None)


def _filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {}) and value == value  # not NaN


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()
