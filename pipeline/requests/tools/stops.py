"""Stop strings end an answer's plain text. They never cut its reasoning, a call, or what a grammar holds."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.tools.formats import Expected
from pipeline.requests.tools.parser import OutputParser
from pipeline.spec.work import GenerateRequest


class _PlainTextOnly:
    """A `StopFilter`. It decides on the text up to a match's end, so the tokens that follow make no difference."""

    def __init__(self, expected: Expected) -> None:
        self._expected, self._parser, self._read = expected, OutputParser(expected), 0

    def allows(self, text: str, start: int, end: int) -> bool:
        self._parser.feed(text[self._read : end])
        self._read = end
        if self._expected.has_marker(text[start:end]):  # such as </think>, which no plain text holds
            return True
        plain_from = self._parser.plain_text_from
        # The parser skips the space after reasoning or a call, with which "\nObservation:" would begin.
        first_word = end - len(text[start:end].lstrip())
        return plain_from is not None and plain_from <= first_word


def stopping_in_plain_text(request: GenerateRequest, expected: Expected) -> GenerateRequest:
    """Returns the request with a filter on its stop strings, if it has any."""
    if not request.generation.stop:
        return request
    return replace(request, stop_rules=replace(request.stop_rules, new_filter=partial(_PlainTextOnly, expected)))


def special_token_stops(stops: Iterable[str], tokenizer: Tokenizer) -> tuple[str, ...]:
    """Returns the stop strings that still apply to an answer with no plain text: those that are special tokens."""
    special = tokenizer.special_ids()
    return tuple(stop for stop in stops if stop in special)
