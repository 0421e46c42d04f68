"""Marks text that only running the script would give, such as an unset variable or a command's output.

The marker is the reason between two NULs, which no script contains. It is part of an ordinary string, so it survives
being joined, stored and parsed again, and `$OUT/engine` on two lines is one folder even though `$OUT` is unknown.
"""

import re
import uuid
from collections.abc import Callable

DELIMITER = "\0"
PATTERN = "\0[^\0]*\0"  # a regex for one marker
ELLIPSIS = "…"  # what messages show in place of a marker


def marker(name: str, predicate: str) -> str:
    """Returns the marker for an unknown value. The arguments form its reason: `$TP`, `is not set in the script`."""
    return f"{DELIMITER}{name} {predicate}{DELIMITER}"


def is_in(text: str) -> bool:
    """Returns whether any part of the text is unknown."""
    return DELIMITER in text


def reason(text: str) -> str:
    """Returns the reason in the text's first marker, as in `$TP is not set in the script`. There must be a marker."""
    return text.split(DELIMITER)[1]


def with_ellipses(text: str) -> str:
    """Returns the text with an ellipsis in place of each marker."""
    return re.sub(PATTERN, ELLIPSIS, text)


def with_placeholders(text: str) -> tuple[str, Callable[[str], str]]:
    """Returns the text with a plain word in place of each marker, and a function that puts the markers back.

    YAML and shlex can parse the result.
    """
    prefix = f"unknown{uuid.uuid4().hex}_"
    markers: list[str] = []

    def to_placeholder(match: re.Match[str]) -> str:
        markers.append(match[0])
        return f"{prefix}{len(markers) - 1}_"

    def restore(parsed: str) -> str:
        return re.sub(rf"{prefix}(\d+)_", lambda match: markers[int(match[1])], parsed)

    return re.sub(PATTERN, to_placeholder, text), restore
