"""Sends the probes and the run's prompts, and checks that the endpoint turns them into the same tokens as the run."""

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
from pipeline.verify.answers import PairedAnswers
from pipeline.verify.findings import Cause, Finding
from pipeline.verify.model_client import ModelClient, prompt_fields

# The phrases with which the known servers refuse a request that exceeds a limit.
_LIMIT_ERROR = re.compile(r"context length|max_(seq|input|model)_len|max_num_tokens|max_beam_width|too (long|large)")
_MAX_EXTRA_DATE_TOKENS = 8  # how many more tokens today's date may take than the run's date


@dataclass
class PromptExchange:
    """One recorded prompt, and what the endpoint made of it."""

    recorded: Completion
    generation: Generation
    probe: Probe | None  # None for one of the run's own prompts
    has_other_date: bool  # the server's template may print another date than the run's did
    # The response to the prompt sent as text or messages, as a client sends it.
    text_response: CompletionResponse | None = None
    # The response to exactly the run's tokens. This is `text_response` unless the server tokenized the text otherwise.
    response: CompletionResponse | None = None
    rejection: str | None = None  # why the endpoint refused the prompt

    @property
    def is_probe(self) -> bool:
        return self.probe is not None

    @property
    def name(self) -> str:
        """Returns how a finding refers to the prompt, such as "Probe 2"."""
        noun = "Probe" if self.is_probe else "Prompt"
        return f"{noun} {self.recorded.index + 1:,}"

    @property
    def answer_pair(self) -> PairedAnswers | None:
        """Returns the run's answer with the endpoint's, or None if the endpoint did not answer the run's tokens."""
        return PairedAnswers(self.recorded, self.response, self.generation) if self.response else None

    @property
    def prompt_matches(self) -> bool | None:
        """Returns whether the endpoint tokenized the prompt as the run did, or None if no response tells.

        Without token ids in the response, only the token counts are compared.
        """
        if not self.text_response:
            return None

        run_ids = self.recorded.prompt_token_ids
        served_ids = self.text_response.prompt_ids
        if served_ids and self.probe and self.probe.around_date:
            return _match_around_date(served_ids, run_ids, *self.probe.around_date)
        if served_ids:
            return served_ids == run_ids

        served_len = self.text_response.prompt_tokens
        if not served_len or (self.has_other_date and served_len != len(run_ids)):
            return None
        return served_len == len(run_ids)

    @property
    def confirms_template(self) -> bool:
        """Returns whether this shows that the endpoint turns a client's prompt into the run's tokens."""
        if self.prompt_matches is None and self.text_response:  # the same answer is evidence too
            return PairedAnswers(self.recorded, self.text_response, self.generation).matches
        return bool(self.prompt_matches)


def _match_around_date(served_ids: Sequence[int], run_ids: Sequence[int], num_before: int, num_after: int) -> bool:
    """Returns whether two prompts have the same `num_before` tokens before the date, and `num_after` after it.

    The served prompt may be at most `_MAX_EXTRA_DATE_TOKENS` longer than the run's.
    """
    if not num_before + num_after <= len(served_ids) <= len(run_ids) + _MAX_EXTRA_DATE_TOKENS:
        return False
    shared_prefix = common_prefix_len(served_ids, run_ids)
    shared_suffix = common_prefix_len(served_ids[::-1], run_ids[::-1])
    return shared_prefix >= num_before and shared_suffix >= num_after


def _has_other_date(plan: Plan) -> bool:
    """Returns whether the run's template printed a date, and that date is not today."""
    return plan.workload.date not in (None, date.today().isoformat())


