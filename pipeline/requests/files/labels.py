"""Takes the id and the right answer from each row of a prompt file."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from pipeline.errors import Problem, Refused, closest_match
from pipeline.requests.files.columns import normalize_name, prompt_column_candidates
from pipeline.requests.messages import UnreadableInput
from pipeline.spec.work import NO_LABEL, Label
from pipeline.text import join_first, shorten

_DEFAULT_COLUMN = "expected"
_ID_COLUMN = "id"
_LIKELY_COLUMNS = ("answer", "answers", "label", "target", "gold", "reference", "expected answer", "expected output")
_MAX_NAMES = 1000  # the most names of columns that are remembered for a message


class LabelReader:
    """Collects a Label for each row of one file. Whether every row has a right answer is for the scores check."""

    def __init__(self, column: str | None) -> None:
        """Takes `evaluate.expected`."""
        self.has_column = False  # whether any row so far has the label column
        self._named_column = column
        self._column = column or _DEFAULT_COLUMN
        self._other_names: dict[str, None] = {}  # an ordered set
        self._labels: list[Label] = []
        self._current = NO_LABEL

    def hide_label(self, names: Sequence[str], prompt_column: str | None, where: str) -> Sequence[str]:
        """Returns the names with the label column called "expected", which is never taken for a part of the prompt.

        Raises UnreadableInput if `evaluate.expected` names the prompt's own column.
        """
        if not self._named_column:
            return names
        index = self._label_index(names, where)
        if index is None:
            return names

        renamed = [*names[:index], _DEFAULT_COLUMN, *names[index + 1 :]]
        was_prompt = index in prompt_column_candidates(names, prompt_column)
        if was_prompt and prompt_column_candidates(renamed, prompt_column) in ([], [index]):
            raise UnreadableInput(
                f'has "{names[index]}" {where} as both the prompt and the right answer. '
                "Name another column in evaluate.expected or prompts.column"
            )
        return renamed

    def read(self, names: Sequence[str], values: Sequence[Any], prompt_index: int, where: str) -> None:
        """Takes the current row's label from its cells. Raises UnreadableInput for one that a record cannot hold."""
        label_index = self._label_index(names, where)
        id_index = next(iter(_indexes_of(tuple(names), _ID_COLUMN)), None)
        row_id = None
        if id_index not in (None, prompt_index):
            row_id = _value_or_none(values[id_index])

        others = [index for index in range(len(names)) if index not in (prompt_index, label_index, id_index)]
        if label_index is None or label_index == prompt_index:
            if len(self._other_names) < _MAX_NAMES:
                self._other_names |= dict.fromkeys(names[index] for index in others)
            # A row that is nested in the prompt's cell has been read first, and may have had a label.
            label = msgspec.structs.replace(self._current, id=row_id)
        else:
            self.has_column = True
            columns = {names[index]: values[index] for index in others}
            label = Label(row_id, _value_or_none(values[label_index]), columns)
        self._current = _as_recorded(label, where)

    def check_none_beside_list(self, names: Sequence[str], where: str) -> None:
        """Raises UnreadableInput if the label column is beside the list of prompts, where it belongs to no row."""
        if self._label_index(names, where) is not None:
            example = f'[{{"prompt": ..., "{self._column}": ...}}]'
            raise UnreadableInput(f'has "{self._column}" {where}. Put each right answer in its row, as in {example}')

    def end_row(self) -> None:
        """Keeps the label of the row that has just been read, which is empty if the row was only a prompt."""
        self._labels.append(self._current)
        self._current = NO_LABEL

    def finish(self, origin: str) -> Sequence[Label]:
        """Returns each row's label, or none if all are empty. Raises Refused if no row has the named column."""
        if self._named_column and not self.has_column:
            raise Refused(self._missing_column_problem(origin))
        if all(label == NO_LABEL for label in self._labels):
            return ()
        return self._labels

    def likely_column(self) -> str | None:
        """Returns a column that is not scored, though its name suggests right answers, or None."""
        if self.has_column:
            return None
        return next((name for name in self._other_names if normalize_name(name) in _LIKELY_COLUMNS), None)

    def _label_index(self, names: Sequence[str], where: str) -> int | None:
        """Returns the index of the label column, or None if there is none. Raises UnreadableInput for several."""
        indexes = _indexes_of(tuple(names), self._column)
        if len(indexes) > 1:
            raise UnreadableInput(f'has "{self._column}" {len(indexes)} times {where}. Keep one, or rename the others')
        return indexes[0] if indexes else None

    def _missing_column_problem(self, origin: str) -> Problem:
        """Returns the problem with an `evaluate.expected` that names none of the file's columns."""
        key = "evaluate.expected"
        names = [name for name in self._other_names if name.strip()]
        problem = Problem(f"is not a column of {origin}", key=key, value=self._column)
        if match := closest_match(self._column, names):
            return problem._replace(fixes=[{key: match}])
        if not names:
            return problem._replace(advice="Give JSON or CSV with the right answer in each row", fixes=[{key: None}])
        listed = join_first([f'"{shorten(name, 40)}"' for name in names], 8)
        return problem._replace(advice=f"Name one of {listed}")


@lru_cache(maxsize=64)  # the rows of a file share their names
def _indexes_of(names: tuple[str, ...], column: str) -> list[int]:
    """Returns the indexes of the names that are `column`, which is matched as the prompt's column is."""
    return prompt_column_candidates(names, column)


def _value_or_none(value: Any) -> Any:
    """Returns a cell's value, or None if the cell is blank text."""
    if isinstance(value, str) and not value.strip():
        return None
    return value


def _as_recorded(label: Label, where: str) -> Label:
    """Returns the label as a record will give it back, in which NaN is None. Raises UnreadableInput if none can."""
    try:
        return msgspec.json.decode(msgspec.json.encode(label), type=Label)
    except UnicodeEncodeError:
        raise UnreadableInput(f"has half of a surrogate pair {where}, which is not a character. Remove it") from None
    except (msgspec.MsgspecError, TypeError, RecursionError) as error:
        raise UnreadableInput(f"has a value {where} that cannot be stored: {error}. Correct that value") from None
