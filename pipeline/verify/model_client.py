"""Sends a run's prompts and settings to a model, using the fields that its server understands.

The fields matter, because trtllm-serve and our own server refuse any that they do not know.
"""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pipeline.client import CHAT_ROUTE, COMPLETIONS_ROUTE, CompletionResponse, ModelCard, OpenAIClient, RequestRejected
from pipeline.config.schema import PromptSettings
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation, Message

BodyFields = dict[str, Any]  # a request's body, or a part of it

# The `owned_by` that each server gives in /v1/models.
_OUR_SERVER = "pipeline"
_VLLM = "vllm"
_TRTLLM = "tensorrt_llm"

_VLLM_MAX_STOP_STRINGS = 4
_PENALTY_FIELDS = ("frequency_penalty", "presence_penalty", "repetition_penalty")
# These are sent if the run changed them. The sampling fields are sent only if the run also sampled.
_OPTIONAL_FIELDS = (*_PENALTY_FIELDS, "logit_bias", "ignore_eos", "skip_special_tokens")
_SAMPLING_FIELDS = ("top_k", "min_p")
# A server may have its own default for these, so they are sent even if unchanged. vLLM reads generation_config.json.
_ALWAYS_SENT_FIELDS = {
    _OUR_SERVER: (*_OPTIONAL_FIELDS, *_SAMPLING_FIELDS),
    _VLLM: (*_OPTIONAL_FIELDS, *_SAMPLING_FIELDS),
    _TRTLLM: ("repetition_penalty",),
}


def prompt_fields(row: Completion, chat_settings: PromptSettings | None) -> BodyFields:
    """Returns the body fields that send the row's prompt untokenized, as a client does.

    With `chat_settings` they are `messages`, which include the system prompt, and any `chat_template_kwargs`. With None
    the only field is `prompt`.
    """
    if chat_settings is None:
        return {"prompt": row.prompt}

    messages = (Message("user", row.prompt),) if isinstance(row.prompt, str) else row.prompt
    system = row.system or chat_settings.system
    if system and not any(message.is_system for message in messages):
        messages = (Message("system", system), *messages)

    fields: BodyFields = {"messages": [_message_json(message) for message in messages]}
    template_args = (chat_settings.template_args or {}) | (row.chat_template_kwargs or {})
    if template_args:
        fields["chat_template_kwargs"] = template_args
    return fields


