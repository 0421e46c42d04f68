"""The text and the bytes with which a single token is shown in `logprobs`."""

from functools import cache

from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.spelling import TokenBytes

_REPLACEMENT_CHARACTER = "\ufffd"  # what part of a UTF-8 character decodes to


class TokenRenderer:
    """Decodes single tokens, and caches the results."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._token_bytes = TokenBytes(tokenizer)
        # A token is decoded after this anchor, because the first token of a text loses its leading space.
        self._anchor_ids = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_chars = len(tokenizer.decode(self._anchor_ids))
        self._decode = cache(self._decode_after_anchor)

    def display_text(self, token_id: int) -> str:
        """Returns a token's text. For a special token or part of a character, returns its entry in the vocabulary."""
        text = self._decode(token_id)
        if text and _REPLACEMENT_CHARACTER not in text:
            return text
        return self._tokenizer.token(token_id)

    def utf8_bytes(self, token_id: int, *, starts_text: bool = False) -> bytes | None:
        """Returns the bytes that a token adds to a text, even part of a character, or None for a special token.

        `starts_text` says that the token is the first of the text, where a tokenizer may drop its leading space.
        """
        text = self._decode(token_id)
        if not text:
            return None
        if _REPLACEMENT_CHARACTER in text:
            return self._token_bytes.of(token_id)
        if starts_text:
            text = self._tokenizer.decode([token_id])
        return text.encode()

    def _decode_after_anchor(self, token_id: int) -> str:
        """Returns a token's text as it reads in the middle of a text, with any leading space."""
        return self._tokenizer.decode([*self._anchor_ids, token_id])[self._anchor_chars :]
