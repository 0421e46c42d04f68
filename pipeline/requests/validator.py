"""The one set of checks that a request meets, whether it comes from a run, from Python, a server or a task."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from llguidance import LLMatcher
from msgspec.structs import replace

from pipeline.backends import Backend, backend, default_backend
from pipeline.config.json_schema import schema_text
from pipeline.config.keys import validate_setting
from pipeline.config.schema import PromptSettings
from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.spelling import Spelling
from pipeline.requests.dates import dated
from pipeline.requests.encoder import PromptContent, PromptEncoder, tokens_over
from pipeline.requests.files.rows import RowReader
from pipeline.requests.limits import FixedLimits
from pipeline.requests.messages import UnreadableInput, misplaced_argument, read_chat
from pipeline.requests.schemas import compiler_cause, conflicts, schema_problems
from pipeline.runtime import constraints
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Generation, Message, Prompt, PromptRow, StopRules
from pipeline.text import pluralize, shorten

T = TypeVar("T")
_NAMED = 3  # prompts whose problems are shown one by one; the rest are counted
_NOT_FOR_BEAMS = ("frequency_penalty", "presence_penalty", "logit_bias")


@dataclass(frozen=True)
class Validator:
    backend: Backend
    limits: FixedLimits
    tokenizer: Tokenizer | None
    end_token_ids: Sequence[int] = ()
    engine: EngineSpec | None = None  # None while it is being planned
    sm: int | None = None  # the compute capability of the GPU that the request is for

    @staticmethod
    def for_engine(engine: EngineSpec, tokenizer: Tokenizer | None) -> "Validator":
        sm = engine.target.sm if engine.target else None
        limits = FixedLimits.from_engine(engine)
        return Validator(backend(engine.backend), limits, tokenizer, engine.end_token_ids, engine, sm)

    def generation(self, defaults: Generation, **changes: object) -> Generation:
        """`json_schema` is the schema, as a mapping or as JSON. It is never taken for a file, as a client gives it."""
        if (schema := changes.get("json_schema")) is not None:
            changes["json_schema"] = schema_text(schema)
        typed = {name: validate_setting(f"generation.{name}", value) for name, value in changes.items()}
        generation = replace(defaults, **typed)
        if problems := list(self._problems(generation)):
            raise Refused(*problems)
        return generation

    def _problems(self, generation: Generation) -> Iterator[Problem]:
        key, beams, vocabulary = "generation.num_beams", generation.num_beams, self.limits.model.vocab_size
        width = self.limits.max_beam_width or beams
        yield from self.limits.beam_problems(beams)
        if beams > 1 and generation.temperature:
            cause, other = "searches, and {} samples; they cannot be combined", "generation.temperature"
            yield Problem(cause, [{other: 0}], "", key, beams, other=(other, generation.temperature))
        if beams > vocabulary:
            yield Problem(f"exceeds the vocabulary of {vocabulary:,} tokens", [{key: 4}], "", key, beams, vocabulary)
        if self.backend.fixed_beams and beams < width:
            cause = f"differs from limits.max_beam_width={width}, and backend={self.backend.name} needs them equal"
            yield Problem(
                cause, [{key: width}, self.limits.raise_limits_fix(max_beam_width=beams)], "", key, beams, width
            )
        for name in _NOT_FOR_BEAMS if beams > 1 else ():
            if value := getattr(generation, name):
                cause = "cannot be combined with {}: beam search ranks by the model's own probabilities"
                yield Problem(cause, [{key: 1}], "Drop that", key, beams, other=(f"generation.{name}", value))
        if strays := [token for token in generation.logit_bias or () if not _is_id(token, vocabulary)]:
            cause = f"has {strays[0][:40]}, but its keys are token ids, which run from 0 to {vocabulary - 1}."
            yield Problem(cause, key="generation.logit_bias", subject="logit_bias", limit=vocabulary - 1)
        if generation.json_schema:
            yield from schema_problems(generation)
            yield from self.grammar_problems(generation, "a JSON schema")
        yield from self.backend.generation_problems(generation, width)
        if self.engine:
            yield from self.backend.sampler_problems(generation, self.engine)

    def grammar_problems(self, generation: Generation, asker: str, rules: StopRules | None = None) -> Iterator[Problem]:
        yield from conflicts(generation, asker, self.tokenizer.special_ids() if self.tokenizer else ())
        if rules and rules.min_tokens:
            cause = f"cannot be combined with {asker}: the grammar decides where the answer ends"
            yield Problem(cause, (), "Drop it", "min_tokens", rules.min_tokens)
        cannot = f"{asker[0].upper()}{asker[1:]} cannot be enforced"
        if not self.backend.follows_grammars:
            ours = {"backend": default_backend(on_gpu=self.backend.on_gpu, sm=self.sm).name}
            yield Problem(f"{cannot} with backend={self.backend.name}", [ours], "Drop it")
        elif not self.tokenizer:
            yield Problem(f"{cannot} without a tokenizer", (), "Give one as model.tokenizer")
        elif not Spelling(self.tokenizer).is_known:
            yield Problem(f"{cannot}: the tokenizer is neither byte-level BPE nor SentencePiece", (), "Drop it")
        elif not self.end_token_ids:
            advice = "Use published weights, with an eos_token_id in their config.json"
            yield Problem(f"{cannot}: the model has no end token", (), advice)

    def guide_problems(self, lark: str, field: str) -> Iterator[Problem]:
        """Compiles a client's own grammar against the vocabulary, since it may name tokens."""
        if not (self.backend.follows_grammars and self.tokenizer and Spelling(self.tokenizer).is_known):
            return  # grammar_problems says so
        if error := LLMatcher.validate_grammar(
            lark, constraints.llguidance_tokenizer(self.tokenizer, self.limits.model.vocab_size)
        ):
            cause = shorten(" ".join(compiler_cause(error).split()), 240).rstrip(".")
            yield Problem(f"cannot be enforced: {cause}", (), "Correct or simplify it", field, subject=field)

    def encoder(self, settings: PromptSettings) -> PromptEncoder:
        if settings.chat is True and self.tokenizer and not self.tokenizer.has_chat:
            cause = "cannot be used: the tokenizer has no chat template"
            raise Refused(Problem(cause, [{"prompts.chat": False}], "", "prompts.chat", True))
        chat = self.tokenizer is not None and self.tokenizer.has_chat and settings.chat is not False
        tokenizer = dated(self.tokenizer, settings.date) if self.tokenizer and settings.date else self.tokenizer
        return PromptEncoder(tokenizer, self.limits.model.vocab_size, chat, settings)

    def prompts(
        self, given: Sequence[Any], new_tokens: int, settings: PromptSettings, noun: str = "Prompt"
    ) -> list[Prompt]:
        encoder, budget = self.encoder(settings), self.limits.budget(new_tokens)
        return check_each(given, noun, lambda prompt: encoder.encode(_content(prompt), budget))

    def check_template_args(self, settings: PromptSettings) -> None:
        if name := misplaced_argument(args := settings.template_args or {}):
            key = f"prompts.template_args.{name}"
            raise Refused(Problem("is no variable of a template", (), "Drop it", key, args[name]))

    def encode_for_scoring(self, text: Any) -> tuple[int, ...]:
        if isinstance(text, str) and not self.tokenizer:
            raise Refused("cannot be encoded, since the engine has no tokenizer. Give token ids.")
        if self.tokenizer and isinstance(text, str) and (n := tokens_over(self.limits.seq_len, text, self.tokenizer)):
            raise self._too_long_to_score(n, "over ")
        ids = self.tokenizer.encode(text) if self.tokenizer and isinstance(text, str) else _token_ids(text)
        self.encoder(PromptSettings()).check_ids(ids)
        if len(ids) < 2:
            raise Refused("has one token, and the first is never scored. Give at least two.")
        if len(ids) > self.limits.seq_len:
            raise self._too_long_to_score(len(ids))
        return tuple(ids)

    def _too_long_to_score(self, length: int, over: str = "") -> Refused:
        cause = f"has {over}{length:,} tokens, which exceeds {self.limits.cite_seq_len()}"
        return Refused(Problem(cause, (), "Split it", value=length, limit=self.limits.seq_len))

    def check_logprobs(self, generation: Generation) -> None:
        if not self.backend.gives_logprobs:
            raise Refused(f"logprobs is not supported with backend={self.backend.name}. Drop it.")
        if generation.num_beams > 1:
            raise Refused(Problem("logprobs is not supported with beam search", [{"generation.num_beams": 1}]))


