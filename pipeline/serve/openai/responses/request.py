"""The body, and its list of items as chat messages."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from pipeline.requests.tools.offer import qualified_name
from pipeline.serve.openai.conversation import Conversation
from pipeline.serve.openai.protocol import Decoding, Json, StreamOptions, Strict, add_format, typed
from pipeline.serve.preprocessing import BadRequest, unsupported

_STATELESS = "this server stores nothing. Send the whole conversation in input"
_LOGPROBS = "message.output_text.logprobs"


class _Text(Strict):
    format: Json | None = None
    verbosity: str | None = None  # a hint, for which no template has a control


class _Reasoning(Strict):
    effort: str | None = None
    # There is nothing to sum up: the reasoning is given whole.
    summary: str | None = None
    generate_summary: str | None = None


class ResponseBody(Decoding, kw_only=True):
    neutral: ClassVar[Json] = {
        "background": False,
        "context_management": [],
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    input: str | Annotated[list[Json], Meta(min_length=1)] = ""
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    stream: bool = False
    stream_options: StreamOptions | None = None
    metadata: Json = msgspec.field(default_factory=dict)  # only given back
    include: list[str] = msgspec.field(default_factory=list)
    max_tool_calls: int | None = None  # counts only the tools that a server runs itself, and we run none
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    def as_conversation(self) -> Conversation:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name) is not None:
                raise unsupported(name, f"{name} is not supported: {_STATELESS}.")
        if _LOGPROBS in self.include:
            raise unsupported("include", f"{_LOGPROBS} is not supported here. Use /v1/chat/completions.")
        settings = self.settings()
        if self.max_output_tokens is not None:
            settings["max_output_tokens"] = self.max_output_tokens
        if self.text.format is not None:
            add_format(settings, self.text.format, "text.format")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        said = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _messages(self.input)
        if not self.input:
            raise BadRequest("input is missing or empty. Give a text, or a list of items.", param="input")
        return Conversation(
            messages=[*system, *said],
            settings=settings,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_args=self.chat_template_kwargs,
            effort=self.reasoning.effort,
            messages_field="input",
            effort_field="reasoning.effort",
        )


# Items also have ids, statuses and the like, which no model reads.
class _Message(msgspec.Struct):
    role: str
    content: str | list[Json]


class _Call(msgspec.Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CallOutput(msgspec.Struct):
    call_id: str
    output: str | list[Json]


class _Part(msgspec.Struct):
    text: str


class _Thought(msgspec.Struct):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


def _messages(items: list[Json]) -> list[Json]:
    """The assistant's reasoning, text and calls are items in a row here, and one message in a chat."""
    messages: list[Json] = []

    def assistant(*without: str) -> Json:
        """Its last message, unless that has one of these fields already."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & {*without}:
            messages.append({"role": "assistant"})
        return messages[-1]

    for place, item in enumerate(items):
        field = f"input[{place}]"
        match item.get("type") or "message":
            case "message":
                said = typed(item, _Message, field)
                if said.role == "assistant":
                    assistant("content")["content"] = said.content
                else:
                    messages.append({"role": said.role, "content": said.content})
            case "reasoning":
                thought = typed(item, _Thought, field)
                if text := "\n".join(part.text for part in thought.content or thought.summary or ()):
                    assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call":
                call = typed(item, _Call, field)
                function = {"name": qualified_name(call.name, call.namespace), "arguments": call.arguments}
                calls = assistant().setdefault("tool_calls", [])
                calls.append({"id": call.call_id, "type": "function", "function": function})
            case "function_call_output":
                result = typed(item, _CallOutput, field)
                messages.append({"role": "tool", "tool_call_id": result.call_id, "content": result.output})
            case "item_reference":
                raise unsupported(field, f"{field} refers to an earlier item, but {_STATELESS}.")
            case other:
                known = "message, reasoning, function_call or function_call_output"
                raise unsupported(
                    field, f"{field} has the type {str(other)[:40]}, which is not supported. Use {known}."
                )
    return messages
