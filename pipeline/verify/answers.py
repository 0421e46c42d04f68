"""The endpoint's answers beside the record's, and the likeliest cause of a difference."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.text import count
from pipeline.verify.drift import DRIFT, Trace, explains, left_a_lead, parting
from pipeline.verify.endpoint import Reply
from pipeline.verify.findings import Cause, Finding


class Answer(NamedTuple):
    row: Completion
    reply: Reply

    @property
    def same(self) -> bool:
        """Servers strip spaces, and some take the reasoning out of the text."""
        row, reply = self
        if (ids := reply.choice.token_ids) and (ids == row.token_ids or not row.text.strip()):
            return ids == row.token_ids
        if reply.reasoning:
            return reply.reasoning.strip() in row.text and row.text.strip().endswith(reply.text.strip())
        return reply.text.strip() == row.text.strip()

    @property
    def cut_short(self) -> bool:
        made = self.reply.counts.completion_tokens
        return self.reply.choice.finish_reason == "length" and made is not None and made < len(self.row.token_ids)


Follow = Callable[[Sequence[Answer]], Iterable[Trace | None]]


def check_answers(answers: Sequence[Answer], plan: Plan, precision: str, follow: Follow, *, ours: bool) -> Finding:
    """`precision` names the drift that is allowed for."""
    if not answers:
        return Finding("answers", "skipped", "It answered none of the prompts as the run had them.")
    same, differing = [each for each in answers if each.same], [each for each in answers if not each.same]
    tally = f"the same for {len(same):,} of {len(answers):,}"
    if not differing:
        return Finding("answers", "ok", tally)
    if cut := [each for each in differing if each.cut_short]:
        row, reply = cut[0]
        lengths = f"{reply.counts.completion_tokens} tokens, where the run's has {len(row.token_ids):,}"
        return Finding("answers", "differs", f"{tally}; answer {row.index + 1:,} is cut at {lengths}", "another limit")
    if not ours and (how := _own_way(plan)):
        text = f"They are {tally}, which shows nothing: each server {how} in its own way. Verify a plain greedy run."
        return Finding("answers", "skipped", text)

    agreed = [Trace(len(each.row.token_ids), 0) for each in same]
    until_parting = [*agreed, *(Trace(parting(*each) + 1, 1) for each in differing)]
    followed = list(follow(differing))
    traces = [*agreed, *filter(None, followed)] if all(followed) else until_parting
    places, misses = sum(each.places for each in traces), sum(each.misses for each in traces)
    fed = "fed the run's answers, it picks" if all(followed) else "up to where they part, it picks"
    text = f"{tally}; {fed} another token at {misses:,} of {count(places, 'place')}"
    if gaps := [gap for each in traces for gap in each.gaps]:
        text += f", by up to {max(gaps):.2f} nats"
    if cause := _cause(precision, traces, until_parting):
        return Finding("answers", "differs", text, cause)
    return Finding("answers", "ok", f"{text}, which is within the drift of {precision} weights")


def _own_way(plan: Plan) -> str | None:
    generation = plan.generation
    ways = {"samples": generation.temperature, "searches beams": generation.num_beams > 1}
    return next((way for way, used in (ways | {"follows a schema": generation.json_schema}).items() if used), None)


def _cause(precision: str, traces: Sequence[Trace], until_parting: Sequence[Trace]) -> Cause | None:
    drift, half, scored = DRIFT[precision], DRIFT["bfloat16"], any(each.lead or each.gaps for each in traces)
    if not explains(drift, traces):
        return "a narrower dtype" if scored and drift < half and explains(half, traces) else "other weights"
    # The weights are right. Scores then show whether each answer parted at a tie; without them, how soon it parted.
    astray = left_a_lead(drift, traces) if scored else not explains(drift, until_parting)
    return "other decoding" if astray else None
