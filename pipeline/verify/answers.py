"""The endpoint's answers beside the record's, and the likeliest cause of a difference."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pipeline.client import CompletionResponse
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation
from pipeline.text import pluralize
from pipeline.verify.drift import (
    DRIFT,
    EXACT,
    AnswerTrace,
    allowance,
    is_within_drift,
    left_a_lead,
    parting,
    rules_out_other_weights,
)
from pipeline.verify.findings import Cause, Finding

# In float32, prefix reuse and speculation move a logit by about 0.00001. That changes about one token in as many.
_PLACES_PER_TIE = 50_000


class Answer(NamedTuple):
    row: Completion
    reply: CompletionResponse
    generation: Generation

    @property
    def same(self) -> bool:
        """Servers strip spaces, and some take the reasoning out of the text."""
        row, reply = self.row, self.reply
        if (ids := reply.choice.token_ids) and (ids == row.token_ids or not row.text.strip()):
            return ids == row.token_ids
        if reply.reasoning:
            return reply.reasoning.strip() in row.text and row.text.strip().endswith(reply.text.strip())
        return reply.text.strip() == row.text.strip()

    @property
    def cut_short(self) -> bool:
        made = self.reply.completion_tokens
        return self.reply.choice.finish_reason == "length" and made is not None and made < len(self.row.token_ids)


Follow = Callable[[Sequence[Answer]], Iterable[AnswerTrace | None]]


class Judged(NamedTuple):
    finding: Finding
    traces: Sequence[AnswerTrace] = ()  # the evidence, where nothing differs


def check_answers(
    check: str, answers: Sequence[Answer], precision: str, follow: Follow, *, ours: bool, other_sampler: bool = False
) -> Judged:
    """`precision` names the drift that is allowed for."""
    if not answers:
        return Judged(Finding(check, "skipped", "It answered none of the prompts as the run had them."))
    differing = [each for each in answers if not each.same]
    agreed = [AnswerTrace(len(each.row.token_ids), 0) for each in answers if each.same]
    tally = f"the same for {len(agreed):,} of {len(answers):,}"
    if not differing:
        return Judged(Finding(check, "ok", tally), agreed)
    if cut := [each for each in differing if each.cut_short]:
        row, reply, _ = cut[0]
        lengths = f"{reply.completion_tokens} tokens, where the run's has {len(row.token_ids):,}"
        text = f"{tally}; answer {row.index + 1:,} is cut at {lengths}"
        return Judged(Finding(check, "differs", text, "another limit"))
    if not ours and (how := _own_way(differing[0].generation)):
        text = f"They are {tally}, which shows nothing: each server {how} in its own way."
        return Judged(Finding(check, "skipped", text))
    if other_sampler and differing[0].generation.temperature:
        text = f"They are {tally}, which shows nothing: the server has another sampler version than the run."
        return Judged(Finding(check, "skipped", text))

    until_parting = [*agreed, *(AnswerTrace(parting(each.row, each.reply) + 1, 1) for each in differing)]
    followed = list(follow(differing))
    if precision == EXACT:
        return _check_exact(check, tally, followed, until_parting)
    traces = [*agreed, *filter(None, followed)] if all(followed) else until_parting
    places, misses = sum(each.places for each in traces), sum(each.misses for each in traces)
    fed = "fed the run's answers, it picks" if all(followed) else "up to where they part, it picks"
    text = f"{tally}; {fed} another token at {misses:,} of {pluralize(places, 'place')}"
    if gaps := [gap for each in traces for gap in each.gaps]:
        text += f", by up to {max(gaps):.2f} nats"
    if cause := _cause(precision, traces, until_parting):
        return Judged(Finding(check, "differs", text, cause))
    if not rules_out_other_weights(traces):
        return Judged(Finding(check, "skipped", f"They are {text}, which is too little to judge by."), traces)
    return Judged(Finding(check, "ok", f"{text}, which is within {allowance(precision)}"), traces)


def _check_exact(
    check: str, tally: str, followed: Sequence[AnswerTrace | None], until_parting: Sequence[AnswerTrace]
) -> Judged:
    """The same engine may leave an answer only where two tokens tie."""
    leads = [each.lead for each in followed if each and each.lead is not None]
    ties = sum(abs(lead) <= DRIFT[EXACT].margin for lead in leads)
    places = sum(each.places for each in until_parting)
    if len(followed) - ties > places // _PLACES_PER_TIE:
        return Judged(Finding(check, "differs", f"{tally}, and the same engine is allowed no drift", "other decoding"))
    return Judged(Finding(check, "ok", f"{tally}; the others part where two tokens tie"), until_parting)


def _own_way(generation: Generation) -> str | None:
    ways = {"samples": generation.temperature, "searches beams": generation.num_beams > 1}
    return next((way for way, used in (ways | {"follows a schema": generation.json_schema}).items() if used), None)


def _cause(precision: str, traces: Sequence[AnswerTrace], until_parting: Sequence[AnswerTrace]) -> Cause | None:
    drift, half = DRIFT[precision], DRIFT["bfloat16"]
    scored = any(each.lead is not None or each.gaps for each in traces)
    if not is_within_drift(drift, traces):
        return "a narrower dtype" if scored and drift < half and is_within_drift(half, traces) else "other weights"
    # The weights are right. Scores then show whether each answer parted at a tie; without them, how soon it parted.
    astray = left_a_lead(drift, traces) if scored else not is_within_drift(drift, until_parting)
    return "other decoding" if astray else None
