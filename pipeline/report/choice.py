"""Chooses the best run by the `select` settings, and finds its ties and the Pareto front."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pipeline.config.schema import SelectSettings
from pipeline.errors import Problem, ProblemCollector, closest_match
from pipeline.evaluation.checks import find_check_of_metric, get_metric, is_accuracy, planned_checks
from pipeline.evaluation.checks.agreement import MAX_FAITHFUL_KL
from pipeline.evaluation.checks.scores.names import COUNT_SUFFIX, HIGH_SUFFIX, LOW_SUFFIX, SCORE_PREFIX, is_score
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.evaluation.metrics import (
    ACCEPTANCE_RATE,
    CACHED_TOKENS,
    DRAFT_TOKENS,
    ENGINE_SIZE,
    SPREAD_SUFFIX,
    noise_margin,
)
from pipeline.planning.bounds import Bound, bounds_of
from pipeline.report.rows import RunRow
from pipeline.report.scores import (
    MAX_LOSS_BY_CHANCE,
    ScoreGap,
    comparable_groups,
    gaps_to_most_accurate,
    score_gap,
    score_names,
)
from pipeline.spec.plan import Plan
from pipeline.text import common_prefix_len, join_first

_DEFAULT_BOUND = Bound("kl", "max", MAX_FAITHFUL_KL)  # the bound when `select` names no accuracy metric
_MAX_UNDECIDED_SHOWN = 3
_MAX_SCORES_LISTED = 12


@dataclass(frozen=True)
class RunChoice:
    """Which run is best by one objective, which runs tie with it, and which do not qualify."""

    objective: str
    highest: bool  # whether the highest value of the objective is the best
    bounds: list[Bound]
    excluded: dict[int, str]  # why a row does not qualify, by its number
    best: RunRow | None = None
    ties: Sequence[RunRow] = ()
    noise_measured: bool = False  # every qualifying run has a spread for the objective
    incomparable: bool = False  # several runs qualify, but they shared cores, so their timings cannot rank them
    is_held_to_labels: bool = False  # a run must score no worse than the most accurate one, within chance
    # The runs that score below the most accurate one by no more than chance. The best may be among them.
    undecided: Sequence[ScoreGap] = ()
    has_unlike_scores: bool = False  # some runs differ in their labelled rows or their scorers

    @property
    def extreme(self) -> str:
        """Returns "highest" or "lowest", whichever value of the objective is the best."""
        return "highest" if self.highest else "lowest"

    @property
    def bounds_clause(self) -> str:
        """Returns " with " and the bounds, to end a sentence with, or an empty string if there are none."""
        conditions = [", ".join(map(str, self.bounds))] if self.bounds else []
        if self.is_held_to_labels:
            conditions.append("scores within chance of the most accurate run's")
        if not conditions:
            return ""
        return f" with {' and '.join(conditions)}"

    @property
    def score_caveats(self) -> list[str]:
        """Returns sentences on what the labelled rows cannot show. They quote nothing from the prompt file."""
        caveats = []
        best_first = sorted(self.undecided, key=lambda gap: gap.row is not self.best)
        for gap in best_first[:_MAX_UNDECIDED_SHOWN]:
            caveats.append(f"The sample is too small to tell {gap.row.name} from {gap.reference.name}. Its {gap}.")
        if len(best_first) > _MAX_UNDECIDED_SHOWN:
            others = dict.fromkeys(gap.row.name for gap in best_first[_MAX_UNDECIDED_SHOWN:])
            caveats.append(f"It is also too small to show a loss in {join_first(list(others))}.")
        if best_first and best_first[0].row is self.best and self.is_held_to_labels:
            gap = best_first[0]
            floor = math.floor(gap.change.before * 1000) / 1000
            caveats.append(f"Label more rows, or allow no loss with select.min.{gap.change.metric}={floor:g}.")
        if self.has_unlike_scores:
            caveats.append("Scores are compared row by row only among runs with the same rows, labels and scorers.")
        return caveats


def select_metrics(select: SelectSettings) -> list[str]:
    """Returns the metrics that `select` names: its objective, then the metric of each bound."""
    return [select.objective, *(bound.metric for bound in bounds_of(select))]


def is_choice_requested(select: SelectSettings) -> bool:
    """Returns whether `select` has a bound, or an objective other than the default.

    If not, a best run is named only if speed was measured.
    """
    return select_metrics(select) != [THROUGHPUT_PER_DEVICE]


def expected_metrics(plans: Sequence[Plan], select: SelectSettings) -> list[str]:
    """Returns the names of the metrics that at least one of the plans may measure. A name may be repeated."""
    evaluations = [plan.evaluation for plan in plans if plan.stages["evaluate"].action == "run"]
    checks = dict.fromkeys(check for evaluation in evaluations for check in planned_checks(evaluation))
    declared = [metric for check in checks for metric in check.metrics]

    names = [metric.name for metric in declared]
    names += [metric.name + SPREAD_SUFFIX for metric in declared if metric.is_timed]
    # A task's scores cannot be declared ahead, but its check recognises their names.
    selected = [name for name in select_metrics(select) if not name.startswith(SCORE_PREFIX)]
    names += [name for name in selected if any(check.find_metric(name) for check in checks)]
    for scores in filter(None, (evaluation.scores for evaluation in evaluations)):
        for name in (*scores.metrics, *scores.json_fields.values()):
            names += [name, name + COUNT_SUFFIX, name + LOW_SUFFIX, name + HIGH_SUFFIX]
    if any(plan.speculation for plan in plans):
        names += [ACCEPTANCE_RATE.name, DRAFT_TOKENS.name]
    if any(plan.prefix_reuse for plan in plans):
        names.append(CACHED_TOKENS.name)
    if any(plan.stages["build"].path for plan in plans):
        names.append(ENGINE_SIZE.name)
    return names


def check_select_metrics(select: SelectSettings, measured: Collection[str], problems: ProblemCollector) -> None:
    """Adds a problem for each metric that `select` names and that is not `measured`, if a choice is requested."""
    if not is_choice_requested(select):
        return
    for metric in select_metrics(select):
        if metric not in measured:
            role = "The objective" if metric == select.objective else "A bound"
            cause = f"needs {metric}, which none of the runs measures"
            advice = _advice_for_unmeasured(metric, measured)
            problems.add(Problem(cause, advice=advice, value=metric, subject=f"{role} in `select`"))


def _advice_for_unmeasured(metric: str, measured: Collection[str]) -> str:
    """Returns how to turn on the check that measures the metric, or else which metric to name in its place."""
    check = find_check_of_metric(metric)
    if check and check not in map(find_check_of_metric, measured):
        return check.how_to_enable
    if metric.startswith(SCORE_PREFIX):
        scores = list(dict.fromkeys(filter(is_score, measured)))
        return f"Name one of {join_first(scores, _MAX_SCORES_LISTED)}, or add its scorer to evaluate.scorers"
    most_alike_first = sorted(measured, key=lambda name: -common_prefix_len(name, metric))
    suggestion = closest_match(metric, measured) or join_first(most_alike_first) or "evaluate=default"
    return f"Try {suggestion}"


def higher_is_better(metric: str, rows: Sequence[RunRow]) -> bool:
    """Returns whether a higher value of the metric is better. A direction that a row has from lm-eval comes first."""
    for row in rows:
        if metric in row.higher_is_better:
            return row.higher_is_better[metric]
    return get_metric(metric).better == "higher"


def prefers_highest(select: SelectSettings, rows: Sequence[RunRow]) -> bool:
    """Returns whether the best run is the one with the highest value of the objective."""
    if select.prefer == "auto":
        return higher_is_better(select.objective, rows)
    return select.prefer == "highest"


def objective_value(row: RunRow, select: SelectSettings, others: Sequence[RunRow] = ()) -> float:
    """Returns the row's value of the objective, for a sweeper to optimise.

    A row that does not qualify, when compared with `others`, gets the worst infinity. A sweeper accepts that, where NaN
    would end the sweep.
    """
    rows = [row, *(other for other in others if other.number != row.number)]
    if row.number in _find_exclusions(rows, select, is_measured=True):
        return -math.inf if prefers_highest(select, rows) else math.inf
    return row.metrics[select.objective]


def choose_best(rows: Sequence[RunRow], select: SelectSettings, *, is_measured: bool = True) -> RunChoice | None:
    """Returns the ranking of the rows, or None if no choice is requested and no speed was measured.

    Its `best` is None if no row qualifies, or if the objective is timed and the rows shared cores. `is_measured` is
    False for forecasts, which say nothing of accuracy.
    """
    objective = select.objective
    if not is_choice_requested(select) and not any(objective in row.metrics for row in rows):
        return None

    highest = prefers_highest(select, rows)
    excluded = _find_exclusions(rows, select, is_measured=is_measured)
    bounds = bounds_of(select)
    if not _names_accuracy_metric(select) and any("kl" in row.metrics for row in rows):
        bounds.append(_DEFAULT_BOUND)

    candidates = [row for row in rows if row.failed_no_check]
    gaps = gaps_to_most_accurate(candidates, objective if is_score(objective) else None)
    choice = RunChoice(
        objective,
        highest,
        bounds,
        excluded,
        is_held_to_labels=not _names_score(select) and len(candidates) > 1 and any(map(score_names, candidates)),
        undecided=[gap for gap in gaps if gap.change.is_within_chance],
        has_unlike_scores=len(comparable_groups(candidates)) > 1,
    )

    qualifying = [row for row in rows if row.number not in excluded]
    if not qualifying:
        return choice
    timed_on_shared_cores = get_metric(objective).is_timed and any(row.side_by_side for row in qualifying)
    if len(qualifying) > 1 and timed_on_shared_cores:
        return replace(choice, incomparable=True)

    best, *others = sorted(qualifying, key=lambda row: row.metrics[objective], reverse=highest)
    ties = [row for row in others if _is_within_noise(objective, best, row)]
    noise_measured = all(objective + SPREAD_SUFFIX in row.metrics for row in qualifying)
    return replace(choice, best=best, ties=ties, noise_measured=noise_measured)


def _is_within_noise(metric: str, first: RunRow, second: RunRow) -> bool:
    """Returns whether two runs' figures differ by no more than their measured spreads, or their rows, allow."""
    gap = score_gap(metric, second, first) if is_score(metric) else None
    if gap:
        return gap.is_excused
    difference = abs(first.metrics[metric] - second.metrics[metric])
    return difference <= noise_margin(metric, first.metrics, second.metrics)


