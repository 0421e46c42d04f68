"""Turns each row of a prompt file into a prompt. A column that the row needs is either sent or refused."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pipeline.requests.files.columns import (
    SETTING_BY_REQUEST_FIELD,
    TASK_NAMES,
    TEMPLATE_ARGUMENT_TYPES,
    classify_columns,
    columns_referred_to,
    is_label_column,
    is_prompt_column,
    is_required_cell,
    looks_like_instruction,
    normalize_name,
)
from pipeline.requests.files.labels import LabelReader
from pipeline.requests.messages import UnreadableInput, content_text, is_chat, read_chat, read_json
from pipeline.spec.work import Chat, Message, PromptInput, PromptRow, make_prompt_input
from pipeline.text import join_first, shorten

Cell = tuple[str, Any]  # a column's name, and its value in one row

# Under these names, only such values are bookkeeping: a data frame's index, and the route in a batch file.
_BOOKKEEPING_VALUES = {"": re.compile(r"\d+"), "url": re.compile(r"/v\d/\S*")}
# These prompt columns hold reviews or posts, in which "this product" does not refer to another column.
_FREE_TEXT_NAMES = ("text", "content")
_MAX_UNSENT_NAMES = 1000  # the most names of unsent columns that are remembered for the note
_MAX_NAMES_SHOWN = 8
_MIN_COPY_CHARS = 12  # a value shorter than this may occur in the prompt by chance


class RowReader:
    """Reads the rows of one file as prompts, and collects the notes that the plan shows about the file.

    In every method, `where` is the row's location for a message, such as "on line 3".
    """

    def __init__(self, ignored_columns: Collection[str] | None = None, label_column: str | None = None) -> None:
        """Takes `prompts.ignore_columns`, or None for rows to which that does not apply, and `evaluate.expected`."""
        self.labels = LabelReader(label_column)
        self._can_ignore_columns = ignored_columns is not None
        self._ignored_columns = frozenset(map(normalize_name, ignored_columns or ()))
        # These dicts are ordered sets.
        self._notes: dict[str, None] = {}
        self._joined_columns: dict[str, None] = {}
        self._unsent_columns: dict[str, None] = {}

    def read_value(self, value: Any, column: str | None, where: str) -> PromptInput:
        """Returns the prompt in a JSON value, which is text, a list of messages or an object that holds either.

        Raises UnreadableInput for blank text and for any other value.
        """
        if isinstance(value, dict):
            return self.read_row(list(map(str, value)), list(value.values()), column, where)
        if is_chat(value):
            return read_chat(value, where)
        if not isinstance(value, str) or not value.strip():
            excerpt = json.dumps(value, default=str)[:40]
            raise UnreadableInput(f"has {excerpt} {where}, not a prompt. Give text or a list of messages")
        return value

    def read_row(
        self, names: Sequence[str], values: Sequence[Any], column: str | None, where: str, *, in_table: bool = False
    ) -> PromptInput:
        """Returns the row's prompt with its context, history, system message and template arguments.

        Raises UnreadableInput if the row has no single prompt, or if the prompt needs a column that cannot be sent.
        The columns that were joined or left out are recorded for `notes`.
        """

        def cells_at(indexes: list[int]) -> list[Cell]:
            return self._usable_cells([(names[index], values[index]) for index in indexes])

        given_names = names
        names = self.labels.hide_label(given_names, column, where)
        roles = classify_columns(names, column, where)
        prompt_name = names[roles.prompt]
        prompt = self._read_prompt_cell(prompt_name, values[roles.prompt], where)
        if len(names) == 1:
            return prompt
        self.labels.read(given_names, values, roles.prompt, where)

        unsent = cells_at(roles.others)
        for name, value in cells_at(roles.context):
            context = _context_text(value)
            if not (context and isinstance(prompt, str)):
                unsent.append((name, value))
            elif normalize_name(prompt_name) in TASK_NAMES or not _is_already_in(context, prompt):
                prompt += f"\n\n{context}"
                self._joined_columns[f'"{prompt_name}", a blank line and "{name}"'] = None

        for name, value in cells_at(roles.history):
            history = _read_history(value, where)
            if history and isinstance(prompt, str):
                prompt = (*history, Message("user", prompt))
            else:
                unsent.append((name, value))

        is_task = normalize_name(prompt_name) not in _FREE_TEXT_NAMES
        self.check_unsent(unsent, where, prompt, is_column_chosen=column is not None, is_task=is_task)

        settings = cells_at(roles.settings)
        if in_table or roles.others:  # a JSON row with only a prompt and its settings is our format, not a data set's
            self._check_system_column(settings, where)
        return apply_row_settings(prompt, settings, where)

    def ignores(self, name: str) -> bool:
        """Returns whether `prompts.ignore_columns` lists this column."""
        return normalize_name(name) in self._ignored_columns

    def check_unsent(
        self,
        cells: Sequence[Cell],
        where: str,
        prompt: PromptInput = "",
        *,
        is_column_chosen: bool = True,
        is_task: bool = True,
    ) -> None:
        """Raises UnreadableInput if the prompt needs any of these unsent cells, and keeps the others' names for a note.

        `is_column_chosen` says that the user named the prompt column. `is_task` says that the prompt may refer to
        other columns.
        """
        cells = self._usable_cells(cells)
        if not cells:
            return

        names = [name for name, _ in cells]
        prompt_text = _prompt_text(prompt)
        referred_to = columns_referred_to(prompt_text) if is_task else set()
        is_generations_file = "finish_reason" in names  # in a run's generations.jsonl, `text` is the answer

        required = []
        for name, value in cells:
            could_be_prompt = is_prompt_column(name) and not is_column_chosen and not is_generations_file
            if could_be_prompt and isinstance(value, str) and prompt_text.partition("\n")[0] in value:
                continue  # the same prompt, formatted for training
            is_required = could_be_prompt or normalize_name(name) in referred_to or is_required_cell(name, value, names)
            if is_required and not _is_already_in(value, prompt_text):
                required.append(name)
            elif not _is_bookkeeping(name, value) and len(self._unsent_columns) < _MAX_UNSENT_NAMES:
                label = f'"{name[:40]}"' if name.strip() else "a column with no name"
                self._unsent_columns[label] = None
        if required:
            raise UnreadableInput(self._required_columns_message(required[:_MAX_NAMES_SHOWN], where))

    def add_note(self, text: str) -> None:
        """Adds a note about the file, unless an earlier row has added the same one."""
        self._notes[text] = None

    def notes(self) -> Iterator[str]:
        """Yields the notes on the rows read so far, including which columns were joined and which were not sent."""
        yield from self._notes
        if self._joined_columns:
            yield f"Where a row has both, its prompt is {join_first([*self._joined_columns])}."
        if self._unsent_columns:
            names = join_first([*self._unsent_columns], _MAX_NAMES_SHOWN)
            note = f"The prompt file also has {names}, which the model is not given."
            if not (self.labels.has_column or self.labels.likely_column()):
                note += " If a column has the right answers, name it in evaluate.expected to score them."
            yield note

    def _usable_cells(self, cells: Sequence[Cell]) -> list[Cell]:
        """Returns the cells that are neither empty nor ignored."""
        return [(name, value) for name, value in cells if _is_filled(value) and not self.ignores(name)]

    def _read_prompt_cell(self, name: str, value: Any, where: str) -> PromptInput:
        """Returns the prompt in the prompt column. The cell may itself be a row, as a batch file's `body` is."""
        is_chat_column = normalize_name(name) in ("messages", "conversations")
        if is_chat_column and isinstance(value, str) and re.match(r"\s*\[\s*{", value):
            value = read_json(value, list, f'a value under "{name}"', where)
        return self.read_value(value, None, where)

    def _check_system_column(self, settings: Sequence[Cell], where: str) -> None:
        """Raises UnreadableInput if a column named "system" could hold a label rather than a system message.

        If the column is clearly a system message, adds a note that it is sent as one.
        """
        for name, value in settings:
            if normalize_name(name) != "system" or not isinstance(value, str):
                continue
            if not looks_like_instruction(value):
                raise UnreadableInput(
                    f'has "{shorten(value, 40)}" under "{name}" {where}, which could be a system message or a '
                    f'label. To send it, rename the column to "system_prompt". {self._how_to_ignore([name])}'
                )
            self.add_note(f'The column "{name}" is sent as the system message.')

    def _required_columns_message(self, names: list[str], where: str) -> str:
        """Returns the message for columns that the prompt needs and that cannot be sent."""
        request_fields = [name for name in map(normalize_name, names) if name in SETTING_BY_REQUEST_FIELD]
        advice = []
        if len(request_fields) < len(names):
            advice.append("Write what the question needs into the prompt")
        advice.append(self._how_to_ignore(names))
        if request_fields:  # setting these does not by itself lift the refusal
            settings = [f"generation.{SETTING_BY_REQUEST_FIELD[name]}" for name in request_fields]
            advice.append(f"Then give {' and '.join(settings)}, for all prompts")

        listed = ", ".join(f'"{name[:40]}"' for name in names)
        return f"has {listed} {where}, which the model would never be given. {'. '.join(advice)}"

    def _how_to_ignore(self, names: list[str]) -> str:
        """Returns advice on leaving these columns out."""
        if not self._can_ignore_columns:
            return "To leave it out, remove it"
        ignored = [normalize_name(name).replace(" ", "_") for name in (*sorted(self._ignored_columns), *names)]
        return f"To leave it out, try 'prompts.ignore_columns={json.dumps(ignored, ensure_ascii=False)}'"


