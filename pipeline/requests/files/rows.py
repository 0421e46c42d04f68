"""Makes a prompt of each row. A column that the row needs is used, or the row is refused."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pipeline.requests.files.columns import (
    REQUEST_FIELDS,
    TASKS,
    TEMPLATE_ARGUMENTS,
    columns_of,
    is_label,
    is_needed,
    is_prompt_name,
    names_referred_to,
    plain,
    reads_as_instruction,
)
from pipeline.requests.messages import UnreadableInput, is_chat, read_chat, read_json, read_text
from pipeline.spec.work import Chat, Message, PromptInput, PromptRow, make_prompt_input
from pipeline.text import join_first, shorten

Cell = tuple[str, Any]  # a column's name, and its value in one row

# Under these names only such values are bookkeeping: a data frame's index, and a batch file's route.
_BOOKKEEPING = {"": re.compile(r"\d+"), "url": re.compile(r"/v\d/\S*")}
_DATA = ("text", "content")  # such a column holds reviews or posts, whose "this product" points at no other column
_MOST_NAMES = 1000
_SHORTEST_COPY = 12  # characters. A shorter value may occur in the prompt by chance


class RowReader:
    """Also remembers what the plan should say of the file."""

    def __init__(self, ignored: Collection[str] | None = None) -> None:
        """`ignored` is `prompts.ignore_columns`, or None for rows to which that setting does not apply."""
        self._can_ignore = ignored is not None
        self._ignored = frozenset(map(plain, ignored or ()))
        self._notes: dict[str, None] = {}
        self._joined: dict[str, None] = {}
        self._unsent: dict[str, None] = {}

    def prompt(self, value: Any, column: str | None, where: str) -> PromptInput:
        if isinstance(value, dict):
            return self.row(list(map(str, value)), list(value.values()), column, where)
        if is_chat(value):
            return read_chat(value, where)
        if not isinstance(value, str) or not value.strip():
            shown = json.dumps(value, default=str)[:40]
            raise UnreadableInput(f"has {shown} {where}, not a prompt. Give text or a list of messages")
        return value

    def row(
        self, names: Sequence[str], values: Sequence[Any], column: str | None, where: str, *, in_table: bool = False
    ) -> PromptInput:
        def cells(places: list[int]) -> list[Cell]:
            return [(names[i], values[i]) for i in places if _filled(values[i]) and not self.ignores(names[i])]

        columns = columns_of(names, column, where)
        name, value = names[columns.prompt], values[columns.prompt]
        if plain(name) in ("messages", "conversations") and isinstance(value, str) and re.match(r"\s*\[\s*{", value):
            value = read_json(value, list, f'a value under "{name}"', where)
        prompt = self.prompt(value, None, where)  # it may be a row itself: a request's body, in a batch file
        if len(names) == 1:
            return prompt

        unsent = cells(columns.others)
        for cell in cells(columns.context):
            context = _context(cell[1])
            if not (context and isinstance(prompt, str)):
                unsent.append(cell)
            elif plain(name) in TASKS or not _is_copy(context, prompt):
                prompt += f"\n\n{context}"
                self._joined[f'"{name}", a blank line and "{cell[0]}"'] = None
        for cell in cells(columns.history):
            history = _history(cell[1], where)
            if history and isinstance(prompt, str):
                prompt = (*history, Message("user", prompt))
            else:
                unsent.append(cell)
        self.leave_out(unsent, where, prompt, is_picked=column is not None, is_task=plain(name) not in _DATA)

        settings = cells(columns.settings)
        if in_table or columns.others:  # a JSON row of a prompt and its settings alone is ours, not a data set's
            self._check_system(settings, where)
        return with_settings(prompt, settings, where)

    def ignores(self, name: str) -> bool:
        return plain(name) in self._ignored

    def leave_out(
        self,
        cells: Sequence[Cell],
        where: str,
        prompt: PromptInput = "",
        *,
        is_picked: bool = True,
        is_task: bool = True,
    ) -> None:
        """Refuses the cells that the prompt needs, and notes the rest. `is_picked`: its column was no guess."""
        cells = [(name, value) for name, value in cells if _filled(value) and not self.ignores(name)]
        if not cells:
            return
        names, text = [name for name, _ in cells], _text_of(prompt)
        referred_to = names_referred_to(text) if is_task else set()
        is_answered = "finish_reason" in names  # in a run's generations.jsonl, `text` is the answer
        needed = []
        for name, value in cells:
            is_rival = is_prompt_name(name) and not (is_picked or is_answered)
            if is_rival and isinstance(value, str) and text.partition("\n")[0] in value:
                continue  # the prompt again, formatted for training
            is_wanted = is_rival or plain(name) in referred_to or is_needed(name, value, names)
            if is_wanted and not _is_copy(value, text):
                needed.append(name)
            elif not _is_bookkeeping(name, value) and len(self._unsent) < _MOST_NAMES:
                self._unsent[f'"{name[:40]}"' if name.strip() else "a column with no name"] = None
        if needed:
            raise UnreadableInput(self._needed_refusal(needed[:8], where))

    def _needed_refusal(self, names: list[str], where: str) -> str:
        settings = [f"generation.{REQUEST_FIELDS[plain(name)]}" for name in names if plain(name) in REQUEST_FIELDS]
        fixes = []
        if len(settings) < len(names):
            fixes.append("Write what the question needs into the prompt")
        fixes.append(self._removal(names))
        if settings:  # giving these alone does not lift the refusal
            fixes.append(f"Then give {' and '.join(settings)}, for all prompts")
        listed = join_first([f'"{name[:40]}"' for name in names], 8)
        return f"has {listed} {where}, which the model would never be given. {'. '.join(fixes)}"

    def _removal(self, names: list[str]) -> str:
        if not self._can_ignore:
            return "To leave it out, remove it"
        ignored = [plain(name).replace(" ", "_") for name in (*sorted(self._ignored), *names)]
        return f"To leave it out, try 'prompts.ignore_columns={json.dumps(ignored, ensure_ascii=False)}'"

    def _check_system(self, settings: Sequence[Cell], where: str) -> None:
        for name, value in settings:
            if plain(name) != "system" or not isinstance(value, str):
                continue
            if not reads_as_instruction(value):
                raise UnreadableInput(
                    f'has "{shorten(value, 40)}" under "{name}" {where}, which could be a system message or a '
                    f'label. To send it, rename the column to "system_prompt". {self._removal([name])}'
                )
            self.note(f'The column "{name}" is sent as the system message.')

    def note(self, text: str) -> None:
        self._notes[text] = None

    def notes(self) -> Iterator[str]:
        yield from self._notes
        if self._joined:
            yield f"Where a row has both, its prompt is {join_first([*self._joined])}."
        if self._unsent:
            yield f"The prompt file also has {join_first([*self._unsent], 8)}, which the model is not given."


def with_settings(given: PromptInput, settings: Sequence[Cell], where: str) -> PromptInput:
    """Adds a system message and template arguments. Arguments that the prompt already has stay."""
    if not settings:
        return given
    row = PromptRow.of(given)
    system, args = row.system, dict[str, Any]()
    for name, value in ((plain(name), value) for name, value in settings if _filled(value)):
        if name in TEMPLATE_ARGUMENTS:
            value = read_json(value, TEMPLATE_ARGUMENTS[name], f"a value for {name.replace(' ', '_')}", where)
            if name == "tools" and not all(isinstance(tool, dict) for tool in value):
                raise UnreadableInput(f"has tools {where} that are not function definitions. Rename the column")
            args |= value if isinstance(value, dict) else {name: value}
        elif (text := read_text(value)) is None:
            raise UnreadableInput(f"has a system message {where} that is not text. Put it in quotes")
        elif (system or _own_system(row.prompt)) not in (None, text):
            raise UnreadableInput(f"has two system messages {where}, which differ. Keep one")
        else:
            system = text
    return make_prompt_input(row.prompt, system, args | row.chat_template_kwargs)


def _context(value: Any) -> str:
    """JSON has types where a table has text: a number, or several passages."""
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n\n".join(value)
    return str(value) if type(value) in (str, int, float) else ""


def _history(value: Any, where: str) -> Chat | None:
    """Returns earlier turns that are given as messages, or as pairs of a question and its answer."""
    try:
        turns = read_json(value, list, "a history", where)
    except UnreadableInput:
        return None
    if is_chat(turns):
        return read_chat(turns, where)
    messages = []
    for turn in turns:
        match turn:
            case [str(question), str(answer)]:
                messages += [Message("user", question), Message("assistant", answer)]
            case _:
                return None
    return tuple(messages)


def _text_of(given: PromptInput) -> str:
    prompt = given.prompt if isinstance(given, PromptRow) else given
    return prompt if isinstance(prompt, str) else "\n".join(message.content for message in prompt)


def _is_copy(value: Any, text: str) -> bool:
    """Whether the text holds the value already, as a prompt that was made from the other columns does."""
    if isinstance(value, list):
        has_lines_for_all = text.count("\n") >= len(value)
        return has_lines_for_all and all(isinstance(item, str) and item.strip() in text for item in value)
    if not isinstance(value, str):
        return False
    value = value.strip()
    if len(value) >= _SHORTEST_COPY:
        return value in text
    after_labels = (f": {value}", f". {value}", f") {value}")  # as in "Input: cat" and "B. cat"
    return any(line == value or line.endswith(after_labels) for line in text.splitlines())


def _is_bookkeeping(name: str, value: Any) -> bool:
    usual = _BOOKKEEPING.get(plain(name))
    return is_label(name) or bool(usual and usual.fullmatch(str(value)))


def _own_system(prompt: str | Chat) -> str | None:
    return None if isinstance(prompt, str) else next((each.content for each in prompt if each.is_system), None)


def _filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")  # a table's way to hold an empty list
    return value not in (None, [], {}) and value == value  # not NaN
