"""Compares the endpoint's log probabilities with those of the run's probes. They show faults that change no token."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import NamedTuple

from pipeline.client import RequestRejected
from pipeline.spec.probes import Probe
from pipeline.spec.record import Completion
from pipeline.verify.drift import DRIFT, EXACT, describe_precision
from pipeline.verify.findings import Cause, Finding
from pipeline.verify.model_client import ModelClient

_Logprobs = Sequence[float | None]

_CHECK = "logprobs"
_DECODE_BATCH_SIZES = (1, 1, 2, 3, 5, 64)  # the second batch of one reuses the prefix of the first
_PREFILL_BATCH_SIZES = (1, 2, 5, 64)
_NUM_DECODE_PROMPTS = 3
_NUM_DECODE_TOKENS = 8


class LogprobVerdict(NamedTuple):
    """The finding on the endpoint's log probabilities."""

    finding: Finding
    num_tokens: int = 0  # how many tokens were compared, or 0 unless the finding is ok


def check_logprobs(client: ModelClient, probes: Sequence[Probe], precision: str, max_prompt_len: int) -> LogprobVerdict:
    """Has the endpoint score the probes, and returns the verdict on whether its mean error fits `precision`.

    The finding is skipped if the run or the endpoint gives no log probabilities.
    """
    if not any(probe.logprobs for probe in probes):
        return LogprobVerdict(Finding(_CHECK, "skipped", "The run's backend gives no log probabilities."))

    errors: list[float] = []
    for probe in probes:
        token_ids = probe.row.prompt_token_ids
        # An answer was recorded from decode steps and would be scored by a prefill, which rounds differently.
        if precision != EXACT:
            token_ids = (*token_ids, *probe.row.token_ids)[:max_prompt_len]
        errors += _logprob_errors(client, token_ids, probe.logprobs)
    if not errors:
        return LogprobVerdict(Finding(_CHECK, "skipped", "The endpoint does not score a prompt."))

    mean_error = fmean(errors)
    max_error = DRIFT[precision].error
    text = (
        f"{mean_error:.4f} nats from the run's on average, over {len(errors):,} tokens; "
        f"{describe_precision(precision)} allows {max_error:g}"
    )
    if mean_error <= max_error:
        return LogprobVerdict(Finding(_CHECK, "ok", text), len(errors))
    cause: Cause = "a narrower dtype" if mean_error <= DRIFT["bfloat16"].error else "other weights"
    return LogprobVerdict(Finding(_CHECK, "differs", text, cause))


def _logprob_errors(client: ModelClient, token_ids: Sequence[int], recorded: _Logprobs) -> list[float]:
    """Returns how far the endpoint's log probability is from the run's, for each token but the first.

    Returns an empty list if the endpoint does not score a prompt.
    """
    try:
        scores = client.score(token_ids).choice.logprobs
    except RequestRejected:
        return []
    if not scores or len(scores.token_logprobs) < len(token_ids):
        return []

    errors = []
    for expected, served in zip(recorded, scores.token_logprobs[1 : len(token_ids)], strict=False):
        if expected is not None:
            errors.append(math.inf if served is None else abs(expected - served))
    return errors


def is_decode_batch_invariant(
    client: ModelClient, rows: Sequence[Completion], max_batch_size: int, max_seq_len: int
) -> bool:
    """Returns whether our server's answers have the same log probabilities in any batch, and with a reused prefix.

    Some kernels round a row differently by the shape of its batch. Such an engine cannot repeat a batched run exactly.
    Sends batches of several sizes, and returns False if the server refuses one.
    """
    prompts = sorted((row.prompt_token_ids for row in rows), key=len)[:_NUM_DECODE_PROMPTS]
    num_new_tokens = min(_NUM_DECODE_TOKENS, max_seq_len - len(prompts[-1]))
    first_logprobs: dict[tuple[int, ...], _Logprobs] = {}  # the first answer's log probabilities, by prompt

    for batch_size in _DECODE_BATCH_SIZES:
        batch = list(islice(cycle(prompts), min(batch_size, max_batch_size)))
        try:
            choices = client.generate_batch(batch, num_new_tokens).choices
        except RequestRejected:  # a backend without log probabilities is TensorRT-LLM, which batches in flight
            return False
        for prompt, choice in zip(batch, choices, strict=False):
            logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
            if not _are_close(first_logprobs.setdefault(prompt, logprobs), logprobs):
                return False
    return True


def prefill_varies_by_batch(client: ModelClient, prompt_ids: Sequence[int], max_batch_size: int) -> bool:
    """Returns whether our server's log probabilities of a prompt depend on what else is in the step.

    With a paged KV cache a prompt shares its step with other clients' tokens, whose number picks the kernels. Sends
    batches of several sizes, and returns False if the server refuses one.
    """
    results: list[_Logprobs] = []
    for batch_size in _PREFILL_BATCH_SIZES:
        try:
            choices = client.score_copies(prompt_ids, min(batch_size, max_batch_size)).choices
        except RequestRejected:
            return False
        results += [choice.logprobs.token_logprobs for choice in choices if choice.logprobs]
    return not all(_are_close(results[0], logprobs) for logprobs in results)


def _are_close(first: _Logprobs, second: _Logprobs) -> bool:
    """Returns whether two lists of log probabilities agree as closely as the same engine must.

    None counts as 0, and the end of the longer list is ignored.
    """
    pairs = zip(first, second, strict=False)
    return all(abs((left or 0.0) - (right or 0.0)) <= DRIFT[EXACT].margin for left, right in pairs)
