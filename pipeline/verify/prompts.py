"""Asks the run's prompts, and holds the tokens that the endpoint makes of them to the record's."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from pipeline.config.schema import PromptSettings
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.text import count, shared_start
from pipeline.verify.endpoint import Rejected, Reply
from pipeline.verify.findings import Cause, Finding
from pipeline.verify.questions import Asker

# What the servers' refusals of a long request have in common.
_TOO_LONG = re.compile(r"context length|max_(seq|input|model)_len|max_num_tokens|max_beam_width|too (long|large)")


@dataclass
class Exchange:
    row: Completion
    as_written: Reply | None = None  # to the prompt as a client sends it
    reply: Reply | None = None  # to the very tokens that the run had
    rejection: str | None = None

    @property
    def same_prompt(self) -> bool | None:
        """None where nothing tells."""
        if not self.as_written:
            return None
        if ids := self.as_written.prompt_ids:
            return ids == self.row.prompt_token_ids
        length = self.as_written.counts.prompt_tokens
        return length == len(self.row.prompt_token_ids) if length else None


def _other_day(plan: Plan) -> bool:
    return plan.workload.date not in (None, date.today().isoformat())


def exchanger(asker: Asker, plan: Plan, settings: PromptSettings) -> Callable[[Completion], Exchange]:
    def exchange(row: Completion) -> Exchange:
        """A prompt that comes out otherwise is sent again as token ids, so that the weights are judged apart."""
        done = Exchange(row)
        try:
            if row.dropped_tokens or _other_day(plan):
                done.reply = asker.tokens(row.prompt_token_ids, plan.generation)
                return done
            done.as_written = asker.prompt(row, settings if plan.workload.chat else None, plan.generation)
            if done.same_prompt is not False:
                done.reply = done.as_written
                return done
        except Rejected as rejection:
            done.rejection = str(rejection)
        with suppress(Rejected):
            done.reply = asker.tokens(row.prompt_token_ids, plan.generation)
        return done

    return exchange


def check_prompts(exchanges: Sequence[Exchange], plan: Plan) -> Iterator[Finding]:
    other: Cause = "another template" if plan.workload.chat else "another tokenizer"
    if rejected := [each for each in exchanges if each.rejection]:
        first = rejected[0]
        cause: Cause = "another limit" if _TOO_LONG.search(str(first.rejection)) else "a request that it does not take"
        text = f"It refuses {len(rejected):,} of {count(len(exchanges), 'prompt')}. Prompt {first.row.index + 1:,}: "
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
    if untold := [each for each in exchanges if each.same_prompt is None and not (each.rejection and told)]:
        text = f"The tokens of {count(len(untold), 'prompt')} are not compared: {_why_untold(untold[0], plan)}."
        yield Finding("other prompts" if told else "prompts", "skipped", text)


def _how(exchange: Exchange) -> str:
    row, reply = exchange.row, exchange.as_written
    assert reply
    length, ids = len(reply.prompt_ids or ()) or reply.counts.prompt_tokens, reply.prompt_ids
    where = f", and they part at token {shared_start(ids, row.prompt_token_ids) + 1:,}" if ids else ""
    return f"Prompt {row.index + 1:,} has {length:,} tokens there and {len(row.prompt_token_ids):,} in the run{where}."


def _why_untold(exchange: Exchange, plan: Plan) -> str:
    if exchange.rejection:
        return "they were refused"
    if _other_day(plan):
        return f"the template prints the date, and the run's was {plan.workload.date}"
    return "the run cut them" if exchange.row.dropped_tokens else "the endpoint does not count them"
