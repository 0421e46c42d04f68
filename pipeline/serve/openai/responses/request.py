"""The body of a /v1/responses request, and the conversion of its input items to chat messages."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from pipeline.requests.tools.offer import qualified_name
from pipeline.serve.errors import BadRequest, unsupported_parameter
from pipeline.serve.openai.conversation import Conversation
from pipeline.serve.openai.protocol import (
    GenerationBody,
    Json,
    StreamOptions,
    StrictStruct,
    add_response_format,
    convert_field,
)

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
_STATELESS = "this server stores nothing. Send the whole conversation in input"
_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_MAX_QUOTED_TYPE_CHARS = 40


class _TextConfig(StrictStruct):
    """The `text` field."""

    format: Json | None = None
    verbosity: str | None = None  # a hint, for which no template has a control


class _ReasoningConfig(StrictStruct):
    """The `reasoning` field."""

    effort: str | None = None
    # These two are ignored, because the reasoning is returned whole.
    summary: str | None = None
    generate_summary: str | None = None


class ResponseBody(GenerationBody, kw_only=True):
    """The body of a /v1/responses request."""

    neutral_values: ClassVar[Json] = {
        "background": False,
        "context_management": [],
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    input: str | Annotated[list[Json], Meta(min_length=1)] = ""
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: _TextConfig = msgspec.field(default_factory=_TextConfig)
    reasoning: _ReasoningConfig = msgspec.field(default_factory=_ReasoningConfig)
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    stream: bool = False
    stream_options: StreamOptions | None = None
    metadata: Json = msgspec.field(default_factory=dict)  # this is only repeated in the response
    include: list[str] = msgspec.field(default_factory=list)
    max_tool_calls: int | None = None  # limits only the tools that a server runs itself, and we run none
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    def sampling_params(self) -> Json:
        params = super().sampling_params()
        if self.max_output_tokens is not None:
            params["max_output_tokens"] = self.max_output_tokens
        if self.text.format is not None:
            add_response_format(params, self.text.format, "text.format")
        return params

    def to_conversation(self) -> Conversation:
        """Returns the request in the form that it shares with chats. Raises BadRequest if it is not supported."""
        self._check_supported()
        return Conversation(
            params=self.sampling_params(),
            messages=self._to_messages(),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_args=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            messages_field="input",
            effort_field="reasoning.effort",
        )

    def _check_supported(self) -> None:
        """Raises BadRequest if the request needs stored state or log probabilities."""
        for name in _STATEFUL_FIELDS:
            if getattr(self, name) is not None:
                raise unsupported_parameter(name, f"{name} is not supported: {_STATELESS}.")
        if _INCLUDE_LOGPROBS in self.include:
            message = f"{_INCLUDE_LOGPROBS} is not supported here. Use /v1/chat/completions."
            raise unsupported_parameter("include", message)

    def _to_messages(self) -> list[Json]:
        """Returns `instructions` and `input` as chat messages. Raises BadRequest if `input` is empty or not valid."""
        if not self.input:
            raise BadRequest("input is missing or empty. Give a text, or a list of items.", param="input")

        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for index, item in enumerate(self.input):
                _append_item(messages, item, f"input[{index}]")
        return messages


# These structs allow unknown fields: items also have ids, statuses and the like, which no model reads.
class _MessageItem(msgspec.Struct):
    """An input item that holds a message."""

    role: str
    content: str | list[Json]


class _FunctionCallItem(msgspec.Struct):
    """An input item that holds an earlier tool call."""

    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _FunctionCallOutputItem(msgspec.Struct):
    """An input item that holds a tool call's result."""

    call_id: str
    output: str | list[Json]


class _ReasoningPart(msgspec.Struct):
    """A part of a reasoning item's content or summary."""

    text: str


class _ReasoningItem(msgspec.Struct):
    """An input item that holds the assistant's earlier reasoning."""

    content: list[_ReasoningPart] | None = None
    summary: list[_ReasoningPart] | None = None


def _append_item(messages: list[Json], item: Json, field: str) -> None:
    """Adds one input item to the chat. The assistant's consecutive reasoning, text and calls join in one message.

    Raises BadRequest, about `field`, if the item is malformed or its type is not supported.
    """
    match item.get("type") or "message":
        case "message":
            message = convert_field(item, _MessageItem, field)
            if message.role == "assistant":
                assistant = _open_assistant_message(messages, unless_it_has=("content",))
                assistant["content"] = message.content
            else:
                messages.append({"role": message.role, "content": message.content})

        case "reasoning":
            reasoning = convert_field(item, _ReasoningItem, field)
            text = "\n".join(part.text for part in reasoning.content or reasoning.summary or ())
            if text:
                assistant = _open_assistant_message(
                    messages, unless_it_has=("reasoning_content", "content", "tool_calls")
                )
                assistant["reasoning_content"] = text

        case "function_call":
            call = convert_field(item, _FunctionCallItem, field)
            function = {"name": qualified_name(call.name, call.namespace), "arguments": call.arguments}
            tool_calls = _open_assistant_message(messages).setdefault("tool_calls", [])
            tool_calls.append({"id": call.call_id, "type": "function", "function": function})

        case "function_call_output":
            result = convert_field(item, _FunctionCallOutputItem, field)
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": result.output})

        case "item_reference":
            raise unsupported_parameter(field, f"{field} refers to an earlier item, but {_STATELESS}.")

        case unknown_type:
            raise unsupported_parameter(
                field,
                f"{field} has the type {str(unknown_type)[:_MAX_QUOTED_TYPE_CHARS]}, which is not supported. "
                "Use message, reasoning, function_call or function_call_output.",
            )


def _open_assistant_message(messages: list[Json], unless_it_has: tuple[str, ...] = ()) -> Json:
    """Returns the assistant message to add to, which is the last of `messages`.

    A new one is appended first if the last message is not the assistant's, or has a field in `unless_it_has`.
    """
    is_open = messages and messages[-1]["role"] == "assistant" and messages[-1].keys().isdisjoint(unless_it_has)
    if not is_open:
        messages.append({"role": "assistant"})
    return messages[-1]