def check_each(items: Sequence[Any], noun: str, check: Callable[[Any], T]) -> list[T]:
    """Refuses with the number of each item that is at fault."""
    passed, named, unnamed = [], list[Problem](), 0
    for place, item in enumerate(items, 1):
        try:
            passed.append(check(item))
        except Refused as refusal:
            if len(named) < _NAMED:
                named += refusal.about(f"{noun} {place:,} of {len(items):,}").details
            else:
                unnamed += 1
    if named:
        raise Refused(*named, *[f"{pluralize(unnamed, f'more {noun.lower()}')} cannot be run either."] * bool(unnamed))
    return passed


def check_scoring(tokens: int, engine: EngineSpec) -> None:
    """That the engine can score a text of this length, given that it is within max_seq_len."""
    if (most := engine.max_scored_len) == 0:
        advice = "Build it with --gather_context_logits, which here is backend.prompt_logits=true"
        raise Refused(Problem("The engine gives no prompt logits, so it cannot score", (), advice))
    if most and tokens > most:
        cause = f"The engine scores a text as one prompt, of up to {most:,} tokens, and this has {tokens:,}"
        raise Refused(Problem(cause, (), "Score a shorter one, or build it for longer prompts", None, tokens, most))


def _is_id(token: str, vocabulary: int) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,9}", token)) and int(token) < vocabulary


def _content(prompt: Any) -> PromptContent:
    """From any form that Python may give."""
    first = prompt[0] if isinstance(prompt, Sequence) and prompt else None
    if isinstance(prompt, str | PromptRow):
        return prompt
    if isinstance(first, Message):
        return tuple(prompt)
    try:
        if isinstance(prompt, Mapping):
            return RowReader().prompt(dict(prompt), None, "in it")
        return read_chat(prompt, "in it") if isinstance(first, Mapping) else _token_ids(prompt)
    except UnreadableInput as error:
        raise Refused(f"{error}.") from None


def _token_ids(tokens: Any) -> list[int]:
    listed = isinstance(tokens, Iterable) and not isinstance(tokens, Mapping)
    if not listed or not all(isinstance(token, Integral) for token in tokens):
        raise Refused("is not text, a list of messages or a list of token ids. Put each prompt in a list.")
    return list(map(int, tokens))
