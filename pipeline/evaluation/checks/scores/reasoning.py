"""Leaves the reasoning out of a run's answers, as the server does for a chat."""

from collections.abc import Collection

from pipeline.evaluation.check import CheckPlanContext
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.tools.assistant import parsed_turn
from pipeline.requests.tools.detection import TemplateInspector
from pipeline.requests.tools.events import join_events
from pipeline.requests.tools.formats import OutputFormat
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation, Prompt


def is_reasoning_ruled_out(planning: CheckPlanContext) -> bool:
    """Returns whether the run's JSON schema keeps a model from reasoning that would reason in a server."""
    generation = planning.config.settings.generation
    tokenizer = planning.model.tokenizer
    prompt = planning.prompts[0]
    if not (generation.json_schema and tokenizer and prompt.templated):
        return False
    template = TemplateInspector(tokenizer, {})
    if not template.reasoning:
        return False
    # A template turns reasoning off by closing it in the prompt.
    return not template.prompt_tail(prompt.request(generation)).endswith(template.reasoning.closing)


class ReasoningRemover:
    """Gives the part of each answer that a client of /v1/chat/completions would get as `content`."""

    def __init__(self, tokenizer: Tokenizer, generation: Generation, end_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._generation = generation
        self._end_token_ids = end_token_ids
        self._template = TemplateInspector(tokenizer, {})
        self._special_ids = tokenizer.special_ids()

    def content(self, prompt: Prompt, row: Completion) -> str:
        """Returns the row's text without its reasoning. That is empty if the answer ended while reasoning."""
        reasoning = self._template.reasoning
        if not (reasoning and prompt.templated):
            return row.text
        if self._generation.json_schema:  # a run's schema holds from the first token, so there is no reasoning
            return row.text

        request = prompt.request(self._generation)
        output_format = OutputFormat(reasoning, self._template.starts_in_reasoning(request))
        turn = parsed_turn(request, output_format, self._special_ids)
        text = row.text
        if turn.output_format.skipped_tokens:  # the markers are special tokens, which the row's text lacks
            text = StopChecker(turn.request, self._end_token_ids, self._tokenizer).text(row.token_ids)
        return join_events(turn.new_parser().read(text, row.finish_reason)).content
