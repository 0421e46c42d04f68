"""The scorer `json`, which compares an answer with its label as data, whole and field by field."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.evaluation.checks.scores.builtin import UnusableLabel
from pipeline.evaluation.checks.scores.json_data import NOT_JSON, is_same_data, parse_whole
from pipeline.evaluation.checks.scores.names import SCORE_PREFIX, field_metric

JSON_SCORER = "json"
MAX_FIELDS = 32


def right_values(expected: Any, *, lists_are_answers: bool) -> list[Any]:
    """Returns each value that a right answer may be. Raises UnusableLabel for text that is not JSON.

    A list is always right as a whole. Its items are right too, unless `lists_are_answers`. A list whose items are all
    objects or arrays written as text can only be several right answers.
    """
    if isinstance(expected, str):
        value = parse_json(expected)
        if value is NOT_JSON:
            raise UnusableLabel("is not JSON")
        return [value]
    if not isinstance(expected, list):
        return [expected]

    parsed = [parse_json(item) if isinstance(item, str) else NOT_JSON for item in expected]
    if parsed and all(isinstance(value, dict | list) for value in parsed):
        return parsed
    if lists_are_answers:
        return [expected]
    items = [item if value is NOT_JSON else value for item, value in zip(expected, parsed, strict=True)]
    return [*items, expected]


def json_scores(answer: str, values: list[Any], metric_by_field: Mapping[str, str]) -> dict[str, float]:
    """Returns, by metric, whether the answer is one of the values, and whether each of their fields is right."""
    given = parse_json(answer)
    scores = {SCORE_PREFIX + JSON_SCORER: float(any(is_same_data(given, value) for value in values))}

    given_fields = given if isinstance(given, dict) else {}
    objects = [value for value in values if isinstance(value, dict)]
    for field in _shared_fields(values):
        if field in metric_by_field:
            given_value = given_fields.get(field, NOT_JSON)
            scores[metric_by_field[field]] = float(any(is_same_data(given_value, each[field]) for each in objects))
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
    """Returns the JSON value that the text is, or that its only code fence holds, or else NOT_JSON."""
    value = parse_whole(text)
    parts = text.split("```")
    if value is NOT_JSON and len(parts) >= 3:
        fenced = "```".join(parts[1:-1])  # a string in the JSON may have backticks of its own
        return parse_whole(re.sub(r"\A[ \t]*json[c5]?", "", fenced, flags=re.IGNORECASE))
    return value


def _shared_fields(values: list[Any]) -> list[str]:
    """Returns the fields that every object among the values has."""
    objects = [value for value in values if isinstance(value, dict)]
    if not objects:
        return []
    return [field for field in objects[0] if all(field in each for each in objects)]
