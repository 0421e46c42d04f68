"""Names the metrics of scores: `score.NAME`, `score.json.FIELD`, and the count and the interval of each."""

import re

from pipeline.evaluation.metrics import SPREAD_SUFFIX, STDERR_SUFFIX

SCORE_PREFIX = "score."
# These have two underscores, which no field's metric has, so a field called `item_count` is not the count of `item`.
COUNT_SUFFIX = "__count"  # the number of rows that the score is the mean of
LOW_SUFFIX = "__low"  # the ends of the score's 95% confidence interval
HIGH_SUFFIX = "__high"
RESERVED_SUFFIXES = (COUNT_SUFFIX, LOW_SUFFIX, HIGH_SUFFIX, SPREAD_SUFFIX, STDERR_SUFFIX)

_FIELD_PREFIX = f"{SCORE_PREFIX}json."
_MAX_FIELD_CHARS = 64


def is_score(name: str) -> bool:
    """Returns whether a metric is a score, and not a score's count or an end of its interval."""
    return name.startswith(SCORE_PREFIX) and not name.endswith(RESERVED_SUFFIXES)


def is_field_score(name: str) -> bool:
    """Returns whether a metric is the score of one field of a JSON answer."""
    return is_score(name) and name.startswith(_FIELD_PREFIX)


def field_metric(field: str) -> str:
    """Returns the metric of a JSON field, spelled so that it can be typed in an override and logged to MLflow."""
    spelling = re.sub(r"[\W_]+", "_", field)[:_MAX_FIELD_CHARS] or "_"
    if spelling.endswith(RESERVED_SUFFIXES):
        spelling += "_"
    return _FIELD_PREFIX + spelling
