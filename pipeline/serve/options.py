"""The fields of a client's request that have no counterpart among the `generation` settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from pipeline.errors import Problem
from pipeline.guard.access import cache_owner
from pipeline.requests.validator import Validator
from pipeline.spec.work import Generation, StopRules

STRUCTURED_OUTPUT_FIELDS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_TRUNCATE_TO_FIT = -1  # the value of truncate_prompt_tokens that keeps as many tokens as fit


class GuidedGrammar(NamedTuple):
    """A regex, a list of choices or a grammar that the answer's content must follow, converted to Lark."""

    field: str  # the request field that asked for the grammar
    lark: str


class RequestOptions(msgspec.Struct, kw_only=True):
    """A request's options, under the names that OpenAI and vLLM give them."""

    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None
    n: int = 1
    priority: int = 0
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: str = "left"
    grammar: GuidedGrammar | None = None

    def cache_owner(self) -> str | None:
        """Returns a digest of the `CACHE_OWNER_FIELDS`, or None if all of them are missing or empty."""
        return cache_owner(msgspec.structs.asdict(self))

    def stop_rules(self) -> StopRules:
        """Returns `min_tokens`, `stop_token_ids` and `include_stop_str_in_output` in the form that the engine takes."""
        return StopRules(self.min_tokens, tuple(self.stop_token_ids), self.include_stop_str_in_output)

    def find_problems(self, generation: Generation, validator: Validator) -> Iterator[Problem]:
        """Yields each reason why the options cannot be met with these settings. A problem's key is the field's name."""
        yield from self._stop_problems(generation, validator)

        keep = self.truncate_prompt_tokens
        if keep is not None and keep < 1 and keep != _TRUNCATE_TO_FIT:
            advice = "Give a number from 1 up, or -1 for as many tokens as fit"
            yield Problem("is not valid", advice=advice, key="truncate_prompt_tokens", value=keep)

        if self.grammar:
            yield from validator.guide_problems(self.grammar.lark, self.grammar.field)
            yield from validator.grammar_problems(generation, self.grammar.field, self.stop_rules())
        elif generation.json_schema:
            yield from validator.grammar_problems(generation, "a JSON schema", self.stop_rules())

    def _stop_problems(self, generation: Generation, validator: Validator) -> Iterator[Problem]:
        """Yields the problems with `stop_token_ids` and `min_tokens`."""
        vocab_size = validator.limits.model.vocab_size
        unknown_ids = [token for token in self.stop_token_ids if not 0 <= token < vocab_size]
        if unknown_ids:
            cause = f"has {unknown_ids[0]}, but token ids run from 0 to {vocab_size - 1}."
            yield Problem(cause, key="stop_token_ids", subject="stop_token_ids")

        for name in ("min_tokens", "stop_token_ids"):
            if generation.num_beams > 1 and getattr(self, name):
                yield Problem("cannot be combined with beam search", advice="Drop one of them", key=name, subject=name)

        if self.min_tokens and not validator.backend.runner.uses_our_scheduler:
            cause = f"is not supported with backend={validator.backend.name}"
            yield Problem(cause, advice="Drop it", key="min_tokens", value=self.min_tokens)

    def truncate(self, token_ids: tuple[int, ...], max_prompt_tokens: int) -> tuple[int, ...]:
        """Returns the prompt cut to `truncate_prompt_tokens`, or the whole prompt if that is unset.

        `truncation_side` is the end that loses tokens. `max_prompt_tokens` is used only for
        `truncate_prompt_tokens=-1`.
        """
        keep = self.truncate_prompt_tokens
        if keep is None:
            return token_ids
        if keep == _TRUNCATE_TO_FIT:
            keep = max_prompt_tokens
        if self.truncation_side == "right":
            return token_ids[:keep]
        return token_ids[-keep:]


def split_options(params: Mapping[str, Any]) -> tuple[RequestOptions, dict[str, Any]]:
    """Returns the options among a request's parameters, and the remaining parameters."""
    options = {name: value for name, value in params.items() if name in RequestOptions.__struct_fields__}
    remaining = {name: value for name, value in params.items() if name not in options}
    return RequestOptions(**options), remaining
