"""The answer, as a list of items. A whole one is what the events of a stream would add up to."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.tools.assistant import AssistantTurn
from pipeline.requests.tools.events import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart
from pipeline.requests.tools.offer import new_call_id
from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.openai.errors import Error
from pipeline.serve.openai.formatting import Reply, event, new_id
from pipeline.serve.openai.protocol import Json
from pipeline.serve.openai.responses.request import ResponseBody

# For each type of item: how its id begins, and what its events call the text that grows.
_KINDS = {
    "reasoning": ("rs_", "reasoning_text"),
    "message": ("msg_", "output_text"),
    "function_call": ("fc_", "function_call_arguments"),
}


@dataclass
class _Item:
    type: str
    id: str
    call: Json  # a function call's own fields
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def part(self) -> Json:
        part: Json = {"type": _KINDS[self.type][1], "text": self.text}
        return part | {"annotations": [], "logprobs": []} if self.type == "message" else part

    def shown(self) -> Json:
        head: Json = {"id": self.id, "type": self.type, "status": self.status}
        if self.call:
            return head | self.call | {"arguments": self.text}
        content = [] if self.status == "in_progress" else [self.part()]
        own: Json = {"role": "assistant"} if self.type == "message" else {"summary": []}
        return head | own | {"content": content}


class ResponseReply(Reply):
    def __init__(self, body: ResponseBody, turn: AssistantTurn, model: str, tokenizer: Tokenizer) -> None:
        super().__init__([replace(turn.request, stream=body.stream)], streamed=body.stream)
        self._parser, self._tokenizer = turn.new_parser(), tokenizer
        self._tools = {tool.name: tool for tool in turn.tools}
        self._status = "in_progress"
        self._items: list[_Item] = []
        self._unsent: list[bytes] = []
        self._events = 0
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": turn.request.generation.temperature,
            "top_p": turn.request.generation.top_p,
            "text": {"format": body.text.format or {"type": "text"}},
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "metadata": body.metadata,
            "store": False,
        }

    def whole(self, answers: Sequence[SequenceOutput]) -> Json:
        (answer,) = answers
        self.events(answer)
        return self._response()

    def opening(self) -> bytes:
        self._emit("created", response=self._response())
        self._emit("in_progress", response=self._response())
        return self._taken()

    def events(self, piece: SequenceOutput) -> bytes:
        self.count(piece)
        for each in self._parser.read(piece.text, piece.finish_reason):
            self._add(each)
        if piece.finish_reason:
            self._status = "completed" if piece.finish_reason == "stop" else "incomplete"
            if not self._items:
                self._open("message")
            self._close(self._status)
        return self._taken()

    def closing(self) -> bytes:
        self._emit(self._status, response=self._response())
        return self._taken()

    def failure(self, error: Error) -> bytes:
        self._status = "failed"
        self._emit("failed", response=self._response() | {"error": {"code": error.code, "message": error.message}})
        return self._taken()

    def _add(self, said: OutputEvent) -> None:
        match said:
            case ToolCallStart():
                self._open("function_call", call_id=new_call_id(), **self._called(said.name))
            case ArgumentsDelta():
                self._grow("function_call", said.text)
            case ReasoningDelta():
                self._grow("reasoning", said.text)
            case ContentDelta():
                self._grow("message", said.text)

    def _called(self, name: str) -> dict[str, str]:
        """Returns the fields that tell the client which of its functions the model called."""
        tool = self._tools.get(name)
        if tool and tool.namespace:
            return {"name": tool.short_name, "namespace": tool.namespace}
        return {"name": name}

    def _open(self, kind: str, **call: str) -> None:
        if self._items:
            self._close("completed")
        self._items.append(item := _Item(kind, new_id(_KINDS[kind][0]), call))
        self._emit("output_item.added", output_index=len(self._items) - 1, item=item.shown())
        if not call:
            self._emit_within("content_part.added", part=item.part())

    def _grow(self, kind: str, text: str) -> None:
        if not self._items or self._items[-1].type != kind:
            self._open(kind)
        self._items[-1].texts.append(text)
        self._emit_within(f"{_KINDS[kind][1]}.delta", delta=text)

    def _close(self, status: str) -> None:
        item = self._items[-1]
        item.status, done = status, f"{_KINDS[item.type][1]}.done"
        if item.call:
            self._emit_within(done, name=item.call["name"], arguments=item.text)
        else:
            self._emit_within(done, text=item.text)
            self._emit_within("content_part.done", part=item.part())
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item.shown())

    def _emit_within(self, name: str, /, **fields: Any) -> None:
        """An event about the last item's text."""
        item = self._items[-1]
        fields |= {} if item.call else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        self._emit(name, item_id=item.id, output_index=len(self._items) - 1, **fields)

    def _emit(self, name: str, /, **fields: Any) -> None:
        content = {"type": f"response.{name}", "sequence_number": self._events} | fields
        self._unsent.append(f"event: response.{name}\n".encode() + event(content))
        self._events += 1

    def _taken(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)

    def _response(self) -> Json:
        return self._head | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.shown() for item in self._items],
            "usage": None if self._status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        usage, thoughts = self.usage, "".join(item.text for item in self._items if item.type == "reasoning")
        # Counted from the text, since one token may hold the end of the reasoning and the start of the answer.
        reasoning = min(len(self._tokenizer.encode(thoughts, add_special_tokens=False)), usage.output_tokens)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
