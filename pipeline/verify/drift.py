"""How far rounding may move an endpoint from a run, and the statistical tests that apply those bounds."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class DriftBounds(NamedTuple):
    """The most that rounding in one dtype may change."""

    rate: float  # the share of positions at which the best token changes
    margin: float  # the largest lead, in nats, that can be overturned
    error: float  # the mean change of a token's log probability, in nats


EXACT = "exact"  # the key in DRIFT for the same engine, on the same kind of device
_NEGLIGIBLE_RATE = 1e-5
# The bounds of each precision, from the least drift to the most. docs/internals/accuracy.md has the measurements.
DRIFT = {
    EXACT: DriftBounds(_NEGLIGIBLE_RATE, 0.001, 0.0001),
    "float32": DriftBounds(_NEGLIGIBLE_RATE, 0.02, 0.002),
    "float16": DriftBounds(0.02, 0.4, 0.04),
    "bfloat16": DriftBounds(0.06, 1.5, 0.2),
    "quantized": DriftBounds(0.06, 1.5, 0.3),
    "fp8": DriftBounds(0.06, 1.5, 0.6),
}
_OTHER_WEIGHTS_RATE = 0.15  # the share of positions at which a model's own int4 engine picks another token
_SIGNIFICANCE = 0.01


class AnswerTrace(NamedTuple):
    """How well the endpoint predicts one recorded answer, token by token."""

    num_positions: int
    num_misses: int  # positions at which the endpoint prefers another token
    # These two are in nats, and only an endpoint that gives log probabilities has them.
    miss_gaps: tuple[float, ...] = ()  # the preferred token's lead over the recorded one, at each miss
    lead_at_divergence: float | None = None  # the recorded token's lead over the runner-up, where the answers diverge


def least_exact_precision(dtypes: Iterable[str]) -> str:
    """Returns the key in DRIFT of the dtype that drifts most.

    "auto" is ignored, so at least one dtype must be another. One that DRIFT does not list counts as "quantized".
    """
    precisions = [dtype if dtype in DRIFT else "quantized" for dtype in dtypes if dtype != "auto"]
    return max(precisions, key=list(DRIFT).index)


def describe_precision(precision: str) -> str:
    """Returns a phrase that names, in a finding, the drift that is allowed."""
    return "the same engine" if precision == EXACT else f"the drift of {precision} weights"


def is_within_drift(bounds: DriftBounds, traces: Sequence[AnswerTrace]) -> bool:
    """Returns whether chance explains both the number of misses and the number that exceed `bounds.margin`."""
    num_positions = sum(trace.num_positions for trace in traces)
    num_misses = sum(trace.num_misses for trace in traces)
    num_wide_misses = sum(gap > bounds.margin for trace in traces for gap in trace.miss_gaps)
    if not _could_be_chance(num_misses, num_positions, bounds.rate):
        return False
    return _could_be_chance(num_wide_misses, num_positions, _NEGLIGIBLE_RATE)


def rules_out_other_weights(traces: Sequence[AnswerTrace]) -> bool:
    """Returns whether the endpoint matches too many of the recorded tokens to have other weights."""
    num_positions = sum(trace.num_positions for trace in traces)
    num_hits = num_positions - sum(trace.num_misses for trace in traces)
    return not _could_be_chance(num_hits, num_positions, 1 - _OTHER_WEIGHTS_RATE)


def ignores_own_scores(bounds: DriftBounds, traces: Sequence[AnswerTrace]) -> bool:
    """Returns whether the endpoint passed over its own clear first choice more often than chance explains."""
    num_positions = sum(trace.num_positions for trace in traces)
    num_passed_over = sum((trace.lead_at_divergence or 0.0) > bounds.margin for trace in traces)
    return not _could_be_chance(num_passed_over, num_positions, _NEGLIGIBLE_RATE)


def _could_be_chance(num_events: int, num_trials: int, rate: float) -> bool:
    """Returns whether `num_events` or more, at `rate` per trial, has a probability of at least 1% (a binomial test)."""
    fewer_counts = range(min(num_events, num_trials + 1))
    probability_of_fewer = sum(_binomial_pmf(count, num_trials, rate) for count in fewer_counts)
    return 1 - probability_of_fewer >= _SIGNIFICANCE


def _binomial_pmf(count: int, num_trials: int, rate: float) -> float:
    """Returns the probability of exactly `count` events. It works in logarithms, since the factorials overflow."""
    log_ways = math.lgamma(num_trials + 1) - math.lgamma(count + 1) - math.lgamma(num_trials - count + 1)
    return math.exp(log_ways + count * math.log(rate) + (num_trials - count) * math.log1p(-rate))