def _names_accuracy_metric(select: SelectSettings) -> bool:
    return any(map(is_accuracy, select_metrics(select)))


def _names_score(select: SelectSettings) -> bool:
    return any(is_accuracy(name) for name in select_metrics(select) if name.startswith(SCORE_PREFIX))


def _find_exclusions(rows: Sequence[RunRow], select: SelectSettings, *, is_measured: bool) -> dict[int, str]:
    """Returns why each row that cannot be the best is excluded, by its number."""
    excluded = {}
    for row in rows:
        reason = _why_unqualified(row, select)
        if reason:
            excluded[row.number] = reason

    def remaining_rows() -> list[RunRow]:
        return [row for row in rows if row.number not in excluded]

    # A few labels cannot show that a point is good, so their rule adds to the bound on KL and does not replace it.
    if is_measured and not _names_score(select):
        excluded = _exclude_lower_scores([row for row in rows if row.failed_no_check]) | excluded
    if is_measured and not _names_accuracy_metric(select):
        excluded |= _exclude_inaccurate(remaining_rows())
        excluded |= _exclude_quantized_without_kl(remaining_rows())
    excluded |= _exclude_unchecked(remaining_rows())
    return excluded


def _why_unqualified(row: RunRow, select: SelectSettings) -> str:
    """Returns why the row fails on its own (its status, a missed bound, no objective), or "" if it does not."""
    if not row.failed_no_check:
        status = row.status.replace("_", " ")
        return f"{status}: it failed on {join_first(row.failed_checks)}" if row.failed_checks else status

    reasons = [bound.describe_miss(row.metrics) for bound in bounds_of(select)]
    if select.objective not in row.metrics:
        reasons.append(f"{select.objective} was not measured")
    elif not math.isfinite(row.metrics[select.objective]):
        reasons.append(f"{select.objective} is not finite")
    return "; ".join(dict.fromkeys(reason for reason in reasons if reason))


