"""When a generation ends, and what its text then is."""

from collections.abc import Collection, Sequence

from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.decoding import Decoder
from pipeline.spec.work import FinishReason, GenerateRequest, Generation

_MARGIN = 4  # tokens before a stop string that may decide how its first character is decoded


def end_ids(generation: Generation, end_token_ids: Collection[int], tokenizer: Tokenizer | None) -> set[int]:
    """A stop string that is a special token may never reach the text, so it is caught by id."""
    special = tokenizer.special_ids() if tokenizer and generation.stop else {}
    stops = {special[stop] for stop in generation.stop if stop in special}
    return stops if generation.ignore_eos else stops.union(end_token_ids)


class Ending:
    def __init__(self, request: GenerateRequest, end_token_ids: Collection[int], tokenizer: Tokenizer | None) -> None:
        generation = request.generation
        self._decoder = Decoder.of(request, tokenizer) if tokenizer else None
        self._stops = generation.stop
        self._most = generation.max_new_tokens
        self.end_ids = end_ids(generation, end_token_ids, tokenizer)
        self._tail = max((len(stop.encode()) for stop in self._stops), default=0) + _MARGIN

    def reason(self, tokens: Sequence[int]) -> FinishReason | None:
        if tokens[-1] in self.end_ids or self._has_stop(tokens):
            return "stop"
        return "length" if len(tokens) >= self._most else None

    def text(self, tokens: Sequence[int]) -> str:
        """Without the end token, and cut before the first stop string."""
        if not self._decoder:
            return ""
        text = self._decoder.added(tokens[:-1] if tokens and tokens[-1] in self.end_ids else tokens)
        return text[: min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=len(text))]

    def _has_stop(self, tokens: Sequence[int]) -> bool:
        if not (self._stops and (decoder := self._decoder)):
            return False
        # Decoding only the tail keeps each step's cost flat; a match there is confirmed on the whole.
        tail = decoder.tail([*decoder.context, *tokens], self._tail)
        return self._stop_in(decoder.alone(tail)) and self._stop_in(decoder.added(tokens))

    def _stop_in(self, text: str) -> bool:
        return any(stop in text for stop in self._stops)
