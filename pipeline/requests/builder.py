"""Builds the engine's request for a prompt of a run, so that it stops where a server's chat request would."""

from collections.abc import Mapping
from functools import cached_property

from pipeline.models import tokenizer
from pipeline.requests.tools.detection import TemplateInspector
from pipeline.requests.tools.formats import OutputFormat
from pipeline.requests.tools.stops import with_stop_filter
from pipeline.spec.work import GenerateRequest, Generation, Prompt


class RequestBuilder:
    """Turns encoded prompts into requests for the engine."""

    def __init__(self, tokenizer_files: Mapping[str, bytes]) -> None:
        self._tokenizer_files = tokenizer_files

    def request(self, prompt: Prompt, generation: Generation) -> GenerateRequest:
        """Returns the request for a prompt. With a reasoning model, its stop strings do not apply to the reasoning."""
        request = prompt.request(generation)
        if not (generation.stop and prompt.templated and self._template.reasoning):
            return request
        output_format = OutputFormat(self._template.reasoning, self._template.starts_in_reasoning(request))
        return with_stop_filter(request, output_format)

    @cached_property
    def _template(self) -> TemplateInspector:
        """Returns the chat template's inspector, made on first use since most runs need not load the tokenizer here."""
        return TemplateInspector(tokenizer.from_files(self._tokenizer_files), {})
