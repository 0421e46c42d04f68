"""The fields of a client's request that are no `generation` settings."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from pipeline.errors import Problem
from pipeline.requests.validator import Validator
from pipeline.spec.work import Generation, StopRules

OWNER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
GUIDE_FIELDS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
AS_MANY_AS_FIT = -1  # of truncate_prompt_tokens


class Guide(NamedTuple):
    """A grammar for an answer's content that is no JSON schema."""

    field: str  # the one that asked for it
    lark: str


class RequestOptions(msgspec.Struct, kw_only=True):
    """Under the names that OpenAI and vLLM give them."""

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
    guide: Guide | None = None

    @staticmethod
    def split(asked: Mapping[str, Any]) -> tuple["RequestOptions", dict[str, Any]]:
        """Returns the options among a request's fields, and the other fields."""
        options = {name: value for name, value in asked.items() if name in RequestOptions.__struct_fields__}
        return RequestOptions(**options), {name: value for name, value in asked.items() if name not in options}

    def cache_owner(self) -> str | None:
        """Returns a digest of the `OWNER_FIELDS`, or None if the request has none. An empty one names nobody."""
        given = {name: getattr(self, name) for name in OWNER_FIELDS if getattr(self, name) not in (None, "")}
        if not given:
            return None
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()

    def stop_rules(self) -> StopRules:
        return StopRules(self.min_tokens, tuple(self.stop_token_ids), self.include_stop_str_in_output)

    def problems(self, generation: Generation, validator: Validator) -> Iterator[Problem]:
        """Yields why the options cannot be met beside these settings. A problem's key is the field's name."""
        vocab_size = validator.limits.model.vocab_size
        if strays := [token for token in self.stop_token_ids if not 0 <= token < vocab_size]:
            cause = f"has {strays[0]}, but token ids run from 0 to {vocab_size - 1}."
            yield Problem(cause, key="stop_token_ids", subject="stop_token_ids")
        kept = self.truncate_prompt_tokens
        if kept is not None and kept < 1 and kept != AS_MANY_AS_FIT:
            takes = "Give a number from 1 up, or -1 for as many as fit"
            yield Problem("is not valid", (), takes, "truncate_prompt_tokens", kept)
        for name in ("min_tokens", "stop_token_ids"):
            if generation.num_beams > 1 and getattr(self, name):
                yield Problem("cannot be combined with beam search", (), "Drop one of them", name, subject=name)
        if self.min_tokens and not validator.backend.stepped:
            cause = f"is not supported with backend={validator.backend.name}"
            yield Problem(cause, (), "Drop it", "min_tokens", self.min_tokens)
        if self.guide:
            yield from validator.guide_problems(self.guide.lark, self.guide.field)
        if self.guide or generation.json_schema:
            asker = self.guide.field if self.guide else "a JSON schema"
            yield from validator.grammar_problems(generation, asker, self.stop_rules())

    def truncated(self, token_ids: tuple[int, ...], room: int) -> tuple[int, ...]:
        """Returns the prompt as `truncate_prompt_tokens` cuts it. `room` is the most tokens that fit."""
        if self.truncate_prompt_tokens is None:
            return token_ids
        kept = room if self.truncate_prompt_tokens == AS_MANY_AS_FIT else self.truncate_prompt_tokens
        return token_ids[:kept] if self.truncation_side == "right" else token_ids[-kept:]
