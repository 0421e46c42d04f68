"""Whether answers part by rounding alone.

One near tie changes all the tokens after it, so the texts cannot tell. The endpoint is fed the recorded answer instead,
and is asked at each place whether it would have gone on alike.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.client import CompletionResponse, RequestRejected
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation
from pipeline.text import common_prefix_len
from pipeline.verify.model_client import Asker


class DriftBounds(NamedTuple):
    """What rounding may do in a type."""

    rate: float  # the share of places at which the best token changes
    margin: float  # the largest lead, in nats, that is overturned
    error: float  # the mean change of a token's log probability, in nats


EXACT = "exact"  # the same engine, on the same kind of device
_NEVER = 1e-5
# From the narrowest drift to the widest. docs/verifying.md has measurements beside them.
DRIFT = {
    EXACT: DriftBounds(_NEVER, 0.001, 0.0001),
    "float32": DriftBounds(_NEVER, 0.02, 0.002),
    "float16": DriftBounds(0.02, 0.4, 0.04),
    "bfloat16": DriftBounds(0.06, 1.5, 0.2),
    "quantized": DriftBounds(0.06, 1.5, 0.3),
    "fp8": DriftBounds(0.06, 1.5, 0.6),
}
_TIE = DRIFT["float32"].margin
_OTHER_WEIGHTS_RATE = 0.15  # the share of places at which a model's own int4 engine picks another token
_SIGNIFICANCE = 0.01
_MOST_RESUMED = 16  # requests for one answer


class AnswerTrace(NamedTuple):
    """How the endpoint follows one recorded answer."""

    places: int
    misses: int
    gaps: tuple[float, ...] = ()  # where it gives scores: by how much it prefers another token, at each miss
    lead: float | None = None  # and by how much it scores the recorded token best, where its own answer left that


def widest(dtypes: Iterable[str]) -> str:
    """Returns the name of the widest drift that these types have."""
    names = (name if name in DRIFT else "quantized" for name in dtypes if name != "auto")
    return max(names, key=list(DRIFT).index)


def allowance(precision: str) -> str:
    return "the same engine" if precision == EXACT else f"the drift of {precision} weights"


def is_within_drift(drift: DriftBounds, traces: Sequence[AnswerTrace]) -> bool:
    places, wide = sum(each.places for each in traces), sum(gap > drift.margin for each in traces for gap in each.gaps)
    return _plausible(sum(each.misses for each in traces), places, drift.rate) and _plausible(wide, places, _NEVER)


def rules_out_other_weights(traces: Sequence[AnswerTrace]) -> bool:
    """Whether other weights would not have followed the recorded answers so well. Few places never show that."""
    places, misses = sum(each.places for each in traces), sum(each.misses for each in traces)
    return not _plausible(places - misses, places, 1 - _OTHER_WEIGHTS_RATE)


def left_a_lead(drift: DriftBounds, traces: Sequence[AnswerTrace]) -> bool:
    """Whether answers left tokens that the endpoint's own scores put clearly first."""
    leads = sum((each.lead or 0.0) > drift.margin for each in traces)
    return not _plausible(leads, sum(each.places for each in traces), _NEVER)


def _plausible(events: int, trials: int, rate: float) -> bool:
    """Whether so many would come by chance in at least one verification of a hundred. A binomial tail."""

    def chance(k: int) -> float:
        ways = math.lgamma(trials + 1) - math.lgamma(k + 1) - math.lgamma(trials - k + 1)
        return math.exp(ways + k * math.log(rate) + (trials - k) * math.log1p(-rate))

    return 1 - sum(map(chance, range(min(events, trials + 1)))) >= _SIGNIFICANCE


def parting(row: Completion, reply: CompletionResponse) -> int:
    """The tokens that an answer shares with the record's. Without ids, an estimate from the text."""
    if ids := reply.choice.token_ids:
        return common_prefix_len(ids, row.token_ids)
    recorded = row.text.strip()
    return len(row.token_ids) * common_prefix_len(reply.text.strip(), recorded) // max(1, len(recorded))


def follow(
    asker: Asker, row: Completion, reply: CompletionResponse, generation: Generation, longest_prompt: int
) -> AnswerTrace | None:
    """None where the endpoint cannot be fed the answer, or would decode otherwise with it in the prompt."""
    counts_the_answer = generation.frequency_penalty or generation.presence_penalty or generation.json_schema
    answer = row.token_ids[: max(0, longest_prompt - len(row.prompt_token_ids))]
    if generation.temperature or generation.num_beams > 1 or counts_the_answer or not answer:
        return None
    with suppress(RequestRejected):
        plain = generation.repetition_penalty == 1 and not generation.logit_bias
        if plain and (trace := _by_scores(asker, row, answer, reply)):
            return trace
    with suppress(RequestRejected):
        return _by_resuming(asker, row, answer, generation)
    return None


def _by_scores(asker: Asker, row: Completion, answer: Sequence[int], reply: CompletionResponse) -> AnswerTrace | None:
    start, stop = len(row.prompt_token_ids), len(row.prompt_token_ids) + len(answer)
    scores = asker.scores([*row.prompt_token_ids, *answer]).choice.logprobs
    if not scores or not scores.top_logprobs or min(len(scores.token_logprobs), len(scores.top_logprobs)) < stop:
        return None
    gaps, leads = [], []
    for own, top in zip(scores.token_logprobs[start:stop], scores.top_logprobs[start:stop], strict=True):
        if own is None or not top:
            return None
        best, *others = sorted(top.values(), reverse=True)
        gaps.append(best - own)
        leads.append(own - others[0] if others else 0.0)
    missed = tuple(gap for gap in gaps if gap > _TIE)
    return AnswerTrace(len(answer), len(missed), missed, _lead_at_parting(row, reply, leads))


def _lead_at_parting(row: Completion, reply: CompletionResponse, leads: Sequence[float]) -> float | None:
    """`leads` has one for each token of the recorded answer that the endpoint could be fed."""
    place = parting(row, reply)
    if not reply.choice.token_ids:  # the place is an estimate, so any near tie around it may be the one
        reach = max(3, place // 5)
        return min(leads[max(0, place - reach) : place + reach + 1], default=None)
    if place == len(row.token_ids):  # it went on where the run had ended, which no rounding explains
        return math.inf
    return leads[place] if place < len(leads) else None


def _by_resuming(asker: Asker, row: Completion, answer: Sequence[int], generation: Generation) -> AnswerTrace | None:
    """After each miss it is put back on the recorded answer."""
    place = misses = 0
    while place < len(answer) and misses < _MOST_RESUMED:
        rest = replace(generation, max_new_tokens=len(answer) - place, ignore_eos=True, stop=())
        ids = asker.tokens([*row.prompt_token_ids, *answer[:place]], rest, as_ids=True).choice.token_ids
        if not ids:
            return None
        place += common_prefix_len(ids, answer[place:])
        if place < len(answer):
            place, misses = place + 1, misses + 1
    return AnswerTrace(place, misses)
