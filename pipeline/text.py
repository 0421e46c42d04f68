"""Wording that messages share, and text files as people save them."""

import codecs
import difflib
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

MIB, GIB = 2**20, 2**30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet, document or zip archive",
    b"\xd0\xcf\x11\xe0": "an old Office file",
    b"\x1f\x8b": "compressed with gzip",
    b"%PDF-": "a PDF",
    b"PAR1": "a Parquet file",
    b"{\\rtf": "rich text",
}


def pluralize(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def format_bytes(nbytes: float) -> str:
    if nbytes >= GIB:
        return f"{nbytes / GIB:,.1f} GiB"
    return f"{nbytes / MIB:,.0f} MiB" if nbytes >= MIB else f"{nbytes / 1024:,.0f} KiB"


def join_first(items: Sequence[object], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def escape_control_chars(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, most: int) -> str:
    """On one line, and without its middle if it is too long: paths differ at their ends."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def common_prefix_len(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """How many characters, or tokens, two sequences begin with in common."""
    differing = (index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def timestamped_name() -> str:
    """For a folder. Such names sort by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return matches[0] if matches else None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte order mark declares. Raises ValueError rather than guess a code page."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line:,} is not {encoding.removesuffix('-sig').upper()} text") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is binary or UTF-16 without a byte order mark")
    return text


def short_path(path: str | Path) -> str:
    here = Path.cwd()
    return str(Path(path).relative_to(here)) if Path(path).is_relative_to(here) and here != here.parent else str(path)


def decode_text_file(data: bytes) -> str:
    """With LF line ends and no byte order mark. A ValueError is the rest of a sentence that names the file."""
    if kind := next((kind for start, kind in _NOT_TEXT.items() if data.startswith(start)), None):
        raise ValueError(f"is {kind}. Save it as plain text")
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ValueError(f"cannot be read: {error}. Save it as UTF-8") from None
    if "\r" in text:  # the search takes a second in a large file
        text = re.sub(r"(?<!\r)\r+\n", "\n", text)
    # Files joined with `cat` keep their byte order marks, and DOS tools end a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")


class Line(NamedTuple):
    label: str
    text: str
    style: str = ""
    wrap: bool = True  # a command or a path stays whole


class Section(NamedTuple):
    """What a check or a backend has to show. The terminal lays it out."""

    title: str
    lines: Sequence[Line]
    details: Sequence[str] = ()


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
