"""From an answer's text, as it arrives and with its markers, to content, reasoning and calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from pipeline.requests.tools.cursor import Cursor, Emit, Reading
from pipeline.requests.tools.events import Arguments, CallStart, Content, Event, Reasoning
from pipeline.requests.tools.formats import CHANNELS, HERMES, LLAMA, MISTRAL_LIST, PYTHON_TAG, Expected

_NAME = re.compile(r"[\w.-]*")
_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")
_ARGUMENTS = ("arguments", "parameters")


class Parser:
    """What turns out to be no call stays content. Space beside a marker belongs to the marker."""

    def __init__(self, expected: Expected) -> None:
        self._expected, self._cursor = expected, Cursor()
        self._events: list[Event] = []
        self._calls = 0
        self._reading = self._channels() if expected.thinking == CHANNELS else self._answer()
        self.called = False  # there is a call, and the last one is whole

    def feed(self, text: str) -> list[Event]:
        self._cursor.text += text
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        """What was held back."""
        self._cursor.ended = True
        return self.feed("")

    def _answer(self) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        if (thinking := expected.thinking) and (
            expected.mid_thought or (yield from cursor.take_after_space(thinking.opening))
        ):
            yield from self._thought(thinking.closing)
        if expected.calls == LLAMA:
            yield from self._bare_calls()
        marker = expected.calls.marker if expected.calls else ""
        if expected.json_content and not (marker and (yield from cursor.take_after_space(marker))):
            yield from cursor.until((), self._content)
            return
        found, space = (marker, "") if expected.json_content else (yield from self._text(marker, self._content))
        while found:
            start, calls = cursor.at, self._calls
            yield from self._marked_calls()
            if self._calls == calls:
                cursor.at = start
                self._content(space + marker * (marker not in expected.hidden))
            else:
                yield from cursor.skip_space()
            found, space = yield from self._text(marker, self._content)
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
                self._content((yield from self._text(CHANNELS.closing, self._content))[1])

    def _thought(self, closing: str) -> Reading[None]:
        yield from self._cursor.skip_space()
        yield from self._text(closing, lambda text: self._emit(Reasoning(text)))
        yield from self._cursor.skip_space()

    def _text(self, marker: str, emit: Emit) -> Reading[tuple[str, str]]:
        """Up to the marker. Returns that, if it came, and the space at the end, which is not emitted."""
        space = ""

        def emit_to_last_word(text: str) -> None:
            nonlocal space
            text = space + text
            words = text.rstrip() if marker else text
            space = text[len(words) :]
            emit(words)

        markers: Sequence[str] = [*filter(None, [marker]), *self._expected.hidden]
        while (found := (yield from self._cursor.until(markers, emit_to_last_word))) not in ("", marker):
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
            self.called = True

    def _named_call(self, name: str) -> Reading[None]:
        emit = self._begin(name)
        if (yield from self._cursor.skip_space()) == "{":
            whole = yield from self._cursor.json_value(emit)
        else:  # some models put the object in a string, as the protocol does, or write null for none
            whole = bool(value := (yield from self._value()))
            emit("{}" if value == "null" else _string(value) or value)
        self.called = whole or self._is_spare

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
        self._events.append(CallStart(index, name))
        return lambda text: self._emit(Arguments(index, text))

    def _content(self, text: str) -> None:
        self._emit(Content(text))

    def _emit(self, event: Content | Reasoning | Arguments) -> None:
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
