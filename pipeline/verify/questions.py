"""A run's requests, in the words of the server that is asked. trtllm-serve and ours refuse a field that they lack."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.config.schema import PromptSettings
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation, Message
from pipeline.verify.endpoint import CHAT, COMPLETIONS, Card, Endpoint, Reply

Body = dict[str, Any]
OURS, VLLM, TRTLLM = "pipeline", "vllm", "tensorrt_llm"  # as each signs its models
# Sent where the run set them. The first three are OpenAI's own, and the three servers have the rest.
_WHERE_SET = ("frequency_penalty", "presence_penalty", "logit_bias", "ignore_eos", "skip_special_tokens")
_SAMPLING = ("top_k", "min_p")


@dataclass(frozen=True)
class Asker:
    endpoint: Endpoint
    card: Card

    @property
    def is_ours(self) -> bool:
        return self.card.owned_by == OURS

    def prompt(self, row: Completion, chat: PromptSettings | None, generation: Generation) -> Reply:
        """As a client would, so that the server's own template and tokenizer are used."""
        if chat is None:
            return self.endpoint.ask(COMPLETIONS, self._with_ids(generation) | {"prompt": row.prompt})
        messages = (Message("user", row.prompt),) if isinstance(row.prompt, str) else row.prompt
        if (system := row.system or chat.system) and not any(message.is_system for message in messages):
            messages = (Message("system", system), *messages)
        body = self._with_ids(generation) | {"messages": list(map(_on_the_wire, messages))}
        if arguments := (chat.template_args or {}) | (row.chat_template_kwargs or {}):
            body["chat_template_kwargs"] = arguments
        return self.endpoint.ask(CHAT, body)

    def tokens(self, token_ids: Sequence[int], generation: Generation, *, as_ids: bool = False) -> Reply:
        """trtllm-serve gives either text or ids."""
        body = self._with_ids(generation) | {"prompt": list(token_ids)}
        ids_only = as_ids and self.card.owned_by == TRTLLM and not generation.stop
        return self.endpoint.ask(COMPLETIONS, body | ({"detokenize": False} if ids_only else {}))

    def scores(self, token_ids: Sequence[int]) -> Reply:
        """Each token's log probability, beside the two best."""
        body = self.body(Generation()) | {"max_tokens": 0, "echo": True, "logprobs": 2}
        return self.endpoint.ask(COMPLETIONS, body | {"prompt": list(token_ids)})

    def _with_ids(self, generation: Generation) -> Body:
        return self.body(generation) | ({"return_token_ids": True} if self.card.owned_by in (OURS, VLLM) else {})

    def body(self, generation: Generation) -> Body:
        """Whatever a server may have another default for is stated: vLLM takes its own from generation_config.json."""
        owner, usual, samples = self.card.owned_by, Generation(), generation.temperature > 0
        body: Body = {"model": self.card.id, "max_tokens": generation.max_new_tokens}
        body |= {"temperature": generation.temperature} | ({"stop": generation.stop} if generation.stop else {})
        if samples:
            body |= {"top_p": generation.top_p, "seed": generation.seed}
        for name in (*_WHERE_SET, *_SAMPLING * samples):
            if (value := getattr(generation, name)) != getattr(usual, name):
                body[name] = value
        if owner in (OURS, VLLM, TRTLLM) or generation.repetition_penalty != usual.repetition_penalty:
            body["repetition_penalty"] = generation.repetition_penalty
        return body | self._beams(generation) | self._format(generation)

    def _beams(self, generation: Generation) -> Body:
        if (width := generation.num_beams) == 1:
            return {"num_beams": 1} if self.is_ours else {}
        count = "n" if self.card.owned_by == VLLM else "best_of"
        search = {"num_beams": width} if self.is_ours else {"use_beam_search": True, count: width}
        return search | {"length_penalty": generation.length_penalty}

    def _format(self, generation: Generation) -> Body:
        if not generation.json_schema:
            return {}
        schema = json.loads(generation.json_schema)
        if self.card.owned_by == TRTLLM:  # 1.2 takes all of OpenAI's `json_schema`, name and all, for the schema
            return {"response_format": {"type": "json", "schema": schema}}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _on_the_wire(message: Message) -> Body:
    """A template is given a call's arguments as an object, but a server takes them as text."""
    fields = message.as_dict()
    for place, call in enumerate(fields.get("tool_calls", ())):
        function = call.get("function")
        if isinstance(function, dict) and not isinstance(arguments := function.get("arguments", ""), str):
            text = json.dumps(arguments, ensure_ascii=False)
            fields["tool_calls"][place] = call | {"function": function | {"arguments": text}}
    return fields
