"""Prompts in one column of a CSV or TSV file."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pipeline.requests.files.columns import columns_of
from pipeline.requests.files.header import Row, find_header
from pipeline.requests.files.rows import RowReader
from pipeline.requests.messages import UnreadableInput
from pipeline.spec.work import PromptInput
from pipeline.text import join_first, shorten

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TOP_ROWS, _TOP_CHARS = 50, 2**20  # how far down the header may be


def looks_like_table(text: str) -> bool:
    """Whether the first line is a header with several columns, of which one is the prompts'."""
    cells = re.split(f"[{_DELIMITERS}]", text[:1000].lstrip().partition("\n")[0])
    return len(cells) > 1 and "prompt" in (cell.strip(' "').casefold() for cell in cells)


def table_prompts(text: str, column: str | None, reader: RowReader, *, tabs: bool) -> Iterator[PromptInput]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = "\t" + _DELIMITERS if tabs else _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?[\r\n]', text):  # Excel's way of saying it
        delimiters, text = declared[1], text[declared.end() - 1 :]
    found = find_header({delimiter: _top_rows(text, delimiter) for delimiter in delimiters}, column)
    delimiter, (header_line, header) = found.delimiter, found.row
    if found.above:
        titles = [f'"{shorten(delimiter.join(row.cells).strip(delimiter), 40)}"' for row in found.above]
        reader.note(f"The prompt file's header is on line {header_line}, below the title {join_first(titles)}.")
    index = columns_of(header, column, f"in its header on line {header_line:,}").prompt
    if len(header) == 1:
        delimiter = _NO_DELIMITER  # with one column, a comma or semicolon can only be text
    quoted = delimiter != "\t" or _quoted_tsv(text, header_line, len(header))
    for line, row in _rows(text, delimiter, strict=True, quoted=quoted):
        if line <= header_line or (row == header and len(header) > 1):
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            raise UnreadableInput(
                f"has {len(row)} cells on line {line:,} and {len(header)} in its header. "
                f"Put text that holds {delimiter!r} in double quotes"
            )
        if index >= len(row) or not row[index].strip():
            raise UnreadableInput(
                f'has nothing under "{header[index]}" on line {line:,}. Fill it in, or delete the row'
            )
        cells = [cell.rstrip(" \t") for cell in row] + [""] * (len(header) - len(row))
        yield reader.row(header, cells, column, f"on line {line:,}", in_table=True)


def _quoted_tsv(text: str, header_line: int, width: int) -> bool:
    """Spreadsheets quote TSV like CSV. In one from `cut` or a database, a quote is only a character."""
    try:
        deque(_rows(text, "\t", strict=True), maxlen=0)
    except UnreadableInput:
        return any(len(row) != width for line, row in _rows(text, "\t", quoted=False) if line > header_line)
    return True


def _rows(text: str, delimiter: str, *, strict: bool = False, quoted: bool = True) -> Iterator[Row]:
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
                yield Row(line, row)
            line = reader.line_num + 1
    except csv.Error:
        raise UnreadableInput(
            f"has a double quote out of place in the row on line {line:,}. "
            'Quote the whole cell, and write each quote inside it twice ("")'
        ) from None


def _top_rows(text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(UnreadableInput):  # under another delimiter the quotes may be in place
        rows += islice(_rows(text[:_TOP_CHARS], delimiter), _TOP_ROWS)
    return rows
