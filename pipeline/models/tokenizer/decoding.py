"""Turns an answer's tokens into text. A token's text depends on the tokens before it, the prompt's included."""

import re
from collections.abc import Sequence
from itertools import islice

from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import GenerateRequest
from pipeline.text import common_prefix_len

_REPLACEMENT_CHAR = "\ufffd"  # what decoders make of part of a character
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_MAX_TOKENS_PER_CHAR = 4


class Detokenizer:
    """Gives the text that tokens add to a prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), *, skip_special: bool = True) -> None:
        self.tokenizer = tokenizer
        self._skip_special = skip_special
        self.context = self.tail(prompt, _MAX_TOKENS_PER_CHAR)  # all of the prompt that can change the answer's text

    @staticmethod
    def of(request: GenerateRequest, tokenizer: Tokenizer, *, keep_special: bool = False) -> "Detokenizer":
        """Returns the detokenizer for a request's answer. The prompt counts only if the answer continues its text."""
        prompt = request.token_ids if request.continues_text else ()
        skip_special = request.generation.skip_special_tokens and not keep_special
        return Detokenizer(tokenizer, prompt, skip_special=skip_special)

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of these tokens on their own, without the prompt."""
        return self.tokenizer.decode(tokens, skip_special=self._skip_special)

    def added_text(self, tokens: Sequence[int]) -> str:
        """Returns the text that these tokens add to the prompt's."""
        return self.split_texts(self.context, tokens)[1]

    def split_texts(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, str]:
        """Returns the prompt's text and the answer's. A character that the answer completes belongs to the answer."""
        whole_text = self.decode([*prompt, *tokens])
        prompt_text = self.decode(prompt)
        start = common_prefix_len(prompt_text, whole_text)
        if prompt_text.endswith(_REPLACEMENT_CHAR):  # some decoders then spoil the whole characters before it too
            for num_dropped in range(1, _MAX_TOKENS_PER_CHAR):
                start = max(start, common_prefix_len(self.decode(prompt[:-num_dropped]), whole_text))
        return whole_text[:start], whole_text[start:]

    def tail(self, tokens: Sequence[int], length: int) -> list[int]:
        """Returns the last tokens, from a place where decoding can start afresh, without those that `decode` skips.

        There are at least `length` of them, unless `tokens` has too few.
        """
        hidden_ids = self.tokenizer.hidden_ids if self._skip_special else ()
        backwards = (token for token in reversed(tokens) if token not in hidden_ids)
        tail: list[int] = []
        while earlier := list(islice(backwards, max(length, len(tail)))):
            tail = earlier[::-1] + tail
            text = self.decode(tail)
            if text.strip() and not text.startswith(_REPLACEMENT_CHAR):
                break
        return tail


class TextStream:
    """Detokenizes incrementally. It holds back text that a later token may change, or that may begin a stop string."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str] = ()) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        # The window has a few tokens whose text is settled, then the new ones. At first the prompt is its context.
        self._window: list[int] = []
        self._decode_window = detokenizer.added_text
        self._num_settled = 0
        self._settled_text = ""
        self._in_byte_run = False
        self._held_text = ""
        self.num_chars_sent = 0

    def add(self, tokens: Sequence[int]) -> str:
        """Takes the next tokens, and returns the text that is now safe to send."""
        text = self._held_text + "".join(map(self._add_token, tokens))
        safe_len = len(text)
        if self._stops:
            safe_len -= max(_partial_stop_len(text, stop) for stop in self._stops)
        self._held_text = text[safe_len:]
        self.num_chars_sent += safe_len
        return text[:safe_len]

    def _add_token(self, token: int) -> str:
        """Adds a token to the window, and returns the text that is newly settled, or "" while that may yet change."""
        self._window.append(token)
        # One bad byte makes some decoders replace a whole run of byte tokens, the good ones before it too.
        if _BYTE_TOKEN.fullmatch(self._detokenizer.tokenizer.token(token)):
            self._in_byte_run = True
            return ""
        if self._in_byte_run and not self._detokenizer.decode([token, token]):  # a skipped token does not end the run
            return ""
        self._in_byte_run = False

        text = self._decode_window(self._window)
        if text.endswith(_REPLACEMENT_CHAR):
            return ""
        new_text = text[len(self._settled_text) :]
        if new_text.strip():  # decoders drop spaces at the start, so a window never begins with those alone
            del self._window[: self._num_settled]
            self._decode_window = self._detokenizer.decode
            text = self._decode_window(self._window)
        self._num_settled = len(self._window)
        self._settled_text = text
        return new_text


def _partial_stop_len(text: str, stop: str) -> int:
    """Returns the length of the longest suffix of the text that is a prefix of the stop string."""
    for length in range(min(len(text), len(stop)), 0, -1):
        if text.endswith(stop[:length]):
            return length
    return 0
