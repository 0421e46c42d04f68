"""The scorers `exact`, `contains` and `number`, and how each reads a label."""

import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from pipeline.evaluation.checks.scores.json_data import is_same_data, parse_whole
from pipeline.evaluation.checks.scores.numerals import final_number, only_number
from pipeline.store.scored_rows import label_text


class UnusableLabel(Exception):
    """A label that a scorer cannot score by. The message follows "whose label"."""


class BuiltinScorer(NamedTuple):
    """A scorer in two steps, so that planning can check every label before there is an answer."""

    read_label: Callable[[Any], list[Any]]  # returns the right answers, or raises UnusableLabel
    is_right: Callable[[str, list[Any]], bool]


def _normalize(text: str) -> str:
    """Returns the text without the white space at its ends, and with one spelling of each accent and line end."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def _right_answers(expected: Any) -> list[Any]:
    """Returns each right answer. One that is text is normalized."""
    answers = expected if isinstance(expected, list) else [expected]
    if not answers:
        raise UnusableLabel("is an empty list")
    answers = [_normalize(answer) if isinstance(answer, str) else answer for answer in answers]
    if None in answers or "" in answers:
        raise UnusableLabel("lists an empty answer")
    return answers


def _right_texts(expected: Any) -> list[str]:
    """Returns each right answer as text. 42.0, which is how pandas may save 42, is "42"."""
    texts = []
    for answer in _right_answers(expected):
        text = label_text(answer)
        texts.append(text.removesuffix(".0") if isinstance(answer, float) else text)
    return texts


def _right_numbers(expected: Any) -> list[Fraction]:
    """Returns each right answer as a number."""
    numbers = []
    for text in _right_texts(expected):
        number = only_number(text.removesuffix("%").rstrip())
        if number is None:
            raise UnusableLabel("is not a number such as -1,234.5 or 3/4")
        numbers.append(number)
    return numbers


def _is_exact(answer: str, right_answers: list[Any]) -> bool:
    """Returns whether the answer is a right one. A label that is not text has no spelling, so is compared as data."""
    if _normalize(answer) in right_answers:
        return True
    values = [value for value in right_answers if not isinstance(value, str)]
    return any(is_same_data(parse_whole(answer), value) for value in values)


TEXT_SCORERS = {
    "exact": BuiltinScorer(_right_answers, _is_exact),
    "contains": BuiltinScorer(_right_texts, lambda answer, texts: any(text in _normalize(answer) for text in texts)),
    "number": BuiltinScorer(_right_numbers, lambda answer, numbers: final_number(answer) in numbers),
}
