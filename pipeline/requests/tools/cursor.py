"""Reads a text that is still being streamed.

Each method is a generator that pauses until enough text has arrived to decide, and is called with `yield from`. A
parser built on them reads like a parser of a whole text, and its result cannot depend on how the text was chunked.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Pausable = Generator[None, None, T]  # a generator that yields to wait for more text, and then returns a T
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_EVERYTHING = re.compile(r"(?s).*")
_STRING_CHARS = re.compile(r'[^"\\]*')
_SCALAR_CHARS = re.compile(r"[\w.+-]*")
_JSON_FILLER = re.compile(r'[^"{}\[\]<]*')  # JSON has no < outside its strings, but a closing marker does


def discard(text: str) -> None:
    """Does nothing. Pass this as `emit` to skip text."""


class StreamCursor:
    """A position in a growing text. Methods pass the text that they consume to `emit`, as soon as it arrives."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False  # no more text will arrive

    def peek(self) -> Pausable[str]:
        """Returns the next character without consuming it, or "" at the end of the stream."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.text[self.position : self.position + 1]

    def take(self, *markers: str) -> Pausable[str]:
        """Consumes and returns the longest of the markers that comes next, or returns "" if none does."""
        longest = max(map(len, markers), default=0)
        while True:
            ahead = self.text[self.position : self.position + longest]
            may_become_marker = any(marker != ahead and marker.startswith(ahead) for marker in markers)
            if self.has_ended or not may_become_marker:
                found = max(filter(ahead.startswith, markers), key=len, default="")
                self.position += len(found)
                return found
            yield

    def take_while(self, chars: re.Pattern[str], emit: Emit = discard) -> Pausable[str]:
        """Consumes the characters that match `chars`. Returns the character after them, or "" at the end."""
        while next_char := (yield from self.peek()):
            match = chars.match(self.text, self.position)
            if not (match and match[0]):
                break
            self.position = match.end()
            emit(match[0])
        return next_char

    def skip_space(self) -> Pausable[str]:
        """Consumes whitespace. Returns the character after it, or "" at the end."""
        return self.take_while(_SPACE)

    def take_after_space(self, *markers: str) -> Pausable[str]:
        """Consumes whitespace and then a marker, and returns the marker. If none follows, nothing is consumed."""
        start = self.position
        yield from self.skip_space()
        found = yield from self.take(*markers)
        if not found:
            self.position = start
        return found

    def take_until(self, markers: Sequence[str], emit: Emit) -> Pausable[str]:
        """Emits the text before the first marker, then consumes and returns that marker.

        If no marker comes, emits all the rest of the stream and returns "".
        """
        ordinary_chars = _EVERYTHING
        if markers:
            first_chars = "".join(sorted({marker[0] for marker in markers}))
            ordinary_chars = re.compile(f"[^{re.escape(first_chars)}]*")

        while (yield from self.take_while(ordinary_chars, emit)):
            found = yield from self.take(*markers)
            if found:
                return found
            self._take_char(emit)
        return ""

    def take_json_value(self, emit: Emit) -> Pausable[bool]:
        """Consumes one JSON value, without validating it. Returns whether the value was complete."""
        char = yield from self.peek()
        if char not in ('"', "{", "["):
            next_char = yield from self.take_while(_SCALAR_CHARS, emit)
            return bool(next_char)

        depth = 0
        while char not in ("", "<"):
            self._take_char(emit)
            if char in "{[":
                depth += 1
            elif char in "}]":
                depth -= 1
            elif not (yield from self._take_rest_of_string(emit)):
                return False
            if depth == 0:
                return True
            char = yield from self.take_while(_JSON_FILLER, emit)
        return False

    def _take_rest_of_string(self, emit: Emit) -> Pausable[bool]:
        """Consumes a JSON string after its opening quote. Returns whether its closing quote came."""
        while char := (yield from self.take_while(_STRING_CHARS, emit)):
            self._take_char(emit)
            if char == '"':
                return True
            if (yield from self.peek()):  # the character that the backslash escapes
                self._take_char(emit)
        return False

    def _take_char(self, emit: Emit) -> None:
        emit(self.text[self.position])
        self.position += 1
