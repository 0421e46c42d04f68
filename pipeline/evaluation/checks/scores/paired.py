"""Compares two sets of scores on the same rows: what was fixed, what broke, and whether chance could explain that."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from pipeline.evaluation.checks import get_metric
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import ScoredRow, row_name
from pipeline.text import Line, format_number, join_first, pluralize

RowScores = Mapping[str, Mapping[str, float]]  # each row's scores by metric, under its `ScoredRow.key`

_SIGNIFICANCE = 0.05
_MAX_ENUMERATED_ROWS = 20  # the exact test of graded scores takes 2 ** rows sums
_ROUNDING = 1e-9  # the share by which two sums of the same numbers may differ
_MAX_ROWS_NAMED = 20


class ChangedRow(Frozen, frozen=True):
    """A row whose score rose or fell."""

    index: int  # the row's position in the later run, from 0
    id: object
    before: float
    after: float

    def __str__(self) -> str:
        return row_name(self.index, self.id)


class ScoreChange(Frozen, frozen=True):
    """How one score differs between two runs, on the rows that both have."""

    metric: str
    num_rows: int
    before: float  # the mean over those rows, as is `after`
    after: float
    is_graded: bool  # some row's score is neither 0 nor 1
    fixed: tuple[ChangedRow, ...]
    broke: tuple[ChangedRow, ...]
    p_value: float  # how often chance alone gives a difference this large, in either direction

    @property
    def is_within_chance(self) -> bool:
        """Returns whether these rows cannot tell the two runs apart."""
        return self.p_value >= _SIGNIFICANCE

    @property
    def summary(self) -> str:
        """Returns a phrase with the numbers of rows fixed and broken, and whether chance could explain them."""
        rows = pluralize(self.num_rows, "row")
        if not (self.fixed or self.broke):
            return f"the same on all {rows}" if self.num_rows > 1 else "the same on the one row"
        counts = f"{len(self.fixed):,} fixed and {len(self.broke):,} broke of {rows}"
        if self.is_within_chance:
            return f"{counts}, too few to rule out chance (p = {self.p_value:.2g})"
        return f"{counts}, which is beyond chance (p = {self.p_value:.2g})"

    def format_mean(self, mean: float) -> str:
        """Returns `before` or `after` as a count such as "14 of 16", or as a number if the score is graded."""
        if self.is_graded:
            return format_number(mean)
        return f"{round(mean * self.num_rows):,} of {self.num_rows:,}"

    def row_lines(self) -> Iterator[Line]:
        """Yields a line that names the rows that broke, and one for those that were fixed, where there are any."""
        if self.broke:
            yield Line("broke", join_first(self.broke, _MAX_ROWS_NAMED), "red")
        if self.fixed:
            yield Line("fixed", join_first(self.fixed, _MAX_ROWS_NAMED), "green")


def scores_by_key(rows: Iterable[ScoredRow]) -> dict[str, dict[str, float]]:
    """Returns all that a later run needs of these rows to be compared with them."""
    return {row.key: row.scores for row in rows}


def compare_scores(metric: str, before: RowScores, after: Iterable[ScoredRow]) -> ScoreChange | None:
    """Returns how the score changed, or None if no row has that score on both sides."""
    pairs = []
    for row in after:
        earlier = before.get(row.key, {})
        if metric in earlier and metric in row.scores:
            pairs.append(ChangedRow(row.index, row.id, earlier[metric], row.scores[metric]))
    if not pairs:
        return None

    return ScoreChange(
        metric=metric,
        num_rows=len(pairs),
        before=fmean(pair.before for pair in pairs),
        after=fmean(pair.after for pair in pairs),
        is_graded=any({pair.before, pair.after} - {0, 1} for pair in pairs),
        fixed=tuple(pair for pair in pairs if pair.after > pair.before),
        broke=tuple(pair for pair in pairs if pair.after < pair.before),
        p_value=paired_p_value([pair.after - pair.before for pair in pairs]),
    )


def lowest_passing_score(metric: str, before: float, tolerance: float | None, *, is_within_chance: bool) -> float:
    """Returns the least that a score may fall to. `tolerance` is a share of the earlier score, or None for the default.

    Chance may at most double the default. Almost any loss on a few rows could be chance, so allowing all that chance
    explains would pass 11 of 16 against 16 of 16.
    """
    if tolerance is None:
        tolerance = get_metric(metric).tolerance or 0.0
        if is_within_chance:
            tolerance *= 2
    return before - (tolerance + _ROUNDING) * abs(before)


def paired_p_value(differences: Sequence[float]) -> float:
    """Returns the two-sided p-value of a test that gives each difference a random sign.

    For scores of 0 or 1 that is McNemar's exact test. For graded scores it is exact up to `_MAX_ENUMERATED_ROWS` rows
    that differ, and beyond those a normal approximation.
    """
    changes = np.array([difference for difference in differences if difference])
    if not len(changes):
        return 1.0
    changes = changes / np.abs(changes).max()  # so that no square overflows
    if np.all(np.abs(changes) == 1):
        return _sign_test(int(np.sum(changes > 0)), len(changes))

    observed = abs(changes.sum())
    if len(changes) > _MAX_ENUMERATED_ROWS:
        return math.erfc(observed / math.sqrt(2 * np.square(changes).sum()))
    sums = np.zeros(1)
    for change in changes:
        sums = np.concatenate([sums + change, sums - change])
    return float(np.mean(np.abs(sums) >= observed - _ROUNDING))


def _sign_test(num_rises: int, num_changes: int) -> float:
    """Returns how often this many tosses of a fair coin split at least as unevenly."""
    log_share = math.lgamma(num_changes + 1) - num_changes * math.log(2)
    tail = 0.0
    for count in range(min(num_rises, num_changes - num_rises) + 1):
        tail += math.exp(log_share - math.lgamma(count + 1) - math.lgamma(num_changes - count + 1))
    return min(1.0, 2 * tail)
