"""Scores answers and sums the scores up. It needs no engine, so an endpoint's answers are scored as a run's are."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from pipeline.evaluation.checks.scores.builtin import TEXT_SCORERS
from pipeline.evaluation.checks.scores.functions import ScorerName, UserScorer, loaded_scorers
from pipeline.evaluation.checks.scores.json_scorer import JSON_SCORER, json_scores, right_values
from pipeline.evaluation.checks.scores.names import COUNT_SUFFIX, HIGH_SUFFIX, LOW_SUFFIX
from pipeline.evaluation.checks.tasks.sources import script_conditions
from pipeline.spec.evaluation import ScoresPlan
from pipeline.spec.work import Chat, Label

_Z = 1.959964  # the normal quantile of a 95% interval
# The quantile of Student's t by degrees of freedom, where the series is too rough.
_STUDENT_T = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706}


class Scorers:
    """The planned scorers, loaded. `load_scorers` makes one."""

    def __init__(self, plan: ScoresPlan, user_scorers: Mapping[str, UserScorer]) -> None:
        self._plan = plan
        self._user_scorers = user_scorers

    def score(self, answer: str, label: Label, prompt: str | Chat, index: int) -> dict[str, float]:
        """Returns one row's scores by metric, such as {"score.exact": 1.0}. Raises Failed if a user's scorer fails.

        `answer` has no reasoning in it. `index` is the row's position, by which a failure names the row.
        """
        plan = self._plan
        scores: dict[str, float] = {}
        for scorer, metric in zip(plan.scorers, plan.metrics, strict=True):
            if scorer == JSON_SCORER:
                values = right_values(label.expected, lists_are_answers=plan.lists_are_answers)
                scores |= json_scores(answer, values, plan.json_fields)
            elif scorer in TEXT_SCORERS:
                read_label, is_right = TEXT_SCORERS[scorer]
                scores[metric] = float(is_right(answer, read_label(label.expected)))
            else:
                scores[metric] = self._user_scorers[scorer].score(answer, label, prompt, index)
        return scores


@contextmanager
def load_scorers(plan: ScoresPlan) -> Iterator[Scorers]:
    """Yields the plan's scorers. This runs the files of the user's own, and raises Failed if one cannot be loaded."""
    names = user_scorer_names(plan.scorers)
    with loaded_scorers(list(names.values())) as loaded:
        yield Scorers(plan, dict(zip(names, loaded, strict=True)))


def user_scorer_names(scorers: Sequence[str]) -> dict[str, ScorerName]:
    """Returns the file and the function of each scorer that is the user's own."""
    parsed = {scorer: ScorerName.parse(scorer) for scorer in scorers}
    return {scorer: name for scorer, name in parsed.items() if name}


def scorer_sources(scorers: Sequence[str]) -> dict[str, str]:
    """Returns a digest of each local file that the scorers depend on, as it is now. `ScoresPlan.sources` has these."""
    return script_conditions([name.file for name in user_scorer_names(scorers).values()])


class ScoreTotals:
    """Collects the scores of rows, and gives a run's metrics."""

    def __init__(self) -> None:
        self._values: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, scores: Mapping[str, float]) -> None:
        """Adds one row's scores."""
        for metric, score in scores.items():
            self._values[metric].append(score)

    def metrics(self) -> dict[str, float]:
        """Returns each score's mean and count, and its 95% confidence interval where it has one."""
        metrics: dict[str, float] = {}
        for metric, values in self._values.items():
            metrics[metric] = float(np.mean(values))
            metrics[metric + COUNT_SUFFIX] = len(values)
            interval = confidence_interval(values)
            if interval:
                metrics[metric + LOW_SUFFIX] = interval[0]
                metrics[metric + HIGH_SUFFIX] = interval[1]
        return metrics


def confidence_interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """Returns the 95% interval of the mean: Wilson's if every score is 0 or 1, and otherwise Student's.

    Returns None for a single score that is neither 0 nor 1.
    """
    count = len(scores)
    mean = float(np.mean(scores))
    if set(scores) <= {0, 1}:
        weight = _Z**2 / count
        centre = (mean + weight / 2) / (1 + weight)
        margin = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
        # Rounding must not leave a perfect score outside its own interval.
        low = 0.0 if mean == 0 else centre - margin
        high = 1.0 if mean == 1 else centre + margin
        return low, high
    if count < 2:
        return None
    margin = _student_t(count - 1) * float(np.std(scores, ddof=1)) / math.sqrt(count)
    return mean - margin, mean + margin


def _student_t(degrees: int) -> float:
    """Returns the quantile of Student's t for a 95% interval, to within 0.1%, by the Cornish-Fisher series."""
    if degrees in _STUDENT_T:
        return _STUDENT_T[degrees]
    first = (_Z**3 + _Z) / 4
    second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / degrees + second / degrees**2 + third / degrees**3
