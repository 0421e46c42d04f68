"""Parses a model's output, as it is streamed and with its markers, into content, reasoning and tool calls."""

import json
import re
from dataclasses import replace

from pipeline.requests.tools.cursor import Emit, Pausable, StreamCursor, discard
from pipeline.requests.tools.events import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart
from pipeline.requests.tools.formats import HARMONY_CHANNELS, HERMES, LLAMA, MISTRAL_LIST, PYTHON_TAG, OutputFormat
from pipeline.spec.work import FinishReason

_NAME_CHARS = re.compile(r"[\w.-]*")
_HARMONY_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")
_CALL_OPENING = r"\s*(?:[{\[]|[\w.-]+\[)"  # what follows a call's marker: JSON, or a name and then [ARGS]
_ARGUMENTS_KEYS = ("arguments", "parameters")
_NO_CALL = -1  # a position at which no marker can be


class OutputParser:
    """An incremental parser for one output.

    Text that turns out not to be a tool call stays content. Whitespace beside a marker is dropped with the marker.
    The `_parse` methods are generators that pause until more text arrives, as the cursor's methods are.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self.plain_text_start: int | None = None  # where the current plain text began; None outside plain text
        self.has_complete_call = False  # there is a tool call, and the last one is complete
        self._format = output_format
        self._cursor = StreamCursor()
        self._events: list[OutputEvent] = []
        self._num_calls = 0
        self._is_truncated = False
        if output_format.reasoning == HARMONY_CHANNELS:
            self._parsing = self._parse_harmony_messages()
        else:
            self._parsing = self._parse_output()

    def feed(self, text: str) -> list[OutputEvent]:
        """Adds text to the output, and returns the new events that no later text can change."""
        self._cursor.text += text
        next(self._parsing, None)
        events = self._events
        self._events = []
        return events

    def finish(self, *, is_truncated: bool = False) -> list[OutputEvent]:
        """Ends the output, and returns the events that were held back. `is_truncated` means a length limit ended it."""
        self._cursor.has_ended = True
        self._is_truncated = is_truncated
        return self.feed("")

    def read(self, text: str, finish_reason: FinishReason | None) -> list[OutputEvent]:
        """Returns the events for one chunk of the output. A finish reason marks the last chunk."""
        events = self.feed(text)
        if finish_reason:
            events += self.finish(is_truncated=finish_reason == "length")
        return events

    def _parse_output(self) -> Pausable[None]:
        """Parses an output in any format but gpt-oss's: optional reasoning, and then content and tool calls."""
        cursor = self._cursor
        reasoning = self._format.reasoning
        call_marker = self._format.tool_calls.marker if self._format.tool_calls else ""
        if reasoning and (self._format.starts_in_reasoning or (yield from cursor.take_after_space(reasoning.opening))):
            yield from self._parse_reasoning(reasoning.closing, call_marker)
        if self._format.tool_calls == LLAMA:
            yield from self._parse_unmarked_calls()

        space = ""
        if not self._format.has_structured_content:
            found, space = yield from self._parse_plain_text(call_marker)
        elif call_marker and (yield from cursor.take_after_space(call_marker)):
            found = call_marker
        else:
            yield from cursor.take_until((), self._emit_content)
            return

        while found:
            start = cursor.position
            calls_before = self._num_calls
            yield from self._parse_marked_calls()
            if self._num_calls == calls_before:  # the marker was only text
                cursor.position = start
                self._emit_content(space + self._marker_as_text(call_marker))
            else:
                yield from cursor.skip_space()
            found, space = yield from self._parse_plain_text(call_marker)
        self._emit_content(space)

    def _parse_harmony_messages(self) -> Pausable[None]:
        """Parses gpt-oss's output: messages whose headers name a channel and, for a tool call, a recipient."""
        cursor = self._cursor
        end_marker = HARMONY_CHANNELS.closing
        while (yield from cursor.peek()):
            header = yield from self._parse_harmony_header()
            recipient = _HARMONY_RECIPIENT.search(header)
            if self._format.tool_calls and recipient:
                yield from self._parse_arguments(recipient[1])
                yield from cursor.take_until([end_marker], discard)
            elif "<|channel|>analysis" in header:
                yield from self._parse_reasoning(end_marker)
            elif self._format.has_structured_content:
                yield from cursor.take_until((), self._emit_content)
            else:
                _, space = yield from self._parse_plain_text(end_marker)
                self._emit_content(space)

    def _parse_harmony_header(self) -> Pausable[str]:
        """Consumes and returns the header of a gpt-oss message, or returns "" if no header comes next."""
        cursor = self._cursor
        start = cursor.position
        pieces: list[str] = []
        if (yield from cursor.take_after_space("<|start|>", "<|channel|>", "to=")):
            cursor.position = start
            yield from cursor.take_until(["<|message|>"], pieces.append)
        return "".join(pieces)

    def _parse_reasoning(self, closing: str, call_marker: str = "") -> Pausable[None]:
        """Parses reasoning up to its closing marker or, if the model never writes that, up to its first tool call."""
        cursor = self._cursor
        call_position = None
        yield from cursor.skip_space()
        while True:
            found, space = yield from self._parse_text(self._emit_reasoning, closing, call_marker)
            if found in ("", closing):
                break

            marker_position = cursor.position - len(found)
            if call_position is None:
                call_position = yield from self._find_call_in_unclosed_reasoning(closing, call_marker)
            if marker_position == call_position:
                cursor.position = marker_position
                return
            self._emit_reasoning(space + self._marker_as_text(call_marker))
        yield from cursor.skip_space()

    def _find_call_in_unclosed_reasoning(self, closing: str, call_marker: str) -> Pausable[int]:
        """Returns the position of the tool call that ends the reasoning, or _NO_CALL. Consumes nothing.

        A call inside reasoning that is later closed, or that is truncated, is only a draft and does not count.
        """
        cursor = self._cursor
        start = cursor.position
        is_closed = yield from cursor.take_until([closing], discard)
        cursor.position = start
        call = re.compile(re.escape(call_marker) + _CALL_OPENING).search(cursor.text, start - len(call_marker))
        if is_closed or self._is_truncated or not call:
            return _NO_CALL

        trial = OutputParser(self._format._replace(reasoning=None, starts_in_reasoning=False))
        trial.feed(cursor.text[call.start() :])
        trial.finish()
        return call.start() if trial.has_complete_call else _NO_CALL

    def _parse_plain_text(self, end_marker: str) -> Pausable[tuple[str, str]]:
        """Parses content in which stop strings apply. Returns the marker and held whitespace, as `_parse_text` does."""
        self.plain_text_start = self._cursor.position
        found_and_space = yield from self._parse_text(self._emit_content, end_marker)
        self.plain_text_start = None
        return found_and_space

    def _parse_text(self, emit: Emit, *markers: str) -> Pausable[tuple[str, str]]:
        """Emits the text up to one of the markers, leaving out skipped special tokens.

        Returns the marker, or "" if none came, and the whitespace at the end of the text, which is not emitted.
        """
        end_markers = [marker for marker in markers if marker]
        held_space = ""

        def emit_and_hold_space(text: str) -> None:
            nonlocal held_space
            text = held_space + text
            emitted = text.rstrip() if end_markers else text
            held_space = text[len(emitted) :]
            emit(emitted)

        all_markers = [*end_markers, *self._format.skipped_tokens]
        while True:
            found = yield from self._cursor.take_until(all_markers, emit_and_hold_space)
            if not found or found in end_markers:
                return found, held_space

    def _parse_unmarked_calls(self) -> Pausable[None]:
        """Parses Llama 3's tool calls: JSON objects at the start of the output, separated by semicolons."""
        cursor = self._cursor
        while True:
            start = cursor.position
            calls_before = self._num_calls
            yield from cursor.take_after_space(";" if calls_before else PYTHON_TAG)
            yield from self._parse_call_object()
            if self._num_calls == calls_before:
                cursor.position = start
                return

    def _parse_marked_calls(self) -> Pausable[None]:
        """Parses the tool calls that follow one marker, in Hermes's format or either of Mistral's."""
        cursor = self._cursor
        if self._format.tool_calls == HERMES:
            yield from self._parse_call_object()
            yield from cursor.take_after_space("</tool_call>")
        elif self._format.tool_calls == MISTRAL_LIST:
            delimiter = yield from cursor.take_after_space("[")
            while delimiter in ("[", ","):
                yield from self._parse_call_object()
                delimiter = yield from cursor.take_after_space(",", "]")
        else:
            name_pieces: list[str] = []
            yield from cursor.skip_space()
            yield from cursor.take_while(_NAME_CHARS, name_pieces.append)
            if (yield from cursor.take("[CALL_ID]")):
                yield from cursor.take_while(_NAME_CHARS)
            if name_pieces and (yield from cursor.take("[ARGS]")):
                yield from self._parse_arguments("".join(name_pieces))

    def _parse_call_object(self) -> Pausable[None]:
        """Parses a JSON object that has a tool's name and arguments, in either order.

        Where no marker announces a call, the object must name an offered tool and have no other keys.
        """
        cursor = self._cursor
        is_unmarked = self._format.tool_calls == LLAMA
        name = None
        early_arguments = ""  # arguments that came before the name
        has_started_call = False

        delimiter = yield from cursor.take_after_space("{")
        while delimiter in ("{", ","):
            key = _decode_json_string((yield from self._take_value()))
            if not (key and (yield from cursor.take_after_space(":"))):
                return
            if key in _ARGUMENTS_KEYS and name and not has_started_call:
                yield from self._parse_arguments(name)
                has_started_call = True
            elif is_unmarked and not has_started_call and key not in ("type", "name", *_ARGUMENTS_KEYS):
                return
            elif key == "name":
                name = _decode_json_string((yield from self._take_value()))
                if is_unmarked and name not in self._format.tool_names:
                    return
            elif key in _ARGUMENTS_KEYS:
                early_arguments = yield from self._take_value()
            else:
                yield from self._take_value()
            delimiter = yield from cursor.take_after_space(",", "}")

        is_closed = delimiter == "}"
        if name and not has_started_call and is_closed and (early_arguments or not is_unmarked):
            emit_arguments = self._start_call(name)
            emit_arguments(_decode_json_string(early_arguments) or early_arguments or "{}")
            self.has_complete_call = True

    def _parse_arguments(self, name: str) -> Pausable[None]:
        """Starts a call to the tool `name`, streams the arguments that come next, and sets `has_complete_call`."""
        emit_arguments = self._start_call(name)
        next_char = yield from self._cursor.skip_space()
        if next_char == "{":
            is_complete = yield from self._cursor.take_json_value(emit_arguments)
        else:  # some models put the object in a string, as OpenAI's API does, or write null for no arguments
            value = yield from self._take_value()
            is_complete = bool(value)
            if value == "null":
                value = "{}"
            emit_arguments(_decode_json_string(value) or value)
        self.has_complete_call = is_complete or self._is_extra_call

    def _take_value(self) -> Pausable[str]:
        """Consumes one JSON value and returns its text, or "" if it is incomplete."""
        pieces: list[str] = []
        yield from self._cursor.skip_space()
        is_complete = yield from self._cursor.take_json_value(pieces.append)
        return "".join(pieces) if is_complete else ""

    @property
    def _is_extra_call(self) -> bool:
        """Returns whether the latest call is left out because only one call was allowed."""
        return self._num_calls > 1 and not self._format.allows_parallel_calls

    def _start_call(self, name: str) -> Emit:
        """Emits the start of a tool call, and returns the function that emits its arguments.

        A call beyond the first, where only one is allowed, is counted but emits nothing.
        """
        index = self._num_calls
        self._num_calls += 1
        if self._is_extra_call:
            return discard
        self._events.append(ToolCallStart(index, name))
        return lambda text: self._emit(ArgumentsDelta(index, text))

    def _marker_as_text(self, marker: str) -> str:
        """Returns the text for a marker that opened no call: the marker, or "" if it is a skipped special token."""
        return "" if marker in self._format.skipped_tokens else marker

    def _emit_content(self, text: str) -> None:
        self._emit(ContentDelta(text))

    def _emit_reasoning(self, text: str) -> None:
        self._emit(ReasoningDelta(text))

    def _emit(self, delta: ContentDelta | ReasoningDelta | ArgumentsDelta) -> None:
        """Queues a delta that is not empty, merging it into the previous event if that is of the same type."""
        previous = self._events[-1] if self._events else None
        if isinstance(previous, type(delta)):
            self._events[-1] = replace(delta, text=previous.text + delta.text)
        elif delta.text:
            self._events.append(delta)


def _decode_json_string(value: str) -> str | None:
    """Returns the text of a JSON string, or None if the value is not a valid JSON string."""
    if not value.startswith('"'):
        return None
    try:
        text: str = json.loads(value, strict=False)
        text.encode()  # raises if an escape spells half of a surrogate pair
    except ValueError:
        return None
    return text
