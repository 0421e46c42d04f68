"""`POST /v1/chat/completions`."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

from pipeline.requests.tools.assistant import AssistantTurn
from pipeline.requests.tools.events import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart
from pipeline.requests.tools.offer import new_call_id
from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.openai.choices import Alternatives, ChoicesBody, ChoicesReply
from pipeline.serve.openai.conversation import Conversation
from pipeline.serve.openai.formatting import new_id
from pipeline.serve.openai.protocol import Json
from pipeline.serve.openai.token_text import Vocabulary
from pipeline.serve.preprocessing import BadRequest


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def is_plain(self) -> bool:
        return super().is_plain() and not self.tools

    def as_conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("top_logprobs needs logprobs=true.", param="top_logprobs")
        return Conversation(
            messages=self.messages,
            settings=self.settings(),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_args=self._template_args(),
            effort=self.reasoning_effort,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _template_args(self) -> Json:
        """vLLM's two fields on the prompt's end are arguments of the template."""
        args = dict(self.chat_template_kwargs)
        if self.add_generation_prompt is not None:
            args["add_generation_prompt"] = self.add_generation_prompt
        if self.continue_final_message:
            if args.get("add_generation_prompt"):
                message = "continue_final_message and add_generation_prompt cannot both be true. Drop one."
                raise BadRequest(message, param="continue_final_message")
            args |= {"add_generation_prompt": False, "continue_final_message": True}
        return args


class ChatReply(ChoicesReply):
    def __init__(self, body: ChatBody, turn: AssistantTurn, model: str, vocabulary: Vocabulary) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, body.siblings(turn.request), {"id": new_id("chatcmpl-"), "object": kind, "model": model})
        self._parsers, self._vocabulary = [turn.new_parser() for _ in self.requests], vocabulary

    def _said(self, piece: SequenceOutput, first: bool) -> Json:
        parser = self._parsers[piece.number]
        events = parser.read(piece.text, piece.finish_reason)
        message = ({"role": "assistant"} if first else {}) | _message(events, streamed=self.streamed)
        said: Json = {"delta" if self.streamed else "message": message}
        if piece.finish_reason == "stop" and parser.has_complete_call:
            said["finish_reason"] = "tool_calls"
        if self.requests[piece.number].logprobs is not None:
            said["logprobs"] = {"content": self._logprobs(piece, first)}
        return said

    def _logprobs(self, piece: SequenceOutput, first: bool) -> list[Json]:
        def entry(token: int, logprob: float, place: int) -> Json:
            begins = first and not place and not self.requests[piece.number].continues_text
            data, name = self._vocabulary.utf8(token, first=begins), self._vocabulary.name(token)
            ends = piece.finish_reason == "stop" and place == len(piece.token_ids) - 1
            left_out = ends and not self._body.include_stop_str_in_output
            if data is None and self._body.skip_special_tokens is False and not left_out:
                data = name.encode()
            if data is None:
                return {"token": name, "logprob": logprob, "bytes": None}
            return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}

        return [
            entry(token, known.logprob, place) | {"top_logprobs": [entry(*other, place) for other in known.top]}
            for place, (token, known) in enumerate(zip(piece.token_ids, piece.likelihoods, strict=True))
        ]


def _message(events: Iterable[OutputEvent], *, streamed: bool) -> Json:
    """Or a stream's delta. Clients join the strings of deltas, so a call's id and name come only once."""
    content, reasoning, calls = "", "", dict[int, Json]()
    for event in events:
        match event:
            case ContentDelta():
                content += event.text
            case ReasoningDelta():
                reasoning += event.text
            case ToolCallStart():
                function = {"name": event.name, "arguments": ""}
                calls[event.index] = {"id": new_call_id(), "type": "function", "function": function}
            case ArgumentsDelta():
                calls.setdefault(event.index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
    message: Json = {"content": None if calls and not content else content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [({"index": index} if streamed else {}) | call for index, call in calls.items()]
    return message