def send_prompt(
    client: ModelClient, plan: Plan, settings: PromptSettings, prompt: Probe | Completion
) -> PromptExchange:
    """Sends a prompt as a client would, and returns the exchange.

    If the endpoint refuses the prompt, tokenizes it differently or may print another date, the prompt is sent again as
    token ids. The weights can then be judged apart from the template. A prompt that the run cut is sent only as ids,
    and so is a run's own prompt with another date. A refusal is noted in the exchange, and is not raised.
    """
    if isinstance(prompt, Probe):
        exchange = PromptExchange(prompt.row, prompt.generation, probe=prompt, has_other_date=_has_other_date(plan))
    else:
        exchange = PromptExchange(prompt, plan.generation, probe=None, has_other_date=_has_other_date(plan))
    row = exchange.recorded
    # Only a probe records where its date is, so only a probe's tokens can be compared on another day.
    is_only_sent_as_ids = row.dropped_tokens or (exchange.has_other_date and not exchange.is_probe)

    try:
        if is_only_sent_as_ids:
            exchange.response = client.generate_from_ids(row.prompt_token_ids, exchange.generation)
            return exchange

        fields = prompt_fields(row, settings if plan.workload.chat else None)
        exchange.text_response = client.generate(fields, exchange.generation)
        has_other_ids = exchange.text_response.prompt_ids not in (None, row.prompt_token_ids)
        must_resend_as_ids = has_other_ids or exchange.prompt_matches is False or exchange.has_other_date
        if not must_resend_as_ids:
            exchange.response = exchange.text_response
            return exchange
    except RequestRejected as rejection:
        exchange.rejection = client.explain_rejection(rejection, exchange.generation)

    with suppress(RequestRejected):
        exchange.response = client.generate_from_ids(row.prompt_token_ids, exchange.generation)
    return exchange


def check_prompts(exchanges: Sequence[PromptExchange], plan: Plan) -> Iterator[Finding]:
    """Yields findings on the prompts that were refused, those whose tokens were compared, and the others."""
    tokenization_cause: Cause = "another template" if plan.workload.chat else "another tokenizer"

    rejected = [exchange for exchange in exchanges if exchange.rejection]
    if rejected:
        yield _rejection_finding(rejected, len(exchanges), tokenization_cause)

    compared = [exchange for exchange in exchanges if exchange.prompt_matches is not None]
    if compared:
        yield _token_finding(compared, tokenization_cause)

    uncompared = []
    for exchange in exchanges:
        is_shortened_probe = exchange.is_probe and exchange.recorded.dropped_tokens
        is_reported_above = exchange.rejection and compared
        if exchange.prompt_matches is None and not is_shortened_probe and not is_reported_above:
            uncompared.append(exchange)
    if uncompared:
        reason = _why_uncompared(uncompared[0], plan)
        text = f"The tokens of {pluralize(len(uncompared), 'prompt')} are not compared: {reason}."
        yield Finding("other prompts" if compared else "prompts", "skipped", text)


def _rejection_finding(rejected: Sequence[PromptExchange], num_prompts: int, tokenization_cause: Cause) -> Finding:
    """Returns the finding on refused prompts, with the cause that the first of them suggests."""
    first = rejected[0]
    cause: Cause
    if first.response:  # the endpoint took the same request as token ids, so the fault is in how it reads the text
        cause = tokenization_cause
    elif _LIMIT_ERROR.search(str(first.rejection)):
        cause = "another limit"
    else:
        cause = "a request that it does not take"

    count = f"{len(rejected):,} of {pluralize(num_prompts, 'prompt')}"
    return Finding("requests", "differs", f"The endpoint refuses {count}. {first.name}: {first.rejection}.", cause)


def _token_finding(compared: Sequence[PromptExchange], tokenization_cause: Cause) -> Finding:
    """Returns the finding on the prompts whose tokens, or token counts, the endpoint reported."""
    differing = [exchange for exchange in compared if not exchange.prompt_matches]
    if differing:
        text = f"{len(differing):,} of {len(compared):,} differ. {_describe_mismatch(differing[0])}"
        return Finding("prompts", "differs", text, tokenization_cause)

    has_ids = all(exchange.text_response and exchange.text_response.prompt_ids for exchange in compared)
    evidence = "tokens" if has_ids else "token counts"
    return Finding("prompts", "ok", f"the same {evidence} for {len(compared):,} of {len(compared):,}")


def _describe_mismatch(exchange: PromptExchange) -> str:
    """Returns a sentence with a prompt's two lengths and, if it is known, the first token that differs."""
    response = exchange.text_response
    assert response, "only a prompt that was answered can mismatch"
    run_ids = exchange.recorded.prompt_token_ids
    text = f"{exchange.name} has {response.prompt_len:,} tokens there and {len(run_ids):,} in the run"
    if response.prompt_ids:
        text += f", and they part at token {common_prefix_len(response.prompt_ids, run_ids) + 1:,}"
    return f"{text}."


def _why_uncompared(exchange: PromptExchange, plan: Plan) -> str:
    """Returns why the tokens of this prompt, and of others like it, could not be compared."""
    if exchange.rejection:
        return "they were refused"
    if exchange.has_other_date:
        return f"the template prints the date, and the run's was {plan.workload.date}"
    if exchange.recorded.dropped_tokens:
        return "the run cut them"
    return "the endpoint does not count them"
