"""Reads a text that is still arriving.

Each method is a generator that pauses until enough has come to decide. So what is built on them reads as a parser of
a whole text would, and its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN = re.compile(r'[^"{}\[\]<]*')  # no JSON has a < outside its strings, but a closing marker does


class Cursor:
    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, *markers: str) -> Reading[str]:
        """Whichever of them comes next, if any."""
        longest = max(map(len, markers), default=0)
        while True:
            rest = self.text[self.at : self.at + longest]
            if self.ended or not any(marker != rest and marker.startswith(rest) for marker in markers):
                found = max(filter(rest.startswith, markers), key=len, default="")
                self.at += len(found)
                return found
            yield

    def run(self, characters: re.Pattern[str], emit: Emit = len) -> Reading[str]:
        """Passes over these characters. Returns the one that follows."""
        while following := (yield from self.peek()):
            if not ((match := characters.match(self.text, self.at)) and match[0]):
                break
            self.at = match.end()
            emit(match[0])
        return following

    def skip_space(self) -> Reading[str]:
        return self.run(_SPACE)

    def take_after_space(self, *markers: str) -> Reading[str]:
        """The space is taken only with a marker."""
        start = self.at
        yield from self.skip_space()
        if not (found := (yield from self.take(*markers))):
            self.at = start
        return found

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """Emits the text before the first of them, which it takes and returns; or else all the text."""
        plain = re.compile(
            f"[^{re.escape(''.join(sorted({marker[0] for marker in markers})))}]*" if markers else "(?s).*"
        )
        while (yield from self.run(plain, emit)):
            if found := (yield from self.take(*markers)):
                return found
            self._step(emit)
        return ""

    def json_value(self, emit: Emit) -> Reading[bool]:
        """Emits one value's characters. Returns whether it was whole."""
        if (character := (yield from self.peek())) not in ('"', "{", "["):
            return bool((yield from self.run(_SCALAR, emit)))
        depth = 0
        while character not in ("", "<"):
            self._step(emit)
            depth += (character in "{[") - (character in "}]")
            if character == '"' and not (yield from self._rest_of_string(emit)):
                return False
            if not depth:
                return True
            character = yield from self.run(_BETWEEN, emit)
        return False

    def _rest_of_string(self, emit: Emit) -> Reading[bool]:
        while character := (yield from self.run(_IN_STRING, emit)):
            self._step(emit)
            if character == '"':
                return True
            if (yield from self.peek()):  # what the backslash escapes
                self._step(emit)
        return False

    def _step(self, emit: Emit) -> None:
        emit(self.text[self.at])
        self.at += 1
