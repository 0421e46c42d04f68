"""Validates a request with the same checks, whether it comes from a run, from Python, from a server or from a task."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from llguidance import LLMatcher
from msgspec.structs import replace

from pipeline.backends import Backend, default_backend, get_backend
from pipeline.config.json_schema import schema_text
from pipeline.config.keys import validate_setting
from pipeline.config.schema import PromptSettings
from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.spelling import TokenBytes
from pipeline.requests.dates import with_fixed_date
from pipeline.requests.encoder import PromptContent, PromptEncoder, token_lower_bound_over
from pipeline.requests.files.rows import RowReader
from pipeline.requests.limits import FixedLimits
from pipeline.requests.messages import UnreadableInput, find_reserved_argument, read_chat
from pipeline.requests.schemas import grammar_conflicts, llguidance_cause, schema_problems, shorten_cause
from pipeline.runtime import constraints
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Generation, Message, Prompt, PromptRow, StopRules
from pipeline.text import pluralize

T = TypeVar("T")
_MAX_PROBLEMS_SHOWN = 3  # further items that are refused are only counted
_NOT_WITH_BEAMS = ("frequency_penalty", "presence_penalty", "logit_bias")


@dataclass(frozen=True)
class Validator:
    """Checks generation settings and prompts against a backend, its limits and the model's tokenizer."""

    backend: Backend
    limits: FixedLimits
    tokenizer: Tokenizer | None
    end_token_ids: Sequence[int] = ()
    engine: EngineSpec | None = None  # None while the engine is being planned
    sm: int | None = None  # the compute capability of the GPU that the request is for

    @staticmethod
    def for_engine(engine: EngineSpec, tokenizer: Tokenizer | None) -> "Validator":
        """Returns the validator for requests to a built engine."""
        sm = engine.target.sm if engine.target else None
        limits = FixedLimits.from_engine(engine)
        backend = get_backend(engine.backend)
        return Validator(backend, limits, tokenizer, end_token_ids=engine.end_token_ids, engine=engine, sm=sm)

    def validate_generation(self, defaults: Generation, **changes: object) -> Generation:
        """Returns `defaults` with the changes applied. Raises Refused if the engine cannot follow the result.

        `json_schema` is the schema itself, as a mapping or as JSON. It is never a file's name, since clients set it.
        """
        if changes.get("json_schema") is not None:
            changes["json_schema"] = schema_text(changes["json_schema"])
        typed_changes = {name: validate_setting(f"generation.{name}", value) for name, value in changes.items()}
        generation = replace(defaults, **typed_changes)

        problems = list(self._generation_problems(generation))
        if problems:
            raise Refused(*problems)
        return generation

    def _generation_problems(self, generation: Generation) -> Iterator[Problem]:
        """Yields each reason why the engine cannot follow these settings."""
        beam_width = self.limits.max_beam_width or generation.num_beams
        yield from self._beam_problems(generation, beam_width)
        yield from self._logit_bias_problems(generation)
        if generation.json_schema:
            yield from schema_problems(generation)
            yield from self.grammar_problems(generation, "a JSON schema")
        yield from self.backend.runner.generation_problems(generation, beam_width)
        if self.engine:
            yield from self.backend.runner.sampler_problems(generation, self.engine)

    def _beam_problems(self, generation: Generation, beam_width: int) -> Iterator[Problem]:
        """Yields the problems with `generation.num_beams`, and with settings that beam search cannot follow."""
        key = "generation.num_beams"
        num_beams = generation.num_beams
        vocab_size = self.limits.model.vocab_size
        yield from self.limits.beam_problems(num_beams)

        if num_beams > 1 and generation.temperature:
            cause = "cannot be combined with {}: beam search does not sample"
            other = ("generation.temperature", generation.temperature)
            yield Problem(cause, [{"generation.temperature": 0}], key=key, value=num_beams, other=other)
        if num_beams > vocab_size:
            cause = f"exceeds the vocabulary of {vocab_size:,} tokens"
            yield Problem(cause, [{key: 4}], key=key, value=num_beams, limit=vocab_size)
        if self.backend.runner.has_fixed_beam_width and num_beams < beam_width:
            cause = f"differs from limits.max_beam_width={beam_width}, and backend={self.backend.name} needs them equal"
            fixes = [{key: beam_width}, self.limits.raise_limits_fix(max_beam_width=num_beams)]
            yield Problem(cause, fixes, key=key, value=num_beams, limit=beam_width)

        for name in _NOT_WITH_BEAMS:
            value = getattr(generation, name)
            if num_beams > 1 and value:
                cause = "cannot be combined with {}: beam search ranks by the model's own probabilities"
                other = (f"generation.{name}", value)
                yield Problem(cause, [{key: 1}], "Drop that", key=key, value=num_beams, other=other)

    def _logit_bias_problems(self, generation: Generation) -> Iterator[Problem]:
        """Yields a problem if a key of `logit_bias` is not a token id of the model."""
        vocab_size = self.limits.model.vocab_size
        bad_keys = [key for key in generation.logit_bias or () if not _is_token_id(key, vocab_size)]
        if bad_keys:
            cause = f"has {bad_keys[0][:40]}, but its keys are token ids, which run from 0 to {vocab_size - 1}."
            yield Problem(cause, key="generation.logit_bias", subject="logit_bias", limit=vocab_size - 1)

    def grammar_problems(
        self, generation: Generation, feature: str, stop_rules: StopRules | None = None
    ) -> Iterator[Problem]:
        """Yields each reason why no grammar can be applied. `feature` is what needs one, such as "a JSON schema"."""
        special_tokens = self.tokenizer.special_ids() if self.tokenizer else ()
        yield from grammar_conflicts(generation, feature, special_tokens)
        if stop_rules and stop_rules.min_tokens:
            cause = f"cannot be combined with {feature}: the grammar decides where the answer ends"
            yield Problem(cause, advice="Drop it", key="min_tokens", value=stop_rules.min_tokens)

        unenforceable = f"{feature[0].upper()}{feature[1:]} cannot be enforced"
        if not self.backend.runner.supports_grammars:
            replacement = default_backend(on_gpu="gpu" in self.backend.device_types, sm=self.sm)
            cause = f"{unenforceable} with backend={self.backend.name}"
            yield Problem(cause, [{"backend": replacement.name}], "Drop it")
        elif not self.tokenizer:
            yield Problem(f"{unenforceable} without a tokenizer", advice="Give one as model.tokenizer")
        elif not TokenBytes(self.tokenizer).is_known:
            cause = f"{unenforceable}: the tokenizer is neither byte-level BPE nor SentencePiece"
            yield Problem(cause, advice="Drop it")
        elif not self.end_token_ids:
            advice = "Use published weights, with an eos_token_id in their config.json"
            yield Problem(f"{unenforceable}: the model has no end token", advice=advice)

    def guide_problems(self, grammar: str, field: str) -> Iterator[Problem]:
        """Yields a problem if the grammar that a client gave in `field` does not compile.

        It is compiled against the vocabulary, since a grammar may name tokens.
        """
        if not (self.backend.runner.supports_grammars and self.tokenizer and TokenBytes(self.tokenizer).is_known):
            return  # `grammar_problems` reports these
        vocabulary = constraints.llguidance_tokenizer(self.tokenizer, self.limits.model.vocab_size)
        error = LLMatcher.validate_grammar(grammar, vocabulary)
        if error:
            cause = f"cannot be enforced: {shorten_cause(llguidance_cause(error))}"
            yield Problem(cause, advice="Correct or simplify it", key=field, subject=field)

    def check_logprobs(self, generation: Generation) -> None:
        """Raises Refused if the backend, or beam search, cannot return log probabilities."""
        if not self.backend.runner.supports_logprobs:
            raise Refused(Problem(f"logprobs is not supported with backend={self.backend.name}", advice="Drop it"))
        if generation.num_beams > 1:
            raise Refused(Problem("logprobs is not supported with beam search", [{"generation.num_beams": 1}]))

    def check_template_args(self, settings: PromptSettings) -> None:
        """Raises Refused if `prompts.template_args` has an option of apply_chat_template, such as `truncation`."""
        template_args = settings.template_args or {}
        name = find_reserved_argument(template_args)
        if name:
            key = f"prompts.template_args.{name}"
            raise Refused(Problem("is not a template's variable", advice="Drop it", key=key, value=template_args[name]))

    def encoder(self, settings: PromptSettings) -> PromptEncoder:
        """Returns the prompt encoder for these settings. Raises Refused if they need a template that is missing."""
        tokenizer = self.tokenizer
        if settings.chat is True and tokenizer and not tokenizer.has_chat:
            cause = "cannot be used: the tokenizer has no chat template"
            raise Refused(Problem(cause, [{"prompts.chat": False}], key="prompts.chat", value=True))

        uses_chat = tokenizer is not None and tokenizer.has_chat and settings.chat is not False
        if tokenizer and settings.date:
            tokenizer = with_fixed_date(tokenizer, settings.date)
        return PromptEncoder(tokenizer, self.limits.model.vocab_size, uses_chat, settings)

    def encode_prompts(
        self, prompts: Sequence[Any], new_tokens: int, settings: PromptSettings, noun: str = "Prompt"
    ) -> list[Prompt]:
        """Returns the prompts encoded, each with room for `new_tokens`. Raises Refused, numbering the bad prompts."""
        encoder = self.encoder(settings)
        budget = self.limits.budget(new_tokens)
        return check_each(prompts, noun, lambda prompt: encoder.encode(_as_prompt_content(prompt), budget))

    def encode_for_scoring(self, text: Any) -> tuple[int, ...]:
        """Returns the token ids of a text, or of a list of ids, to score.

        Raises Refused if there are fewer than two or too many, or if they are not token ids of the model.
        """
        if not isinstance(text, str):
            ids = _as_token_ids(text)
        elif self.tokenizer:
            lower_bound = token_lower_bound_over(self.limits.seq_len, text, self.tokenizer)
            if lower_bound:
                raise self._too_long_to_score(lower_bound, is_lower_bound=True)
            ids = self.tokenizer.encode(text)
        else:
            raise Refused("cannot be encoded, since the engine has no tokenizer. Give token ids.")

        self.encoder(PromptSettings()).check_ids(ids)
        if len(ids) < 2:
            raise Refused("has one token, and the first is never scored. Give at least two.")
        if len(ids) > self.limits.seq_len:
            raise self._too_long_to_score(len(ids))
        return tuple(ids)

    def _too_long_to_score(self, length: int, *, is_lower_bound: bool = False) -> Refused:
        """Returns the refusal for a text that is longer than a sequence may be."""
        amount = f"over {length:,}" if is_lower_bound else f"{length:,}"
        cause = f"has {amount} tokens, which exceeds {self.limits.cite_seq_len()}"
        return Refused(Problem(cause, advice="Split it", value=length, limit=self.limits.seq_len))


