"""Finds a table's header and delimiter. A row above the header is skipped only if it cannot be a row of data."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from pipeline.requests.files.columns import classify_columns, is_known_column, normalize_name, prompt_column_candidates
from pipeline.requests.messages import UnreadableInput
from pipeline.text import shorten

_DATA_CELL = re.compile(r"[-+]?\d[\d.,:/-]*|\S+ .*[.?!]")  # a number, a date or a sentence


class TableRow(NamedTuple):
    """The cells of one row, and the line on which the row starts."""

    line: int
    cells: list[str]

    @property
    def num_filled(self) -> int:
        """Returns the number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


class TableHeader(NamedTuple):
    """A row that may be the header, with the delimiter that splits it and the rows around it."""

    delimiter: str
    row: TableRow
    above: Sequence[TableRow]
    below: Sequence[TableRow]  # only the first few rows after the header


TopRows = Mapping[str, Sequence[TableRow]]  # a file's first rows, as each possible delimiter splits them


def find_header(top_rows: TopRows, column: str | None) -> TableHeader:
    """Returns the first row that names the prompt column, or a wider one below it if that row is only a title.

    Raises UnreadableInput if no row does, or if that row or a row above it could be data.
    """
    candidates = _header_candidates(top_rows, column)
    if not candidates:
        _refuse_first_row(top_rows, column, None)

    header = candidates[0]
    if header.row.num_filled == 1:  # it may be a title that is also the column's name, such as "Prompts"
        header = _wider_header_below(header, candidates, column) or header
    if not _has_only_titles_above(header, column):
        _refuse_first_row(top_rows, column, header)

    if not column and not _is_certain_header(header, column) and _looks_like_data(header):
        index = prompt_column_candidates(header.row.cells, None)[0]
        raise UnreadableInput(
            f"has a row on line {header.row.line:,} that could be its header or data. Add a header above it, or try "
            f"prompts.column={header.row.cells[index].strip()} if it is the header"
        )
    return header


def _header_candidates(top_rows: TopRows, column: str | None) -> list[TableHeader]:
    """Returns every row that names the prompt column, from the top. On one line, the most cells come first."""
    candidates = []
    for delimiter, rows in top_rows.items():
        for index, row in enumerate(rows):
            if prompt_column_candidates(row.cells, column):
                candidates.append(TableHeader(delimiter, row, above=rows[:index], below=rows[index + 1 :]))
    return sorted(candidates, key=lambda header: (header.row.line, -len(header.row.cells)))


def _wider_header_below(
    single_cell: TableHeader, candidates: Sequence[TableHeader], column: str | None
) -> TableHeader | None:
    """Returns the header of several columns that `single_cell` is a title of, or None if there is no such header.

    Raises UnreadableInput if either row could be the header.
    """
    for header in candidates:
        if header.row.num_filled == 1 or not _has_only_titles_above(header, column):
            continue
        if _is_certain_header(header, column) and not _looks_like_data(header) and _has_wide_rows_below(header):
            return header
        raise UnreadableInput(
            f"could have its header on line {single_cell.row.line:,} or on line {header.row.line:,}. Delete the lines "
            "above the header, or put each prompt that holds a delimiter in double quotes"
        )
    return None


def _has_only_titles_above(header: TableHeader, column: str | None) -> bool:
    """Returns whether every row above the header is a title or a comment, and so cannot be a row of data."""
    if not header.above:
        return True

    is_certain = _is_certain_header(header, column)
    follows_blank_line = header.row.line > header.above[-1].line + 1
    if is_certain and follows_blank_line and len(header.above) == 1:
        return True
    if is_certain and all(row.cells[0].startswith("#") for row in header.above):  # an exporter's comments
        return True

    if header.row.num_filled == 1:
        return False
    if not is_certain and (_looks_like_data(header) or not _has_wide_rows_below(header)):
        return False
    if follows_blank_line:
        return all(row.num_filled < header.row.num_filled for row in header.above)
    return all(row.num_filled == 1 and row.cells[0].strip() for row in header.above)


def _has_wide_rows_below(header: TableHeader) -> bool:
    """Returns whether rows follow, all with several cells. If not, the header may be a prompt that holds a comma."""
    return bool(header.below) and all(len(row.cells) > 1 for row in header.below)


def _is_certain_header(header: TableHeader, column: str | None) -> bool:
    """Returns whether the row's names prove that it is a header.

    One usual name, such as "question" or "text", may also be a value. Two of them in one row are not values.
    """
    names = {normalize_name(cell) for cell in header.row.cells if cell.strip()}
    if len(names) == 1:
        return bool(column) or names <= {"prompt", "prompts"}
    chosen = normalize_name(column or "")
    known_names = [name for name in names if is_known_column(name) or name == chosen]
    return len(known_names) > 1


def _looks_like_data(header: TableHeader) -> bool:
    """Returns whether a row of several cells has a number or a sentence, or its prompt column's name recurs below."""
    cells = header.row.cells
    if header.row.num_filled == 1:
        return False
    if any(_DATA_CELL.fullmatch(cell.strip()) for cell in cells):
        return True

    indexes = prompt_column_candidates(cells, None)
    if not indexes:
        return False
    index = indexes[0]
    data_rows = [row.cells for row in header.below if row.cells != cells]
    return any(index < len(row) and row[index] == cells[index] for row in data_rows)


def _refuse_first_row(top_rows: TopRows, column: str | None, later_header: TableHeader | None) -> NoReturn:
    """Raises UnreadableInput, since the first row names no prompt column. The message suggests any `later_header`."""
    first_rows = [rows[0].cells for rows in top_rows.values() if rows]
    if not first_rows:
        raise UnreadableInput("holds no prompts. Add one, or use prompts.text")

    try:
        classify_columns(max(first_rows, key=len), column, "in its first row")
    except UnreadableInput as error:
        message = f"{error}, or try prompts.format=lines if it has no header"
        if later_header:
            excerpt = shorten(later_header.delimiter.join(later_header.row.cells), 40)
            message += f'. If line {later_header.row.line:,} ("{excerpt}") is the header, delete the lines above it'
        raise UnreadableInput(message) from None
    raise AssertionError("a first row that names the prompt column would have been taken as the header")
