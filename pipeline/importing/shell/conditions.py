"""`test`, `[` and `[[`."""

import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pipeline.importing.shell import unknown

Status = bool | None  # whether a command succeeds, if that can be told
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def evaluate(words: Sequence[str], patterns: bool) -> Status:
    if unknown.within("".join(words)):
        return None
    match words:
        case ["!", *rest]:
            return None if (holds := evaluate(rest, patterns)) is None else not holds
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if patterns else left == right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(r"\d{1,18} \d{1,18}", f"{left} {right}"):
            return bool(_COMPARISONS[sign](int(left), int(right)))
    return None
