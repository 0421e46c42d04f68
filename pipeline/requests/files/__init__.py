"""Reads a prompt file: plain lines, JSON, JSON Lines, CSV or TSV."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from pipeline.config.schema import PromptFormat
from pipeline.errors import Problem, Refused
from pipeline.requests.files.json_files import has_more_items_than, looks_like_json, read_json_prompts
from pipeline.requests.files.rows import RowReader
from pipeline.requests.files.tables import looks_like_table, read_table_prompts
from pipeline.requests.messages import UnreadableInput
from pipeline.spec.work import GivenPrompts, PromptInput
from pipeline.text import MIB, decode_text_file, format_bytes, pluralize

MAX_FILE_BYTES = 128 * MIB
MAX_PROMPTS = 1_000_000
STANDARD_INPUT = "-"

_FORMAT_BY_SUFFIX: dict[str, PromptFormat] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
# These decode as text, so each line of their markup would become a prompt.
_MARKUP_BY_SUFFIX = {".yaml": "YAML", ".yml": "YAML", ".rtf": "rich text", ".pdf": "a PDF"}


def read_prompts(
    file: str,
    file_format: PromptFormat,
    column: str | None,
    ignored_columns: Sequence[str] = (),
    label_column: str | None = None,
) -> GivenPrompts:
    """Returns the prompts in a file, or in standard input if `file` is "-", with their labels and notes.

    Raises Refused if the file is unreadable, empty, too large or ambiguous, or if it lacks `label_column`.
    """
    origin = "standard input" if file == STANDARD_INPUT else file
    reader = RowReader(ignored_columns, label_column)
    try:
        parsed = _parse(_read_text(file), Path(file).suffix.lower(), file_format, column, reader)
        prompts = []
        for prompt in islice(parsed, MAX_PROMPTS + 1):
            prompts.append(prompt)
            reader.labels.end_row()
        if len(prompts) > MAX_PROMPTS:
            raise _too_many_prompts()
        if not prompts:
            raise UnreadableInput("holds no prompts. Add one, or use prompts.text")
    except OSError as error:
        advice = "Give one file" if isinstance(error, IsADirectoryError) else "Check the path"
        cause = f"cannot be read: {error.strerror}"
        raise Refused(Problem(cause, advice=advice, key="prompts.file", value=file)) from None
    except UnreadableInput as error:
        subject = "Standard input" if file == STANDARD_INPUT else file
        raise Refused(Problem(f"{error}.", subject=subject)) from None
    labels = reader.labels.finish(origin)
    return GivenPrompts(origin, prompts, tuple(reader.notes()), labels, reader.labels.likely_column())


def _too_many_prompts() -> UnreadableInput:
    return UnreadableInput(f"has more than the limit of {MAX_PROMPTS:,} prompts. Split it into several runs")


def _read_text(file: str) -> str:
    """Returns the text of the file or of standard input. Raises UnreadableInput if it is too large or is not text."""
    if file == STANDARD_INPUT:
        data = _read_standard_input()
    else:
        with Path(file).expanduser().open("rb") as opened:
            data = opened.read(MAX_FILE_BYTES + 1)

    if len(data) > MAX_FILE_BYTES:
        limit = format_bytes(MAX_FILE_BYTES)
        raise UnreadableInput(f"is larger than the limit of {limit}. Split it into several runs")
    try:
        return decode_text_file(data)
    except ValueError as error:
        raise UnreadableInput(str(error)) from None


@cache  # every point of a sweep reads the prompts, and standard input can be read only once
def _read_standard_input() -> bytes:
    """Returns the bytes of standard input, up to one more than MAX_FILE_BYTES."""
    return sys.stdin.buffer.read(MAX_FILE_BYTES + 1)


def _parse(
    text: str, suffix: str, file_format: PromptFormat, column: str | None, reader: RowReader
) -> Iterable[PromptInput]:
    """Returns the prompts in a file's text, in `file_format` or, for `auto`, the format that is detected.

    UnreadableInput may be raised here, or later as the result is iterated.
    """
    if file_format == "auto":
        file_format = _FORMAT_BY_SUFFIX.get(suffix, "auto")

    # This comes before `_detect_format`, which parses the first value whole.
    may_be_json = file_format in ("json", "jsonl") or (file_format == "auto" and re.match(r"\s*[\[{]", text))
    if may_be_json and has_more_items_than(_strip_markdown_fence(text), MAX_PROMPTS):
        raise _too_many_prompts()
    if file_format == "auto":
        file_format = _detect_format(text, suffix, column)

    if file_format in ("json", "jsonl"):
        return read_json_prompts(_strip_markdown_fence(text), column, reader)
    if file_format == "csv":
        return read_table_prompts(_strip_markdown_fence(text), column, reader, prefer_tabs=suffix == ".tsv")
    if column:
        cause = f"is read as {file_format}, so it has no column {column}"
        raise UnreadableInput(f"{cause}. Try prompts.format=csv or jsonl")
    if file_format == "whole":
        return [text.rstrip("\n")] if text.strip() else []
    return _nonblank_lines(text)


def _nonblank_lines(text: str) -> Iterator[str]:
    """Yields each line that is not blank, without its trailing spaces."""
    # str.splitlines() would also split at form feeds and at Unicode's separators.
    for match in re.finditer(r"[^\r\n]+", text):
        if match[0].strip():
            yield match[0].rstrip(" \t")


def _strip_markdown_fence(text: str) -> str:
    """Returns the text without the Markdown fence around it, if it has one. Line numbers stay the same."""
    opening = re.match(r"\s*```\w*(?=\n)", text)
    if not opening:
        return text
    fenced = text.rstrip()
    if not fenced.endswith("\n```"):
        return text
    blank_lines = "\n" * opening[0].count("\n")
    return blank_lines + fenced[opening.end() :].removesuffix("```")


def _detect_format(text: str, suffix: str, column: str | None) -> PromptFormat:
    """Returns the format of a file whose suffix names none. Raises UnreadableInput if the text is ambiguous."""
    if (column or suffix != ".txt") and looks_like_json(text, column):
        return "json"
    if column:
        return "csv"

    if looks_like_table(text):
        raise UnreadableInput(
            "begins like a table. Try prompts.format=csv, or prompts.format=lines if its first line is a prompt"
        )
    if suffix in _MARKUP_BY_SUFFIX:
        raise UnreadableInput(
            f"is {_MARKUP_BY_SUFFIX[suffix]}, which is not a format for prompts. "
            "Save it as plain text, JSON or CSV, or try prompts.format=lines"
        )
    num_lone_crs = text.strip().count("\r")
    if num_lone_crs:
        raise UnreadableInput(
            f"has {pluralize(num_lone_crs, 'carriage return')} (CR) with no line feed, so it could be one prompt or "
            "many. Try prompts.format=whole for one, or prompts.format=lines for one at each CR"
        )
    return "lines"
