"""The bytes that each token adds to a text, which decoding cannot tell of a token that is part of a character."""

import re

from pipeline.models.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
# A byte-level vocabulary spells the bytes that do not print with the characters from 256 on.
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
_SAMPLE = '{"a b": [1.5, "quixotically so"]}'


class TokenBytes:
    """Of byte-level BPE and SentencePiece vocabularies."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sample = tokenizer.encode(_SAMPLE, add_special_tokens=False)
        self._byte_level = any("Ġ" in tokenizer.token(token) for token in self._sample)

    @property
    def is_known(self) -> bool:
        """Whether the vocabulary is of either kind, and can write JSON."""
        spelt = b"".join(map(self.of, self._sample)).decode(errors="replace")
        return spelt.strip() == self._tokenizer.decode(self._sample).strip() == _SAMPLE

    def of(self, token: int) -> bytes:
        """Empty for a special token, and for an id beyond the tokenizer's."""
        name = self._tokenizer.token(token)
        if token in self._tokenizer.hidden_ids or (name == "None" and not self._tokenizer.decode([token])):
            return b""
        if self._byte_level:
            try:
                return bytes(map(_BYTE_OF.__getitem__, name))
            except KeyError:  # an added token is written as it is
                return name.encode()
        return bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(name)) else name.replace("▁", " ").encode()
