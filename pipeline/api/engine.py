"""A loaded engine, for use from Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.config.json_schema import read_schema
from pipeline.config.schema import PromptSettings
from pipeline.launch.ranks import Ranks
from pipeline.models import tokenizer
from pipeline.requests.validator import Validator, check_scoring, each_of
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.spec.work import Scored, ScoreRequest
from pipeline.stages.runner import completion

TokenIds = Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Row = Mapping[str, Any]  # as in a prompt file


class Engine:
    """Work beyond the engine's limits raises Refused, and leaves it running."""

    def __init__(self, plan: Plan, prompts: PromptSettings, ranks: Ranks) -> None:
        self.plan = plan
        self.world_size = ranks.world_size
        self.tokenizer = tokenizer.from_files(plan.tokenizer_files) if plan.tokenizer_files else None
        self._ranks, self._prompt_settings, self._validator = ranks, prompts, Validator.of(plan.engine, self.tokenizer)
        self._validator.encoder(prompts)  # refuses prompts.chat=true now, if there is no template

    def generate(self, prompts: str | Sequence[str | Messages | Row | TokenIds], **settings: Any) -> list[Completion]:
        """One completion for each prompt, in order. Keywords override the Plan's `generation` settings."""
        if isinstance(schema := settings.get("json_schema"), str | os.PathLike):
            settings["json_schema"] = read_schema(os.fspath(schema))
        generation = self._validator.generation(self.plan.generation, **settings)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        encoded = self._validator.prompts(prompts, generation.max_new_tokens, self._prompt_settings)
        answers = dict(self._ranks.answers(prompt.request(generation) for prompt in encoded))
        return [completion(index, prompt, answers[index]) for index, prompt in enumerate(encoded)]

    def score(self, texts: str | Sequence[str | TokenIds], *, logits: bool = False) -> list[Scored]:
        """For each text, the log probability of every token after the first. No chat template is applied."""
        encoded = each_of([texts] if isinstance(texts, str) else texts, "Text", self._validator.scorable)
        check_scoring(max(map(len, encoded), default=0), self.plan.engine)
        answers = dict(self._ranks.answers(ScoreRequest(ids, keep_logits=logits) for ids in encoded))
        return [answers[index] for index in range(len(encoded))]
