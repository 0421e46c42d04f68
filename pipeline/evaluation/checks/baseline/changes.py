"""What differs from the baseline in ways that no shared check would notice, so that only the answers can judge it."""

from collections.abc import Sequence

from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks import all_checks
from pipeline.evaluation.checks.baseline.answers import MOST_ANSWERS
from pipeline.evaluation.checks.baseline.baseline_run import BaselineRun
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS
from pipeline.spec.evaluation import EvaluationPlan, KeptAnswer
from pipeline.spec.work import Prompt
from pipeline.store.digests import digest_of

GENERATION = "generation settings"
JUDGED_BY_SCORES = {"weights", "adapter", "model config", "dtype"}


def unjudged_changes(planning: CheckPlanContext, evaluation: EvaluationPlan, earlier: BaselineRun) -> tuple[str, ...]:
    """Returns the names of the changes. Without any, changed answers are shown but do not fail the gate."""
    ours, theirs = planning.engine, earlier.engine
    if ours.checkpoint.weights == theirs.checkpoint.weights == RANDOM_WEIGHTS:
        return ()
    # Perplexity and tasks use no chat template and none of the run's generation settings, so they judge none of these.
    differs = {
        "tokenizer or chat template": ours.tokenizer != theirs.tokenizer,
        "end tokens": ours.end_token_ids != theirs.end_token_ids,
        GENERATION: planning.config.settings.generation != earlier.generation,
        "prompt tokens": _encoded_otherwise(planning.prompts, earlier.answers),
    }
    shared = evaluation.conditions.keys() & earlier.conditions.keys()
    if not any(check.scores_model_quality and check.name in shared for check in all_checks()):
        unknown = ours.checkpoint.weights == UNAVAILABLE_WEIGHTS
        differs["weights"] = unknown or ours.checkpoint.weights != theirs.checkpoint.weights
        differs["adapter"] = ours.checkpoint.adapter != theirs.checkpoint.adapter
        differs["model config"] = ours.model != theirs.checkpoint.model
        if not evaluation.parity:
            precision = (ours.checkpoint.dtype, ours.quantization, ours.kv_cache)
            differs["dtype"] = precision != (theirs.checkpoint.dtype, theirs.quantization, theirs.kv_cache)
    return tuple(name for name, changed in differs.items() if changed)


def _encoded_otherwise(prompts: Sequence[Prompt], answers: Sequence[KeptAnswer]) -> bool:
    """Returns whether a prompt of both runs reaches the model as other tokens, as under another system prompt."""
    before = {answer.prompt: answer.prompt_tokens for answer in answers if answer.prompt_tokens}
    for prompt in prompts[:MOST_ANSWERS]:
        tokens = before.get(digest_of(prompt.prompt_input))
        if tokens and tokens != digest_of(prompt.token_ids):
            return True
    return False
