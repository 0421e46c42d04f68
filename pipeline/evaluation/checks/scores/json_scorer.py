"""The scorer `json`, which compares an answer with its label as data, whole and field by field."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from pipeline.evaluation.checks.scores.builtin import UnusableLabel
from pipeline.evaluation.checks.scores.names import SCORE_PREFIX, field_metric

JSON_SCORER = "json"
MAX_FIELDS = 32
_NOT_JSON = object()  # None would be JSON's null


def right_values(expected: Any, *, lists_are_answers: bool) -> list[Any]:
    """Returns each value that a right answer may be. Raises UnusableLabel for text that is not JSON.

    A list is always right as a whole. Its items are right too, unless `lists_are_answers`. A list whose items are all
    objects or arrays written as text can only be several right answers.
    """
    if isinstance(expected, str):
        value = parse_json(expected)
        if value is _NOT_JSON:
            raise UnusableLabel("is not JSON")
        return [value]
    if not isinstance(expected, list):
        return [expected]

    parsed = [parse_json(item) if isinstance(item, str) else _NOT_JSON for item in expected]
    if parsed and all(isinstance(value, dict | list) for value in parsed):
        return parsed
    if lists_are_answers:
        return [expected]
    items = [item if value is _NOT_JSON else value for item, value in zip(expected, parsed, strict=True)]
    return [*items, expected]


def json_scores(answer: str, values: list[Any], metric_by_field: Mapping[str, str]) -> dict[str, float]:
    """Returns, by metric, whether the answer is one of the values, and whether each of their fields is right."""
    given = parse_json(answer)
    scores = {SCORE_PREFIX + JSON_SCORER: float(any(_is_same_data(given, value) for value in values))}

    given_fields = given if isinstance(given, dict) else {}
    objects = [value for value in values if isinstance(value, dict)]
    for field in _shared_fields(values):
        if field in metric_by_field:
            given_value = given_fields.get(field, _NOT_JSON)
            scores[metric_by_field[field]] = float(any(_is_same_data(given_value, each[field]) for each in objects))
    return scores


def choose_fields(values_of_rows: Iterable[list[Any]]) -> tuple[dict[str, str], int]:
    """Returns the metric of each field that gets a score, and the number of fields that get none.

    The commonest fields are chosen. Of two fields whose metrics are spelled alike, the commoner is.
    """
    counts = Counter(field for values in values_of_rows for field in _shared_fields(values))
    field_by_metric: dict[str, str] = {}
    for field, _ in counts.most_common(MAX_FIELDS):
        field_by_metric.setdefault(field_metric(field), field)
    metric_by_field = {field: metric for metric, field in field_by_metric.items()}
    return metric_by_field, len(counts) - len(metric_by_field)


def parse_json(text: str) -> Any:
    """Returns the JSON value that the text is, or that its only code fence holds, or else _NOT_JSON."""
    value = _parse_whole(text)
    parts = text.split("```")
    if value is _NOT_JSON and len(parts) >= 3:
        fenced = "```".join(parts[1:-1])  # a string in the JSON may have backticks of its own
        return _parse_whole(re.sub(r"\A[ \t]*json[c5]?", "", fenced, flags=re.IGNORECASE))
    return value


def _parse_whole(text: str) -> Any:
    """Returns the JSON value that the whole text is, or _NOT_JSON."""
    try:
        return json.loads(text.strip(), parse_constant=_reject_constant)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _shared_fields(values: list[Any]) -> list[str]:
    """Returns the fields that every object among the values has."""
    objects = [value for value in values if isinstance(value, dict)]
    if not objects:
        return []
    return [field for field in objects[0] if all(field in each for each in objects)]


def _is_same_data(first: Any, second: Any) -> bool:
    """Returns whether two JSON values are equal. 1 equals 1.0, but unlike in Python it does not equal true."""
    pairs = [(first, second)]
    while pairs:  # a loop, since an answer may be nested too deeply for recursion
        left, right = pairs.pop()
        if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
            pairs += [(left[key], right[key]) for key in left]
        elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
            pairs += zip(left, right, strict=True)
        elif isinstance(left, bool) != isinstance(right, bool) or left != right:
            return False
    return True