def apply_row_settings(prompt: PromptInput, settings: Sequence[Cell], where: str) -> PromptInput:
    """Returns the prompt with the system message and template arguments in `settings`.

    The prompt's own template arguments override those. Raises UnreadableInput for a malformed setting, or for two
    system messages that differ.
    """
    if not settings:
        return prompt

    row = PromptRow.of(prompt)
    system = row.system
    template_args: dict[str, Any] = {}
    for name, value in settings:
        if not _is_filled(value):
            continue
        if normalize_name(name) in TEMPLATE_ARGUMENT_TYPES:
            template_args |= _read_template_args(normalize_name(name), value, where)
            continue

        text = content_text(value)
        if text is None:
            raise UnreadableInput(f"has a system message {where} that is not text. Put it in quotes")
        earlier = system or _first_system_message(row.prompt)
        if earlier not in (None, text):
            raise UnreadableInput(f"has two system messages {where}, which differ. Keep one")
        system = text
    return make_prompt_input(row.prompt, system, template_args | row.chat_template_kwargs)


def _read_template_args(name: str, value: Any, where: str) -> dict[str, Any]:
    """Returns the template arguments in a `chat_template_kwargs`, `tools` or `documents` cell.

    Raises UnreadableInput if the cell is not JSON of the type that its name needs.
    """
    value = read_json(value, TEMPLATE_ARGUMENT_TYPES[name], f"a value for {name.replace(' ', '_')}", where)
    if name == "tools" and not all(isinstance(tool, dict) for tool in value):
        raise UnreadableInput(f"has tools {where} that are not function definitions. Rename the column")
    return value if isinstance(value, dict) else {name: value}


