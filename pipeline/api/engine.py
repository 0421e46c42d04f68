"""A loaded engine, for use from Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.config.json_schema import read_schema
from pipeline.config.schema import PromptSettings
from pipeline.errors import Problem, Refused
from pipeline.launch.ranks import Ranks
from pipeline.models import tokenizer
from pipeline.planning.generation import schema_answer_tokens
from pipeline.requests.builder import RequestBuilder
from pipeline.requests.validator import Validator, check_each, check_scoring
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.spec.work import ScoreOutput, ScoreRequest
from pipeline.stages.runner import make_completion

TokenIds = Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Row = Mapping[str, Any]  # one row of a prompt file


class Engine:
    """A loaded engine, which several threads may call at once.

    Work beyond its limits raises Refused, and leaves it running.
    """

    def __init__(self, plan: Plan, prompts: PromptSettings, ranks: Ranks, *, max_new_tokens_stated: bool) -> None:
        self.plan = plan
        self.world_size = ranks.world_size
        self.tokenizer = tokenizer.from_files(plan.tokenizer_files) if plan.tokenizer_files else None
        self._ranks = ranks
        self._prompt_settings = prompts
        self._max_new_tokens_stated = max_new_tokens_stated
        self._validator = Validator.for_engine(plan.engine, self.tokenizer)
        self._builder = RequestBuilder(self._validator)
        self._validator.encoder(prompts)  # refuses prompts.chat=true now, if there is no template

    def generate(self, prompts: str | Sequence[str | Messages | Row | TokenIds], **settings: Any) -> list[Completion]:
        """Returns one completion for each prompt, in order. Keywords override the plan's `generation` settings."""
        schema = settings.get("json_schema")
        if isinstance(schema, str | os.PathLike):
            settings["json_schema"] = read_schema(os.fspath(schema))
        generation = self._validator.validate_generation(self.plan.generation, **settings)
        if isinstance(prompts, str):
            prompts = [prompts]

        # The default length would cut JSON short, so under a schema an answer gets the room that the engine has.
        has_stated_length = self._max_new_tokens_stated or "max_new_tokens" in settings
        is_open_ended = bool(generation.json_schema) and not has_stated_length
        reserved_tokens = 1 if is_open_ended else generation.max_new_tokens
        encoded = self._validator.encode_prompts(prompts, reserved_tokens, self._prompt_settings)

        requests = []
        for prompt in encoded:
            if is_open_ended:
                tokens_left = self.plan.engine.limits.max_seq_len - len(prompt.token_ids)
                wanted = schema_answer_tokens(may_reason=self._builder.reasons_before_schema(prompt, generation))
                generation = replace(generation, max_new_tokens=min(wanted, tokens_left))
            requests.append(self._builder.request(prompt, generation))
        answers = dict(self._ranks.answers(requests))
        return [
            self._builder.separate_json(prompt, generation, make_completion(index, prompt, answers[index]))
            for index, prompt in enumerate(encoded)
        ]

    def score(self, texts: str | Sequence[str | TokenIds], *, logits: bool = False) -> list[ScoreOutput]:
        """Returns, for each text, the log probability of every token after the first. No chat template is applied.

        With `logits`, each result also has the model's logits.
        """
        if isinstance(texts, str):
            texts = [texts]
        encoded = check_each(texts, "Text", self._validator.encode_for_scoring)
        check_scoring(max(map(len, encoded), default=0), self.plan.engine)
        backend = self._validator.backend
        if logits and backend.runner.max_top_logprobs:
            raise Refused(
                Problem(f"backend={backend.name} gives log probabilities, but no logits", advice="Drop logits")
            )
        answers = dict(self._ranks.answers(ScoreRequest(ids, keep_logits=logits) for ids in encoded))
        return [answers[index] for index in range(len(encoded))]