@dataclass(frozen=True)
class ModelClient:
    """A client for one model of an endpoint. A method that sends a request raises RequestRejected if it is refused."""

    http: OpenAIClient
    card: ModelCard

    @property
    def is_our_server(self) -> bool:
        return self.card.owned_by == _OUR_SERVER

    @property
    def is_known_server(self) -> bool:
        """Returns whether the server is ours, vLLM or trtllm-serve, all of which take fields such as `ignore_eos`."""
        return self.card.owned_by in _ALWAYS_SENT_FIELDS

    def generate(self, prompt: BodyFields, generation: Generation) -> CompletionResponse:
        """Returns the response to a prompt from `prompt_fields`, with these settings."""
        body = self.generation_fields(generation) | self._token_id_fields() | prompt
        return self.http.complete(_route_for(prompt), body)

    def generate_with_defaults(self, prompt: BodyFields, max_tokens: int, seed: int) -> CompletionResponse:
        """Returns the response under the server's own settings. The seed only makes a sampled answer repeatable."""
        body = {"model": self.card.id, "max_tokens": max_tokens, "seed": seed} | self._token_id_fields() | prompt
        return self.http.complete(_route_for(prompt), body)

    def generate_from_ids(
        self, token_ids: Sequence[int], generation: Generation, *, prefer_ids: bool = False
    ) -> CompletionResponse:
        """Returns the response to a prompt of token ids. trtllm-serve gives text or, with `prefer_ids`, ids."""
        body = self.generation_fields(generation) | self._token_id_fields() | {"prompt": list(token_ids)}
        if prefer_ids and self.card.owned_by == _TRTLLM and not generation.stop:
            body["detokenize"] = False
        return self.http.complete(COMPLETIONS_ROUTE, body)

    def generate_batch(self, prompts: Sequence[Sequence[int]], max_tokens: int) -> CompletionResponse:
        """Returns one response with a greedy choice for each prompt, with its log probabilities."""
        body = self.generation_fields(Generation(max_tokens))
        body["logprobs"] = 0
        body["user"] = "pipeline verify"  # our server then reuses prefixes, as a run does
        body["prompt"] = prompts
        return self.http.complete(COMPLETIONS_ROUTE, body)

    def measure_uncapped_answer(self, prompt: BodyFields, generation: Generation) -> tuple[int | None, str | None]:
        """Returns the token count and the finish reason of an answer to a request without `max_tokens`.

        Once the answer passes `max_new_tokens`, this disconnects and returns that number with no finish reason. The
        count is None if the server gives none. Another server's /v1/completions is still sent `max_tokens`, since its
        default there is 16.
        """
        route = _route_for(prompt)
        body = self.generation_fields(generation) | prompt
        if self.is_our_server or route == CHAT_ROUTE:  # other servers' completions default to 16 tokens, as OpenAI's do
            del body["max_tokens"]

        num_chunks = 0
        num_tokens = None
        finish_reason = None
        with closing(self.http.stream(route, body)) as stream:
            for chunk in stream:
                num_tokens = chunk.completion_tokens or num_tokens
                if chunk.choices:
                    num_chunks += 1
                    finish_reason = chunk.choice.finish_reason or finish_reason
                if num_chunks > generation.max_new_tokens + 1:  # the first and the last may hold no token
                    return generation.max_new_tokens, None
        if num_tokens is not None:
            return num_tokens, finish_reason

        response = self.http.complete(route, body)  # the server does not stream, or does not count a stream's tokens
        return response.completion_tokens, response.choice.finish_reason

    def score(self, token_ids: Sequence[int]) -> CompletionResponse:
        """Returns a response with the log probability of each token, and of the two likeliest at each position."""
        return self._score(list(token_ids))

    def score_copies(self, token_ids: Sequence[int], num_copies: int) -> CompletionResponse:
        """Returns the same as `score`, with a choice for each of several copies that are sent in one request."""
        return self._score([list(token_ids)] * num_copies)

    def explain_rejection(self, rejection: RequestRejected, generation: Generation) -> str:
        """Returns the server's reason for a refusal, or a plainer one if vLLM refused too many stop strings."""
        num_stops = len(generation.stop)
        if self.card.owned_by == _VLLM and num_stops > _VLLM_MAX_STOP_STRINGS and "stop" in str(rejection):
            return (
                f"vLLM takes {_VLLM_MAX_STOP_STRINGS} stop strings by default, and the run has {num_stops}. "
                f"Start it with VLLM_MAX_STOP_STRINGS={num_stops}"
            )
        return str(rejection)

    def generation_fields(self, generation: Generation) -> BodyFields:
        """Returns `model`, and the fields that make the server decode as `generation` says, whatever its defaults."""
        fields: BodyFields = {
            "model": self.card.id,
            "max_tokens": generation.max_new_tokens,
            "temperature": generation.temperature,
        }
        if generation.stop or self.card.owned_by in (_OUR_SERVER, _VLLM):
            fields["stop"] = generation.stop

        optional_names: tuple[str, ...] = _OPTIONAL_FIELDS
        if generation.temperature > 0:
            fields["top_p"] = generation.top_p
            fields["seed"] = generation.seed
            optional_names += _SAMPLING_FIELDS

        our_defaults = Generation()
        always_sent = _ALWAYS_SENT_FIELDS.get(self.card.owned_by or "", ())
        for name in optional_names:
            value = getattr(generation, name)
            if name in always_sent or value != getattr(our_defaults, name):
                fields[name] = {} if value is None else value  # a null logit_bias would leave the server's in place
        return fields | self._beam_fields(generation) | self._response_format_fields(generation)

    def _score(self, prompt: list[int] | list[list[int]]) -> CompletionResponse:
        """Returns a response with the log probabilities of the prompt, or of each prompt. Nothing is generated."""
        body = self.generation_fields(Generation()) | {"max_tokens": 0, "echo": True, "logprobs": 2, "prompt": prompt}
        return self.http.complete(COMPLETIONS_ROUTE, body)

    def _token_id_fields(self) -> BodyFields:
        """Returns the field that asks for token ids in the response, or no fields if the server has no such field."""
        if self.card.owned_by in (_OUR_SERVER, _VLLM):
            return {"return_token_ids": True}
        return {}

    def _beam_fields(self, generation: Generation) -> BodyFields:
        """Returns the fields that set the beam width, which each server names differently."""
        width = generation.num_beams
        if width == 1:
            if self.card.owned_by == _VLLM:  # the guard of an export may default to beams
                return {"use_beam_search": False}
            return {"num_beams": 1} if self.is_our_server else {}
        if self.is_our_server:
            return {"num_beams": width, "length_penalty": generation.length_penalty}
        width_field = "n" if self.card.owned_by == _VLLM else "best_of"
        return {"use_beam_search": True, width_field: width, "length_penalty": generation.length_penalty}

    def _response_format_fields(self, generation: Generation) -> BodyFields:
        """Returns the field that sets the JSON schema, or that turns off our server's default schema."""
        if not generation.json_schema:
            has_default_schema = self.card.owned_by in (_OUR_SERVER, _VLLM)
            return {"response_format": {"type": "text"}} if has_default_schema else {}
        schema = json.loads(generation.json_schema)
        if self.card.owned_by == _TRTLLM:  # 1.2 takes all of OpenAI's `json_schema`, name included, as the schema
            return {"response_format": {"type": "json", "schema": schema}}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _route_for(prompt: BodyFields) -> str:
    return CHAT_ROUTE if "messages" in prompt else COMPLETIONS_ROUTE


def _message_json(message: Message) -> BodyFields:
    """Returns a message as a server takes it. A tool call's arguments become text, where a template gets an object."""
    fields = message.as_dict()
    for index, call in enumerate(fields.get("tool_calls", ())):
        function = call.get("function")
        if isinstance(function, dict) and not isinstance(function.get("arguments", ""), str):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            fields["tool_calls"][index] = call | {"function": function | {"arguments": arguments}}
    return fields
