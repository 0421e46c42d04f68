"""Names runs by what sets them apart, and metrics in the words of a reader who has not used the tool."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from pipeline.config.schema import GROUPS, PATH_KEYS
from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.checks.scores.names import SCORE_PREFIX, is_score
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.report.rows import UNCOMPARED_SECTIONS, RunRow, differing_values
from pipeline.text import shorten

PRICE = "price_per_million_tokens"
HOURLY_COST = "cost_per_hour"

_MAX_VALUE_CHARS = 32
_MAX_TYPED_KEYS = 3  # separate runs that differ in more overrides than this go by their numbers
_SHORT_KEYS = {"limits.max_batch_size": "batch"}
_FOLDER_KEYS = {*PATH_KEYS, "model", "recipe", "model.source", "model.adapter", "model.tokenizer"}
_KEYWORDS = ("auto", "default", "none", "null", "off")  # these say nothing without their key

_LATENCY = re.compile(r"(ttft|tpot|itl|e2el)(?:_(p\d+))?_ms")
_LATENCY_NAMES = {
    "ttft": "time to first token",
    "tpot": "time per token",
    "itl": "time between tokens",
    "e2el": "time per request",
}
_METRIC_NAMES = {
    "engine_size_mib": "engine size",
    "peak_memory_mib": "peak memory",
    "output_tokens_per_s": "speed",
    THROUGHPUT_PER_DEVICE: "speed per device",
    "requests_per_s": "request rate",
    "top1_agreement": "top-1 agreement",
    "kl": "KL divergence",
    PRICE: "cost of a million tokens",
    HOURLY_COST: "cost an hour",
}


def metric_name(metric: str) -> str:
    """Returns a metric's name in plain words, such as "time per token", or the metric itself if it has none."""
    latency = _LATENCY.fullmatch(metric)
    if latency:
        kind, percentile = latency.groups()
        return f"{percentile} {_LATENCY_NAMES[kind]}" if percentile else _LATENCY_NAMES[kind]
    if is_score(metric):
        return f"{metric.removeprefix(SCORE_PREFIX)} score"
    if is_task_score(metric):
        return f"{get_metric(metric).heading} {get_metric(metric).unit}"
    return _METRIC_NAMES.get(metric, metric)


def with_unit(figure: str, metric: str) -> str:
    """Returns a figure with the metric's unit after it, such as "255 MiB". An accuracy is left bare."""
    described = get_metric(metric)
    return figure if described.kind == "accuracy" else f"{figure} {described.unit}".rstrip()


def is_task_score(metric: str) -> bool:
    """Returns whether a metric is the score of an lm-eval task."""
    return metric.startswith("task.") and get_metric(metric).kind == "accuracy"


def run_names(rows: Sequence[RunRow], *, is_sweep: bool) -> dict[int, str]:
    """Returns a distinct name for each row, by its number, such as "int8" or "tp2 int8 batch 8"."""
    values_by_row = [row.swept if is_sweep else _typed_overrides(row) for row in rows]
    keys = list(differing_values(values_by_row))
    if not is_sweep and len(keys) > _MAX_TYPED_KEYS:
        keys = []
    have_own_names = not is_sweep and len({row.run_name for row in rows}) > 1

    names = {}
    for row, values in zip(rows, values_by_row, strict=True):
        if have_own_names and row.run_name:
            names[row.number] = shorten(row.run_name, _MAX_VALUE_CHARS)
        else:
            resolved = _with_resolved_dtype(values, row)
            words = [describe_setting(key, resolved[key]) for key in keys if key in resolved]
            names[row.number] = " ".join(words) or f"run {row.name}"

    counts = Counter(names.values())
    return {number: name if counts[name] == 1 else f"{name} (#{number})" for number, name in names.items()}


def _with_resolved_dtype(values: Mapping[str, str], row: RunRow) -> Mapping[str, str]:
    """Returns the values with the type that `dtype=auto` came to, since "auto" tells a reader nothing."""
    if values.get("dtype") == "auto" and row.setup:
        return {**values, "dtype": row.setup.precision}
    return values


def describe_setting(key: str, value: str) -> str:
    """Returns a setting in a word or two: a preset's name alone, as "int8", and any other value after its key."""
    if key in _FOLDER_KEYS:
        value = PurePath(value).name or value  # the rest of a path is private to this machine
    value = shorten(value, _MAX_VALUE_CHARS)
    if key in (*GROUPS, "recipe", "model.source") and value not in _KEYWORDS:
        return value
    return f"{_SHORT_KEYS.get(key, key.rpartition('.')[2])} {value}"


def _typed_overrides(row: RunRow) -> Mapping[str, str]:
    """Returns the overrides in a run's command that can change its result, by key."""
    overrides = {}
    for word in row.command:
        key, equals, value = word.lstrip("+").partition("=")
        if equals and not key.startswith(("-", "hydra")) and key.partition(".")[0] not in UNCOMPARED_SECTIONS:
            overrides[key] = value
    return overrides
