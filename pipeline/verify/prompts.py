"""Asks the probes and the run's prompts, and holds the tokens that the endpoint makes of them to the record's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from pipeline.client import CompletionResponse, RequestRejected
from pipeline.config.schema import PromptSettings
from pipeline.spec.plan import Plan
from pipeline.spec.probes import Probe
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation
from pipeline.text import common_prefix_len, pluralize
from pipeline.verify.answers import Answer
from pipeline.verify.findings import Cause, Finding
from pipeline.verify.model_client import Asker, question

# What the servers' refusals of a long request have in common.
_TOO_LONG = re.compile(r"context length|max_(seq|input|model)_len|max_num_tokens|max_beam_width|too (long|large)")
_DATE_TOKENS = 8  # by which one date may be longer than another


@dataclass
class Exchange:
    row: Completion
    generation: Generation
    probe: Probe | None = None  # None for one of the run's own prompts
    as_written: CompletionResponse | None = None  # to the prompt as a client sends it
    reply: CompletionResponse | None = None  # to the very tokens that the run had
    rejection: str | None = None
    other_date: bool = False  # the server's template may print another date than the run's did

    @property
    def name(self) -> str:
        return f"{'Probe' if self.probe else 'Prompt'} {self.row.index + 1:,}"

    @property
    def answer(self) -> Answer | None:
        return Answer(self.row, self.reply, self.generation) if self.reply else None

    @property
    def same_prompt(self) -> bool | None:
        """None where nothing tells."""
        if not self.as_written:
            return None
        ids, recorded = self.as_written.prompt_ids, self.row.prompt_token_ids
        if ids and self.probe and self.probe.around_date:
            return _same_but_for_the_date(ids, recorded, *self.probe.around_date)
        if ids:
            return ids == recorded
        length = self.as_written.prompt_tokens
        if not length or (self.other_date and length != len(recorded)):
            return None
        return length == len(recorded)

    @property
    def shows_template(self) -> bool:
        """Whether it is evidence that the endpoint turns a client's prompt into the run's tokens."""
        if self.same_prompt is None and self.as_written:
            return Answer(self.row, self.as_written, self.generation).same
        return bool(self.same_prompt)


def _same_but_for_the_date(ids: Sequence[int], recorded: Sequence[int], before: int, after: int) -> bool:
    if not before + after <= len(ids) <= len(recorded) + _DATE_TOKENS:
        return False
    return common_prefix_len(ids, recorded) >= before and common_prefix_len(ids[::-1], recorded[::-1]) >= after


def _other_day(plan: Plan) -> bool:
    return plan.workload.date not in (None, date.today().isoformat())


def ask(asker: Asker, plan: Plan, settings: PromptSettings, asked: Probe | Completion) -> Exchange:
    """A prompt that comes out otherwise is sent again as token ids, so that the weights are judged apart."""
    if isinstance(asked, Probe):
        done = Exchange(asked.row, asked.generation, asked, other_date=_other_day(plan))
    else:
        done = Exchange(asked, plan.generation, other_date=_other_day(plan))
    row = done.row
    try:
        if row.dropped_tokens or (done.other_date and not done.probe):
            done.reply = asker.tokens(row.prompt_token_ids, done.generation)
            return done
        done.as_written = asker.ask(question(row, settings if plan.workload.chat else None), done.generation)
        same_ids = done.as_written.prompt_ids in (None, row.prompt_token_ids)
        if same_ids and done.same_prompt is not False and not done.other_date:
            done.reply = done.as_written
            return done
    except RequestRejected as rejection:
        done.rejection = asker.reason(rejection, done.generation)
    with suppress(RequestRejected):
        done.reply = asker.tokens(row.prompt_token_ids, done.generation)
    return done


def check_prompts(exchanges: Sequence[Exchange], plan: Plan) -> Iterator[Finding]:
    other: Cause = "another template" if plan.workload.chat else "another tokenizer"
    if rejected := [each for each in exchanges if each.rejection]:
        first = rejected[0]
        cause: Cause = "another limit" if _TOO_LONG.search(str(first.rejection)) else "a request that it does not take"
        text = f"It refuses {len(rejected):,} of {pluralize(len(exchanges), 'prompt')}. {first.name}: "
        # If it takes the same request as token ids, the fault lies in how it reads the text.
        yield Finding("requests", "differs", f"{text}{first.rejection}.", other if first.reply else cause)
    told = [each for each in exchanges if each.same_prompt is not None]
    if differing := [each for each in told if not each.same_prompt]:
        text = f"{len(differing):,} of {len(told):,} differ. {_how(differing[0])}"
        yield Finding("prompts", "differs", text, other)
    elif told:
        by_ids = all(each.as_written and each.as_written.prompt_ids for each in told)
        text = f"the same {'tokens' if by_ids else 'token counts'} for {len(told):,} of {len(told):,}"
        yield Finding("prompts", "ok", text)
    whole = [each for each in exchanges if not (each.probe and each.row.dropped_tokens)]
    if untold := [each for each in whole if each.same_prompt is None and not (each.rejection and told)]:
        text = f"The tokens of {pluralize(len(untold), 'prompt')} are not compared: {_why_untold(untold[0], plan)}."
        yield Finding("other prompts" if told else "prompts", "skipped", text)


def _how(exchange: Exchange) -> str:
    row, reply = exchange.row, exchange.as_written
    assert reply
    length, ids = reply.prompt_len, reply.prompt_ids
    where = f", and they part at token {common_prefix_len(ids, row.prompt_token_ids) + 1:,}" if ids else ""
    return f"{exchange.name} has {length:,} tokens there and {len(row.prompt_token_ids):,} in the run{where}."


def _why_untold(exchange: Exchange, plan: Plan) -> str:
    if exchange.rejection:
        return "they were refused"
    if _other_day(plan):
        return f"the template prints the date, and the run's was {plan.workload.date}"
    return "the run cut them" if exchange.row.dropped_tokens else "the endpoint does not count them"
