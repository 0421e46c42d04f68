"""Text from tokens that arrive one by one."""

import re
from collections.abc import Sequence

from pipeline.models.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TextStream:
    """Gives out only text that no later token can change, and that cannot turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # How a token is decoded depends on those just before it, so a few that are settled stay in view.
        self._window: list[int] = []
        self._settled, self._settled_text = 0, ""
        self._in_bytes = False
        self._held = ""
        self.given = 0  # characters so far

    def add(self, tokens: Sequence[int]) -> str:
        text = self._held + "".join(map(self._decode, tokens))
        safe = len(text) - max((_overlap(text, stop) for stop in self._stops), default=0)
        self._held = text[safe:]
        self.given += safe
        return text[:safe]

    def _decode(self, token: int) -> str:
        self._window.append(token)
        # One bad byte makes some decoders replace a whole run of byte tokens, the good ones before it too.
        if _BYTE_TOKEN.fullmatch(self._tokenizer.token(token)):
            self._in_bytes = True
            return ""
        if self._in_bytes and not self._tokenizer.decode([token, token]):  # a special token does not end the run
            return ""
        self._in_bytes = False
        text = self._tokenizer.decode(self._window)
        if text.endswith("\ufffd"):
            return ""
        new = text[len(self._settled_text) :]
        if new.strip():  # decoders drop spaces at the start, so a window never begins with those alone
            del self._window[: self._settled]
            text = self._tokenizer.decode(self._window)
        self._settled, self._settled_text = len(self._window), text
        return new


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of the text that the stop string begins with."""
    return next((length for length in range(min(len(text), len(stop)), 0, -1) if text.endswith(stop[:length])), 0)
