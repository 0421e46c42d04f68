"""When a generation ends, and what its text then is."""

from collections.abc import Collection, Sequence

from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import FinishReason, Generation

_MARGIN = 4  # tokens before a stop string that may decide how its first character is decoded


class Ending:
    def __init__(self, generation: Generation, end_token_ids: Collection[int], tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._stops = generation.stop
        self._most = generation.max_new_tokens
        self.end_ids = set() if generation.ignore_eos else set(end_token_ids)
        self._special: set[int] = set()
        if tokenizer and self._stops:
            special = tokenizer.special_ids()
            self._special = set(special.values())
            # These never reach the text, so they are caught by id.
            self.end_ids |= {special[stop] for stop in self._stops if stop in special}
        self._tail = max((len(stop.encode()) for stop in self._stops), default=0) + _MARGIN

    def reason(self, tokens: Sequence[int]) -> FinishReason | None:
        if tokens[-1] in self.end_ids or (self._stops and self._has_stop(tokens)):
            return "stop"
        return "length" if len(tokens) >= self._most else None

    def text(self, tokens: Sequence[int]) -> str:
        """Without the end token, and cut before the first stop string."""
        text = self._decode(tokens[:-1] if tokens and tokens[-1] in self.end_ids else tokens)
        return text[: min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=len(text))]

    def _has_stop(self, tokens: Sequence[int]) -> bool:
        # Decoding only the tail keeps each step's cost flat; a match there is confirmed on the whole.
        tail: list[int] = []
        for token in reversed(tokens):
            if token not in self._special:
                tail.append(token)
            if len(tail) == self._tail:
                break
        return all(any(stop in text for stop in self._stops) for text in map(self._decode, (tail[::-1], tokens)))

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens) if self._tokenizer else ""