def check_each(items: Sequence[Any], noun: str, check: Callable[[Any], T]) -> list[T]:
    """Returns `check(item)` for every item.

    Raises one Refused for all the items that `check` refuses. The first few are named, as in "Prompt 3 of 5", and the
    rest are counted.
    """
    results = []
    problems: list[Problem | str] = []
    num_unnamed = 0
    for number, item in enumerate(items, 1):
        try:
            results.append(check(item))
        except Refused as refusal:
            if len(problems) < _MAX_PROBLEMS_SHOWN:
                problems += refusal.about(f"{noun} {number:,} of {len(items):,}").details
            else:
                num_unnamed += 1

    if num_unnamed:
        problems.append(f"{pluralize(num_unnamed, f'more {noun.lower()}')} cannot be run either.")
    if problems:
        raise Refused(*problems)
    return results


def check_scoring(num_tokens: int, engine: EngineSpec) -> None:
    """Raises Refused if the engine cannot score a text of this length. The caller has checked max_seq_len."""
    limit = engine.max_scored_len
    if limit == 0:
        advice = "Build it with --gather_context_logits, which here is backend.prompt_logits=true"
        raise Refused(Problem("The engine gives no prompt logits, so it cannot score", advice=advice))
    if limit and num_tokens > limit:
        cause = f"The engine scores a text as one prompt, of up to {limit:,} tokens, and this has {num_tokens:,}"
        advice = "Score a shorter one, or build it for longer prompts"
        raise Refused(Problem(cause, advice=advice, value=num_tokens, limit=limit))