def _exclude_inaccurate(rows: Sequence[RunRow]) -> dict[int, str]:
    """Returns a reason, by row number, for each row whose KL divergence misses the default bound."""
    excluded = {}
    for row in rows:
        if "kl" not in row.metrics:
            continue
        miss = _DEFAULT_BOUND.describe_miss(row.metrics)
        if miss:
            keys = [_DEFAULT_BOUND.key, *(f"select.min.{name}" for name in score_names(row)[:1])]
            excluded[row.number] = f"{miss}. To accept a larger loss, state {' or '.join(keys)}"
    return excluded


def _exclude_lower_scores(rows: Sequence[RunRow]) -> dict[int, str]:
    """Returns a reason, by row number, for each row that scores below the most accurate by more than chance excuses.

    If any row has scores, a row without them is excluded too.
    """
    if not any(map(score_names, rows)):
        return {}
    excluded = {row.number: "it was not scored on labels, and another run was" for row in rows if not score_names(row)}
    for gap in gaps_to_most_accurate(rows):
        if gap.is_excused:
            continue
        reason = str(gap)
        if gap.change.is_within_chance:
            reason += f", but chance excuses a loss of at most {MAX_LOSS_BY_CHANCE:.0%}"
        excluded.setdefault(gap.row.number, f"{reason}. To accept that, state select.min.{gap.change.metric}")
    return excluded


