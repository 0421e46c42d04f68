"""The bytes that each token adds to a text. Decoding cannot give them for a token that is part of a character."""

import re

from pipeline.models.tokenizer import Tokenizer

# A byte-level vocabulary spells the bytes that do not print with the characters from 256 on.
UNPRINTABLE_BYTE_CHARS = {byte: chr(code) for code, byte in enumerate([*range(33), *range(127, 161), 173], 256)}
_BYTE_OF_CHAR = {UNPRINTABLE_BYTE_CHARS.get(byte, chr(byte)): byte for byte in range(256)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SAMPLE = '{"a b": [1.5, "quixotically so"]}'


class TokenBytes:
    """Gives the bytes of the tokens of a byte-level BPE vocabulary or a SentencePiece vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sample_ids = tokenizer.encode(_SAMPLE, add_special_tokens=False)
        self._is_byte_level = any("Ġ" in tokenizer.token(token) for token in self._sample_ids)

    @property
    def is_known(self) -> bool:
        """Returns whether `of` can be trusted for this vocabulary: a sample of JSON must survive a round trip."""
        from_bytes = b"".join(map(self.of, self._sample_ids)).decode(errors="replace")
        return from_bytes.strip() == self._tokenizer.decode(self._sample_ids).strip() == _SAMPLE

    def of(self, token: int) -> bytes:
        """Returns a token's bytes, or b"" for a special token or an id beyond the tokenizer's vocabulary."""
        piece = self._tokenizer.token(token)
        if token in self._tokenizer.hidden_ids:
            return b""
        if piece == "None" and not self._tokenizer.decode([token]):  # how StandardTokenizer spells an unknown id
            return b""

        if self._is_byte_level:
            try:
                return bytes(map(_BYTE_OF_CHAR.__getitem__, piece))
            except KeyError:  # an added token is spelled as plain text
                return piece.encode()
        byte_token = _BYTE_TOKEN.fullmatch(piece)
        if byte_token:
            return bytes.fromhex(byte_token[1])
        return piece.replace("▁", " ").encode()
