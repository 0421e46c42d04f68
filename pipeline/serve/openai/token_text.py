"""How a token is shown beside its probability."""

from functools import cache

from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.spelling import TokenBytes


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._spelling = tokenizer, TokenBytes(tokenizer)
        # Decoded after another, since a first token loses its leading space.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._text = cache(self._decoded)

    def name(self, token: int) -> str:
        """Its text. For a special token, or part of a character, the vocabulary's own spelling."""
        text = self._text(token)
        return text if text and "\ufffd" not in text else self.tokenizer.token(token)

    def utf8(self, token: int, *, first: bool = False) -> bytes | None:
        """What it adds to a text, which may be part of a character. None for a special token."""
        if not (text := self._text(token)):
            return None
        if "\ufffd" in text:
            return self._spelling.of(token)
        return (self.tokenizer.decode([token]) if first else text).encode()

    def _decoded(self, token: int) -> str:
        return self.tokenizer.decode([*self._anchor, token])[self._anchor_length :]
