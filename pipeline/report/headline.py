"""Words the decision of a comparison of measured runs in one sentence, which opens every form of its report."""

import math
from collections.abc import Mapping, Sequence

from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.checks.scores.names import is_score
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.report.choice import RunChoice
from pipeline.report.columns import format_figure
from pipeline.report.names import metric_name
from pipeline.report.quality import describe_quality, quality_metric
from pipeline.report.rows import RunRow
from pipeline.report.scores import score_gap
from pipeline.text import pluralize

_MAX_TIES_NAMED = 2


def measured_headline(
    rows: Sequence[RunRow], choice: RunChoice | None, names: Mapping[int, str], selected: Sequence[str]
) -> str:
    """Returns the decision, such as "int8 is 59% smaller than float32, and gets all 16 right".

    `names` has each row's name by its number, and `selected` the metrics that `select` names.
    """
    num_pending = sum(row.is_pending for row in rows)
    if len(rows) == 1:
        return _describe_only_run(rows[0], choice, selected)
    if choice and choice.best:
        sentence = _describe_winner(rows, choice, choice.best, names, selected)
        return f"So far, {sentence}" if num_pending else sentence
    if num_pending:
        return f"No winner yet, with {num_pending:,} of {len(rows):,} runs still to finish"
    if not any(row.finished for row in rows):
        return "No winner: every run failed or was refused"
    if not choice:
        return "No winner was chosen: speed was not measured, and no other objective was set"
    if choice.incomparable:
        return "No winner: the runs shared their cores, so their speeds cannot be compared"
    return f"No winner: none of the {pluralize(len(rows), 'run')} meets the requirements"


def _describe_only_run(row: RunRow, choice: RunChoice | None, selected: Sequence[str]) -> str:
    if row.is_pending:
        return "The run has not finished"
    if not row.finished:
        return "The run was refused" if row.status == "refused" else "The run failed"
    if not row.failed_no_check:
        outcome = "failed a check"
    elif not choice:
        outcome = "finished"
    elif choice.best:
        outcome = "meets the requirements" if choice.bounds else "finished"
    else:
        outcome = "does not meet the requirements"
    return f"The run {outcome}{_quality_clause(row, selected)}"


def _describe_winner(
    rows: Sequence[RunRow], choice: RunChoice, best: RunRow, names: Mapping[int, str], selected: Sequence[str]
) -> str:
    """Returns how the winner compares with another run that qualifies, and how good its answers are."""
    if is_score(choice.objective):
        sentence = _compare_scores(rows, choice, best, names)
        if sentence:
            return sentence

    name = names[best.number]
    quality = _quality_clause(best, selected)
    tied = _name_ties(choice.ties, names)
    not_beaten = {best.number, *choice.excluded, *(row.number for row in choice.ties)}
    beaten = [row for row in rows if row.number not in not_beaten]
    if not beaten and tied:
        return f"{name} ties on {metric_name(choice.objective)} with {tied}{quality}"
    if not beaten:
        return f"{name} is the only one of {len(rows):,} runs that meets the requirements{quality}"

    reference = _pick_reference(beaten)
    sentence = f"{name} {_compare(choice.objective, best, reference, names[reference.number])}"
    if quality_metric([best], selected) != choice.objective:
        sentence += quality
    return f"{sentence}; it ties with {tied}" if tied else sentence


def _compare_scores(rows: Sequence[RunRow], choice: RunChoice, best: RunRow, names: Mapping[int, str]) -> str | None:
    """Returns the winner's score beside a different one, or None if every run that qualifies has the same score."""
    score = choice.objective
    qualifying = [row for row in rows if row.number not in choice.excluded]
    others = [row for row in qualifying if row.metrics[score] != best.metrics[score]]
    if not others:
        return None

    reference = _pick_reference(others)
    theirs = f"{names[reference.number]} {describe_quality(reference, score)}"
    sentence = f"{names[best.number]} {describe_quality(best, score)}, where {theirs}"
    gap = score_gap(score, reference, best)
    if gap and gap.change.is_within_chance:
        sentence += ", but so few rows cannot tell them apart"
    tied = _name_ties([row for row in choice.ties if row.metrics[score] == best.metrics[score]], names)
    return f"{sentence}; it ties with {tied}" if tied else sentence


def _pick_reference(rows: Sequence[RunRow]) -> RunRow:
    """Returns the run that a reader measures a gain from: the model as it was, unquantized and usually listed first."""
    return min(rows, key=lambda row: (row.quantized, row.number))


def _name_ties(ties: Sequence[RunRow], names: Mapping[int, str]) -> str:
    """Returns the names of the runs, or their count if there are many, or "" if there are none."""
    if len(ties) > _MAX_TIES_NAMED:
        return f"{len(ties):,} other runs"
    return " and ".join(names[row.number] for row in ties)


def _quality_clause(row: RunRow, selected: Sequence[str]) -> str:
    """Returns the end of a sentence about a run, which says how good its answers are or that nothing shows that."""
    metric = quality_metric([row], selected)
    if not metric:
        return ", but its accuracy was not measured"
    clause = f", and {describe_quality(row, metric)}"
    return f"{clause}, though one of its checks could not run" if row.status == "unchecked" else clause


def _compare(metric: str, best: RunRow, other: RunRow, other_name: str) -> str:
    """Returns what follows the winner's name to compare the two runs, such as "is 59% smaller than float32"."""
    ours = best.metrics[metric]
    theirs = other.metrics[metric]
    is_lower = ours < theirs
    kind = get_metric(metric).kind
    if min(ours, theirs) <= 0 or ours == theirs or kind == "accuracy":  # a share of these would mislead
        figures = f"{format_figure(ours)} in {metric_name(metric)}, against {format_figure(theirs)}"
        return f"measures {figures} for {other_name}"

    change = _format_change(ours / theirs)
    if metric == "engine_size_mib":
        return f"is {change} {'smaller' if is_lower else 'larger'} than {other_name}"
    if metric == "peak_memory_mib":
        return f"uses {change} {'less' if is_lower else 'more'} memory than {other_name}"
    if kind == "throughput":
        per_device = _per_device(best, other) if metric == THROUGHPUT_PER_DEVICE else ""
        if ours >= 2 * theirs:
            return f"is {math.floor(10 * ours / theirs) / 10:,g} times as fast{per_device} as {other_name}"
        return f"is {change} {'slower' if is_lower else 'faster'}{per_device} than {other_name}"
    if kind == "latency":
        return f"takes {change} {'less' if is_lower else 'more'} {metric_name(metric)} than {other_name}"
    return f"is {change} {'lower' if is_lower else 'higher'} in {metric_name(metric)} than {other_name}"


def _per_device(best: RunRow, other: RunRow) -> str:
    """Returns " per GPU" or " per device" if the runs have different numbers of devices, and otherwise ""."""
    if not (best.setup and other.setup) or best.setup.num_devices == other.setup.num_devices:
        return ""
    return " per GPU" if best.setup.gpu and other.setup.gpu else " per device"


def _format_change(ratio: float) -> str:
    """Returns how far a ratio is from 1, in percent. Rounding never makes it nothing, or everything."""
    change = abs(ratio - 1)
    if change < 0.01:
        return "under 1%"
    if ratio < 0.01:
        return "over 99%"
    return f"{change:,.0%}"
