"""From an answer's text, as it arrives and with its markers, to content, reasoning and calls."""

import json
import re
from dataclasses import replace

from pipeline.requests.tools.cursor import Cursor, Emit, Reading
from pipeline.requests.tools.events import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart
from pipeline.requests.tools.formats import CHANNELS, HERMES, LLAMA, MISTRAL_LIST, PYTHON_TAG, Expected
from pipeline.spec.work import FinishReason

_NAME = re.compile(r"[\w.-]*")
_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")
_CALL_OPENING = r"\s*(?:[{\[]|[\w.-]+\[)"  # after a marker: JSON, or a name and then [ARGS]
_ARGUMENTS = ("arguments", "parameters")


class OutputParser:
    """What turns out to be no call stays content. Space beside a marker belongs to the marker."""

    def __init__(self, expected: Expected) -> None:
        self._expected, self._cursor = expected, Cursor()
        self._events: list[OutputEvent] = []
        self._calls = 0
        self._reading = self._channels() if expected.thinking == CHANNELS else self._answer()
        self._cut = False
        self.plain_text_from: int | None = None  # where the plain text began, while that is what is being read
        self.has_complete_call = False  # there is a call, and the last one is whole

    def feed(self, text: str) -> list[OutputEvent]:
        self._cursor.text += text
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def finish(self, *, cut: bool = False) -> list[OutputEvent]:
        """Returns what was held back. `cut` says that the length limit ended the answer, and not the model."""
        self._cursor.ended, self._cut = True, cut
        return self.feed("")

    def read(self, text: str, finish_reason: FinishReason | None) -> list[OutputEvent]:
        """Returns the events of one piece of an answer. Only the last piece has a finish reason."""
        events = self.feed(text)
        if finish_reason:
            events += self.finish(cut=finish_reason == "length")
        return events

    def _answer(self) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        marker = expected.calls.marker if expected.calls else ""
        if (thinking := expected.thinking) and (
            expected.mid_thought or (yield from cursor.take_after_space(thinking.opening))
        ):
            yield from self._thought(thinking.closing, marker)
        if expected.calls == LLAMA:
            yield from self._bare_calls()
        if expected.json_content and not (marker and (yield from cursor.take_after_space(marker))):
            yield from cursor.until((), self._content)
            return
        found, space = (marker, "") if expected.json_content else (yield from self._plain_text(marker))
        while found:
            start, calls = cursor.at, self._calls
            yield from self._marked_calls()
            if self._calls == calls:
                cursor.at = start
                self._content(space + self._visible(marker))
            else:
                yield from cursor.skip_space()
            found, space = yield from self._plain_text(marker)
        self._content(space)

    def _channels(self) -> Reading[None]:
        """gpt-oss writes messages, each with a header that names its channel and, for a call, its recipient."""
        cursor = self._cursor
        while (yield from cursor.peek()):
            start, header = cursor.at, list[str]()
            if (yield from cursor.take_after_space("<|start|>", "<|channel|>", "to=")):
                cursor.at = start
                yield from cursor.until(["<|message|>"], header.append)
            if self._expected.calls and (recipient := _RECIPIENT.search("".join(header))):
                yield from self._named_call(recipient[1])
                yield from cursor.until([CHANNELS.closing], len)
            elif "<|channel|>analysis" in "".join(header):
                yield from self._thought(CHANNELS.closing)
            elif self._expected.json_content:
                yield from cursor.until((), self._content)
            else:
                self._content((yield from self._plain_text(CHANNELS.closing))[1])

    def _thought(self, closing: str, call_marker: str = "") -> Reading[None]:
        """Reasoning ends at its closing marker or, if the model never writes that, at its first call."""
        cursor, call_at = self._cursor, None
        yield from cursor.skip_space()
        while True:
            found, space = yield from self._text(self._reasoning, closing, call_marker)
            if found in ("", closing):
                break
            marker_at = cursor.at - len(found)
            if call_at is None:
                call_at = yield from self._call_in_unclosed_thought(closing, found)
            if marker_at == call_at:
                cursor.at = marker_at
                return
            self._reasoning(space + self._visible(found))
        yield from cursor.skip_space()

    def _call_in_unclosed_thought(self, closing: str, marker: str) -> Reading[int]:
        """Returns where the first call begins, or -1. A call in reasoning that is closed or cut is only a draft."""
        cursor, start = self._cursor, self._cursor.at
        closed = yield from cursor.until([closing], len)
        cursor.at = start
        call = re.compile(re.escape(marker) + _CALL_OPENING).search(cursor.text, start - len(marker))
        if closed or self._cut or not call:
            return -1
        rest = OutputParser(self._expected._replace(thinking=None, mid_thought=False))
        rest.feed(cursor.text[call.start() :])
        rest.finish()
        return call.start() if rest.has_complete_call else -1

    def _visible(self, marker: str) -> str:
        return "" if marker in self._expected.hidden else marker

    def _plain_text(self, marker: str) -> Reading[tuple[str, str]]:
        self.plain_text_from = self._cursor.at
        ending = yield from self._text(self._content, marker)
        self.plain_text_from = None
        return ending

    def _text(self, emit: Emit, *markers: str) -> Reading[tuple[str, str]]:
        """Up to one of the markers. Returns that, if it came, and the space at the end, which is not emitted."""
        space, ends = "", list(filter(None, markers))

        def emit_to_last_word(text: str) -> None:
            nonlocal space
            text = space + text
            words = text.rstrip() if ends else text
            space = text[len(words) :]
            emit(words)

        sought = [*ends, *self._expected.hidden]
        while (found := (yield from self._cursor.until(sought, emit_to_last_word))) not in ("", *ends):
            pass
        return found, space

    def _bare_calls(self) -> Reading[None]:
        cursor = self._cursor
        while True:
            start, calls = cursor.at, self._calls
            yield from cursor.take_after_space(";" if calls else PYTHON_TAG)
            yield from self._object_call()
            if self._calls == calls:
                cursor.at = start
                return

    def _marked_calls(self) -> Reading[None]:
        cursor = self._cursor
        if self._expected.calls == HERMES:
            yield from self._object_call()
            yield from cursor.take_after_space("</tool_call>")
        elif self._expected.calls == MISTRAL_LIST:
            more = yield from cursor.take_after_space("[")
            while more in ("[", ","):
                yield from self._object_call()
                more = yield from cursor.take_after_space(",", "]")
        else:
            name: list[str] = []
            yield from cursor.skip_space()
            yield from cursor.run(_NAME, name.append)
            if (yield from cursor.take("[CALL_ID]")):
                yield from cursor.run(_NAME)
            if name and (yield from cursor.take("[ARGS]")):
                yield from self._named_call("".join(name))

    def _object_call(self) -> Reading[None]:
        """An object with the name and the arguments, in either order. With no marker, it must be nothing else."""
        cursor, bare = self._cursor, self._expected.calls == LLAMA
        name, early, begun = None, None, False
        more = yield from cursor.take_after_space("{")
        while more in ("{", ","):
            key = _string((yield from self._value()))
            if not (key and (yield from cursor.take_after_space(":"))):
                return
            if key in _ARGUMENTS and name and not begun:
                yield from self._named_call(name)
                begun = True
            elif bare and not begun and key not in ("type", "name", *_ARGUMENTS):
                return
            elif key == "name":
                name = _string((yield from self._value()))
                if bare and name not in self._expected.names:
                    return
            else:
                value = yield from self._value()
                early = value if key in _ARGUMENTS else early
            more = yield from cursor.take_after_space(",", "}")
        if name and not begun and more and (early or not bare):
            self._begin(name)(_string(early or "") or early or "{}")
            self.has_complete_call = True

    def _named_call(self, name: str) -> Reading[None]:
        emit = self._begin(name)
        if (yield from self._cursor.skip_space()) == "{":
            whole = yield from self._cursor.json_value(emit)
        else:  # some models put the object in a string, as the protocol does, or write null for none
            whole = bool(value := (yield from self._value()))
            emit("{}" if value == "null" else _string(value) or value)
        self.has_complete_call = whole or self._is_spare

    def _value(self) -> Reading[str]:
        """Its JSON, or nothing if it is not whole."""
        pieces: list[str] = []
        yield from self._cursor.skip_space()
        return "".join(pieces) if (yield from self._cursor.json_value(pieces.append)) else ""

    @property
    def _is_spare(self) -> bool:
        """Whether the last call is left out, since only one was allowed."""
        return self._calls > 1 and not self._expected.parallel

    def _begin(self, name: str) -> Emit:
        """Returns where the call's arguments go."""
        index, self._calls = self._calls, self._calls + 1
        if self._is_spare:
            return len
        self._events.append(ToolCallStart(index, name))
        return lambda text: self._emit(ArgumentsDelta(index, text))

    def _content(self, text: str) -> None:
        self._emit(ContentDelta(text))

    def _reasoning(self, text: str) -> None:
        self._emit(ReasoningDelta(text))

    def _emit(self, event: ContentDelta | ReasoningDelta | ArgumentsDelta) -> None:
        if self._events and isinstance(last := self._events[-1], type(event)):
            self._events[-1] = replace(event, text=last.text + event.text)
        elif event.text:
            self._events.append(event)


def _string(value: str) -> str | None:
    """What a JSON string says."""
    try:
        text: str | None = json.loads(value, strict=False) if value.startswith('"') else None
        return text and text.encode().decode()  # an escape can spell half a surrogate pair
    except ValueError:
        return None
