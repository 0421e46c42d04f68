"""Prompt files, as people really save them."""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from pipeline.config.schema import PromptFormat
from pipeline.errors import Problem, Refused
from pipeline.requests.files.json_files import has_more_items, json_prompts, looks_like_json
from pipeline.requests.files.rows import RowReader
from pipeline.requests.files.tables import looks_like_table, table_prompts
from pipeline.requests.messages import UnreadableInput
from pipeline.spec.work import GivenPrompts, PromptInput
from pipeline.text import MIB, decode_text_file, format_bytes, pluralize

MAX_FILE_BYTES = 128 * MIB
MAX_PROMPTS = 1_000_000
STANDARD_INPUT = "-"

_BY_SUFFIX: dict[str, PromptFormat] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}


def read_prompts(file: str, kind: PromptFormat, column: str | None, ignored: Sequence[str] = ()) -> GivenPrompts:
    name = "Standard input" if file == STANDARD_INPUT else file
    reader = RowReader(ignored)
    try:
        text = _text(_standard_input() if file == STANDARD_INPUT else _read(Path(file).expanduser()))
        prompts = list(islice(_parse(text, Path(file).suffix.lower(), kind, column, reader), MAX_PROMPTS + 1))
        if len(prompts) > MAX_PROMPTS:
            raise _too_many()
        if not prompts:
            raise UnreadableInput("holds no prompts. Add one, or use prompts.text")
    except OSError as error:
        fix = "Give one file" if isinstance(error, IsADirectoryError) else "Check the path"
        raise Refused(
            Problem(f"cannot be read: {error.strerror}", advice=fix, key="prompts.file", value=file)
        ) from None
    except UnreadableInput as error:
        raise Refused(Problem(f"{error}.", subject=name)) from None
    return GivenPrompts("standard input" if file == STANDARD_INPUT else file, prompts, tuple(reader.notes()))


def _too_many() -> UnreadableInput:
    return UnreadableInput(f"has more than the limit of {MAX_PROMPTS:,} prompts. Split it into several runs")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


@cache
def _standard_input() -> bytes:
    """Remembered, since every point of a sweep asks for it."""
    return sys.stdin.buffer.read(MAX_FILE_BYTES + 1)


def _text(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableInput(f"is larger than the limit of {format_bytes(MAX_FILE_BYTES)}. Split it into several runs")
    try:
        return decode_text_file(data)
    except ValueError as error:
        raise UnreadableInput(str(error)) from None


def _parse(text: str, suffix: str, kind: PromptFormat, column: str | None, reader: RowReader) -> Iterable[PromptInput]:
    if kind == "auto":
        kind = _BY_SUFFIX.get(suffix, kind)
    may_be_json = kind in ("json", "jsonl") or (kind == "auto" and re.match(r"\s*[\[{]", text))
    if may_be_json and has_more_items(_unfenced(text), MAX_PROMPTS):
        raise _too_many()
    if kind == "auto":
        kind = _guess(text, suffix, column)
    if kind in ("json", "jsonl"):
        return json_prompts(_unfenced(text), column, reader)
    if kind == "csv":
        return table_prompts(_unfenced(text), column, reader, tabs=suffix == ".tsv")
    if column:
        raise UnreadableInput(f"is read as {kind}, so it has no column {column}. Try prompts.format=csv or jsonl")
    if kind == "whole":
        return [text.rstrip("\n")] if text.strip() else []
    # Not splitlines(), which also breaks at form feeds and Unicode's separators.
    return (line[0].rstrip(" \t") for line in re.finditer(r"[^\r\n]+", text) if line[0].strip())


def _unfenced(text: str) -> str:
    """Without the Markdown fence around a file that was pasted from a chat. Line numbers stay as they were."""
    opening = re.match(r"\s*```\w*(?=\n)", text)
    if not opening or not (body := text.rstrip()).endswith("\n```"):
        return text
    return "\n" * opening[0].count("\n") + body[opening.end() : -3]


def _guess(text: str, suffix: str, column: str | None) -> PromptFormat:
    if (column or suffix != ".txt") and looks_like_json(text, column):
        return "json"
    if column:
        return "csv"
    if looks_like_table(text):
        raise UnreadableInput(
            "begins like a table. Try prompts.format=csv, or prompts.format=lines if that is a prompt"
        )
    if suffix in (".yaml", ".yml"):
        raise UnreadableInput("is YAML, which is read only as a recipe. Save it as JSON, or try prompts.format=lines")
    if breaks := text.strip().count("\r"):
        raise UnreadableInput(
            f"has {pluralize(breaks, 'carriage return')} (CR) with no line feed, so it could be one prompt or many. "
            "Try prompts.format=whole for one, or prompts.format=lines for one at each CR"
        )
    return "lines"
