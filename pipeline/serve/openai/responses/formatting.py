"""Formats an answer as the output items of /v1/responses, and as the events that build those items."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.requests.tools.assistant import AssistantTurn
from pipeline.requests.tools.events import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart
from pipeline.requests.tools.offer import new_call_id
from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.openai.errors import ErrorInfo
from pipeline.serve.openai.formatting import OutputFormatter, ServedModel, encode_event, random_id
from pipeline.serve.openai.protocol import Json
from pipeline.serve.openai.responses.request import ResponseBody

# By the type of an output item: the prefix of its id, and the name that events give its text.
_ID_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_"}
_TEXT_NAMES = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


@dataclass
class _OutputItem:
    """An entry of the response's `output`: reasoning, a message, or a function call."""

    type: str
    id: str
    call_fields: Json  # the id and name of a function call; empty for the other types
    status: str = "in_progress"
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    def content_part(self) -> Json:
        """Returns the one content part of a message or of reasoning."""
        part: Json = {"type": _TEXT_NAMES[self.type], "text": self.text}
        if self.type == "message":
            part["annotations"] = []
            part["logprobs"] = []
        return part

    def to_json(self) -> Json:
        """Returns the item as the API shows it. A message or reasoning shows no content until it is done."""
        item: Json = {"id": self.id, "type": self.type, "status": self.status}
        if self.call_fields:
            return item | self.call_fields | {"arguments": self.text}

        if self.type == "message":
            item["role"] = "assistant"
        else:
            item["summary"] = []
        item["content"] = [] if self.status == "in_progress" else [self.content_part()]
        return item


class ResponseFormatter(OutputFormatter):
    """Builds the output items and their events. A response that is not streamed is built the same way."""

    def __init__(self, body: ResponseBody, model: ServedModel, turn: AssistantTurn) -> None:
        super().__init__(len(turn.request.token_ids))
        self._parser = turn.new_parser()
        self._tokenizer = model.engine.preprocessor.tokenizer
        self._tools = {tool.name: tool for tool in turn.tools}
        self._status = "in_progress"
        self._items: list[_OutputItem] = []
        self._pending_events: list[bytes] = []
        self._sequence_number = 0
        self._header = {
            "id": random_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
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

    def format_response(self, outputs: Sequence[SequenceOutput]) -> Json:
        (output,) = outputs
        self._add_output(output)
        return self._response_so_far()

    def format_stream_start(self) -> bytes:
        self._emit("created", response=self._response_so_far())
        self._emit("in_progress", response=self._response_so_far())
        return self._take_events()

    def format_stream_output(self, output: SequenceOutput) -> bytes:
        self._add_output(output)
        return self._take_events()

    def format_stream_end(self) -> bytes:
        self._emit(self._status, response=self._response_so_far())
        return self._take_events()

    def format_stream_error(self, error: ErrorInfo) -> bytes:
        self._status = "failed"
        response = self._response_so_far()
        response["error"] = {"code": error.code, "message": error.message}
        self._emit("failed", response=response)
        return self._take_events()

    def _add_output(self, output: SequenceOutput) -> None:
        """Counts an output's tokens, parses its text into the items, and queues their events.

        If the sequence has finished, this also sets the response's status and closes the last item.
        """
        self._add_to_usage(output)
        for event in self._parser.read(output.text, output.finish_reason):
            self._add_parser_event(event)

        if output.finish_reason:
            self._status = "completed" if output.finish_reason == "stop" else "incomplete"
            if not self._items:
                self._open_item("message")
            self._close_item(self._status)

    def _add_parser_event(self, event: OutputEvent) -> None:
        """Starts a function call, or appends text to the item of the event's type."""
        match event:
            case ToolCallStart():
                self._open_item("function_call", call_id=new_call_id(), **self._function_name_fields(event.name))
            case ArgumentsDelta():
                self._append_text("function_call", event.text)
            case ReasoningDelta():
                self._append_text("reasoning", event.text)
            case ContentDelta():
                self._append_text("message", event.text)

    def _function_name_fields(self, name: str) -> dict[str, str]:
        """Returns the `name` of the function that the model called, with its `namespace` if it has one."""
        tool = self._tools.get(name)
        if tool and tool.namespace:
            return {"name": tool.short_name, "namespace": tool.namespace}
        return {"name": name}

    def _open_item(self, item_type: str, **call_fields: str) -> None:
        """Closes the current item, if there is one, and starts a new item."""
        if self._items:
            self._close_item("completed")

        item = _OutputItem(item_type, random_id(_ID_PREFIXES[item_type]), call_fields)
        self._items.append(item)
        self._emit("output_item.added", output_index=len(self._items) - 1, item=item.to_json())
        if not call_fields:
            self._emit_for_item("content_part.added", part=item.content_part())

    def _append_text(self, item_type: str, text: str) -> None:
        """Appends text to the current item, after starting a new item if the current one has another type."""
        if not self._items or self._items[-1].type != item_type:
            self._open_item(item_type)
        self._items[-1].deltas.append(text)
        self._emit_for_item(f"{_TEXT_NAMES[item_type]}.delta", delta=text)

    def _close_item(self, status: str) -> None:
        """Gives the current item its final status, and emits its `done` events."""
        item = self._items[-1]
        item.status = status
        text_done = f"{_TEXT_NAMES[item.type]}.done"
        if item.call_fields:
            self._emit_for_item(text_done, name=item.call_fields["name"], arguments=item.text)
        else:
            self._emit_for_item(text_done, text=item.text)
            self._emit_for_item("content_part.done", part=item.content_part())
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item.to_json())

    def _emit_for_item(self, event_name: str, /, **fields: Any) -> None:
        """Queues an event about the text of the current item."""
        item = self._items[-1]
        if not item.call_fields:
            fields["content_index"] = 0
        if event_name.startswith("output_text"):
            fields["logprobs"] = []
        self._emit(event_name, item_id=item.id, output_index=len(self._items) - 1, **fields)

    def _emit(self, event_name: str, /, **fields: Any) -> None:
        """Queues the event `response.EVENT_NAME`, with the next sequence number."""
        content = {"type": f"response.{event_name}", "sequence_number": self._sequence_number} | fields
        self._pending_events.append(f"event: response.{event_name}\n".encode() + encode_event(content))
        self._sequence_number += 1

    def _take_events(self) -> bytes:
        """Returns the queued events, and empties the queue."""
        events = b"".join(self._pending_events)
        self._pending_events.clear()
        return events

    def _response_so_far(self) -> Json:
        """Returns the `response` object in its present state."""
        response = self._header | {
            "status": self._status,
            "error": None,
            "incomplete_details": None,
            "output": [item.to_json() for item in self._items],
            "usage": None,
        }
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._status != "in_progress":
            response["usage"] = self._format_usage()
        return response

    def _format_usage(self) -> Json:
        """Returns the response's `usage` object."""
        usage = self.usage
        # Counted from the text, since one token may hold both the end of the reasoning and the start of the answer.
        reasoning = "".join(item.text for item in self._items if item.type == "reasoning")
        reasoning_tokens = min(len(self._tokenizer.encode(reasoning, add_special_tokens=False)), usage.output_tokens)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
