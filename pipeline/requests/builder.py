"""The engine's request for a prompt of a run, which stops where a server's chat would."""

from collections.abc import Mapping
from functools import cached_property

from pipeline.models import tokenizer
from pipeline.requests.tools.detection import Style
from pipeline.requests.tools.formats import Expected
from pipeline.requests.tools.stops import stopping_in_plain_text
from pipeline.spec.work import GenerateRequest, Generation, Prompt


class RequestBuilder:
    def __init__(self, tokenizer_files: Mapping[str, bytes]) -> None:
        self._files = tokenizer_files

    def request(self, prompt: Prompt, generation: Generation) -> GenerateRequest:
        request = prompt.request(generation)
        if not (generation.stop and prompt.templated and self._style.thinking):
            return request
        return stopping_in_plain_text(request, Expected(self._style.thinking, self._style.begins_mid_thought(request)))

    @cached_property
    def _style(self) -> Style:
        """Loads the tokenizer, which most runs never need here."""
        return Style(tokenizer.from_files(self._files), {})
