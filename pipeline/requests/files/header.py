"""Finds a table's header. A row above it is passed over only where it cannot be one of the table's own."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from pipeline.requests.files.columns import columns_of, is_known_name, matching_columns, plain
from pipeline.requests.messages import UnreadableInput
from pipeline.text import shorten

_VALUE = re.compile(r"[-+]?\d[\d.,:/-]*|\S+ .*[.?!]")  # a number, a date or a sentence


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Header(NamedTuple):
    delimiter: str
    row: Row
    above: Sequence[Row]
    below: Sequence[Row]  # the first few


def find_header(tops: Mapping[str, Sequence[Row]], column: str | None) -> Header:
    """Returns the first row that names the prompts' column. `tops` has the file's first rows under each delimiter."""
    candidates = [
        Header(delimiter, row, rows[:index], rows[index + 1 :])
        for delimiter, rows in tops.items()
        for index, row in enumerate(rows)
        if matching_columns(row.cells, column)
    ]
    candidates.sort(key=lambda header: (header.row.line, -len(header.row.cells)))
    if not candidates:
        _refuse_first_row(tops, column, None)
    first = candidates[0]
    if first.row.filled == 1:  # a title may be the column's very name
        wider = (each for each in candidates if each.row.filled > 1 and _has_only_titles_above(each, column))
        table = next(wider, None)
        if table and (not _is_unmistakable(table, column) or _reads_as_data(table) or not _has_wide_rows(table)):
            raise UnreadableInput(
                f"could have its header on line {first.row.line:,} or on line {table.row.line:,}. Delete the lines "
                "above the header, or put each prompt that holds a delimiter in double quotes"
            )
        first = table or first
    if not _has_only_titles_above(first, column):
        _refuse_first_row(tops, column, first)
    if not column and not _is_unmistakable(first, column) and _reads_as_data(first):
        name = first.row.cells[matching_columns(first.row.cells, None)[0]].strip()
        raise UnreadableInput(
            f"has a row on line {first.row.line:,} that could be its header or data. Add a header above it, or try "
            f"prompts.column={name} if it is one"
        )
    return first


def _has_only_titles_above(header: Header, column: str | None) -> bool:
    if not header.above:
        return True
    is_unmistakable = _is_unmistakable(header, column)
    is_set_apart = header.row.line > header.above[-1].line + 1
    if is_unmistakable and is_set_apart and len(header.above) == 1:
        return True
    if is_unmistakable and all(row.cells[0].startswith("#") for row in header.above):  # an exporter's comments
        return True
    if header.row.filled == 1:
        return False
    if not is_unmistakable and (_reads_as_data(header) or not _has_wide_rows(header)):
        return False
    if is_set_apart:
        return all(row.filled < header.row.filled for row in header.above)
    return all(row.filled == 1 and row.cells[0].strip() for row in header.above)


def _has_wide_rows(header: Header) -> bool:
    """Whether rows follow, each of several cells. Otherwise the supposed header may be a prompt that holds a comma."""
    return bool(header.below) and all(len(row.cells) > 1 for row in header.below)


def _is_unmistakable(header: Header, column: str | None) -> bool:
    """Any one of the usual names, such as "question" or "text", may also be a value. Two of them in a row are not."""
    names = {plain(cell) for cell in header.row.cells if cell.strip()}
    if len(names) == 1:
        return bool(column) or names <= {"prompt", "prompts"}
    return sum(is_known_name(name) or name == plain(column or "") for name in names) > 1


def _reads_as_data(header: Header) -> bool:
    """Whether the row has a number or a sentence, or its supposed name for the prompts recurs as a value below."""
    cells = header.row.cells
    if header.row.filled == 1:
        return False
    if any(_VALUE.fullmatch(cell.strip()) for cell in cells):
        return True
    places = matching_columns(cells, None)[:1]
    return any(row.cells != cells and row.cells[i : i + 1] == [cells[i]] for row in header.below for i in places)


def _refuse_first_row(tops: Mapping[str, Sequence[Row]], column: str | None, later: Header | None) -> NoReturn:
    """Raises for a first row that does not name the prompts' column. `later` is a row that does."""
    firsts = [rows[0].cells for rows in tops.values() if rows]
    if not firsts:
        raise UnreadableInput("holds no prompts. Add one, or use prompts.text")
    try:
        columns_of(max(firsts, key=len), column, "in its first row")
    except UnreadableInput as error:
        refusal = f"{error}, or try prompts.format=lines if it has no header"
        if later:
            shown = shorten(later.delimiter.join(later.row.cells), 40)
            refusal += f'. If line {later.row.line:,} ("{shown}") is the header, delete the lines above it'
        raise UnreadableInput(refusal) from None
    raise AssertionError("a first row that names the column would have been taken")
