"""Text that only running the script would give.

It travels inside ordinary strings, between NULs, which no script holds. So it survives being joined, stored and parsed
again, and `$OUT/engine` is the same folder on two lines though nobody knows which.
"""

import re
import uuid
from collections.abc import Callable

PATTERN = "\0[^\0]*\0"


def value(name: str, why: str) -> str:
    return f"\0{name} {why}\0"


def within(text: str) -> bool:
    return "\0" in text


def why(text: str) -> str:
    """Of the first unknown part, as in `$TP is not set in the script`."""
    return text.split("\0")[1]


def blanked(text: str) -> str:
    return re.sub(PATTERN, "…", text)


def hidden(text: str) -> tuple[str, Callable[[str], str]]:
    """The text with a plain word for each unknown part, so that YAML or shlex can parse it, and the inverse."""
    parts: list[str] = []

    def hide(match: re.Match[str]) -> str:
        parts.append(match[0])
        return f"{mark}{len(parts) - 1}_"

    def restore(parsed: str) -> str:
        return re.sub(rf"{mark}(\d+)_", lambda match: parts[int(match[1])], parsed)

    mark = f"unknown{uuid.uuid4().hex}_"
    return re.sub(PATTERN, hide, text), restore
