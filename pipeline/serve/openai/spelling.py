"""How a token is shown beside its probability."""

import re
from functools import cache

from pipeline.models.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells the bytes that do not print with the characters from 256 on.
_UNPRINTABLE = dict(enumerate([*range(33), *range(127, 161), 173], 256))


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # Decoded after another, since a first token loses its leading space.
        self._anchor = tokenizer.encode("a", framed=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._text = cache(self._decoded)

    def name(self, token: int) -> str:
        """Its text. For a special token, or part of a character, the vocabulary's spelling."""
        text = self._text(token)
        return text if text and "\ufffd" not in text else self.tokenizer.token(token)

    def utf8(self, token: int, *, first: bool = False) -> bytes | None:
        """What it adds to a text, which may be part of a character. None for a special token."""
        if not (text := self._text(token)):
            return None
        if "\ufffd" not in text:
            return (self.tokenizer.decode([token]) if first else text).encode()
        spelt = self.tokenizer.token(token)
        if byte := _BYTE_TOKEN.fullmatch(spelt):
            return bytes.fromhex(byte[1])
        try:
            return spelt.translate(_UNPRINTABLE).encode("latin-1")
        except UnicodeError:  # the token really is the replacement character
            return text.encode()

    def _decoded(self, token: int) -> str:
        return self.tokenizer.decode([*self._anchor, token])[self._anchor_length :]
