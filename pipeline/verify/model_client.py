"""A run's requests, in the words of the server that is asked. trtllm-serve and ours refuse a field that they lack."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pipeline.client import CHAT_ROUTE, COMPLETIONS_ROUTE, CompletionResponse, ModelCard, OpenAIClient, RequestRejected
from pipeline.config.schema import PromptSettings
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation, Message

Body = dict[str, Any]
OURS, VLLM, TRTLLM = "pipeline", "vllm", "tensorrt_llm"  # as each signs its models
_VLLM_STOPS = 4
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_OPTIONAL = (*_PENALTIES, "logit_bias", "ignore_eos", "skip_special_tokens")  # sent where the run set them
_SAMPLING = ("top_k", "min_p")
# What each server may have a default of its own for, and so is always told. vLLM reads generation_config.json.
_ALWAYS = {
    OURS: (*_OPTIONAL, *_SAMPLING),
    VLLM: (*_PENALTIES, *_SAMPLING),
    TRTLLM: ("repetition_penalty",),
}


def question(row: Completion, chat: PromptSettings | None) -> Body:
    """Returns the prompt as a client sends it, so that the server's own template and tokenizer are used."""
    if chat is None:
        return {"prompt": row.prompt}
    messages = (Message("user", row.prompt),) if isinstance(row.prompt, str) else row.prompt
    if (system := row.system or chat.system) and not any(message.is_system for message in messages):
        messages = (Message("system", system), *messages)
    body: Body = {"messages": list(map(_on_the_wire, messages))}
    if arguments := (chat.template_args or {}) | (row.chat_template_kwargs or {}):
        body["chat_template_kwargs"] = arguments
    return body


