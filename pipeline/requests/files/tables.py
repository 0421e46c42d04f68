"""Reads prompts from a CSV or TSV file."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pipeline.requests.files.columns import classify_columns
from pipeline.requests.files.header import TableHeader, TableRow, find_header
from pipeline.requests.files.rows import RowReader
from pipeline.requests.messages import UnreadableInput
from pipeline.spec.work import PromptInput
from pipeline.text import MIB, join_first, shorten

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # the csv module needs a delimiter, so this is one that no text holds
# The header must be within this many rows, and this many characters, of the file's start.
_MAX_TOP_ROWS = 50
_MAX_TOP_CHARS = MIB


def looks_like_table(text: str) -> bool:
    """Returns whether the first line is a header with several columns, one of which is named "prompt"."""
    first_line = text[:1000].lstrip().partition("\n")[0]
    names = [cell.strip(' "').casefold() for cell in re.split(f"[{_DELIMITERS}]", first_line)]
    return len(names) > 1 and "prompt" in names


def read_table_prompts(text: str, column: str | None, reader: RowReader, *, prefer_tabs: bool) -> Iterator[PromptInput]:
    """Yields a prompt for each row below the header. Raises UnreadableInput for a malformed row or an empty prompt."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = "\t" + _DELIMITERS if prefer_tabs else _DELIMITERS
    if match := re.match(r'"?sep=(.)"?[\r\n]', text):  # Excel's way to declare the delimiter
        delimiters = match[1]
        text = text[match.end() - 1 :]

    header = find_header({delimiter: _top_rows(text, delimiter) for delimiter in delimiters}, column)
    header_line, names = header.row
    if header.above:
        reader.add_note(_title_note(header))
    where = f"in its header on line {header_line:,}"
    prompt_index = classify_columns(reader.labels.hide_label(names, column, where), column, where).prompt

    # With one column, a comma or a semicolon can only be text.
    delimiter = header.delimiter if len(names) > 1 else _NO_DELIMITER
    is_quoted = delimiter != "\t" or _is_quoted_tsv(text, header_line, len(names))
    for line, cells in _parse_rows(text, delimiter, strict=True, is_quoted=is_quoted):
        repeats_header = cells == names and len(names) > 1
        if line <= header_line or repeats_header:
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UnreadableInput(
                f"has {len(cells)} cells on line {line:,} and {len(names)} in its header. "
                f"Put text that holds {delimiter!r} in double quotes"
            )
        if prompt_index >= len(cells) or not cells[prompt_index].strip():
            raise UnreadableInput(
                f'has nothing under "{names[prompt_index]}" on line {line:,}. Fill it in, or delete the row'
            )

        padding = [""] * (len(names) - len(cells))
        values = [cell.rstrip(" \t") for cell in cells] + padding
        yield reader.read_row(names, values, column, f"on line {line:,}", in_table=True)


def _title_note(header: TableHeader) -> str:
    """Returns the note that names the title rows which were skipped above the header."""
    titles = []
    for row in header.above:
        title = header.delimiter.join(row.cells).strip(header.delimiter)
        titles.append(f'"{shorten(title, 40)}"')
    return f"The prompt file's header is on line {header.row.line}, below the title {join_first(titles)}."


def _is_quoted_tsv(text: str, header_line: int, num_columns: int) -> bool:
    """Returns whether double quotes delimit the cells of a TSV file.

    Spreadsheets quote TSV as they do CSV. In a file from `cut` or a database, a quote is an ordinary character.
    """
    try:
        for _ in _parse_rows(text, "\t", strict=True):
            pass
    except UnreadableInput:
        # The file is unquoted only if every row then has the header's width.
        rows = _parse_rows(text, "\t", is_quoted=False)
        return any(len(row.cells) != num_columns for row in rows if row.line > header_line)
    return True


def _parse_rows(text: str, delimiter: str, *, strict: bool = False, is_quoted: bool = True) -> Iterator[TableRow]:
    """Yields the rows that are not blank. Raises UnreadableInput if a double quote is out of place."""
    reader = csv.reader(
        io.StringIO(text, newline=None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield TableRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise UnreadableInput(
            f"has a double quote out of place in the row on line {line:,}. "
            'Quote the whole cell, and write each quote inside it twice ("")'
        ) from None


def _top_rows(text: str, delimiter: str) -> list[TableRow]:
    """Returns the rows among which the header may be, as far as they can be parsed with this delimiter."""
    rows: list[TableRow] = []
    with suppress(UnreadableInput):  # with another delimiter the quotes may be in place
        for row in islice(_parse_rows(text[:_MAX_TOP_CHARS], delimiter), _MAX_TOP_ROWS):
            rows.append(row)
    return rows
