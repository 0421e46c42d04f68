"""An answer's text. What a decoder makes of a token depends on the tokens before it, and a prompt's are among those."""

import re
from collections.abc import Sequence
from itertools import islice

from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import GenerateRequest
from pipeline.text import common_prefix_len

_BROKEN = "\ufffd"  # what decoders make of part of a character
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CHARACTER = 4  # the most tokens that one takes


class Detokenizer:
    """Gives the text that tokens add to a prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), *, skip_special: bool = True) -> None:
        self.tokenizer, self._skip_special = tokenizer, skip_special
        self.context = self.tail(prompt, _CHARACTER)

    @staticmethod
    def of(request: GenerateRequest, tokenizer: Tokenizer, *, keep_special: bool = False) -> "Detokenizer":
        prompt = request.token_ids if request.continues_text else ()
        return Detokenizer(tokenizer, prompt, skip_special=request.generation.skip_special_tokens and not keep_special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special=self._skip_special)

    def added_text(self, tokens: Sequence[int]) -> str:
        return self.split_texts(self.context, tokens)[1]

    def split_texts(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, str]:
        """The text of both, cut where the answer begins. A character that the answer completes is the answer's."""
        whole = self.decode([*prompt, *tokens])
        start = common_prefix_len(before := self.decode(prompt), whole)
        if before.endswith(_BROKEN):  # some decoders then spoil the whole characters before it too
            start = max(start, *(common_prefix_len(self.decode(prompt[:-n]), whole) for n in range(1, _CHARACTER)))
        return whole[:start], whole[start:]

    def tail(self, tokens: Sequence[int], length: int) -> list[int]:
        """At least this many of the last tokens that have text, from a place where decoding can begin afresh."""
        hidden = self.tokenizer.hidden_ids if self._skip_special else ()
        backwards = (token for token in reversed(tokens) if token not in hidden)
        tail: list[int] = []
        while more := list(islice(backwards, max(length, len(tail)))):
            tail = more[::-1] + tail
            if (text := self.decode(tail)).strip() and not text.startswith(_BROKEN):
                break
        return tail


class TextStream:
    """Gives out only text that no later token can change, and that cannot turn out to begin a stop string."""

    def __init__(self, decoder: Detokenizer, stops: Sequence[str] = ()) -> None:
        self._decoder, self._stops = decoder, stops
        # A few tokens that are settled stay in view. Until there are some, the prompt's stand in.
        self._window: list[int] = []
        self._text_of = decoder.added_text
        self._settled, self._settled_text = 0, ""
        self._in_bytes = False
        self._held = ""
        self.num_chars_sent = 0  # characters so far

    def add(self, tokens: Sequence[int]) -> str:
        text = self._held + "".join(map(self._decode, tokens))
        safe = len(text)
        if self._stops:
            safe -= max(_overlap(text, stop) for stop in self._stops)
        self._held = text[safe:]
        self.num_chars_sent += safe
        return text[:safe]

    def _decode(self, token: int) -> str:
        self._window.append(token)
        # One bad byte makes some decoders replace a whole run of byte tokens, the good ones before it too.
        if _BYTE_TOKEN.fullmatch(self._decoder.tokenizer.token(token)):
            self._in_bytes = True
            return ""
        if self._in_bytes and not self._decoder.decode([token, token]):  # a token that is left out does not end the run
            return ""
        self._in_bytes = False
        text = self._text_of(self._window)
        if text.endswith(_BROKEN):
            return ""
        new = text[len(self._settled_text) :]
        if new.strip():  # decoders drop spaces at the start, so a window never begins with those alone
            del self._window[: self._settled]
            self._text_of = self._decoder.decode
            text = self._text_of(self._window)
        self._settled, self._settled_text = len(self._window), text
        return new


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of the text that the stop string begins with."""
    return next((length for length in range(min(len(text), len(stop)), 0, -1) if text.endswith(stop[:length])), 0)
