"""Answers that fail a run whatever its other figures are: all of them empty, or JSON that was cut short."""

from collections.abc import Iterable

from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion, Verdict
from pipeline.store.records import RunFolder

EMPTY_ANSWERS, CUT_ANSWERS = "empty_answers", "cut_answers"
_FEW_TOKENS = 8  # an answer that is cut off before so many may not have come to its first word


def find_answer_faults(plan: Plan, folder: RunFolder, *, evaluated: bool) -> tuple[dict[str, float], list[Verdict]]:
    """Returns the counts of faulty answers as metrics, and a failed verdict for each count that fails the run."""
    metrics: dict[str, float] = {}
    verdicts: list[Verdict] = []
    if plan.engine.checkpoint.weights == RANDOM_WEIGHTS:
        return metrics, verdicts
    if plan.generation.json_schema:
        cut = sum(row.finish_reason == "length" for row in folder.generations())
        if cut:
            metrics[CUT_ANSWERS] = cut
        if cut and plan.needs_whole_answers:
            verdicts.append(Verdict(CUT_ANSWERS, "<=", 0, passed=False))
    evaluation = plan.evaluation
    only_times_a_scenario = evaluation.scenario and len(evaluation.conditions) == 1 and not evaluation.baseline
    if evaluated and plan.engine.tokenizer and not only_times_a_scenario:
        empty = _count_if_all_empty(folder.generations())
        if empty:
            metrics[EMPTY_ANSWERS] = empty
            verdicts.append(Verdict(EMPTY_ANSWERS, "<=", empty - 1, passed=False))
    return metrics, verdicts


def _count_if_all_empty(rows: Iterable[Completion]) -> int:
    """Returns how many answers there are, or 0 if any of them has text."""
    total = 0
    for row in rows:
        if row.text.strip() or (row.finish_reason == "length" and len(row.token_ids) < _FEW_TOKENS):
            return 0
        total += 1
    return total
