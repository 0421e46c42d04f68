"""`POST /v1/chat/completions`: its body, its preparation and its formatter."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

from pipeline.requests.tools.events import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart
from pipeline.requests.tools.offer import new_call_id
from pipeline.requests.tools.parser import OutputParser
from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.errors import BadRequest
from pipeline.serve.openai.choices import ChoicesBody, ChoicesFormatter, NumTopLogprobs
from pipeline.serve.openai.conversation import Conversation, prepare_turn
from pipeline.serve.openai.formatting import PreparedRequest, ServedModel, random_id
from pipeline.serve.openai.protocol import Json


class ChatBody(ChoicesBody, kw_only=True):
    """The body of a chat completion request."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0

    def is_cheap_to_prepare(self) -> bool:
        return super().is_cheap_to_prepare() and not self.tools

    def to_conversation(self) -> Conversation:
        """Returns the request in the form that it shares with /v1/responses. Raises BadRequest if fields conflict."""
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("top_logprobs needs logprobs=true.", param="top_logprobs")
        return Conversation(
            messages=self.messages,
            params=self.sampling_params(),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_args=self._template_args(),
            reasoning_effort=self.reasoning_effort,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _template_args(self) -> Json:
        """Returns `chat_template_kwargs` together with `add_generation_prompt` and `continue_final_message`.

        Raises BadRequest if both of those are true.
        """
        args = dict(self.chat_template_kwargs)
        if self.add_generation_prompt is not None:
            args["add_generation_prompt"] = self.add_generation_prompt
        if self.continue_final_message:
            if args.get("add_generation_prompt"):
                message = "continue_final_message and add_generation_prompt cannot both be true. Drop one of them."
                raise BadRequest(message, param="continue_final_message")
            args["add_generation_prompt"] = False
            args["continue_final_message"] = True
        return args


def prepare_chat(model: ServedModel, body: ChatBody) -> PreparedRequest:
    """Returns the engine's requests for a chat, one for each choice, and their formatter.

    Raises Refused if the request cannot be met, and ServerBusy if the server is full.
    """
    model.engine.check_capacity(body.n)
    turn = prepare_turn(body.to_conversation(), model.engine.preprocessor)
    requests = body.requests_for_choices(turn.request)
    parsers = [turn.new_parser() for _ in requests]
    formatter = ChatFormatter(body, model, len(turn.request.token_ids), parsers)
    return PreparedRequest(requests, formatter, body.stream)


class ChatFormatter(ChoicesFormatter):
    """Formats outputs as assistant messages. Each choice has a parser, which separates reasoning, text and calls."""

    def __init__(self, body: ChatBody, model: ServedModel, num_prompt_tokens: int, parsers: list[OutputParser]) -> None:
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        header = {"id": random_id("chatcmpl-"), "object": object_type, "model": model.name}
        super().__init__(body, num_prompt_tokens, header)
        self._parsers = parsers
        self._renderer = model.token_renderer

    def _format_content(self, output: SequenceOutput, is_first: bool) -> Json:
        """Returns the choice's `message` or `delta`, with its `logprobs` if they were asked for.

        A choice that stops after a complete tool call also gets the `finish_reason` "tool_calls".
        """
        parser = self._parsers[output.sequence_index]
        events = parser.read(output.text, output.finish_reason)
        message = _format_message(events, is_delta=self._body.stream)
        if is_first:
            message = {"role": "assistant"} | message

        message_field = "delta" if self._body.stream else "message"
        content: Json = {message_field: message}
        if output.finish_reason == "stop" and parser.has_complete_call:
            content["finish_reason"] = "tool_calls"
        if output.request.logprobs is not None:
            content["logprobs"] = {"content": self._format_logprobs(output, is_first)}
        return content

    def _format_logprobs(self, output: SequenceOutput, is_first: bool) -> list[Json]:
        """Returns an entry for each of the output's tokens, with the likeliest alternatives at its position."""
        drops_stop_token = output.finish_reason == "stop" and not self._body.include_stop_str_in_output
        entries = []
        for position, (token_id, likelihood) in enumerate(zip(output.token_ids, output.likelihoods, strict=True)):
            starts_text = is_first and position == 0 and not output.request.continues_text
            is_dropped = drops_stop_token and position == len(output.token_ids) - 1
            shows_special = self._body.skip_special_tokens is False and not is_dropped

            entry = self._format_token(token_id, likelihood.logprob, starts_text, shows_special)
            entry["top_logprobs"] = [
                self._format_token(other_id, logprob, starts_text, shows_special)
                for other_id, logprob in likelihood.top
            ]
            entries.append(entry)
        return entries

    def _format_token(self, token_id: int, logprob: float, starts_text: bool, shows_special: bool) -> Json:
        """Returns a token's text, log probability and bytes. A special token has bytes only if the text shows it."""
        data = self._renderer.utf8_bytes(token_id, starts_text=starts_text)
        if data is None:
            name = self._renderer.display_text(token_id)
            if not shows_special:
                return {"token": name, "logprob": logprob, "bytes": None}
            data = name.encode()
        return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}


def _format_message(events: Iterable[OutputEvent], *, is_delta: bool) -> Json:
    """Returns the parser's events as an assistant message, or as a stream's delta.

    Clients concatenate the strings of deltas, so a tool call's id and name are sent only once.
    """
    content = ""
    reasoning = ""
    tool_calls: dict[int, Json] = {}
    for event in events:
        match event:
            case ContentDelta():
                content += event.text
            case ReasoningDelta():
                reasoning += event.text
            case ToolCallStart():
                function = {"name": event.name, "arguments": ""}
                tool_calls[event.index] = {"id": new_call_id(), "type": "function", "function": function}
            case ArgumentsDelta():
                tool_call = tool_calls.setdefault(event.index, {"function": {"arguments": ""}})
                tool_call["function"]["arguments"] += event.text

    message: Json = {"content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if not tool_calls:
        return message

    message["content"] = content or None
    if is_delta:
        message["tool_calls"] = [{"index": index} | tool_call for index, tool_call in tool_calls.items()]
    else:
        message["tool_calls"] = list(tool_calls.values())
    return message