def _is_token_id(text: str, vocab_size: int) -> bool:
    """Returns whether the text is a token id of the model, with no sign or leading zero."""
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,9}", text)) and int(text) < vocab_size


def _as_prompt_content(prompt: Any) -> PromptContent:
    """Returns a prompt from Python, which is text, a row, messages or token ids, in the form that the encoder takes.

    Raises Refused if the prompt is none of those, or is malformed.
    """
    if isinstance(prompt, str | PromptRow):
        return prompt
    first_item = prompt[0] if isinstance(prompt, Sequence) and prompt else None
    if isinstance(first_item, Message):
        return tuple(prompt)

    try:
        if isinstance(prompt, Mapping):
            return RowReader().read_value(dict(prompt), None, "in it")
        if isinstance(first_item, Mapping):
            return read_chat(prompt, "in it")
    except UnreadableInput as error:
        raise Refused(f"{error}.") from None
    return _as_token_ids(prompt)


def _as_token_ids(tokens: Any) -> list[int]:
    """Returns an iterable of integers as a list. Raises Refused for anything else."""
    is_list_like = isinstance(tokens, Iterable) and not isinstance(tokens, Mapping)
    items = list(tokens) if is_list_like else None  # an iterator can be read only once
    if items is None or not all(isinstance(item, Integral) for item in items):
        raise Refused("is not text, a list of messages or a list of token ids. Put each prompt in a list.")
    return list(map(int, items))
