"""Prompts in one column of a CSV or TSV file."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pipeline.requests.files.rows import RowReader, columns_of, matching_columns
from pipeline.requests.messages import Unreadable
from pipeline.spec.work import Asked

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 50  # how far down the header may be


def looks_like_table(text: str) -> bool:
    """Whether the first line is a header with several columns, of which one is the prompts'."""
    cells = re.split(f"[{_DELIMITERS}]", text[:1000].lstrip().partition("\n")[0])
    return len(cells) > 1 and "prompt" in (cell.strip(' "').casefold() for cell in cells)


def table_prompts(text: str, column: str | None, reader: RowReader, *, tabs: bool) -> Iterator[Asked]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = "\t" + _DELIMITERS if tabs else _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?[\r\n]', text):  # Excel's way of saying it
        delimiters, text = declared[1], text[declared.end() - 1 :]
    delimiter, header_line, header = _find_header(text, delimiters, column)
    index = columns_of(header, column, f"in its header on line {header_line:,}").prompt
    if len(header) == 1:
        delimiter = _NO_DELIMITER  # with one column, a comma or semicolon can only be text
    quoted = delimiter != "\t" or _quoted_tsv(text, header_line, len(header))
    for line, row in _rows(text, delimiter, strict=True, quoted=quoted):
        if line <= header_line or (row == header and len(header) > 1):
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            raise Unreadable(
                f"has {len(row)} cells on line {line:,} and {len(header)} in its header. "
                f"Put text that holds {delimiter!r} in double quotes"
            )
        if index >= len(row) or not row[index].strip():
            raise Unreadable(f'has nothing under "{header[index]}" on line {line:,}. Fill it in, or delete the row')
        cells = [cell.rstrip(" \t") for cell in row] + [""] * (len(header) - len(row))
        yield reader.row(header, cells, column, f"on line {line:,}")


def _quoted_tsv(text: str, header_line: int, width: int) -> bool:
    """Spreadsheets quote TSV like CSV. In one from `cut` or a database, a quote is only a character."""
    try:
        deque(_rows(text, "\t", strict=True), maxlen=0)
    except Unreadable:
        return any(len(row) != width for line, row in _rows(text, "\t", quoted=False) if line > header_line)
    return True


def _rows(text: str, delimiter: str, *, strict: bool = False, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text, newline=None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise Unreadable(
            f"has a double quote out of place in the row on line {line:,}. "
            'Quote the whole cell, and write each quote inside it twice ("")'
        ) from None


def _find_header(text: str, delimiters: str, column: str | None) -> tuple[str, int, list[str]]:
    """The first row that names the prompts' column, under the delimiter that gives it the most cells."""
    top = text[: 2**20]
    starts = {delimiter: list[tuple[int, list[str]]]() for delimiter in delimiters}
    for delimiter, rows in starts.items():
        with suppress(Unreadable):
            rows += islice(_rows(top, delimiter), _TITLE_ROWS)
    named = [(d, line, row) for d, rows in starts.items() for line, row in rows if matching_columns(row, column)]
    if named:
        # A title may be the column's very name. It gives way to a wider header with the same delimiter below.
        return min(named, key=lambda found: (_is_title(found, named), found[1], -len(found[2])))
    firsts = [(delimiter, *rows[0]) for delimiter, rows in starts.items() if rows]
    if not firsts:
        raise Unreadable("holds no prompts. Add one, or use prompts.text")
    try:
        columns_of(max(firsts, key=lambda first: len(first[2]))[2], column, "in its first row")
    except Unreadable as error:
        raise Unreadable(f"{error}, or try prompts.format=lines if it has no header") from None
    raise AssertionError("a first row that names the column would have been found")


def _is_title(found: tuple[str, int, list[str]], named: list[tuple[str, int, list[str]]]) -> bool:
    def filled(row: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in row)

    following = min((line for _, line, _ in named if line > found[1]), default=None)
    return filled(found[2]) == 1 and any(line == following and filled(row) > 1 for _, line, row in named)
