"""Confines stop strings to an answer's plain text, so that they never cut reasoning, a tool call or JSON content."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.tools.formats import OutputFormat
from pipeline.requests.tools.parser import OutputParser
from pipeline.spec.work import GenerateRequest


class _PlainTextStopFilter:
    """A StopFilter that parses the output only up to the end of each match, so later tokens cannot change a verdict."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._parser = OutputParser(output_format)
        self._num_parsed_chars = 0

    def allows(self, text: str, start: int, end: int) -> bool:
        """Returns whether the stop string at text[start:end] is in plain text, or holds a marker such as </think>."""
        self._parser.feed(text[self._num_parsed_chars : end])
        self._num_parsed_chars = end
        stop = text[start:end]
        if self._format.contains_marker(stop):  # no plain text holds a marker
            return True

        # The parser skips the whitespace after reasoning or a call, with which a stop like "\nObservation:" begins.
        first_word_start = end - len(stop.lstrip())
        plain_text_start = self._parser.plain_text_start
        return plain_text_start is not None and plain_text_start <= first_word_start


def with_stop_filter(request: GenerateRequest, output_format: OutputFormat) -> GenerateRequest:
    """Returns the request with its stop strings, if it has any, confined to plain text."""
    if not request.generation.stop:
        return request
    stop_rules = replace(request.stop_rules, new_filter=partial(_PlainTextStopFilter, output_format))
    return replace(request, stop_rules=stop_rules)


def special_token_stops(stops: Iterable[str], tokenizer: Tokenizer) -> tuple[str, ...]:
    """Returns the stop strings that are special tokens. Only those apply to an answer that has no plain text."""
    special_ids = tokenizer.special_ids()
    return tuple(stop for stop in stops if stop in special_ids)
