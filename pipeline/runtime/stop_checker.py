"""Decides when an answer ends, and cuts its text at the stop string."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.decoding import Detokenizer
from pipeline.spec.work import FinishReason, GenerateRequest, Generation, StopFilter
from pipeline.text import common_prefix_len

_CONTEXT_TOKENS = 4  # this many tokens before a stop string may decide how its first character is decoded


def resolve_end_ids(generation: Generation, end_token_ids: Collection[int], tokenizer: Tokenizer | None) -> set[int]:
    """Returns the ids that end an answer: the model's own unless `ignore_eos`, and any special token in `stop`.

    A stop string that is a special token may never reach the text, so it is caught by id.
    """
    special_ids = tokenizer.special_ids() if tokenizer and generation.stop else {}
    stop_ids = {special_ids[stop] for stop in generation.stop if stop in special_ids}
    if generation.ignore_eos:
        return stop_ids
    return stop_ids.union(end_token_ids)


class _StopMatch(NamedTuple):
    """Where a stop string is in a text."""

    start: int
    end: int


class _StopStringFinder:
    """Finds the first stop string in a growing text that the request's `StopFilter`, if any, allows."""

    def __init__(self, stops: Sequence[str], new_filter: Callable[[], StopFilter] | None) -> None:
        self._stops = stops
        self._new_filter = new_filter
        self._reset_filter()

    def _reset_filter(self) -> None:
        """Starts a new filter, at the beginning of the text."""
        self._filter = self._new_filter() if self._new_filter else None
        self._checked_text = ""  # what the filter has read and allowed no stop in, so that it reads an answer only once

    def any_in(self, text: str) -> bool:
        """Returns whether a text contains any stop string, whatever the filter would say."""
        return any(stop in text for stop in self._stops)

    def find_first(self, text: str, num_skipped_chars: int) -> _StopMatch | None:
        """Returns the earliest allowed match that ends beyond `num_skipped_chars`, or None if there is none."""
        if not text.startswith(self._checked_text):  # the last text was another beam's
            self._reset_filter()
        num_skipped_chars = max(num_skipped_chars, len(self._checked_text))
        matches = sorted(self._find_all(text, num_skipped_chars), key=lambda match: match.end)
        allowed = [match for match in matches if not self._filter or self._filter.allows(text, *match)]
        if allowed:
            self._reset_filter()
        elif matches:
            self._checked_text = text[: matches[-1].end]
        return min(allowed, default=None)

    def _find_all(self, text: str, num_skipped_chars: int) -> Iterator[_StopMatch]:
        """Yields every match that ends beyond `num_skipped_chars`."""
        for stop in self._stops:
            start = text.find(stop, max(0, num_skipped_chars + 1 - len(stop)))
            while start >= 0:
                yield _StopMatch(start, start + len(stop))
                start = text.find(stop, start + 1)


class StopChecker:
    """Checks one request's answer against its end tokens, its stop strings and `max_new_tokens`."""

    def __init__(self, request: GenerateRequest, end_token_ids: Collection[int], tokenizer: Tokenizer | None) -> None:
        generation = request.generation
        self._rules = request.stop_rules
        self._max_new_tokens = generation.max_new_tokens
        self.end_ids = resolve_end_ids(generation, end_token_ids, tokenizer).union(self._rules.token_ids)
        # The ids that are banned within `min_tokens`. As in vLLM, the model's end tokens are, even with `ignore_eos`.
        self.min_tokens_banned_ids = self.end_ids.union(end_token_ids)

        self._output_decoder = Detokenizer.of(request, tokenizer) if tokenizer else None
        # This decodes the text to search. A filter goes by the format's markers, which may be special tokens.
        self._search_decoder = self._output_decoder
        if tokenizer and self._rules.new_filter and generation.skip_special_tokens:
            self._search_decoder = Detokenizer.of(request, tokenizer, keep_special=True)
        self._finder = _StopStringFinder(generation.stop, self._rules.new_filter) if generation.stop else None
        max_stop_bytes = max((len(stop.encode()) for stop in generation.stop), default=0)
        self._num_tail_tokens = max_stop_bytes + _CONTEXT_TOKENS

    def finish_reason(self, token_ids: Sequence[int]) -> FinishReason | None:
        """Returns why an answer ends at its last token, or None if it goes on."""
        if token_ids[-1] in self.end_ids or self._has_stop_string(token_ids):
            return "stop"
        return "length" if len(token_ids) >= self._max_new_tokens else None

    def text(self, token_ids: Sequence[int]) -> str:
        """Returns an answer's text up to the first stop string or end token, or "" if there is no tokenizer.

        The stop string or end token itself is included only under `include_in_output`.
        """
        if not self._output_decoder:
            return ""
        if token_ids and token_ids[-1] in self.end_ids and not self._rules.include_in_output:
            token_ids = token_ids[:-1]
        text = self._output_decoder.added_text(token_ids)
        cut_text = self._text_cut_by_stop(token_ids) or ""
        if cut_text and self._search_decoder is not self._output_decoder:  # `text` has no special tokens to cut
            for special_token in self._output_decoder.tokenizer.special_ids():
                cut_text = cut_text.replace(special_token, "")
        return text[: max(0, len(text) - len(cut_text))]

    def _has_stop_string(self, token_ids: Sequence[int]) -> bool:
        """Returns whether the last tokens of an answer complete a stop string that counts."""
        if not (self._finder and self._search_decoder) or len(token_ids) <= self._rules.min_tokens:
            return False
        # Decoding only the tail keeps each step's cost flat; a match there is confirmed on the whole.
        decoder = self._search_decoder
        tail = decoder.tail([*decoder.context, *token_ids], self._num_tail_tokens)
        return self._finder.any_in(decoder.decode(tail)) and self._text_cut_by_stop(token_ids) is not None

    def _text_cut_by_stop(self, token_ids: Sequence[int]) -> str | None:
        """Returns the text that the first stop string cuts off, or None if no stop string counts."""
        if not (self._finder and self._search_decoder):
            return None
        text = self._search_decoder.added_text(token_ids)
        num_protected_chars = 0
        if self._rules.min_tokens:
            # A character that the first `min_tokens` only began belongs to a later token.
            protected_text = self._search_decoder.added_text(token_ids[: self._rules.min_tokens])
            num_protected_chars = common_prefix_len(protected_text, text)
        match = self._finder.find_first(text, num_protected_chars)
        if not match:
            return None
        return text[match.end :] if self._rules.include_in_output else text[match.start :]
