"""Refuses task requests that do not fit in the window, with the overrides that would make them fit."""

from collections.abc import Collection

from pipeline.errors import Fix, Problem, Rebuild
from pipeline.evaluation.check import require
from pipeline.requests.limits import FixedLimits
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan


class RequestLength(Frozen, frozen=True):
    """The tokens that one request of a task's document needs, with its answer."""

    task: str
    doc_id: int
    num_tokens: int


class TooLong(Frozen, frozen=True):
    """The last message from lm-eval's process if any request is longer than the window. None has then been run."""

    longest: RequestLength
    num_documents: int  # the documents, of all tasks, that do not fit
    longest_zero_shot: int  # the tokens that the longest request would need with no few-shot examples


def too_long_problem(too_long: TooLong, plan: Plan, auto_keys: Collection[str]) -> Problem:
    """Returns the problem of the longest request. `auto_keys` are the settings that the run was given as `auto`."""
    window = require(plan.evaluation.tasks).window
    max_positions = plan.engine.model.max_positions
    longest = too_long.longest
    cause = f"needs {longest.num_tokens:,} tokens with its answer, which exceeds evaluate.window={window}"
    if too_long.num_documents > 1:
        cause += f". It is the longest of {too_long.num_documents:,} documents that do not fit"

    fixes: list[Fix] = []
    if longest.num_tokens <= max_positions:
        fixes.append(_wider_window_fix(longest.num_tokens, plan, auto_keys))
    else:
        cause += f". The model has only {max_positions:,} positions"

    if too_long.longest_zero_shot <= window:
        fixes.append({"evaluate.num_fewshot": 0})
    elif not fixes and too_long.longest_zero_shot <= max_positions:
        fix = _wider_window_fix(too_long.longest_zero_shot, plan, auto_keys)
        fix["evaluate.num_fewshot"] = 0
        fixes.append(fix)

    advice = "" if fixes else "Shorten the document, or lower the task's max_gen_toks"
    subject = f"Document {longest.doc_id} of the task {longest.task}"
    return Problem(cause, fixes, advice, value=longest.num_tokens, limit=window, subject=subject)


def _wider_window_fix(window: int, plan: Plan, auto_keys: Collection[str]) -> dict[str, object]:
    """Returns the overrides that set the window, and raise each limit that would not follow it."""
    exceeded = FixedLimits.from_engine(plan.engine).exceeded(window - 1, window)
    limits = {f"limits.{name}": value for name, value in exceeded.items()}
    if limits and plan.settings["engine"]:
        return Rebuild({"evaluate.window": window} | limits)
    return {"evaluate.window": window, **{key: value for key, value in limits.items() if key not in auto_keys}}
