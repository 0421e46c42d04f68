"""Feeds the endpoint a recorded answer, to see at each position whether it would have chosen the same token.

Comparing texts cannot tell drift from other weights, because one near tie changes every token after it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from pipeline.client import RequestRejected
from pipeline.text import common_prefix_len
from pipeline.verify.answers import PairedAnswers
from pipeline.verify.drift import DRIFT, AnswerTrace
from pipeline.verify.model_client import ModelClient

_TIE_MARGIN = DRIFT["float32"].margin
_MAX_RESUMES = 16  # the most requests that are sent to trace one answer
_MIN_SEARCH_RADIUS = 3  # the fewest positions that are searched on each side of an estimated divergence


def trace_answer(client: ModelClient, pair: PairedAnswers, max_prompt_len: int) -> AnswerTrace | None:
    """Returns how well the endpoint predicts the recorded answer.

    Returns None if the endpoint cannot be fed the answer, or would decode differently with the answer in its prompt.
    """
    generation = pair.generation
    is_greedy = not generation.temperature and generation.num_beams == 1
    # These treat the answer's tokens differently from the prompt's.
    depends_on_answer = generation.frequency_penalty or generation.presence_penalty or generation.json_schema
    room = max(0, max_prompt_len - len(pair.recorded.prompt_token_ids))
    answer_ids = pair.recorded.token_ids[:room]
    if not is_greedy or depends_on_answer or not answer_ids:
        return None

    uses_raw_logits = generation.repetition_penalty == 1 and not generation.logit_bias
    if uses_raw_logits:
        with suppress(RequestRejected):
            trace = _trace_by_scoring(client, pair, answer_ids)
            if trace:
                return trace
    with suppress(RequestRejected):
        return _trace_by_resuming(client, pair, answer_ids)
    return None


def _trace_by_scoring(client: ModelClient, pair: PairedAnswers, answer_ids: Sequence[int]) -> AnswerTrace | None:
    """Returns the trace from one request that scores the whole answer, or None if the endpoint gives no scores."""
    prompt_ids = pair.recorded.prompt_token_ids
    start = len(prompt_ids)
    end = start + len(answer_ids)
    scores = client.score([*prompt_ids, *answer_ids]).choice.logprobs
    if not scores or not scores.top_logprobs or min(len(scores.token_logprobs), len(scores.top_logprobs)) < end:
        return None

    miss_gaps = []
    leads = []  # of the recorded token over the second-best token, at each position
    for logprob, top in zip(scores.token_logprobs[start:end], scores.top_logprobs[start:end], strict=True):
        if logprob is None or not top:
            return None
        best, *runners_up = sorted(top.values(), reverse=True)
        if best - logprob > _TIE_MARGIN:
            miss_gaps.append(best - logprob)
        leads.append(logprob - runners_up[0] if runners_up else 0.0)
    return AnswerTrace(len(answer_ids), len(miss_gaps), tuple(miss_gaps), _lead_at_divergence(pair, leads))


def _lead_at_divergence(pair: PairedAnswers, leads: Sequence[float]) -> float | None:
    """Returns the recorded token's lead where the two answers diverge, or None if that position was not scored.

    If the position is only an estimate, returns the smallest lead near it. Returns infinity if the endpoint went on
    past the end of the recorded answer.
    """
    position = pair.num_shared_tokens
    if not pair.response.choice.token_ids:  # the position is an estimate, so any near tie around it may be the cause
        radius = max(_MIN_SEARCH_RADIUS, position // 5)
        return min(leads[max(0, position - radius) : position + radius + 1], default=None)
    if position == len(pair.recorded.token_ids):  # the endpoint went on where the run ended, which is not rounding
        return math.inf
    return leads[position] if position < len(leads) else None


def _trace_by_resuming(client: ModelClient, pair: PairedAnswers, answer_ids: Sequence[int]) -> AnswerTrace | None:
    """Returns the trace from generating, and restarting after each miss with the recorded token in its place.

    The trace ends early after `_MAX_RESUMES` misses. Returns None if the endpoint gives no token ids.
    """
    position = 0
    num_misses = 0
    while position < len(answer_ids) and num_misses < _MAX_RESUMES:
        prompt_ids = [*pair.recorded.prompt_token_ids, *answer_ids[:position]]
        generation = replace(pair.generation, max_new_tokens=len(answer_ids) - position, ignore_eos=True, stop=())
        generated_ids = client.generate_from_ids(prompt_ids, generation, prefer_ids=True).choice.token_ids
        if not generated_ids:
            return None

        position += common_prefix_len(generated_ids, answer_ids[position:])
        if position < len(answer_ids):
            position += 1
            num_misses += 1
    return AnswerTrace(position, num_misses)
