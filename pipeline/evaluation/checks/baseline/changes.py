"""Finds differences from the baseline that no shared check would notice, so that only the answers can judge them."""

from collections.abc import Sequence

from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks import all_checks
from pipeline.evaluation.checks.baseline.baseline_run import BaselineRun
from pipeline.evaluation.checks.scores import CHECK as SCORES
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS
from pipeline.spec.evaluation import EvaluationPlan, KeptAnswer
from pipeline.spec.work import Prompt
from pipeline.store.digests import digest_of
from pipeline.store.runs import MAX_KEPT_ANSWERS

GENERATION = "generation settings"  # the name of one of the changes that `unjudged_changes` returns
_END_TOKENS = "end tokens"
JUDGED_BY_SCORES = {"weights", "adapter", "model config", "dtype"}  # the changes that perplexity or tasks would notice


def unjudged_changes(planning: CheckPlanContext, evaluation: EvaluationPlan, earlier: BaselineRun) -> tuple[str, ...]:
    """Returns the changes since the baseline, such as "weights", that no check shared by the runs judges.

    If there are none, changed answers fail the run only where evaluate.tolerances bounds them.
    """
    ours = planning.engine
    theirs = earlier.engine
    if ours.checkpoint.weights == theirs.checkpoint.weights == RANDOM_WEIGHTS:
        return ()

    # Perplexity and tasks use none of the run's prompts or generation settings, so they judge none of these.
    differs = {
        "tokenizer or chat template": ours.tokenizer != theirs.tokenizer,
        _END_TOKENS: ours.end_token_ids != theirs.end_token_ids,
        GENERATION: planning.config.settings.generation != earlier.generation,
        "prompt tokens": _prompt_tokens_differ(planning.prompts, earlier.answers),
    }

    if _labels_can_judge(evaluation, earlier):
        # Labels judge all that shapes an answer, but for its end: `contains` passes an answer that runs on.
        return (_END_TOKENS,) if differs[_END_TOKENS] else ()

    shared_checks = (evaluation.conditions.keys() & earlier.conditions.keys()) - {SCORES.name}
    shares_a_score = any(check.scores_model_quality and check.name in shared_checks for check in all_checks())
    if not shares_a_score:
        weights_unknown = ours.checkpoint.weights == UNAVAILABLE_WEIGHTS
        differs["weights"] = weights_unknown or ours.checkpoint.weights != theirs.checkpoint.weights
        differs["adapter"] = ours.checkpoint.adapter != theirs.checkpoint.adapter
        differs["model config"] = ours.model != theirs.checkpoint.model
        if not evaluation.parity:
            our_dtypes = (ours.checkpoint.dtype, ours.quantization, ours.kv_cache)
            their_dtypes = (theirs.checkpoint.dtype, theirs.quantization, theirs.kv_cache)
            differs["dtype"] = our_dtypes != their_dtypes
    return tuple(name for name, changed in differs.items() if changed)


def _labels_can_judge(evaluation: EvaluationPlan, earlier: BaselineRun) -> bool:
    """Returns whether both runs are scored on labels, and a score could fall. One that is 0 would pass any answers."""
    if not evaluation.scores:
        return False
    return any(earlier.metrics.get(name) for name in evaluation.scores.metrics)


def _prompt_tokens_differ(prompts: Sequence[Prompt], answers: Sequence[KeptAnswer]) -> bool:
    """Returns whether a prompt of both runs reaches the model as other tokens, as under another system prompt."""
    token_digests = {answer.prompt: answer.prompt_tokens for answer in answers if answer.prompt_tokens}
    for prompt in prompts[:MAX_KEPT_ANSWERS]:
        their_digest = token_digests.get(digest_of(prompt.prompt_input))
        if their_digest and their_digest != digest_of(prompt.token_ids):
            return True
    return False
