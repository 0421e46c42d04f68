"""When a generation ends, and what its text then is."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.decoding import Detokenizer
from pipeline.spec.work import FinishReason, GenerateRequest, Generation, StopFilter
from pipeline.text import common_prefix_len

_MARGIN = 4  # tokens before a stop string that may decide how its first character is decoded


def resolve_end_ids(generation: Generation, end_token_ids: Collection[int], tokenizer: Tokenizer | None) -> set[int]:
    """A stop string that is a special token may never reach the text, so it is caught by id."""
    special = tokenizer.special_ids() if tokenizer and generation.stop else {}
    stops = {special[stop] for stop in generation.stop if stop in special}
    return stops if generation.ignore_eos else stops.union(end_token_ids)


class _Match(NamedTuple):
    start: int
    end: int


class _StopStrings:
    """Finds the first stop string that counts in a growing text."""

    def __init__(self, stops: Sequence[str], new_filter: Callable[[], StopFilter] | None) -> None:
        self._stops, self._new_filter = stops, new_filter
        self._restart()

    def _restart(self) -> None:
        self._filter = self._new_filter() if self._new_filter else None
        self._passed = ""  # what the filter has read, and allowed no stop in. So it reads an answer only once

    def occur_in(self, text: str) -> bool:
        return any(stop in text for stop in self._stops)

    def first(self, text: str, after: int) -> _Match | None:
        """Returns the earliest of the matches that end beyond `after` characters."""
        if not text.startswith(self._passed):  # another beam's
            self._restart()
        matches = sorted(self._matches(text, max(after, len(self._passed))), key=lambda match: match.end)
        counted = [match for match in matches if not self._filter or self._filter.allows(text, *match)]
        if counted:
            self._restart()
        elif matches:
            self._passed = text[: matches[-1].end]
        return min(counted, default=None)

    def _matches(self, text: str, after: int) -> Iterator[_Match]:
        for stop in self._stops:
            start = text.find(stop, max(0, after + 1 - len(stop)))
            while start >= 0:
                yield _Match(start, start + len(stop))
                start = text.find(stop, start + 1)


class StopChecker:
    def __init__(self, request: GenerateRequest, end_token_ids: Collection[int], tokenizer: Tokenizer | None) -> None:
        generation, self._rules = request.generation, request.stop_rules
        self._decoder = Detokenizer.of(request, tokenizer) if tokenizer else None
        # Gives the text that is searched. A filter goes by the format's markers, which may be special tokens.
        self._searched = self._decoder
        if tokenizer and self._rules.new_filter and generation.skip_special_tokens:
            self._searched = Detokenizer.of(request, tokenizer, keep_special=True)
        self._stops = _StopStrings(generation.stop, self._rules.new_filter) if generation.stop else None
        self._most = generation.max_new_tokens
        self.end_ids = resolve_end_ids(generation, end_token_ids, tokenizer).union(self._rules.token_ids)
        # Not to be chosen within `min_tokens`. As in vLLM, `ignore_eos` does not free the model's own.
        self.early_ids = self.end_ids.union(end_token_ids)
        self._tail = max((len(stop.encode()) for stop in generation.stop), default=0) + _MARGIN

    def finish_reason(self, tokens: Sequence[int]) -> FinishReason | None:
        if tokens[-1] in self.end_ids or self._has_stop(tokens):
            return "stop"
        return "length" if len(tokens) >= self._most else None

    def text(self, tokens: Sequence[int]) -> str:
        """Cut at the first stop string, and without that or the end token unless the request keeps them."""
        if not self._decoder:
            return ""
        if tokens and tokens[-1] in self.end_ids and not self._rules.include_in_output:
            tokens = tokens[:-1]
        text, excess = self._decoder.added_text(tokens), self._excess(tokens) or ""
        if excess and self._searched is not self._decoder:
            for special in self._decoder.tokenizer.special_ids():
                excess = excess.replace(special, "")
        return text[: max(0, len(text) - len(excess))]

    def _has_stop(self, tokens: Sequence[int]) -> bool:
        if not (self._stops and (decoder := self._searched)) or len(tokens) <= self._rules.min_tokens:
            return False
        # Decoding only the tail keeps each step's cost flat; a match there is confirmed on the whole.
        tail = decoder.tail([*decoder.context, *tokens], self._tail)
        return self._stops.occur_in(decoder.decode(tail)) and self._excess(tokens) is not None

    def _excess(self, tokens: Sequence[int]) -> str | None:
        """Returns the text that the first stop string cuts off, or None if no stop string counts."""
        if not (self._stops and self._searched):
            return None
        text, least = self._searched.added_text(tokens), self._rules.min_tokens
        # A character that the first `least` tokens only began belongs to a later one.
        protected = common_prefix_len(self._searched.added_text(tokens[:least]), text) if least else 0
        match = self._stops.first(text, protected)
        if not match:
            return None
        return text[match.end :] if self._rules.include_in_output else text[match.start :]