def _exclude_quantized_without_kl(rows: Sequence[RunRow]) -> dict[int, str]:
    """Returns a reason, by row number, for each quantized row that has no KL, unless every row is quantized."""
    if all(row.quantized for row in rows):
        return {}
    reason = "it is quantized, and its agreement with transformers was not measured"
    return {row.number: reason for row in rows if row.quantized and "kl" not in row.metrics}


def _exclude_unchecked(rows: Sequence[RunRow]) -> dict[int, str]:
    """Returns a reason, by row number, for each unchecked row, if another row passed all its checks."""
    if not any(row.status == "ok" for row in rows):
        return {}
    reason = "it is unchecked, and another run passed its checks"
    return {row.number: reason for row in rows if row.status == "unchecked"}


def pareto_front(rows: Sequence[RunRow], *metrics: str) -> list[RunRow]:
    """Returns the rows that no other row matches on every metric and beats on at least one."""
    signs = {name: 1 if higher_is_better(name, rows) else -1 for name in metrics}
    all_scores = [[row.metrics[name] * sign for name, sign in signs.items()] for row in rows]

    front = []
    for row, scores in zip(rows, all_scores, strict=True):
        if not any(_dominates(other_scores, scores) for other_scores in all_scores):
            front.append(row)
    return front


def _dominates(first: Sequence[float], second: Sequence[float]) -> bool:
    """Returns whether the first scores are all at least as high as the second, and not all equal."""
    return first != second and all(ours >= theirs for ours, theirs in zip(first, second, strict=True))