@dataclass(frozen=True)
class Asker:
    endpoint: OpenAIClient
    card: ModelCard

    @property
    def is_ours(self) -> bool:
        return self.card.owned_by == OURS

    @property
    def is_known(self) -> bool:
        return self.card.owned_by in _ALWAYS

    def ask(self, prompt: Body, generation: Generation) -> CompletionResponse:
        return self.endpoint.complete(_route(prompt), self.body(generation) | self._ids | prompt)

    def plainly(self, prompt: Body, max_tokens: int, seed: int) -> CompletionResponse:
        """Leaves every setting to the server. A seed changes none, and makes a sampled answer comparable."""
        body = {"model": self.card.id, "max_tokens": max_tokens, "seed": seed}
        return self.endpoint.complete(_route(prompt), body | self._ids | prompt)

    def unbounded(self, prompt: Body, generation: Generation) -> tuple[int | None, str | None]:
        """Returns the length and finish reason of an answer without max_tokens. Hangs up beyond `max_new_tokens`."""
        body = self.body(generation) | prompt
        if self.is_ours or "messages" in prompt:  # elsewhere a completion then has 16 tokens, by OpenAI's protocol
            del body["max_tokens"]
        events, made, reason = 0, None, None
        with closing(self.endpoint.stream(_route(prompt), body)) as stream:
            for event in stream:
                made = event.completion_tokens or made
                if event.choices:
                    events += 1
                    reason = event.choice.finish_reason or reason
                if events > generation.max_new_tokens + 1:  # the first and the last may hold no token
                    return generation.max_new_tokens, None
        if made is not None:
            return made, reason
        whole = self.endpoint.complete(_route(prompt), body)  # it does not stream, or does not count a stream
        return whole.completion_tokens, whole.choice.finish_reason

    def tokens(self, token_ids: Sequence[int], generation: Generation, *, as_ids: bool = False) -> CompletionResponse:
        """trtllm-serve gives either text or ids."""
        body = self.body(generation) | self._ids | {"prompt": list(token_ids)}
        ids_only = as_ids and self.card.owned_by == TRTLLM and not generation.stop
        return self.endpoint.complete(COMPLETIONS_ROUTE, body | ({"detokenize": False} if ids_only else {}))

    def scores(self, token_ids: Sequence[int]) -> CompletionResponse:
        """Each token's log probability, beside the two best."""
        return self._scores(list(token_ids))

    def batch_scores(self, token_ids: Sequence[int], copies: int) -> CompletionResponse:
        """The same, for so many copies of the prompt in one request."""
        return self._scores([list(token_ids)] * copies)

    def _scores(self, prompt: list[int] | list[list[int]]) -> CompletionResponse:
        body = self.body(Generation()) | {"max_tokens": 0, "echo": True, "logprobs": 2}
        return self.endpoint.complete(COMPLETIONS_ROUTE, body | {"prompt": prompt})

    def batch(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> CompletionResponse:
        """Greedy answers and their log probabilities. With a `user`, our server reuses prefixes as a run does."""
        body = self.body(Generation(new_tokens)) | {"logprobs": 0, "user": "pipeline verify"}
        return self.endpoint.complete(COMPLETIONS_ROUTE, body | {"prompt": prompts})

    def reason(self, rejection: RequestRejected, generation: Generation) -> str:
        """Returns why a request was refused. For a fifth stop string vLLM gives only a dump of its validator."""
        stops = len(generation.stop)
        if self.card.owned_by == VLLM and stops > _VLLM_STOPS and "stop" in str(rejection):
            limit = f"vLLM takes {_VLLM_STOPS} stop strings by default, and the run has {stops}"
            return f"{limit}. Start it with VLLM_MAX_STOP_STRINGS={stops}"
        return str(rejection)

    @property
    def _ids(self) -> Body:
        return {"return_token_ids": True} if self.card.owned_by in (OURS, VLLM) else {}

    def body(self, generation: Generation) -> Body:
        """Returns the fields that make the server decode as `generation` says, whatever its own defaults are."""
        usual, samples = Generation(), generation.temperature > 0
        body: Body = {"model": self.card.id, "max_tokens": generation.max_new_tokens}
        body["temperature"] = generation.temperature
        if generation.stop or self.is_ours:
            body["stop"] = generation.stop
        if samples:
            body |= {"top_p": generation.top_p, "seed": generation.seed}
        always = _ALWAYS.get(self.card.owned_by or "", ())
        for name in (*_OPTIONAL, *_SAMPLING) if samples else _OPTIONAL:
            value = getattr(generation, name)
            if name in always or value != getattr(usual, name):
                body[name] = {} if value is None else value  # a null logit_bias would leave the server's
        return body | self._beams(generation) | self._format(generation)

    def _beams(self, generation: Generation) -> Body:
        if (width := generation.num_beams) == 1:
            return {"num_beams": 1} if self.is_ours else {}
        count = "n" if self.card.owned_by == VLLM else "best_of"
        search = {"num_beams": width} if self.is_ours else {"use_beam_search": True, count: width}
        return search | {"length_penalty": generation.length_penalty}

    def _format(self, generation: Generation) -> Body:
        if not generation.json_schema:
            return {"response_format": {"type": "text"}} if self.is_ours else {}
        schema = json.loads(generation.json_schema)
        if self.card.owned_by == TRTLLM:  # 1.2 takes all of OpenAI's `json_schema`, name and all, for the schema
            return {"response_format": {"type": "json", "schema": schema}}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _route(prompt: Body) -> str:
    return CHAT_ROUTE if "messages" in prompt else COMPLETIONS_ROUTE


def _on_the_wire(message: Message) -> Body:
    """A template is given a call's arguments as an object, but a server takes them as text."""
    fields = message.as_dict()
    for place, call in enumerate(fields.get("tool_calls", ())):
        function = call.get("function")
        if isinstance(function, dict) and not isinstance(arguments := function.get("arguments", ""), str):
            text = json.dumps(arguments, ensure_ascii=False)
            fields["tool_calls"][place] = call | {"function": function | {"arguments": text}}
    return fields
