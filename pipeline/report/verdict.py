"""Explains the choice among measured runs: why the best run won, and what its figures cannot show."""

import math
from collections.abc import Callable, Sequence

from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.metrics import SPREAD_SUFFIX
from pipeline.report.choice import RunChoice
from pipeline.report.columns import format_figure, format_metric
from pipeline.report.names import metric_name, with_unit
from pipeline.report.rows import RunRow
from pipeline.text import join_first

_MAX_RUNS_NAMED = 8


def explain_choice(rows: Sequence[RunRow], choice: RunChoice, label: Callable[[RunRow], str]) -> list[str]:
    """Returns a line that names the best run by its `label` or says that none is, and the sentences that back it."""
    caveats = [*choice.score_caveats, *_caveats(rows)]
    if choice.incomparable:
        return ["No run is named best", *caveats, "Or choose by a figure that is not timed, in select.objective."]
    if not choice.best:
        return ["No run qualifies", f"None passed its checks{choice.bounds_clause}.", *caveats]
    return [f"Best: {label(choice.best)}", *_explain_best(rows, choice, choice.best), *caveats]


def _explain_best(rows: Sequence[RunRow], choice: RunChoice, best: RunRow) -> list[str]:
    """Returns sentences on why the run is best, and on how firm its lead is."""
    objective = choice.objective
    value = format_metric(best.metrics, objective, spread=True)
    num_qualifying = len(rows) - len(choice.excluded)
    sentences = [
        f"It has the {choice.extreme} {metric_name(objective)}, {with_unit(value, objective)}, "
        f"of the {num_qualifying} of {len(rows)} runs that qualify{choice.bounds_clause}."
    ]
    if best.status == "unchecked":
        sentences.append("It is unchecked: one of its checks could not run.")

    if choice.ties:
        tied = ", ".join(f"{row.name} ({format_figure(row.metrics[objective])})" for row in choice.ties)
        if objective + SPREAD_SUFFIX in best.metrics:
            sentences.append(f"It is a tie with {tied}: the difference is within the measured noise.")
        elif any(row.metrics[objective] != best.metrics[objective] for row in choice.ties):
            sentences.append(f"It is a tie with {tied}: the difference is within chance.")
        else:
            sentences.append(f"It is a tie with {tied}: the figures are equal.")

    if not get_metric(objective).is_timed:
        return sentences
    if not choice.noise_measured:
        sentences.append("Speed was timed once, so a small lead may be noise. evaluate.repeats=3 measures that.")
    unfilled = _runs_with_unfilled_batch(rows)
    if unfilled:
        sentences.append(
            f"Too few requests were timed to fill the batch of {join_first(unfilled, _MAX_RUNS_NAMED)}, "
            "which may do better when full. evaluate.input_len=128 times each run with a full batch."
        )
    return sentences


def _caveats(rows: Sequence[RunRow]) -> list[str]:
    """Returns sentences on the runs that are unfinished, or whose speed or KL does not compare with the others'."""
    caveats = []
    pending = [row for row in rows if row.is_pending]
    if pending:
        caveats.append(f"This may change: {len(pending)} of the runs are yet to finish.")
    side_by_side = [row.name for row in rows if row.side_by_side]
    if side_by_side:
        caveats.append(
            f"Speeds are not comparable: {join_first(side_by_side, _MAX_RUNS_NAMED)} ran side by side, on the same "
            "cores. To compare them, run one point at a time."
        )
    with_kl = [row for row in rows if "kl" in row.metrics]
    partial = [row.name for row in with_kl if row.has_partial_kl]
    if 0 < len(partial) < len(with_kl):
        caveats.append(
            f"The KL of {join_first(partial, _MAX_RUNS_NAMED)} is from the top logprobs alone, so it may be lower "
            "than the same error would give for the others."
        )
    return caveats


def _runs_with_unfilled_batch(rows: Sequence[RunRow]) -> list[str]:
    """Returns the names of the runs that were timed on fewer requests than their batch holds.

    The list is empty unless the runs state different values of limits.max_batch_size.
    """
    batch_sizes = {}
    for row in rows:
        batch_size = row.settings.get("limits.max_batch_size", "")
        if batch_size.isdecimal():
            batch_sizes[row.number] = int(batch_size)
    if len(set(batch_sizes.values())) < 2:
        return []
    return [row.name for row in rows if row.metrics.get("requests", math.inf) < batch_sizes.get(row.number, 0)]