def _context_text(value: Any) -> str:
    """Returns a context cell as text. It may be a string, a number or a list of passages; anything else gives ""."""
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n\n".join(value)
    return str(value) if type(value) in (str, int, float) else ""


def _read_history(value: Any, where: str) -> Chat | None:
    """Returns the earlier turns in a list of messages or of [question, answer] pairs, or None for any other value."""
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


def _prompt_text(prompt: PromptInput) -> str:
    """Returns a prompt's text, or the contents of its messages on separate lines."""
    content = prompt.prompt if isinstance(prompt, PromptRow) else prompt
    if isinstance(content, str):
        return content
    return "\n".join(message.content for message in content)


def _is_already_in(value: Any, prompt_text: str) -> bool:
    """Returns whether the prompt's text holds the value, as a prompt that was made from the other columns does."""
    if isinstance(value, list):
        has_a_line_for_each = prompt_text.count("\n") >= len(value)
        return has_a_line_for_each and all(isinstance(item, str) and item.strip() in prompt_text for item in value)
    if not isinstance(value, str):
        return False

    value = value.strip()
    if len(value) >= _MIN_COPY_CHARS:
        return value in prompt_text
    labelled = (f": {value}", f". {value}", f") {value}")  # as in "Input: cat" and "B. cat"
    return any(line == value or line.endswith(labelled) for line in prompt_text.splitlines())


def _is_bookkeeping(name: str, value: Any) -> bool:
    """Returns whether the cell is an id, a label or the like, which is left out without a note."""
    if is_label_column(name):
        return True
    pattern = _BOOKKEEPING_VALUES.get(normalize_name(name))
    return bool(pattern and pattern.fullmatch(str(value)))


def _first_system_message(prompt: str | Chat) -> str | None:
    """Returns the text of a chat's first system message, or None if there is none."""
    if isinstance(prompt, str):
        return None
    return next((message.content for message in prompt if message.is_system), None)


def _is_filled(value: Any) -> bool:
    """Returns whether a cell holds anything other than blank text, null, NaN or an empty list or object."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]")  # a table holds an empty list as text
    is_nan = value != value
    return value not in (None, [], {}) and not is_nan
