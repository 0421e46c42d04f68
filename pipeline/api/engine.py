"""A loaded engine, for use from Python."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import msgspec

from pipeline.config.keys import checked
from pipeline.config.schema import PromptSettings
from pipeline.errors import Problems, Refused
from pipeline.launch.ranks import Ranks
from pipeline.models import tokenizer
from pipeline.planning.backends import rules_of
from pipeline.planning.rules import check_generation, check_scoring
from pipeline.requests.encoder import Encoder
from pipeline.requests.files.rows import Unreadable
from pipeline.requests.files.structured import as_prompt
from pipeline.requests.limits import Promises
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.spec.work import GenerateRequest, Generation, Prompt, Scored, ScoreRequest
from pipeline.stages.run import completion

TokenIds = Sequence[int]
Messages = Sequence[Mapping[str, str]]


class Engine:
    """Work beyond the engine's limits raises Refused, and leaves it running."""

    def __init__(self, plan: Plan, prompts: PromptSettings, ranks: Ranks) -> None:
        self.plan = plan
        self.world_size = ranks.world_size
        self.tokenizer = tokenizer.from_files(plan.tokenizer_files) if plan.tokenizer_files else None
        self._ranks = ranks
        self._promises = Promises.built(plan.engine.limits, plan.engine.model)
        self._encoder = Encoder.of(prompts, self.tokenizer, plan.engine.model.vocab_size)

    def generate(self, prompts: str | Sequence[str | Messages | TokenIds], **settings: Any) -> list[Completion]:
        """One completion for each prompt, in order. Keywords override the Plan's `generation` settings."""
        generation = self._generation(settings)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        problems, encoded = Problems(), []
        for number, prompt in enumerate(prompts, 1):
            try:
                encoded.append(self._prompt(prompt, generation))
            except (Refused, Unreadable) as error:
                problems.add(f"Prompt {number:,} of {len(prompts):,} {error.args[0]}")
        problems.check()
        answers = dict(self._ranks.answers(GenerateRequest(prompt.token_ids, generation) for prompt in encoded))
        return [completion(index, prompt, answers[index]) for index, prompt in enumerate(encoded)]

    def score(self, texts: str | Sequence[str | TokenIds], *, logits: bool = False) -> list[Scored]:
        """For each text, the log probability of every token after the first. No chat template is applied."""
        texts = [texts] if isinstance(texts, str) else texts
        problems, requests = Problems(), []
        for number, text in enumerate(texts, 1):
            try:
                requests.append(ScoreRequest(self._scorable(text), keep_logits=logits))
            except Refused as refusal:
                problems.add(f"Text {number:,} of {len(texts):,} {refusal.problems[0]}")
        problems.check()
        check_scoring(max((len(request.token_ids) for request in requests), default=0), self.plan.engine)
        answers = dict(self._ranks.answers(requests))
        return [answers[index] for index in range(len(requests))]

    def _generation(self, settings: Mapping[str, Any]) -> Generation:
        changes = {name: checked(f"generation.{name}", value) for name, value in settings.items()}
        generation = msgspec.structs.replace(self.plan.generation, **changes)
        self._promises.check_beams(generation)
        check_generation(generation, self.plan.engine.model)
        rules_of(self.plan.engine.backend).check_generation(generation, self.plan.engine)
        self._promises.room(generation.max_new_tokens)
        return generation

    def _prompt(self, prompt: Any, generation: Generation) -> Prompt:
        room = self._promises.room(generation.max_new_tokens)
        if isinstance(prompt, str):
            return self._encoder.encode(prompt, room)
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self._encoder.encode(as_prompt([dict(message) for message in prompt], None, "in it"), room)
        ids = self._ids(prompt)
        if len(ids) > room.tokens:
            raise Refused(room.explain(len(ids)))
        return Prompt("", ids)

    def _scorable(self, text: Any) -> tuple[int, ...]:
        if isinstance(text, str) and not self.tokenizer:
            raise Refused("cannot be encoded, since the engine has no tokenizer. Give token ids.")
        ids = self._ids(self.tokenizer.encode(text) if self.tokenizer and isinstance(text, str) else text)
        if len(ids) < 2:
            raise Refused("has one token, and the first is never scored. Give at least two.")
        if len(ids) > self._promises.seq_len:
            raise Refused(f"has {len(ids):,} tokens, which exceeds {self._promises.cite_seq_len()}. Split it.")
        return ids

    def _ids(self, tokens: Any) -> tuple[int, ...]:
        listed = isinstance(tokens, Iterable) and not isinstance(tokens, Mapping)
        if not listed or not all(isinstance(token, Integral) for token in tokens):
            raise Refused("is not text, a list of messages or a list of token ids. Put each prompt in a list.")
        ids = tuple(map(int, tokens))
        self._encoder.check_ids(ids)
        return ids
