"""Formats values for messages, and decodes the text files that users supply."""

import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

HIDDEN_FOLDER = "/not-exported"  # stands for a folder of this machine, in what leaves the machine

KIB = 2**10
MIB = 2**20
GIB = 2**30

# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
_CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_HAS_NUL_BYTES = "it holds NUL bytes, so it is binary or UTF-16 without a byte order mark"


class Line(NamedTuple):
    """One labelled line of a Section."""

    label: str
    text: str
    style: str = ""
    wrap: bool = True  # False for a command or a path, which must stay on one line


class Section(NamedTuple):
    """A titled block of output from a check or a backend. The terminal lays it out."""

    title: str
    lines: Sequence[Line]
    details: Sequence[str] = ()


def pluralize(amount: int, noun: str) -> str:
    """Returns the amount and the noun, as in "1 token" or "2,048 tokens"."""
    suffix = "" if amount == 1 else "s"
    return f"{amount:,} {noun}{suffix}"


def format_bytes(nbytes: float) -> str:
    """Returns a size in GiB, MiB or KiB, as in "1.5 GiB"."""
    if nbytes >= GIB:
        return f"{nbytes / GIB:,.1f} GiB"
    if nbytes >= MIB:
        return f"{nbytes / MIB:,.0f} MiB"
    return f"{nbytes / KIB:,.0f} KiB"


def format_number(value: float) -> str:
    """Returns a number with four significant digits, or as a whole number from ten thousand up to a billion."""
    if 1e4 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def join_first(items: Sequence[object], limit: int = 4) -> str:
    """Returns the first `limit` items joined by commas and a count of the rest, as in "a, b and 3 more"."""
    joined = ", ".join(map(str, items[:limit]))
    if len(items) <= limit:
        return joined
    return f"{joined} and {len(items) - limit:,} more"


def escape_control_chars(text: str) -> str:
    """Returns the text with a backslash escape for each character that could control a terminal."""
    return _CONTROL_CHARS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, max_chars: int) -> str:
    """Returns the text on one line of at most `max_chars`. The middle is cut, since paths differ at their ends."""
    text = " ".join(text.split())
    if len(text) <= max_chars:
        return text
    head = text[: max_chars // 2 - 1]
    tail = text[-max_chars // 2 :]
    return f"{head}…{tail}"


def short_path(path: str | Path) -> str:
    """Returns the path relative to the working folder. It is unchanged if outside that folder, or if that is `/`."""
    cwd = Path.cwd()
    is_root = cwd == cwd.parent
    if Path(path).is_relative_to(cwd) and not is_root:
        return str(Path(path).relative_to(cwd))
    return str(path)


def hide_local_path(name: str) -> str:
    """Returns an absolute path as `/not-exported/NAME`, and a hub id or a relative path unchanged.

    The path stays absolute, or it would be taken for a hub id.
    """
    path = PurePath(name)
    return f"{HIDDEN_FOLDER}/{path.name}" if path.is_absolute() else name


def first_line(error: BaseException) -> str:
    """Returns the first line of an exception's message, or the exception's type if the message is empty."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0]


def common_prefix_len(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the number of leading characters or tokens that two sequences share."""
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def timestamped_name() -> str:
    """Returns a unique folder name that starts with the present time, so that such names sort by age."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def decode_text(data: bytes) -> str:
    """Returns the bytes decoded as UTF-8, or as the UTF-16 or UTF-32 that a byte order mark declares.

    Raises ValueError with the cause for anything else. A code page is never guessed.
    """
    encoding = json.detect_encoding(data)
    if encoding.endswith(("-le", "-be")):  # there is no mark, and a byte order inferred from NULs may be wrong
        raise ValueError(_HAS_NUL_BYTES)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line:,} is not {encoding.removesuffix('-sig').upper()} text") from None
    if "\0" in text:
        raise ValueError(_HAS_NUL_BYTES)
    return text


def decode_text_file(data: bytes) -> str:
    """Returns a file's text with LF line ends. A lone CR is kept, since it may not be a line end.

    Raises ValueError if `decode_text` cannot decode the bytes. The caller puts the file's name before the message.
    """
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ValueError(f"cannot be read: {error}. Save it as UTF-8 plain text") from None

    if "\r" in text:  # the substitution takes a second on a large file
        text = re.sub(r"(?<!\r)\r+\n", "\n", text)
    # Files joined with `cat` keep their byte order marks, and DOS tools end a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")
