"""Compares the endpoint's log probabilities with those of the run's probes. They show faults that change no token."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import NamedTuple

from pipeline.client import RequestRejected
from pipeline.spec.probes import Probe
from pipeline.spec.record import Completion
from pipeline.verify.drift import DRIFT, EXACT, allowance
from pipeline.verify.findings import Cause, Finding
from pipeline.verify.model_client import Asker

_CHECK = "logprobs"
_LARGEST_BATCH = 64
_REPEATED_TOKENS = 8


class Scores(NamedTuple):
    finding: Finding
    places: int = 0


def check_scores(asker: Asker, probes: Sequence[Probe], precision: str, longest_prompt: int) -> Scores:
    if not any(probe.logprobs for probe in probes):
        return Scores(Finding(_CHECK, "skipped", "The run's backend gives no log probabilities."))
    errors: list[float] = []
    for probe in probes:
        text = probe.row.prompt_token_ids
        # An answer was recorded from decode steps and would be scored by a prefill, which rounds differently.
        if precision != EXACT:
            text = (*text, *probe.row.token_ids)[:longest_prompt]
        errors += _errors(asker, text, probe.logprobs)
    if not errors:
        return Scores(Finding(_CHECK, "skipped", "The endpoint does not score a prompt."))

    error, most = fmean(errors), DRIFT[precision].error
    found = f"{error:.4f} nats from the run's on average, over {len(errors):,} tokens"
    text_with_bound = f"{found}; {allowance(precision)} allows {most:g}"
    if error <= most:
        return Scores(Finding(_CHECK, "ok", text_with_bound), len(errors))
    cause: Cause = "a narrower dtype" if error <= DRIFT["bfloat16"].error else "other weights"
    return Scores(Finding(_CHECK, "differs", text_with_bound, cause))


def _errors(asker: Asker, text: Sequence[int], recorded: Sequence[float | None]) -> list[float]:
    """Returns how far the endpoint's log probability is from the run's, for each token but the first."""
    try:
        scores = asker.scores(text).choice.logprobs
    except RequestRejected:
        return []
    if not scores or len(scores.token_logprobs) < len(text):
        return []
    pairs = zip(recorded, scores.token_logprobs[1 : len(text)], strict=False)
    return [math.inf if theirs is None else abs(ours - theirs) for ours, theirs in pairs if ours is not None]


def repeats_itself(asker: Asker, rows: Sequence[Completion], max_batch_size: int, max_seq_len: int) -> bool:
    """Whether our server's log probabilities are the same in batches of several sizes, and with a reused prefix.

    Some kernels round a row by the shape of its batch. Such an engine cannot repeat a batched run token for token.
    """
    prompts = sorted((row.prompt_token_ids for row in rows), key=len)[:3]
    new_tokens = min(_REPEATED_TOKENS, max_seq_len - len(prompts[-1]))
    first: dict[tuple[int, ...], list[float | None]] = {}
    for size in (1, 1, 2, 3, 5, _LARGEST_BATCH):
        batch = list(islice(cycle(prompts), min(size, max_batch_size)))
        try:
            choices = asker.batch(batch, new_tokens).choices
        except RequestRejected:  # a backend without log probabilities is TensorRT-LLM, which batches in flight
            return False
        for prompt, choice in zip(batch, choices, strict=False):
            logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
            if not _are_close(first.setdefault(prompt, logprobs), logprobs):
                return False
    return True


def scores_by_its_batch(asker: Asker, prompt: Sequence[int], max_batch_size: int) -> bool:
    """Returns whether our server's log probabilities of a prompt depend on what else is in the step.

    With a paged KV cache a prompt shares its step with other clients' tokens, whose number picks the kernels.
    """
    seen: list[list[float | None]] = []
    for copies in (1, 2, 5, _LARGEST_BATCH):
        try:
            choices = asker.batch_scores(prompt, min(copies, max_batch_size)).choices
        except RequestRejected:
            return False
        seen += [choice.logprobs.token_logprobs for choice in choices if choice.logprobs]
    return not all(_are_close(seen[0], logprobs) for logprobs in seen)


def _are_close(first: Sequence[float | None], second: Sequence[float | None]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(abs((one or 0.0) - (other or 0.0)) <= DRIFT[EXACT].margin for one, other in pairs)
