"""Checks what a client gets that states no settings: the endpoint's own system prompt, sampling, penalties and cap.

The endpoint is compared with itself. It is asked plainly and with the run's settings, and must answer both alike.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product

from msgspec.structs import replace

from pipeline.client import CompletionResponse, RequestRejected
from pipeline.config.schema import PromptSettings
from pipeline.spec.probes import SHORTEST_PROMPT
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation
from pipeline.stages.identity import decoding_defaults
from pipeline.text import common_prefix_len, pluralize, shorten
from pipeline.verify.engine import differences
from pipeline.verify.findings import Finding
from pipeline.verify.model_client import Asker, Body, question
from pipeline.verify.recorded_run import RecordedRun

DEFAULTS, _LENGTH = "defaults", "length"
# Sampling shows in an answer that is open, and a penalty in one that repeats itself.
_PROMPTS = ("Write a poem about the sea.", "Go on with this list: one apple, one pear, one apple, one pear,")
_ANSWER_TOKENS = 32
_MOST_TRIES = 5
_CAP_TOKENS = 256  # a cap above this is looked for only if the run has a longer answer
_QUOTED_CHARS = 60


def check_defaults(asker: Asker, recorded: RecordedRun) -> Iterator[Finding]:
    chat = recorded.config.settings.prompts if recorded.plan.workload.chat else None
    generation = recorded.default_generation
    try:
        asked = [_Comparison(asker, text, chat, generation) for text in _PROMPTS]
    except RequestRejected:  # they are too long for a small engine
        try:
            asked = [_Comparison(asker, SHORTEST_PROMPT, chat, generation)]
        except RequestRejected as rejection:
            yield Finding(DEFAULTS, "skipped", f"It refuses the run's settings: {asker.reason(rejection, generation)}.")
            return

    max_seq_len = min(recorded.plan.engine.limits.max_seq_len, asker.card.max_model_len or 2**31)
    faults = (comparison.fault(max_seq_len) for comparison in asked)
    fault = _stated_fault(asker, generation) or next(filter(None, faults), None)
    yield fault or Finding(DEFAULTS, "ok", "a client that states nothing gets the run's settings")

    longest_answer = max((len(row.token_ids) for row in recorded.rows), default=0)
    wanted = min(generation.max_new_tokens, max(_CAP_TOKENS, longest_answer), asked[0].room(max_seq_len))
    beams = recorded.probes[0].generation.num_beams if recorded.probes else generation.num_beams
    yield _check_cap(asker, asked[0].plain, Generation(wanted, beams, ignore_eos=asker.is_known))


def _stated_fault(asker: Asker, generation: Generation) -> Finding | None:
    """Our server states its defaults, which shows even a stop string that no question would meet."""
    stated = asker.card.defaults
    if not (asker.is_ours and isinstance(stated, dict)):
        return None
    if other := differences(decoding_defaults(generation), stated):
        return Finding(DEFAULTS, "differs", "; ".join(other.values()), "other defaults")
    return None


class _Comparison:
    """One prompt, as a plain client sends it and with the run's settings."""

    def __init__(self, asker: Asker, text: str, chat: PromptSettings | None, generation: Generation) -> None:
        """Raises RequestRejected if the endpoint does not take it with the run's settings."""
        self._asker, self._generation = asker, generation
        row = Completion(0, text, (), (), "", "length")
        self.plain = question(row, PromptSettings() if chat else None)
        self._stated = question(row, chat)
        self._opening = self._ask_stated(1)

    def room(self, max_seq_len: int) -> int:
        """Returns how many tokens an answer can have."""
        prompt_tokens = self._opening.prompt_len or max_seq_len // 2
        return max(1, max_seq_len - prompt_tokens)

    def fault(self, max_seq_len: int) -> Finding | None:
        try:
            return self._other_prompt() or self._other_answer(min(_ANSWER_TOKENS, self.room(max_seq_len)))
        except RequestRejected as rejection:
            return Finding(DEFAULTS, "differs", f"It refuses a plain client: {rejection}.", "other defaults")

    def _other_prompt(self) -> Finding | None:
        plain, stated = self._ask_plainly(1), self._opening
        if (plain.prompt_ids, plain.prompt_len) == (stated.prompt_ids, stated.prompt_len):
            return None
        lengths = f"{plain.prompt_len} tokens against {stated.prompt_len}"
        text = f"A plain client's prompt is not the one that the run's system prompt and template_args give: {lengths}."
        return Finding(DEFAULTS, "differs", text, "other defaults")

    def _other_answer(self, new_tokens: int) -> Finding | None:
        """A busy server's rounding varies, so answers that differ are asked for again."""
        plain, stated = [], []
        for _ in range(_MOST_TRIES):
            plain.append(self._ask_plainly(new_tokens))
            stated.append(self._ask_stated(new_tokens))
            if any(_content(one) == _content(other) for one, other in product(plain, stated)):
                return None
        repeated = min(_shared(one, other) for one, other in combinations(stated, 2))
        if max(_shared(one, other) for one, other in product(plain, stated)) >= repeated:
            return Finding(DEFAULTS, "skipped", "The endpoint does not repeat its own answer, even with a seed.")
        got, expected = _from_parting(plain[0], stated[0])
        text = f"A plain client gets {got!r} where the run's generation settings give {expected!r}."
        return Finding(DEFAULTS, "differs", text, "other defaults")

    def _ask_plainly(self, new_tokens: int) -> CompletionResponse:
        return self._asker.plainly(self.plain, new_tokens, self._generation.seed)

    def _ask_stated(self, new_tokens: int) -> CompletionResponse:
        return self._asker.ask(self._stated, replace(self._generation, max_new_tokens=new_tokens))


def _content(reply: CompletionResponse) -> Sequence[object]:
    """Returns the answer's tokens, where the endpoint gives them, then its characters, then a mark of its end."""
    return [*(reply.choice.token_ids or ()), *reply.reasoning, *reply.text, None]


def _shared(one: CompletionResponse, other: CompletionResponse) -> int:
    return common_prefix_len(_content(one), _content(other))


def _from_parting(one: CompletionResponse, other: CompletionResponse) -> list[str]:
    texts = [reply.reasoning + reply.text for reply in (one, other)]
    start = max(0, common_prefix_len(*texts) - _QUOTED_CHARS // 3)
    return [shorten(text[start:], _QUOTED_CHARS) for text in texts]


def _check_cap(asker: Asker, plain: Body, generation: Generation) -> Finding:
    wanted = generation.max_new_tokens
    made, reason = None, None
    with suppress(RequestRejected):
        made, reason = asker.unbounded(plain, generation)
    if made is None:
        return Finding(_LENGTH, "skipped", "The endpoint does not count the tokens of an answer without max_tokens.")
    if made >= wanted:
        return Finding(_LENGTH, "ok", f"an answer without max_tokens can have {pluralize(wanted, 'token')}")
    if reason == "stop":
        return Finding(
            _LENGTH, "skipped", f"The answer ended after {pluralize(made, 'token')}, so a cap would not show."
        )
    text = f"An answer without max_tokens is cut at {pluralize(made, 'token')}, and the run allowed {wanted:,} or more."
    return Finding(_LENGTH, "differs", text, "another limit")
