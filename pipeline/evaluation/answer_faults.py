"""Finds answers that fail a run whatever its other figures are: all of them empty, or JSON that was cut short."""

from collections.abc import Iterable

from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion, Verdict
from pipeline.store.records import RunFolder

EMPTY_ANSWERS = "empty_answers"
CUT_ANSWERS = "cut_answers"
_MIN_TOKENS_FOR_TEXT = 8  # an answer that is cut off sooner may not have reached its first word


def find_answer_faults(plan: Plan, folder: RunFolder, *, evaluated: bool) -> tuple[dict[str, float], list[Verdict]]:
    """Returns the counts of faulty answers as metrics, and a failed verdict for each count that fails the run.

    A count of zero is left out, and random weights have no faults. Empty answers are counted only if the run was
    `evaluated`, and all of its answers are empty.
    """
    metrics: dict[str, float] = {}
    verdicts: list[Verdict] = []
    if plan.engine.checkpoint.weights == RANDOM_WEIGHTS:
        return metrics, verdicts

    if plan.generation.json_schema:
        num_cut = sum(row.finish_reason == "length" for row in folder.generations())
        if num_cut:
            metrics[CUT_ANSWERS] = num_cut
        if num_cut and plan.needs_whole_answers:
            verdicts.append(Verdict(CUT_ANSWERS, "<=", 0, passed=False))

    evaluation = plan.evaluation
    only_times_a_scenario = evaluation.scenario and len(evaluation.conditions) == 1 and not evaluation.baseline
    if evaluated and plan.engine.tokenizer and not only_times_a_scenario:
        num_empty = _count_if_all_empty(folder.generations())
        if num_empty:
            metrics[EMPTY_ANSWERS] = num_empty
            verdicts.append(Verdict(EMPTY_ANSWERS, "<=", num_empty - 1, passed=False))
    return metrics, verdicts


def _count_if_all_empty(rows: Iterable[Completion]) -> int:
    """Returns the number of answers, or 0 if any of them has text or was cut off too soon to have any."""
    num_answers = 0
    for row in rows:
        was_cut_early = row.finish_reason == "length" and len(row.token_ids) < _MIN_TOKENS_FOR_TEXT
        if row.text.strip() or row.reasoning or was_cut_early:
            return 0
        num_answers += 1
    return num_answers
