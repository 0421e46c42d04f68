"""The scorers `exact`, `contains` and `number`, and how each reads a label."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from pipeline.store.scored_rows import label_text

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)-])[-+\u2212])?"  # a hyphen after a word or a number, as in "3-5", is no sign
    r"(?:\\?[$€£¥])?"
    r"(?P<digits>(?:[1-9]\d{0,2}(?:(?:,|\{,\}|[\u00a0\u2009\u202f])\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,4}(?!\w))?"
)


class UnusableLabel(Exception):
    """A label that a scorer cannot score by. The message follows "whose label"."""


class BuiltinScorer(NamedTuple):
    """A scorer in two steps, so that planning can check every label before there is an answer."""

    read_label: Callable[[Any], list[Any]]  # returns the right answers, or raises UnusableLabel
    is_right: Callable[[str, list[Any]], bool]


def final_number(text: str) -> Decimal | None:
    """Returns the last number in a text, exactly, or None if the text has no number."""
    last = None
    for match in _NUMBER.finditer(text):
        last = match
    return _to_decimal(last) if last else None


def _to_decimal(match: re.Match[str]) -> Decimal:
    """Returns the value of a match of _NUMBER."""
    sign = "" if match["sign"] in (None, "+") else "-"
    digits = re.sub(r"[^\d.]", "", match["digits"])
    return Decimal(sign + digits + (match["exponent"] or ""))


def _right_texts(expected: Any) -> list[str]:
    """Returns each right answer as text, without the white space at its ends."""
    answers = expected if isinstance(expected, list) else [expected]
    if not answers:
        raise UnusableLabel("is an empty list")
    texts = [label_text(answer).strip() for answer in answers]
    if None in answers or "" in texts:
        raise UnusableLabel("lists an empty answer")
    return texts


def _right_numbers(expected: Any) -> list[Decimal]:
    """Returns each right answer as a number."""
    numbers = []
    for text in _right_texts(expected):
        match = _NUMBER.fullmatch(text.removesuffix("%"))
        if not match:
            raise UnusableLabel("is not a number such as -1,234.5")
        numbers.append(_to_decimal(match))
    return numbers


TEXT_SCORERS = {
    "exact": BuiltinScorer(_right_texts, lambda answer, texts: answer.strip() in texts),
    "contains": BuiltinScorer(_right_texts, lambda answer, texts: any(text in answer for text in texts)),
    "number": BuiltinScorer(_right_numbers, lambda answer, numbers: final_number(answer) in numbers),
}
